-- ARGV: for each line, its key below the prefix, a score or '', and the lowest due time.
-- Returns {id, score, due} of the first job of each, or false.
local PAGE = 100

local function first(key, score, lowest)
  local from, to = score == '' and '-inf' or score, score == '' and '+inf' or score
  local offset, size = 0, 1
  repeat
    local flat = call('ZRANGE', key, from, to, 'BYSCORE', 'LIMIT', offset, size, 'WITHSCORES')
    for i = 1, #flat, 2 do
      local due = unpack_struct('>d', flat[i])
      if due >= lowest then
        return { flat[i]:sub(ORDER_BYTES + 1), flat[i + 1], number_text(due) }
      end
    end
    offset, size = offset + size, PAGE
  until #flat == 0
  return false
end

local found = {}
while taken < #ARGV do
  local key, score, lowest = P .. take(), take(), tonumber(take())
  found[#found + 1] = first(key, score, lowest)
end
return found
