-- Inserts one job that is ready at once. A web request waits for this script, and it takes a
-- quarter less time than insert.lua. ARGV comes from `rows.encode_ready`, and then a channel and a
-- notification. Returns 1 if it has published that.
local id, payload, status, before_times, after_times, queue, group, score, owner = unpack(ARGV)
refuse_locked('j', { id })
if call('HSETNX', STATUSES, id, status) == 1 then
  local sequence, time = pack('>d', call('HINCRBY', META, 'sequence', '1')), pack('>d', now)
  call('HSET', DETAILS, id, sequence .. before_times .. time .. time .. after_times)
  call('HSET', PAYLOADS, id, payload)
  call('ZADD', P .. 'ids:ready:' .. group, '0', id)
  call('SADD', P .. 'groups:ready', group)
  call('ZADD', P .. 'queue:' .. queue, score, time .. sequence .. id)
  call('SADD', P .. 'queues', queue)
  if owner ~= '' then
    call('ZADD', P .. 'owner' .. owner, '0', id)
  end
  -- With an empty queue, workers are idle and wait for this. An ACL may forbid it, hence pcall.
  if call('ZCARD', P .. 'queue:' .. queue) == 1 then
    redis.pcall('PUBLISH', ARGV[10], ARGV[11])
    return 1
  end
end
