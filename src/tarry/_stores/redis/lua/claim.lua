-- ARGV: request id, limit, token, the record that pauses the queue, and the queue's stored names.
-- Returns ids, payloads, each job's index into the kinds, and the kinds: {task, attempt, metadata}.
local saved_reply, save_reply = deduplicate()
local limit, new_token, pause_key, names = tonumber(take()), take(), take(), take_list()

local function comes_before(a, b)
  if a.score ~= b.score then
    return a.score < b.score
  elseif a.due ~= b.due then
    return a.due < b.due
  end
  return a.sequence < b.sequence
end

-- Remove the first `limit` jobs from several queues, as if they were one, and return their ids.
local function pop_merged(keys)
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
if not saved_reply and call('EXISTS', P .. 'record:' .. pause_key) == 0 then
  local keys = { P .. 'queue:' .. names[1] }
  for i = 2, #names do
    if call('EXISTS', P .. 'queue:' .. names[i]) == 1 then
      keys[#keys + 1] = P .. 'queue:' .. names[i]
    end
  end
  candidates = #keys == 1 and pop(keys[1], limit) or pop_merged(keys)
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
    change.kind = #kinds
    kinds[#kinds + 1] = { select(2, split(group)), attempt, metadata }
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
