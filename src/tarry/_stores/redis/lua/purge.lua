-- ARGV: limit, and how many jobs a final state may keep. Returns {more, watched ids}.
local limit, at_most = tonumber(take()), tonumber(take())
local room, watched = limit, {}
for state = SUCCEEDED, CANCELLED do
  local key = due_key(state)
  local prunable = math.max(call('ZCOUNT', key, '-inf', exact(now)), call('ZCARD', key) - at_most)
  local count = math.min(prunable, room)
  if count > 0 then
    room = room - count
    local jobs, lost = listed(state, call('ZRANGE', key, 0, exact(count - 1)))
    call_with('ZREM', key, lost)
    for _, job in ipairs(jobs) do
      if job.watched == 1 then
        watched[#watched + 1] = job.id
      else
        destroy(job)
      end
    end
  end
end
flush()
return { (sweep(limit) == limit or room == 0) and 1 or 0, watched }
