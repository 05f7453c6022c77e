-- The highest ids below a bound in each index that may hold a match.
-- ARGV: state (or 0), queue, task, owner, bound, limit, budget, and the indexes to read deeply.
-- Returns {key, cut short, ids} for each. The caller merges them: Lua compares by locale.
local wanted, queue, task, owner = tonumber(take()), take(), take(), take()
local bound, limit, budget, deep = take(), tonumber(take()), tonumber(take()), {}
for _, key in ipairs(take_list()) do
  deep[key] = true
end

local keys, total = {}, 0
for state = 1, #STATES do
  if wanted == 0 or wanted == state then
    each_group(state, function(group, key, size)
      local its_queue, its_task = split(group)
      if (queue == '' or queue == ':' .. its_queue) and (task == '' or task == ':' .. its_task) then
        keys[#keys + 1], total = key, total + size
      end
    end)
  end
end
if owner ~= '' and call('ZCARD', P .. 'owner' .. owner) <= total then
  keys = { P .. 'owner' .. owner }
end

local lists = {}
for i, key in ipairs(keys) do
  local depth = deep[key] and limit or math.min(limit, math.ceil(budget / #keys))
  local ids = call('ZRANGE', key, bound, '-', 'BYLEX', 'REV', 'LIMIT', 0, depth)
  lists[i] = { key, #ids == depth and 1 or 0, ids }
end
return lists
