-- Packing jobs and keeping their indexes. rows.py has the same layout.
local WAITING, SCHEDULED, READY, RUNNING, SUCCEEDED, CANCELLED = 1, 2, 3, 4, 5, 7
local STATES = { 'waiting', 'scheduled', 'ready', 'running', 'succeeded', 'failed', 'cancelled' }

-- The status is all that claim and finish read or write. Nothing in it is particular to one plain
-- job, so they unpack and pack it once for a whole batch. Its `prune_at`, which only finish sets,
-- stands in for the `due` in the details.
-- An absent time is NaN. A text that may be absent is empty if so, and otherwise starts with ':'.
local STATUS, DETAIL = '>BI4BdddI4c0I4c0I4c0I4c0', '>dc8i4ddI4c0I4c0'
local HEAD, NAN = STATUS .. DETAIL, 0 / 0

local function decode(id, head)
  local state, attempt, watched, started, finished, prune_at, group, token, notes, result,
    sequence, version, priority, enqueued, due, owner, gate = unpack_struct(HEAD, head)
  return {
    id = id, state = state, attempt = attempt, watched = watched, started = started,
    finished = finished, group = group, token = token, notes = notes, result = result,
    sequence = sequence, version = version, priority = priority, enqueued = enqueued,
    due = prune_at == prune_at and prune_at or due, owner = owner, gate = gate,
  }
end

