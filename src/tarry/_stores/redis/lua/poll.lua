-- ARGV: how many scheduled jobs to make ready at most.
local scheduled = due_key(SCHEDULED)
local due = call('ZRANGE', scheduled, '-inf', exact(now), 'BYSCORE', 'LIMIT', 0, take())
if #due > 0 then
  call('ZREMRANGEBYRANK', scheduled, 0, #due - 1)
  make_ready(SCHEDULED, due)
end

local ready = {}
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  local first = call('ZRANGE', P .. 'queue:' .. queue, 0, 0)[1]
  if first then
    ready[#ready + 1] = { queue, exact(unpack_struct('>d', first)) }
  else
    call('SREM', P .. 'queues', queue)
  end
end
return { exact(now), ready, call('ZRANGE', scheduled, 0, 0, 'WITHSCORES')[2] or false }
