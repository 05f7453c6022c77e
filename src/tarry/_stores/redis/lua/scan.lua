-- ARGV: lower and upper bound, how many keys to look at, and '1' if values are wanted.
-- Returns the last key looked at, unless the range is used up, and key, record, size of each.
local low, high, limit, whole = take(), take(), take(), take() == '1'
local keys, found, bytes = call('ZRANGE', RECORDS, low, high, 'BYLEX', 'LIMIT', 0, limit), {}, 0
for _, key in ipairs(keys) do
  local name = RECORD .. key
  local record = whole and call('GET', name) or call('GETRANGE', name, 0, RECORD_HEADER_BYTES - 1)
  if record ~= '' then
    local size = whole and #record or call('STRLEN', name)
    found[#found + 1] = { key, record, size - RECORD_HEADER_BYTES }
    bytes = bytes + #record
    if bytes > 4 * 2 ^ 20 then
      return { key, found }
    end
  end
end
return { keys[tonumber(limit)] or false, found }
