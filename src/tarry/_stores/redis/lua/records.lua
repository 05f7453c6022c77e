-- The server expires a record, but not its entries in the two indexes. `delete_expired` does that.
local RECORD, RECORDS, EXPIRING = P .. 'record:', P .. 'records', P .. 'expiring'
local VERSION_BYTES, RECORD_HEADER_BYTES = 8, 16

local function delete_expired(limit)
  local keys =
    call('ZRANGE', EXPIRING, '-inf', number_text(now), 'BYSCORE', 'LIMIT', 0, number_text(limit))
  for _, key in ipairs(keys) do
    call('DEL', RECORD .. key)
  end
  call_with('ZREM', RECORDS, keys)
  call_with('ZREM', EXPIRING, keys)
  return #keys
end
