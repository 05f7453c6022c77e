-- ARGV: how many scheduled jobs to make ready at most.
-- Returns the time, {queue, score, due} of each queue's first job, and the next scheduled time.
local scheduled = due_key(SCHEDULED)
local due = call('ZRANGE', scheduled, '-inf', number_text(now), 'BYSCORE', 'LIMIT', 0, take())
if #due > 0 then
  call('ZREMRANGEBYRANK', scheduled, 0, #due - 1)
  make_ready(SCHEDULED, due)
end

local ready = {}
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  local first = call('ZRANGE', P .. 'queue:' .. queue, 0, 0, 'WITHSCORES')
  if first[1] then
    ready[#ready + 1] = { queue, first[2], number_text(unpack_struct('>d', first[1])) }
  else
    call('SREM', P .. 'queues', queue)
  end
end
return { number_text(now), ready, call('ZRANGE', scheduled, 0, 0, 'WITHSCORES')[2] or false }
