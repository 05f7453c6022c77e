-- ARGV: the lists of ids, payloads and pause records, then the runs that `add_jobs` reads.
-- Each header has the delay in `enqueued`, and the time that the caller set, or NaN, in `due`.
local ids, payloads, pause_records = take_list(), take_list(), take_list()
refuse_locked('j', ids)
add_jobs(ids, payloads, pause_records, function(job)
  job.due = math.max(now, job.due == job.due and job.due or now + job.enqueued)
  job.enqueued, job.state = now, job.due <= now and READY or SCHEDULED
end)
flush()
