-- ARGV: '1' to bring the format up to date. Returns the version that was found.
if take() == '1' and format < FORMAT then
  call('HSET', META, 'format', FORMAT)
end
return format
