-- ARGV: receipt, queue, limit, token, and the record that pauses the queue.
-- Returns the claimed jobs as five columns.
local earlier, sign = receipt()
local queue, limit, new_token, unless = take(), tonumber(take()), take(), take()

local candidates = earlier or {}
if not earlier and call('EXISTS', P .. 'record:' .. unless) == 0 then
  candidates = pop(P .. 'queue:' .. queue, limit)
end

local ids, tasks, attempts, all_notes = {}, {}, {}, {}
local heads, writes, batch, seen, lost, count = fetch(JOBS, candidates), {}, {}, {}, {}, 0
for i = 1, #candidates do
  local id, head = candidates[i], heads[i]
  if not head then
    lost[#lost + 1] = id
  elseif not seen[id] then
    seen[id] = true
    local state, attempt, version, watched, priority, sequence, enqueued, due, _, finished,
      group, token, owner, gate, notes, result = unpack_struct(HEAD, head)
    local fresh = state == READY and not earlier
    if fresh or (earlier and state == RUNNING and token == new_token) then
      count = count + 1
      if fresh then
        attempt = attempt + 1
        writes[2 * count - 1] = id
        writes[2 * count] = pack(HEAD, RUNNING, attempt, version, watched, priority, sequence,
          enqueued, due, now, finished, #group, group, #new_token, new_token, #owner, owner,
          #gate, gate, #notes, notes, #result, result)
        local members = batch[group]
        if members then
          members[#members + 1] = id
        else
          batch[group] = { id }
        end
      end
      ids[count], attempts[count], all_notes[count] = id, attempt, notes
      tasks[count] = group:sub(#queue + 2)
    end
  end
end

if not earlier then
  call_with('HSET', JOBS, writes)
  move(batch, READY, RUNNING)
  forget(READY, lost)
  sign(ids)
end
return { ids, tasks, attempts, fetch(PAYLOADS, ids), all_notes }
