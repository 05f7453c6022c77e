-- ARGV: the owner that was searched for, and a list of ids that indexes gave.
-- Returns their headers.
local owner, ids, missing = take(), take_list(), {}
local headers = fetch_headers(ids)
for i, header in ipairs(headers) do
  if not header then
    missing[#missing + 1] = ids[i]
  end
end
for state = 1, #STATES do
  drop_missing(state, missing)
end
if owner ~= '' then
  call_with('ZREM', P .. 'owner' .. owner, missing)
end
return headers
