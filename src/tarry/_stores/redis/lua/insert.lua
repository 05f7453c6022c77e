-- ARGV: the lists of ids and payloads, then the head and length of each run of jobs that are
-- otherwise alike. A head comes with its delay in `enqueued`, and its set time or NaN in `due`.
local ids, payloads = take_list(), take_list()
local stored, seen, position = fetch(STATUSES, ids), {}, 0
local base = call('HINCRBY', META, 'sequence', exact(#ids)) - #ids

while position < #ids do
  local head, length = take(), tonumber(take())
  local job = decode('', head)
  job.due = math.max(now, job.due == job.due and job.due or now + job.enqueued)
  job.enqueued = now
  local ready, detail, queue = job.due <= now, pack_detail(job):sub(9), split(job.group)
  local state = ready and READY or SCHEDULED
  local status = string.char(state) .. head:sub(2, -9 - #detail)
  local score = exact(ready and 0 - job.priority or job.due)
  local due = pack('>d', job.due)

  local statuses, details = gathered('HSET', STATUSES), gathered('HSET', DETAILS)
  local bodies, listing = gathered('HSET', PAYLOADS), gathered('ZADD', ids_key(state, job.group))
  local line = gathered('ZADD', ready and P .. 'queue:' .. queue or due_key(state))
  local h, l, q = #statuses, #listing, #line
  for i = position + 1, position + length do
    local id = ids[i]
    if not stored[i] and not seen[id] then
      seen[id] = true
      local sequence = pack('>d', base + i)
      statuses[h + 1], details[h + 1], bodies[h + 1] = id, id, id
      statuses[h + 2], details[h + 2], bodies[h + 2] = status, sequence .. detail, payloads[i]
      listing[l + 1] = '0'
      listing[l + 2] = id
      line[q + 1] = score
      line[q + 2] = ready and due .. sequence .. id or id
      h, l, q = h + 2, l + 2, q + 2
      if job.owner ~= '' then
        later('ZADD', P .. 'owner' .. job.owner, '0', id)
      end
    end
  end
  note(groups_key(state), job.group)
  if ready then
    note(P .. 'queues', queue)
  end
  position = position + length
end
flush()
