-- Comes before every script. KEYS[1] is the namespace's prefix, which every key starts with:
--
--   meta                   hash    "format", and "sequence", which numbers jobs as they are added
--   statuses, details,     hashes  a job's three parts, by id; see jobs.lua
--   payloads
--   ids:<state>:<group>    zset    ids in byte order, to find and count; a group is queue NUL task
--   groups:<state>         set     the groups that may have jobs in that state
--   owner:<owner>          zset    ids in byte order
--   queue:<queue>          zset    the line of ready jobs; see `place`
--   queues                 set     the queues that may have ready jobs
--   gate:<gate>            zset    a line of waiting jobs
--   due:<state>            zset    scheduled or final ids, scored by `due`
--   record:<key>           string  version, expiry and value; expires by itself
--   records, expiring      zsets   record keys in byte order, and scored by expiry
--   receipts, turns        hashes  see `receipt` below, and commit.lua
--
-- No key is named by the bare prefix. A cluster that is moving the slot therefore redirects every
-- script until the move is over, and none sees half of the data.
local P, call, pack, unpack_struct = KEYS[1], redis.call, struct.pack, struct.unpack
local META = P .. 'meta'
local STATUSES, DETAILS, PAYLOADS = P .. 'statuses', P .. 'details', P .. 'payloads'

local format = tonumber(call('HGET', META, 'format')) or 0
if format > FORMAT then
  return redis.error_reply('NEWERFORMAT ' .. format)
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- Lua prints 14 digits and Redis cuts returned numbers to integers; both would spoil a time.
local function exact(number)
  return string.format('%.17g', number)
end

local taken = 0
local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function take_list()
  local list, count = {}, tonumber(take())
  for i = 1, count do
    list[i] = ARGV[taken + i]
  end
  taken = taken + count
  return list
end

-- `unpack` fails at 8,000 values. The size is even, so that pairs stay together.
local CHUNK = 4000

local function call_with(command, key, values)
  for first = 1, #values, CHUNK do
    call(command, key, unpack(values, first, math.min(first + CHUNK - 1, #values)))
  end
end

local function fetch(hash, fields)
  local values = {}
  for first = 1, #fields, CHUNK do
    local part = call('HMGET', hash, unpack(fields, first, math.min(first + CHUNK - 1, #fields)))
    if first == 1 then
      values = part
    else
      for i = 1, #part do
        values[first + i - 1] = part[i]
      end
    end
  end
  return values
end

-- Each job's status and details joined into its head, and a stamp that every write changes:
-- state, attempt, sequence number and version. Both are false for a job that is not stored.
local function fetch_heads(ids)
  local heads, details, stamps = fetch(STATUSES, ids), fetch(DETAILS, ids), {}
  for i, status in ipairs(heads) do
    local detail = status and details[i]
    heads[i] = detail and status .. detail
    stamps[i] = detail and status:sub(1, 5) .. detail:sub(1, 16)
  end
  return heads, stamps
end

-- Each pooled connection numbers its requests, and the store keeps the outcome of the latest.
-- A request that is sent again, or that arrives after its successor, gets that and does nothing.
local function receipt()
  local key, sender, number, keep = P .. 'receipts', take(), tonumber(take()), tonumber(take())
  local stored = call('HGET', key, sender)
  if stored then
    local last, _, rest = unpack_struct('>dd', stored)
    if number <= last then
      return cmsgpack.unpack(stored:sub(rest))
    end
  else
    local sample = call('HRANDFIELD', key, 4, 'WITHVALUES')
    for i = 1, #sample, 2 do
      if unpack_struct('>d', sample[i + 1], 9) < now then
        call('HDEL', key, sample[i])
      end
    end
  end
  return nil, function(outcome)
    call('HSET', key, sender, pack('>dd', number, now + keep) .. cmsgpack.pack(outcome))
  end
end
