-- Packing jobs and keeping their indexes. rows.py has the same layout.
local WAITING, SCHEDULED, READY, RUNNING, SUCCEEDED, CANCELLED = 1, 2, 3, 4, 5, 7
local STATES = { 'waiting', 'scheduled', 'ready', 'running', 'succeeded', 'failed', 'cancelled' }

-- A text that may be absent is empty if so, and otherwise starts with ':'.
local HEAD = '>BI4c8Bi4dddddI4c0I4c0I4c0I4c0I4c0I4c0'
local STAMP_BYTES = 13 -- state, attempt and version: every write changes one of them

local function decode(id, head)
  local state, attempt, version, watched, priority, sequence, enqueued, due, started, finished,
    group, token, owner, gate, notes, result = unpack_struct(HEAD, head)
  return {
    id = id, state = state, attempt = attempt, version = version, watched = watched,
    priority = priority, sequence = sequence, enqueued = enqueued, due = due, started = started,
    finished = finished, group = group, token = token, owner = owner, gate = gate, notes = notes,
    result = result,
  }
end

local function encode(job)
  return pack(HEAD, job.state, job.attempt, job.version, job.watched, job.priority, job.sequence,
    job.enqueued, job.due, job.started, job.finished, #job.group, job.group, #job.token, job.token,
    #job.owner, job.owner, #job.gate, job.gate, #job.notes, job.notes, #job.result, job.result)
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

local function later(command, key, first, second)
  local keys = pending[command]
  if not keys then
    keys = {}
    pending[command] = keys
  end
  local values = keys[key]
  if values then
    local count = #values
    values[count + 1] = first
    values[count + 2] = second
  else
    keys[key] = { first, second }
  end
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
  later('HSET', JOBS, id, encode(job))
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
  later('HDEL', JOBS, job.id)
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
  for i, head in ipairs(fetch(JOBS, ids)) do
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

-- Relist a batch, given as {group = ids}. Claim and finish use it to do no key work per job.
local function move(batch, from, to)
  for group, ids in pairs(batch) do
    local scored = {}
    for i = 1, #ids do
      scored[2 * i - 1] = '0'
      scored[2 * i] = ids[i]
    end
    call_with('ZREM', ids_key(from, group), ids)
    call_with('ZADD', ids_key(to, group), scored)
    call('SADD', groups_key(to), group)
  end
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
