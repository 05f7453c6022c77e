-- An empty value deletes the record. The caller must `flush`.
local function write_records(keys, values, expiries)
  -- This keeps the indexes small when only a cache uses the store, so that no worker purges it.
  delete_expired(#keys + 8)
  for i, key in ipairs(keys) do
    if values[i] == '' then
      call('DEL', RECORD .. key)
      buffer_write('ZREM', RECORDS, key)
      buffer_write('ZREM', EXPIRING, key)
    elseif expiries[i] == '' then
      call('SET', RECORD .. key, values[i])
      buffer_write('ZADD', RECORDS, '0', key)
      buffer_write('ZREM', EXPIRING, key)
    else
      local expires = unpack_struct('>d', values[i], VERSION_BYTES + 1)
      call('SET', RECORD .. key, values[i], 'PXAT', expiries[i])
      buffer_write('ZADD', RECORDS, '0', key)
      buffer_write('ZADD', EXPIRING, number_text(expires), key)
    end
  end
end
