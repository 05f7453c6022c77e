-- ARGV: receipt, the list of ids, then token, result, keep and length of each run of ids that
-- share those. Returns the ids that were left alone.
local earlier, sign = receipt()
if earlier then
  return earlier
end

local ids = take_list()
local statuses, changes, done, refused, lost = fetch(STATUSES, ids), {}, {}, {}, {}
local prunable, position, count = gathered('ZADD', due_key(SUCCEEDED)), 0, 0

local function plan(status, holder, result, due)
  local state, attempt, watched, started, _, _, group, token, notes = unpack_struct(STATUS, status)
  local change = { ids = {}, group = group }
  if state == RUNNING and token == holder and watched == 0 then
    change.status =
      pack_status(SUCCEEDED, attempt, watched, started, now, due, group, token, notes, result)
  end
  changes[#changes + 1] = change
  return change
end

while position < #ids do
  local holder, result, due, length = take(), take(), now + take(), tonumber(take())
  local score, planned = exact(due), {}
  for i = position + 1, position + length do
    local id, status = ids[i], statuses[i]
    if not status then
      refused[#refused + 1] = id
      lost[#lost + 1] = id
    elseif not done[id] then
      local change = planned[status] or plan(status, holder, result, due)
      planned[status] = change
      if change.status then
        done[id], change.ids[#change.ids + 1], count = true, id, count + 2
        prunable[count - 1] = score
        prunable[count] = id
      else
        refused[#refused + 1] = id
      end
    end
  end
  position = position + length
end

apply(changes, RUNNING, SUCCEEDED)
forget(RUNNING, lost)

local others = {}
for _, id in ipairs(refused) do
  if not done[id] then
    others[#others + 1] = id
  end
end
sign(others)
return others
