-- ARGV: '1' to bring the format up to date. Returns the format that was found.
local format = tonumber(call('HGET', META, 'format')) or 0
if take() == '1' and format < BASE_FORMAT then
  call('HSET', META, 'format', BASE_FORMAT)
end
return format