local function pack_status(state, attempt, watched, started, finished, prune_at, group, token,
    notes, result)
  return pack(STATUS, state, attempt, watched, started, finished, prune_at, #group, group,
    #token, token, #notes, notes, #result, result)
end

local function pack_detail(job)
  return pack(DETAIL, job.sequence, job.version, job.priority, job.enqueued, job.due,
    #job.owner, job.owner, #job.gate, job.gate)
end

local function ids_key(state, group)
  return P .. 'ids:' .. STATES[state] .. ':' .. group
end

local function groups_key(state)
  return P .. 'groups:' .. STATES[state]
end

local function due_key(state)
  return P .. 'due:' .. STATES[state]
end

local function split(group)
  return group:match('^(%Z*)%z(.*)$')
end

-- A line is scored by priority. Ties go by member, and big-endian doubles sort as bytes.
local PLACE_BYTES = 16
local function place(job)
  return pack('>dd', math.max(job.due, 0), job.sequence) .. job.id
end

-- Writes are gathered by command and key: one call for a thousand jobs costs far less than a
-- thousand calls, and a script that fails before `flush` has written nothing.
local pending = {}

local function gathered(command, key)
  local keys = pending[command]
  if not keys then
    keys = {}
    pending[command] = keys
  end
  local values = keys[key]
  if not values then
    values = {}
    keys[key] = values
  end
  return values
end

local function later(command, key, first, second)
  local values = gathered(command, key)
  local count = #values
  values[count + 1] = first
  values[count + 2] = second
end

local noted = {}
local function note(set, member)
  local both = set .. member
  if not noted[both] then
    noted[both] = true
    later('SADD', set, member)
  end
end

local function flush()
  for _, command in ipairs({ 'ZREM', 'HDEL', 'HSET', 'ZADD', 'SADD' }) do
    if pending[command] then
      for key, values in pairs(pending[command]) do
        call_with(command, key, values)
      end
    end
  end
  pending = {}
end

-- Store `job` and list it under its state.
local function enter(job)
  local id, state = job.id, job.state
  later('HSET', STATUSES, id, pack_status(state, job.attempt, job.watched, job.started,
    job.finished, NAN, job.group, job.token, job.notes, job.result))
  later('HSET', DETAILS, id, pack_detail(job))
  later('ZADD', ids_key(state, job.group), '0', id)
  note(groups_key(state), job.group)
  if state == READY then
    local queue = split(job.group)
    later('ZADD', P .. 'queue:' .. queue, 0 - job.priority, place(job))
    note(P .. 'queues', queue)
  elseif state == WAITING then
    if job.gate ~= '' then
      later('ZADD', P .. 'gate' .. job.gate, 0 - job.priority, place(job))
    end
  elseif state ~= RUNNING then
    later('ZADD', due_key(state), exact(job.due), id)
  end
end

-- Take `job` off the lists of its state.
local function leave(job)
  local state = job.state
  later('ZREM', ids_key(state, job.group), job.id)
  if state == READY then
    later('ZREM', P .. 'queue:' .. split(job.group), place(job))
  elseif state == WAITING then
    if job.gate ~= '' then
      later('ZREM', P .. 'gate' .. job.gate, place(job))
    end
  elseif state ~= RUNNING then
    later('ZREM', due_key(state), job.id)
  end
end

local function create(job, payload)
  enter(job)
  later('HSET', PAYLOADS, job.id, payload)
  if job.owner ~= '' then
    later('ZADD', P .. 'owner' .. job.owner, '0', job.id)
  end
end

local function destroy(job)
  leave(job)
  later('HDEL', STATUSES, job.id)
  later('HDEL', DETAILS, job.id)
  later('HDEL', PAYLOADS, job.id)
  if job.owner ~= '' then
    later('ZREM', P .. 'owner' .. job.owner, job.id)
  end
end

-- Stop counting ids that an index lists under `state` though their jobs were evicted or deleted.
local function forget(state, ids)
  if #ids > 0 then
    for _, group in ipairs(call('SMEMBERS', groups_key(state))) do
      call_with('ZREM', ids_key(state, group), ids)
    end
  end
end

-- The jobs among `ids` that are in `state`, as an index says they all are.
local function listed(state, ids)
  local jobs, lost = {}, {}
  for i, head in ipairs((fetch_heads(ids))) do
    if head and head:byte() == state then
      jobs[#jobs + 1] = decode(ids[i], head)
    else
      lost[#lost + 1] = ids[i]
    end
  end
  forget(state, lost)
  return jobs, lost
end

local function make_ready(state, ids)
  for _, job in ipairs((listed(state, ids))) do
    later('ZREM', ids_key(state, job.group), job.id)
    job.state, job.gate = READY, ''
    enter(job)
  end
  flush()
end

-- Remove the first `count` jobs from a line, and return their ids.
local function pop(line, count)
  local ids = call('ZRANGE', line, 0, string.format('%d', count - 1))
  if #ids > 0 then
    call('ZREMRANGEBYRANK', line, 0, string.format('%d', #ids - 1))
  end
  for i = 1, #ids do
    ids[i] = ids[i]:sub(PLACE_BYTES + 1)
  end
  return ids
end

-- Store the changes, each a new `status` for the `ids` of one `group`, and relist those jobs.
local function apply(changes, from, to)
  for _, change in pairs(changes) do
    if change.status then
      local ids, status, group = change.ids, change.status, change.group
      local writes, left = gathered('HSET', STATUSES), gathered('ZREM', ids_key(from, group))
      local entered = gathered('ZADD', ids_key(to, group))
      local w, l, e, count = #writes, #left, #entered, #ids
      for i = 1, count do
        writes[w + 2 * i - 1] = ids[i]
        writes[w + 2 * i] = status
        left[l + i] = ids[i]
        entered[e + 2 * i - 1] = '0'
        entered[e + 2 * i] = ids[count + 1 - i] -- a skip list finds falling ids' places sooner
      end
      note(groups_key(to), group)
    end
  end
  flush()
end

-- Call `visit(group, key, size)` for each group with jobs in `state`, and drop the empty ones.
local function each_group(state, visit)
  for _, group in ipairs(call('SMEMBERS', groups_key(state))) do
    local key = ids_key(state, group)
    local size = call('ZCARD', key)
    if size > 0 then
      visit(group, key, size)
    else
      call('SREM', groups_key(state), group)
    end
  end
end
