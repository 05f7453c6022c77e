-- The highest ids below a bound in each index that may hold a match.
-- ARGV: state (or 0), queue, a marked name of that queue, task, owner, bound, limit, budget, and
-- the indexes to read up to the whole limit.
-- Returns {key, has more, ids} for each index. The caller merges them, because Lua compares texts
-- by locale.
local wanted, queue, marked, task, owner = tonumber(take()), take(), take(), take(), take()
local bound, limit, budget, deep = take(), tonumber(take()), tonumber(take()), {}
for _, key in ipairs(take_list()) do
  deep[key] = true
end

-- The marked names of one queue differ only in the format, which is in their first four bytes.
local function is_wanted_queue(name)
  return queue == '' or queue == ':' .. name
    or (min_format(name) > 1 and name:sub(5) == marked:sub(5))
end

local keys, total = {}, 0
for state = 1, #STATES do
  if wanted == 0 or wanted == state then
    each_group(state, function(group, key, size)
      local its_queue, its_task = split(group)
      if is_wanted_queue(its_queue) and (task == '' or task == ':' .. its_task) then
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
