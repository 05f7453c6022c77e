-- Every script starts with this file. KEYS[1] is the namespace's prefix. The keys under it are:
--
--   meta                   hash    "format"; "sequence", which numbers jobs; see also purge.lua
--   statuses, details,     hashes  the three parts of each job, by id; see jobs.lua
--   payloads
--   ids:<state>:<group>    zset    ids in byte order, to find and count; a group is queue NUL task
--   groups:<state>         set     the groups that may have jobs in that state
--   owner:<owner>          zset    ids in byte order
--   queue:<queue>          zset    ready jobs in the order of claiming; see `queue_entry`
--   queues                 set     the queues that may have ready jobs
--   gate:<name>            zset    a wait queue: blocked jobs, in the same order
--   due:<state>            zset    scheduled or final ids, scored by `due`
--   record:<key>           string  version, expiry and value; the server expires it
--   records, expiring      zsets   record keys in byte order, and scored by expiry
--   receipts               hash    the last reply to each sender; see `deduplicate`
--   turns                  hash    reservations of contended keys; see plan_commit.lua
--   locks, prepared,       only in a partition, for transactions that span several; see
--   intents, outcome:<id>  prepare.lua
--
-- Earlier releases read and write the same keys, so their names and encodings must not change.
--
-- The prefix itself is never a key. While a cluster moves the slot, it therefore redirects every
-- script, and no script sees half of the data.
local P, call, pack, unpack_struct = KEYS[1], redis.call, struct.pack, struct.unpack
local ARGV = ARGV -- resolve.lua replaces it
local META = P .. 'meta'
local STATUSES, DETAILS, PAYLOADS = P .. 'statuses', P .. 'details', P .. 'payloads'

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- Lua prints only 14 digits, and Redis cuts returned numbers to integers. A time needs more.
local function number_text(number)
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

local function get_fields(hash, fields)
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

-- Only a partition has locks. The prefix of a whole namespace ends with its hash tag.
local LOCKS = P .. 'locks'
local has_locks = P:sub(-2) ~= '}:' and call('EXISTS', LOCKS) == 1

-- End the script with an error if a prepared transaction holds one of these. Call it before any
-- write. `kind` is 'j' for jobs, 'r' for records and 'w' for wait queues.
local function refuse_locked(kind, names)
  if has_locks then
    local fields = {}
    for i, name in ipairs(names) do
      fields[i] = kind .. name
    end
    for _, lock in ipairs(get_fields(LOCKS, fields)) do
      if lock then
        error({ err = 'LOCKED ' .. lock .. ' ' .. number_text(now) .. ' ' })
      end
    end
  end
end

-- Returns each job's header and revision. Both are false for a job that is not stored.
-- A header is the status followed by the details. A revision changes with every write: it is the
-- state, attempt, sequence number and version.
local function fetch_headers(ids)
  local headers, details, revisions = get_fields(STATUSES, ids), get_fields(DETAILS, ids), {}
  for i, status in ipairs(headers) do
    local detail = status and details[i]
    headers[i] = detail and status .. detail
    revisions[i] = detail and status:sub(1, 5) .. detail:sub(1, 16)
  end
  return headers, revisions
end

-- Stops a request from being applied twice. Each sender numbers its requests, and the server keeps
-- the reply to the latest one. Returns that reply for a request that was seen or is out of date.
-- For a new request, returns nil and a function that saves its reply.
local function deduplicate()
  local key, sender, number, keep = P .. 'receipts', take(), tonumber(take()), tonumber(take())
  local stored = call('HGET', key, sender)
  if stored then
    local last, _, rest = unpack_struct('>dd', stored)
    if number <= last then
      return cmsgpack.unpack(stored:sub(rest))
    end
  else
    -- Each new sender deletes a few expired ones, so the hash stays small.
    local sample = call('HRANDFIELD', key, 4, 'WITHVALUES')
    for i = 1, #sample, 2 do
      if unpack_struct('>d', sample[i + 1], 9) < now then
        call('HDEL', key, sample[i])
      end
    end
  end
  return nil, function(reply)
    call('HSET', key, sender, pack('>dd', number, now + keep) .. cmsgpack.pack(reply))
  end
end
