-- Reads a transaction from ARGV, as transaction.py builds it. Returns `check`, `apply`, and the
-- lists of names that it touches. `check` returns nil if the transaction can commit. Otherwise it
-- returns {'full'}, {'stale', name}, {'reserved', name} or {'refused', ids of endings}.
-- A name is 'j' and a job's id, or 'r' and a record's key.
local function plan_commit()
  local version, began, reserve_for = take(), tonumber(take()), tonumber(take())
  local memory_share, growth = tonumber(take()), tonumber(take())
  local contended = take_list()
  local read_ids, revisions, read_keys, versions = take_list(), take_list(), take_list(), take_list()
  local ended_ids, refused, apply_endings = plan_endings()
  local ids, headers, payloads = take_list(), take_list(), take_list()
  local keys, values, expiries = take_list(), take_list(), take_list()
  local wait_queues, counts = take_list(), take_list()
  local new_ids, new_payloads, pause_records = take_list(), take_list(), take_list()

  -- A transaction that meets conflicts again and again reserves the names that it conflicted on.
  -- Younger transactions do not write them for `reserve_for` seconds. The oldest transaction never
  -- waits, so there is no starvation and no deadlock.
  local RESERVATIONS = P .. 'turns'

  local function is_held_by_older(reservation)
    if reservation then
      local holder, holder_began, expires = unpack_struct('>c8dd', reservation)
      return holder ~= version and holder_began < began and expires > now
    end
  end

  local read_headers = {} -- so that `change_jobs` need not fetch them again

  local function find_stale()
    local stored, current = fetch_headers(read_ids)
    for i, revision in ipairs(current) do
      read_headers[read_ids[i]] = stored[i]
      if (revision or '') ~= revisions[i] then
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
    if call('EXISTS', RESERVATIONS) == 1 then
      local names = {}
      for _, id in ipairs(ids) do
        names[#names + 1] = 'j' .. id
      end
      for _, key in ipairs(keys) do
        names[#names + 1] = 'r' .. key
      end
      for i, reservation in ipairs(get_fields(RESERVATIONS, names)) do
        if is_held_by_older(reservation) then
          return names[i]
        end
      end
    end
  end

  local function reserve()
    for i, reservation in ipairs(get_fields(RESERVATIONS, contended)) do
      if not is_held_by_older(reservation) then
        call('HSET', RESERVATIONS, contended[i], pack('>c8dd', version, began, now + reserve_for))
      end
    end
    call('EXPIRE', RESERVATIONS, 10)
  end

  local function release()
    for i, reservation in ipairs(get_fields(RESERVATIONS, contended)) do
      if reservation and reservation:sub(1, VERSION_BYTES) == version then
        call('HDEL', RESERVATIONS, contended[i])
      end
    end
  end

  -- Whether `growth` more bytes would take the server over its share of maxmemory. See memory.py.
  local function exceeds_memory_share()
    local info = growth > 0 and redis.pcall('INFO', 'memory')
    if type(info) ~= 'string' then
      return false
    end
    local limit = tonumber(info:match('\nmaxmemory:(%d+)')) or 0
    local used = tonumber(info:match('\nused_memory:(%d+)')) or 0
    return limit > 0 and used + growth > memory_share * limit
  end

  -- An empty header deletes the job. An empty payload leaves the stored payload as it is.
  local function change_jobs()
    local fetched = not read_headers[ids[1]] and fetch_headers(ids)
    for i, id in ipairs(ids) do
      local old = decode(id, fetched and fetched[i] or read_headers[id])
      if headers[i] == '' then
        delete_job(old)
      else
        local job = decode(ids[i], headers[i])
        job.version, job.sequence, job.extra = version, old.sequence, old.extra
        -- A marked queue's name has the job's `min_format`, which can only be raised.
        if job.group ~= old.group and min_format(job.group) <= min_format(old.group) then
          job.group = old.group
        end
        unindex(old)
        store_job(job)
        if payloads[i] ~= '' then
          buffer_write('HSET', PAYLOADS, job.id, payloads[i]:sub(2))
        end
      end
    end
    flush()
  end

  local function check()
    for _, names in ipairs({ read_ids, ended_ids, new_ids }) do
      refuse_locked('j', names)
    end
    refuse_locked('r', read_keys)
    refuse_locked('r', keys)
    if #refused > 0 then
      return { 'refused', refused }
    end
    local reserved = find_reserved()
    local conflict = reserved or find_stale()
    if conflict then
      if reserve_for > 0 then
        contended[#contended + 1] = conflict
        reserve()
      end
      return { reserved and 'reserved' or 'stale', conflict }
    end
    if exceeds_memory_share() then
      release()
      return { 'full' }
    end
  end

  local function apply()
    release()
    apply_endings()
    if #ids > 0 then
      change_jobs()
    end
    if #new_ids > 0 or #pause_records > 0 then
      add_jobs(new_ids, new_payloads, pause_records, function(job)
        job.version = version
      end)
    end
    if #keys > 0 then
      write_records(keys, values, expiries)
    end
    flush()
    local unblocked = {}
    for i, name in ipairs(wait_queues) do
      for _, id in ipairs(pop(P .. 'gate:' .. name, tonumber(counts[i]))) do
        unblocked[#unblocked + 1] = id
      end
    end
    if #unblocked > 0 then
      make_ready(WAITING, unblocked)
    end
  end

  return check, apply, { j = { read_ids, ended_ids, new_ids }, r = { read_keys, keys } }
end
