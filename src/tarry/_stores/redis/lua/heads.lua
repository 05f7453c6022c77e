-- ARGV: a list of wait queues to check for locks, and the most entries to return for one key.
-- Then, for each line: a list of keys below the prefix, and how many jobs of each to look at.
-- Returns {the line's number, scores and entries in turn, jobs, step} for each key with jobs.
-- Of more jobs than it may return, it returns every `step`th.
refuse_locked('w', take_list())
local most, found, line = tonumber(take()), {}, 0
while taken < #ARGV do
  local keys, count = take_list(), tonumber(take())
  for _, name in ipairs(keys) do
    local key = P .. name
    local size = math.min(call('ZCARD', key), count)
    if size > most then
      local flat, step = {}, math.ceil(size / most)
      for rank = 0, size - 1, step do
        local pair = call('ZRANGE', key, rank, rank, 'WITHSCORES')
        flat[#flat + 1], flat[#flat + 2] = pair[1], pair[2]
      end
      found[#found + 1] = { line, flat, size, step }
    elseif size > 0 then
      found[#found + 1] = { line, call('ZRANGE', key, 0, size - 1, 'WITHSCORES'), size, 1 }
    end
  end
  line = line + 1
end
return found
