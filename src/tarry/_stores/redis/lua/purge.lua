-- ARGV: limit, how many jobs each final state may keep, and the highest `min_format` to delete.
-- Returns whether there is more to do, and the ids that are left to the caller's hooks.
local limit, at_most, format = tonumber(take()), take_list(), tonumber(take())
local remaining, for_hooks, more = limit, {}, false
local MAX_SKIPPED, PAGE = 10000, 2000

local function count_too_new(state)
  local count = 0
  each_group(state, function(group, _, size)
    count = count + (min_format(group) > format and size or 0)
  end)
  return count
end

-- Jobs that need a newer release stay in the index, so this skips them. If there are very many, it
-- saves its position and continues there in the next call.
local function purge_state(state)
  local key, position_field = due_key(state), 'purge-position:' .. STATES[state]
  local due = call('ZCOUNT', key, '-inf', number_text(now))
  local excess = call('ZCARD', key) - at_most[state - SUCCEEDED + 1]
  local too_new = (due > 0 or excess > 0) and count_too_new(state) or 0
  local position = too_new > 0 and tonumber(call('HGET', META, position_field)) or 0
  local skipped, start = 0, position
  excess = excess - too_new
  while remaining > 0 and skipped < MAX_SKIPPED and (position < due or excess > 0) do
    local count = too_new > 0 and PAGE or math.min(math.max(due - position, excess), remaining)
    local ids = call('ZRANGE', key, number_text(position), number_text(position + count - 1))
    if #ids == 0 then
      break
    end
    local jobs, missing = load_listed(state, ids)
    for _, id in ipairs(missing) do
      buffer_write('ZREM', key, id)
    end
    remaining, excess, position = remaining - #missing, excess - #missing, position + #ids
    for _, job in ipairs(jobs) do
      if min_format(job.group) > format then
        skipped = skipped + 1
      elseif remaining > 0 and (job.due <= now or excess > 0) then
        remaining, excess = remaining - 1, excess - 1
        if job.needs_hooks == 1 then
          for_hooks[#for_hooks + 1] = job.id
        else
          delete_job(job)
        end
      end
    end
  end
  if skipped >= MAX_SKIPPED or (start > 0 and remaining <= 0) then
    local resume_at = skipped >= MAX_SKIPPED and start + skipped or start
    call('HSET', META, position_field, number_text(resume_at))
    more = true
  elseif call('HEXISTS', META, position_field) == 1 then
    call('HDEL', META, position_field)
  end
end

for state = SUCCEEDED, CANCELLED do
  purge_state(state)
end
flush()
return { (delete_expired(limit) == limit or remaining <= 0 or more) and 1 or 0, for_hooks }
