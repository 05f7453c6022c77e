-- ARGV: a new version and the list of ids. Then, for each id: the token, the digest of the expected
-- metadata, the length to keep, the new tail, and a list of record keys and records in turn.
-- Returns the ids of the jobs that it changed. A repeat finds other metadata, so it does no harm.
local version, ids = take(), take_list()
refuse_locked('j', ids)
local headers, changed = fetch_headers(ids), {}

-- A transaction that has reserved a job would never commit beside a stream of checkpoints.
local has_reservations = call('EXISTS', P .. 'turns') == 1
local function is_reserved(id)
  local reservation = has_reservations and call('HGET', P .. 'turns', 'j' .. id)
  return reservation and select(3, unpack_struct('>c8dd', reservation)) > now
end

for i, id in ipairs(ids) do
  local token, digest, kept, tail, records = take(), take(), tonumber(take()), take(), take_list()
  local job = headers[i] and decode(id, headers[i])
  if job and job.state == RUNNING and job.token == token
    and redis.sha1hex(job.metadata) == digest and not is_reserved(id) then
    job.metadata, job.needs_hooks, job.version = job.metadata:sub(1, kept) .. tail, 1, version
    buffer_write('HSET', STATUSES, id, status_of(job))
    buffer_write('HSET', DETAILS, id, pack_detail(job))
    for r = 1, #records, 2 do
      call('SET', RECORD .. records[r], records[r + 1])
      buffer_write('ZADD', RECORDS, '0', records[r])
      buffer_write('ZREM', EXPIRING, records[r])
    end
    changed[#changed + 1] = id
  end
end
flush()
return changed
