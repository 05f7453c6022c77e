-- The second phase. ARGV: a prepared transaction's id, and 'commit' or 'abort'.
-- A repeat finds no such transaction, so it does no harm.
local id, outcome = take(), take()
local intent = call('HGET', P .. 'intents', id)
if intent then
  local wait_queues
  ARGV, taken, wait_queues = cmsgpack.unpack(intent)
  local _, apply, touched = plan_commit()
  touched.w = { wait_queues }
  each_name(touched, function(name)
    buffer_write('HDEL', LOCKS, name)
  end)
  each_ordered_job(touched.j[1], store_job)
  flush()
  call('HDEL', P .. 'intents', id)
  call('HDEL', P .. 'prepared', id)
  if outcome == 'commit' then
    apply()
  end
end
