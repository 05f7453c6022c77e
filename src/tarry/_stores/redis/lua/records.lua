-- Records expire by themselves, but their entries in the two indexes have to be swept.
local RECORD, RECORDS, EXPIRING = P .. 'record:', P .. 'records', P .. 'expiring'
local VERSION_BYTES, RECORD_HEAD_BYTES = 8, 16

local function sweep(limit)
  local keys = call('ZRANGE', EXPIRING, '-inf', exact(now), 'BYSCORE', 'LIMIT', 0, exact(limit))
  for _, key in ipairs(keys) do
    call('DEL', RECORD .. key)
  end
  call_with('ZREM', RECORDS, keys)
  call_with('ZREM', EXPIRING, keys)
  return #keys
end
