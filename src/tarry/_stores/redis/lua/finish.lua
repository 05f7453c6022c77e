-- ARGV: receipt, the list of ids, then token, result, keep and length of each run of ids that
-- share those. Returns the ids that were left alone.
local earlier, sign = receipt()
if earlier then
  return earlier
end

local ids = take_list()
local heads, writes, prunable, batch, refused, lost = fetch(JOBS, ids), {}, {}, {}, {}, {}
local done, position, count = {}, 0, 0
while position < #ids do
  local holder, result, due, length = take(), take(), now + take(), tonumber(take())
  local score = exact(due)
  for i = position + 1, position + length do
    local id, head = ids[i], heads[i]
    if not head then
      refused[#refused + 1] = id
      lost[#lost + 1] = id
    elseif not done[id] then
      local state, attempt, version, watched, priority, sequence, enqueued, _, started, _,
        group, token, owner, gate, notes = unpack_struct(HEAD, head)
      if state == RUNNING and token == holder and watched == 0 then
        done[id], count = true, count + 2
        writes[count - 1] = id
        writes[count] = pack(HEAD, SUCCEEDED, attempt, version, watched, priority, sequence,
          enqueued, due, started, now, #group, group, #token, token, #owner, owner, #gate, gate,
          #notes, notes, #result, result)
        prunable[count - 1] = score
        prunable[count] = id
        local members = batch[group]
        if members then
          members[#members + 1] = id
        else
          batch[group] = { id }
        end
      else
        refused[#refused + 1] = id
      end
    end
  end
  position = position + length
end

call_with('HSET', JOBS, writes)
call_with('ZADD', due_key(SUCCEEDED), prunable)
move(batch, RUNNING, SUCCEEDED)
forget(RUNNING, lost)

local others = {}
for _, id in ipairs(refused) do
  if not done[id] then
    others[#others + 1] = id
  end
end
sign(others)
return others
