-- ARGV: receipt, queue, limit, token, and the record that pauses the queue.
-- Returns ids, payloads, each job's index into the kinds, and the kinds: {task, attempt, notes}.
local earlier, sign = receipt()
local queue, limit, new_token, unless = take(), tonumber(take()), take(), take()

local candidates = earlier or {}
if not earlier and call('EXISTS', P .. 'record:' .. unless) == 0 then
  candidates = pop(P .. 'queue:' .. queue, limit)
end

local kinds = {}
local function plan(status)
  local state, attempt, watched, _, finished, prune_at, group, token, notes, result =
    unpack_struct(STATUS, status)
  local change = { ids = {}, group = group }
  if state == READY and not earlier then
    attempt = attempt + 1
    change.status = pack_status(RUNNING, attempt, watched, now, finished, prune_at, group,
      new_token, notes, result)
  end
  if change.status or (earlier and state == RUNNING and token == new_token) then
    change.kind = #kinds
    kinds[#kinds + 1] = { group:sub(#queue + 2), attempt, notes }
  end
  return change
end

local statuses, changes, seen, lost = fetch(STATUSES, candidates), {}, {}, {}
local ids, indexes, count = {}, {}, 0
for i = 1, #candidates do
  local id, status = candidates[i], statuses[i]
  if not status then
    lost[#lost + 1] = id
  elseif not seen[id] then
    seen[id] = true
    local change = changes[status] or plan(status)
    changes[status] = change
    if change.kind then
      count = count + 1
      ids[count], indexes[count], change.ids[#change.ids + 1] = id, change.kind, id
    end
  end
end

if not earlier then
  apply(changes, READY, RUNNING)
  forget(READY, lost)
  sign(ids)
end
return { ids, fetch(PAYLOADS, ids), indexes, kinds }
