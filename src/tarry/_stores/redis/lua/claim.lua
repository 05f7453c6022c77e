-- ARGV: request id, token, and for each queue: limit, the record that pauses it, its stored names.
-- Returns ids, payloads, each job's index into the kinds, and the kinds. A kind is
-- {stored queue name, task, attempt, metadata}.
local saved_reply, save_reply = deduplicate()
local new_token = take()

local function comes_before(a, b)
  if a.score ~= b.score then
    return a.score < b.score
  elseif a.due ~= b.due then
    return a.due < b.due
  end
  return a.sequence < b.sequence
end

-- Remove the first `limit` jobs from several queues, as if they were one, and return their ids.
local function pop_merged(keys, limit)
  local entries, ids = {}, {}
  for _, key in ipairs(keys) do
    local flat = call('ZRANGE', key, 0, string.format('%d', limit - 1), 'WITHSCORES')
    for i = 1, #flat, 2 do
      local due, sequence = unpack_struct('>dd', flat[i])
      entries[#entries + 1] = {
        key = key, entry = flat[i], score = tonumber(flat[i + 1]), due = due, sequence = sequence,
      }
    end
  end
  table.sort(entries, comes_before)
  for i = 1, math.min(limit, #entries) do
    buffer_write('ZREM', entries[i].key, entries[i].entry)
    ids[i] = entries[i].entry:sub(ORDER_BYTES + 1)
  end
  return ids
end

local candidates = saved_reply or {}
while not saved_reply and taken < #ARGV do
  local limit, pause_key, keys = tonumber(take()), take(), {}
  for _, name in ipairs(take_list()) do
    if call('EXISTS', P .. 'queue:' .. name) == 1 then
      keys[#keys + 1] = P .. 'queue:' .. name
    end
  end
  if #keys > 0 and call('EXISTS', P .. 'record:' .. pause_key) == 0 then
    local ids, count = #keys == 1 and pop(keys[1], limit) or pop_merged(keys, limit), #candidates
    for i = 1, #ids do
      candidates[count + i] = ids[i]
    end
  end
end

local kinds = {}
local function plan_change(status)
  local state, attempt, needs_hooks, _, finished, prune_at, group, token, metadata, result =
    unpack_struct(STATUS, status)
  local change = { ids = {}, group = group }
  if state == READY and not saved_reply then
    attempt = attempt + 1
    change.status = pack_status(RUNNING, attempt, needs_hooks, now, finished, prune_at, group,
      new_token, metadata, result)
  end
  if change.status or (saved_reply and state == RUNNING and token == new_token) then
    local queue, task = split(group)
    change.kind = #kinds
    kinds[#kinds + 1] = { queue, task, attempt, metadata }
  end
  return change
end

local statuses, changes, seen, missing = get_fields(STATUSES, candidates), {}, {}, {}
local ids, indexes, count = {}, {}, 0
for i = 1, #candidates do
  local id, status = candidates[i], statuses[i]
  if not status then
    missing[#missing + 1] = id
  elseif not seen[id] then
    seen[id] = true
    local change = changes[status] or plan_change(status)
    changes[status] = change
    if change.kind then
      count = count + 1
      ids[count], indexes[count], change.ids[#change.ids + 1] = id, change.kind, id
    end
  end
end

if not saved_reply then
  apply_changes(changes, READY, RUNNING)
  drop_missing(READY, missing)
  save_reply(ids)
end
return { ids, get_fields(PAYLOADS, ids), indexes, kinds }
