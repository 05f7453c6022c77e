-- ARGV: a transaction's id. Returns its outcome, and aborts it if it has none yet.
local key = P .. 'outcome:' .. take()
call('SET', key, 'abort', 'NX', 'EX', 86400)
return call('GET', key)
