-- ARGV: id, head and payload of each job. A head comes with its delay in `enqueued`, and with
-- its set time, or NaN, in `due`.
local ids = {}
for i = 1, #ARGV / 3 do
  ids[i] = ARGV[3 * i - 2]
end

local stored, seen, version = fetch(JOBS, ids), {}, pack('>d', now)
local sequence = call('HINCRBY', META, 'sequence', exact(#ids)) - #ids
for i, id in ipairs(ids) do
  if not stored[i] and not seen[id] then
    seen[id] = true
    local job = decode(id, ARGV[3 * i - 1])
    job.due = math.max(now, job.due == job.due and job.due or now + job.enqueued)
    job.state = job.due > now and SCHEDULED or READY
    job.enqueued, job.sequence, job.version = now, sequence + i, version
    create(job, ARGV[3 * i])
  end
end
flush()
