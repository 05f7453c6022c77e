-- The first phase of a two-phase commit: check a transaction, lock what it touches, and store it.
-- ARGV: request id, transaction id, the deciding partition, seconds until others may abort it, the
-- wait queues that it changes, and the transaction. Returns what commit.lua does.
--
--   locks         hash    by name: "id partition time seconds" of the transaction that holds it
--   prepared      hash    the same, by transaction id
--   intents       hash    the arguments of each prepared transaction
--   outcome:<id>  string  in the deciding partition: 'commit' or 'abort'
local saved_reply, save_reply = deduplicate()
if saved_reply then
  return saved_reply
end

local id, decider, patience, wait_queues = take(), take(), take(), take_list()
local start = taken
local check, _, touched = plan_commit()
refuse_locked('w', wait_queues)
local reply = check()
if not reply then
  local lock = table.concat({ id, decider, number_text(now), patience }, ' ')
  touched.w = { wait_queues }
  each_name(touched, function(name)
    buffer_write('HSET', LOCKS, name, lock)
  end)
  -- Claims, polls and purges do not look at locks, so the jobs leave the sets that they read.
  each_ordered_job(touched.j[1], function(job, key, is_queue)
    buffer_write('ZREM', key, is_queue and queue_entry(job) or job.id)
  end)
  flush()
  call('HSET', P .. 'prepared', id, lock)
  call('HSET', P .. 'intents', id, cmsgpack.pack(ARGV, start, wait_queues))
  reply = { 'done' }
end
save_reply(reply)
return reply
