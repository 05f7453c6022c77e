-- Runs a script for several partitions of one node, so that requests do not grow with partitions.
-- ARGV: the number of prefixes, the prefixes, and the script's own arguments.
-- Returns {reply} for each, or false where the script must be sent to that partition itself: if it
-- needs to write, or if the slot is moving or has moved.
local count, arguments, replies = tonumber(ARGV[1]), {}, {}
for i = count + 2, #ARGV do
  arguments[#arguments + 1] = ARGV[i]
end
for i = 1, count do
  local prefix = ARGV[i + 1]
  local worked, reply = pcall(function()
    redis.call('EXISTS', prefix) -- it is never a key, so this fails while the slot moves
    return run({ prefix }, arguments)
  end)
  replies[i] = worked and { reply }
end
return replies
