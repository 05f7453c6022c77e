-- Applies a transaction's writes if nothing that it read has changed. transaction.py builds ARGV.
-- Returns {'done'}, {'full'}, or {'stale' or 'early', name}, where a name is 'j' and a job's id
-- or 'r' and a record's key.
local earlier, sign = receipt()
if earlier then
  return earlier
end

local version, since, patience, share = take(), tonumber(take()), tonumber(take()), take()
local contested = take_list()
local read_ids, stamps, read_keys, versions = take_list(), take_list(), take_list(), take_list()
local ids, heads, payloads = take_list(), take_list(), take_list()
local keys, values, deadlines = take_list(), take_list(), take_list()
local gates, counts = take_list(), take_list()

-- A transaction that keeps losing reserves what it lost on, for `patience` seconds, and younger
-- ones leave that alone meanwhile. The oldest never waits, so none starves and none deadlocks.
local TURNS = P .. 'turns'

local function held_by_elder(turn)
  if turn then
    local holder, began, lapses = unpack_struct('>c8dd', turn)
    return holder ~= version and began < since and lapses > now
  end
end

local function find_stale()
  local _, current = fetch_heads(read_ids)
  for i, stamp in ipairs(current) do
    if (stamp or '') ~= stamps[i] then
      return 'j' .. read_ids[i]
    end
  end
  for i, key in ipairs(read_keys) do
    if call('GETRANGE', RECORD .. key, 0, VERSION_BYTES - 1) ~= versions[i] then
      return 'r' .. key
    end
  end
end

local function find_reserved()
  if call('EXISTS', TURNS) == 1 then
    local names = {}
    for _, id in ipairs(ids) do
      names[#names + 1] = 'j' .. id
    end
    for _, key in ipairs(keys) do
      names[#names + 1] = 'r' .. key
    end
    for i, turn in ipairs(fetch(TURNS, names)) do
      if held_by_elder(turn) then
        return names[i]
      end
    end
  end
end

local function reserve()
  for i, turn in ipairs(fetch(TURNS, contested)) do
    if not held_by_elder(turn) then
      call('HSET', TURNS, contested[i], pack('>c8dd', version, since, now + patience))
    end
  end
  call('EXPIRE', TURNS, 10)
end

local function release()
  for i, turn in ipairs(fetch(TURNS, contested)) do
    if turn and turn:sub(1, VERSION_BYTES) == version then
      call('HDEL', TURNS, contested[i])
    end
  end
end

-- Expiring records stop short of the memory limit, so that they never crowd jobs out. Leases
-- have to work on a full server too, unless making room for them would evict jobs.
local function lacks_room()
  local growth = 0
  for i, key in ipairs(share ~= '' and keys or {}) do
    if deadlines[i] ~= '' then
      local size = call('STRLEN', RECORD .. key)
      if size == 0 or share == 'cache' then
        growth = growth + math.max(0, #values[i] - size)
      end
    end
  end
  local info = growth > 0 and redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then
    return false
  end
  local limit = tonumber(info:match('\nmaxmemory:(%d+)')) or 0
  local used = growth + (tonumber(info:match('\nused_memory:(%d+)')) or 0)
  if share == 'cache' then
    return limit > 0 and used > 0.75 * limit
  end
  return limit > 0 and used > 0.9 * limit and info:find('maxmemory_policy:allkeys', 1, true)
end

-- An empty head removes the job, and an empty payload leaves the stored one.
local function write_jobs()
  local sequence = call('HINCRBY', META, 'sequence', exact(#ids)) - #ids
  for i, stored in ipairs((fetch_heads(ids))) do
    local old = stored and decode(ids[i], stored)
    local job = heads[i] ~= '' and decode(ids[i], heads[i])
    if job then
      job.version, job.sequence = version, old and old.sequence or sequence + i
    end
    if old and job and payloads[i] == '' then
      leave(old)
      enter(job)
    else
      if old then
        destroy(old)
      end
      if job then
        create(job, payloads[i]:sub(2))
      end
    end
  end
end

-- An empty value deletes the record.
local function write_records()
  -- Sweeping here keeps the indexes small where only a cache uses the store and nothing purges.
  sweep(#keys + 8)
  for i, key in ipairs(keys) do
    if values[i] == '' then
      call('DEL', RECORD .. key)
      later('ZREM', RECORDS, key)
      later('ZREM', EXPIRING, key)
    elseif deadlines[i] == '' then
      call('SET', RECORD .. key, values[i])
      later('ZADD', RECORDS, '0', key)
      later('ZREM', EXPIRING, key)
    else
      call('SET', RECORD .. key, values[i], 'PXAT', deadlines[i])
      later('ZADD', RECORDS, '0', key)
      later('ZADD', EXPIRING, exact(unpack_struct('>d', values[i], VERSION_BYTES + 1)), key)
    end
  end
end

local function run()
  local reserved = find_reserved()
  local obstacle = reserved or find_stale()
  if obstacle then
    if patience > 0 then
      contested[#contested + 1] = obstacle
      reserve()
    end
    return { reserved and 'early' or 'stale', obstacle }
  end
  release()
  if lacks_room() then
    return { 'full' }
  end
  if #ids > 0 then
    write_jobs()
  end
  if #keys > 0 then
    write_records()
  end
  flush()
  for i, gate in ipairs(gates) do
    make_ready(WAITING, pop(P .. 'gate:' .. gate, tonumber(counts[i])))
  end
  return { 'done' }
end

local outcome = run()
sign(outcome)
return outcome
