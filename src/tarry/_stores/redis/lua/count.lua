-- Returns {queue, state, number of jobs} for each group and state.
local counts = {}
for state, name in ipairs(STATES) do
  each_group(state, function(group, _, size)
    counts[#counts + 1] = { (split(group)), name, size }
  end)
end
return counts
