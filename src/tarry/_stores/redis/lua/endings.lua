-- Marks running jobs as succeeded inside a transaction. See `Ending` in the contract.
-- Takes a list of ids and a list of their expected metadata from ARGV. Then it takes the token,
-- result, keep, new metadata (empty to keep the old) and length of each run that shares those.
-- Returns the ids, those that cannot be marked, and a function that marks the others.
local function plan_endings()
  local ids, expected = take_list(), take_list()
  local statuses, changes, refused, prunable = get_fields(STATUSES, ids), {}, {}, {}
  local position = 0
  while position < #ids do
    local holder, result, due, new_metadata = take(), take(), now + take(), take()
    local length, score, planned = tonumber(take()), number_text(due), {}
    for i = position + 1, position + length do
      local status = statuses[i]
      local change = status and planned[status]
      if status and not change then
        local state, attempt, needs_hooks, started, _, _, group, token, metadata =
          unpack_struct(STATUS, status)
        change = { ids = {}, group = group, metadata = metadata }
        if state == RUNNING and token == holder then
          change.status = pack_status(SUCCEEDED, attempt, needs_hooks, started, now, due, group,
            token, new_metadata == '' and metadata or new_metadata:sub(2), result)
        end
        planned[status], changes[#changes + 1] = change, change
      end
      if change and change.status and change.metadata == expected[i] then
        change.ids[#change.ids + 1] = ids[i]
        prunable[#prunable + 1] = score
        prunable[#prunable + 1] = ids[i]
      else
        refused[#refused + 1] = ids[i]
      end
    end
    position = position + length
  end
  return ids, refused, function()
    if #ids > 0 then
      call_with('ZADD', due_key(SUCCEEDED), prunable)
      apply_changes(changes, RUNNING, SUCCEEDED)
    end
  end
end
