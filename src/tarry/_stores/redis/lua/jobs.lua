-- Packing jobs and keeping their indexes. rows.py has the same layout.
local WAITING, SCHEDULED, READY, RUNNING, SUCCEEDED, CANCELLED = 1, 2, 3, 4, 5, 7
local STATES = { 'waiting', 'scheduled', 'ready', 'running', 'succeeded', 'failed', 'cancelled' }

-- Claim and finish read and write only the status. Plain jobs of one task have equal statuses, so
-- a whole batch needs one unpack and one pack. Finish sets `prune_at`, which then replaces the
-- `due` in the details.
-- An absent time is NaN. An absent text is empty, and a text that is present starts with ':'.
-- A later release may add bytes after the details. They are kept as `extra`.
local STATUS, DETAIL = '>BI4BdddI4c0I4c0I4c0I4c0', '>dc8i4ddI4c0I4c0'
local HEADER, NAN = STATUS .. DETAIL, 0 / 0

local function decode(id, header)
  local state, attempt, needs_hooks, started, finished, prune_at, group, token, metadata, result,
    sequence, version, priority, enqueued, due, owner, wait_queue, rest =
    unpack_struct(HEADER, header)
  return {
    id = id, state = state, attempt = attempt, needs_hooks = needs_hooks, started = started,
    finished = finished, group = group, token = token, metadata = metadata, result = result,
    sequence = sequence, version = version, priority = priority, enqueued = enqueued,
    due = prune_at == prune_at and prune_at or due, owner = owner, wait_queue = wait_queue,
    extra = header:sub(rest),
  }
end

