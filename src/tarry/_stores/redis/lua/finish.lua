-- ARGV: request id, the list of ids, then token, result, keep and length of each run of ids that
-- share those. Returns the ids of the jobs that it did not finish.
local saved_reply, save_reply = deduplicate()
if saved_reply then
  return saved_reply
end

local ids = take_list()
refuse_locked('j', ids)
local statuses, changes, done, refused, missing = get_fields(STATUSES, ids), {}, {}, {}, {}
local prunable, position, count = buffer('ZADD', due_key(SUCCEEDED)), 0, 0

local function plan_change(status, holder, result, due)
  local state, attempt, needs_hooks, started, _, _, group, token, metadata =
    unpack_struct(STATUS, status)
  local change = { ids = {}, group = group }
  if state == RUNNING and token == holder and needs_hooks == 0 then
    change.status = pack_status(SUCCEEDED, attempt, needs_hooks, started, now, due, group, token,
      metadata, result)
  end
  changes[#changes + 1] = change
  return change
end

while position < #ids do
  local holder, result, due, length = take(), take(), now + take(), tonumber(take())
  local score, planned = number_text(due), {}
  for i = position + 1, position + length do
    local id, status = ids[i], statuses[i]
    if not status then
      refused[#refused + 1] = id
      missing[#missing + 1] = id
    elseif not done[id] then
      local change = planned[status] or plan_change(status, holder, result, due)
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

apply_changes(changes, RUNNING, SUCCEEDED)
drop_missing(RUNNING, missing)

local others = {}
for _, id in ipairs(refused) do
  if not done[id] then
    others[#others + 1] = id
  end
end
save_reply(others)
return others