local function pack_status(state, attempt, needs_hooks, started, finished, prune_at, group, token,
    metadata, result)
  return pack(STATUS, state, attempt, needs_hooks, started, finished, prune_at, #group, group,
    #token, token, #metadata, metadata, #result, result)
end

local function pack_detail(job)
  return pack(DETAIL, job.sequence, job.version, job.priority, job.enqueued, job.due,
    #job.owner, job.owner, #job.wait_queue, job.wait_queue) .. job.extra
end

-- Many jobs of a script share their group, and joining texts is slow.
local ids_keys, queue_keys = { {}, {}, {}, {}, {}, {}, {} }, {}

local function ids_key(state, group)
  local key = ids_keys[state][group]
  if not key then
    key = P .. 'ids:' .. STATES[state] .. ':' .. group
    ids_keys[state][group] = key
  end
  return key
end

local function groups_key(state)
  return P .. 'groups:' .. STATES[state]
end

local function due_key(state)
  return P .. 'due:' .. STATES[state]
end

-- Returns the queue and the task.
local function split(group)
  return group:match('^(%Z*)%z(.*)$')
end

-- The `min_format` of the jobs in a group. See common/marked_queues.py.
local function min_format(group)
  return tonumber(group:match('^\16(%d%d%d)')) or 1
end

-- A queue is scored by priority. Equal scores sort by entry, which starts with the due time and the
-- sequence number. Big-endian doubles sort correctly as bytes.
local ORDER_BYTES = 16
local function queue_entry(job)
  return pack('>dd', math.max(job.due, 0), job.sequence) .. job.id
end

-- Writes are buffered by command and key, because one call for a thousand jobs is much cheaper than
-- a thousand calls. Also, a script that fails before `flush` has written nothing.
local pending = {}

local function buffer(command, key)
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

local function buffer_write(command, key, first, second)
  local values = buffer(command, key)
  local count = #values
  values[count + 1] = first
  values[count + 2] = second
end

local buffered_members = {}
local function buffer_member(set, member)
  local both = set .. member
  if not buffered_members[both] then
    buffered_members[both] = true
    buffer_write('SADD', set, member)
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

-- The sorted set that orders `job` in its state, if there is one. Also returns whether that set is
-- a queue. Any other set holds plain ids, scored by `due`.
local function order_key(job)
  if job.state == READY then
    queue_keys[job.group] = queue_keys[job.group] or P .. 'queue:' .. split(job.group)
    return queue_keys[job.group], true
  elseif job.state == WAITING then
    return job.wait_queue ~= '' and P .. 'gate' .. job.wait_queue, true
  end
  return job.state ~= RUNNING and due_key(job.state), false
end

local registered = {}
local function register_group(job)
  local key = ids_key(job.state, job.group)
  if not registered[key] then
    registered[key] = true
    buffer_member(groups_key(job.state), job.group)
    if job.state == READY then
      buffer_member(P .. 'queues', (split(job.group)))
    end
  end
end

local function status_of(job)
  return pack_status(job.state, job.attempt, job.needs_hooks, job.started, job.finished, NAN,
    job.group, job.token, job.metadata, job.result)
end

-- Store `job` and add it to the indexes of its state.
local function store_job(job)
  local id, key, is_queue = job.id, order_key(job)
  buffer_write('HSET', STATUSES, id, status_of(job))
  buffer_write('HSET', DETAILS, id, pack_detail(job))
  buffer_write('ZADD', ids_key(job.state, job.group), '0', id)
  register_group(job)
  if key and is_queue then
    buffer_write('ZADD', key, job.priority == 0 and '0' or 0 - job.priority, queue_entry(job))
  elseif key then
    buffer_write('ZADD', key, number_text(job.due), id)
  end
end

-- Remove `job` from the indexes of its state.
local function unindex(job)
  local key, is_queue = order_key(job)
  buffer_write('ZREM', ids_key(job.state, job.group), job.id)
  if key then
    buffer_write('ZREM', key, is_queue and queue_entry(job) or job.id)
  end
end

-- Add new jobs, and skip each id that is already stored. Neighbours in `ids` often have the same
-- header, so ARGV continues with the header and the length of each such run. `prepare` may change
-- the decoded header. The inner loop runs once for each job, so it calls no helper.
-- `pause_records` has the key and the record for each marked queue; see common/marked_queues.py.
local function add_jobs(ids, payloads, pause_records, prepare)
  for i = 1, #pause_records, 2 do
    call('SET', P .. 'record:' .. pause_records[i], pause_records[i + 1], 'NX')
    buffer_write('ZADD', P .. 'records', '0', pause_records[i])
  end
  local stored, seen, position = get_fields(STATUSES, ids), {}, 0
  local base = call('HINCRBY', META, 'sequence', number_text(#ids)) - #ids
  local statuses, details = buffer('HSET', STATUSES), buffer('HSET', DETAILS)
  local bodies = buffer('HSET', PAYLOADS)
  while position < #ids do
    local job, length = decode('', take()), tonumber(take())
    prepare(job)
    local status, detail, key, is_queue = status_of(job), pack_detail(job):sub(9), order_key(job)
    local score = number_text(is_queue and 0 - job.priority or job.due)
    local due = pack('>d', math.max(job.due, 0))
    local index = buffer('ZADD', ids_key(job.state, job.group))
    local order = key and buffer('ZADD', key) or {}
    local owned = job.owner ~= '' and buffer('ZADD', P .. 'owner' .. job.owner)
    local s, b, x, o, w = #statuses, #bodies, #index, #order, owned and #owned
    for i = position + 1, position + length do
      local id = ids[i]
      if not stored[i] and not seen[id] then
        seen[id] = true
        local sequence = pack('>d', base + i)
        statuses[s + 1], details[s + 1], bodies[b + 1] = id, id, id
        statuses[s + 2], details[s + 2], bodies[b + 2] = status, sequence .. detail, payloads[i]
        index[x + 1] = '0'
        index[x + 2] = id
        order[o + 1] = score
        order[o + 2] = is_queue and due .. sequence .. id or id
        s, b, x, o = s + 2, b + 2, x + 2, o + 2
        if owned then
          owned[w + 1] = '0'
          owned[w + 2] = id
          w = w + 2
        end
      end
    end
    register_group(job)
    position = position + length
  end
end

local function delete_job(job)
  unindex(job)
  buffer_write('HDEL', STATUSES, job.id)
  buffer_write('HDEL', DETAILS, job.id)
  buffer_write('HDEL', PAYLOADS, job.id)
  if job.owner ~= '' then
    buffer_write('ZREM', P .. 'owner' .. job.owner, job.id)
  end
end

-- Remove ids from the indexes of `state`, because their jobs were evicted or deleted by hand.
local function drop_missing(state, ids)
  if #ids > 0 then
    for _, group in ipairs(call('SMEMBERS', groups_key(state))) do
      call_with('ZREM', ids_key(state, group), ids)
    end
  end
end

-- Load `ids`, which an index lists under `state`. Returns the jobs, and the ids that are missing.
local function load_listed(state, ids)
  local jobs, missing = {}, {}
  for i, header in ipairs((fetch_headers(ids))) do
    if header and header:byte() == state then
      jobs[#jobs + 1] = decode(ids[i], header)
    else
      missing[#missing + 1] = ids[i]
    end
  end
  drop_missing(state, missing)
  return jobs, missing
end

local function make_ready(state, ids)
  for _, job in ipairs((load_listed(state, ids))) do
    buffer_write('ZREM', ids_key(state, job.group), job.id)
    job.state, job.wait_queue = READY, ''
    store_job(job)
  end
  flush()
end

-- Remove the first `count` jobs from a queue, and return their ids.
local function pop(key, count)
  local ids = call('ZRANGE', key, 0, string.format('%d', count - 1))
  if #ids > 0 then
    call('ZREMRANGEBYRANK', key, 0, string.format('%d', #ids - 1))
  end
  for i = 1, #ids do
    ids[i] = ids[i]:sub(ORDER_BYTES + 1)
  end
  return ids
end

-- Move jobs between two states. Each change is a new `status` for the `ids` of one `group`.
local function apply_changes(changes, from, to)
  for _, change in pairs(changes) do
    if change.status then
      local ids, status, group = change.ids, change.status, change.group
      local writes, left = buffer('HSET', STATUSES), buffer('ZREM', ids_key(from, group))
      local entered = buffer('ZADD', ids_key(to, group))
      local w, l, e, count = #writes, #left, #entered, #ids
      for i = 1, count do
        writes[w + 2 * i - 1] = ids[i]
        writes[w + 2 * i] = status
        left[l + i] = ids[i]
        entered[e + 2 * i - 1] = '0'
        entered[e + 2 * i] = ids[count + 1 - i] -- a skip list inserts faster in falling order
      end
      buffer_member(groups_key(to), group)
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
