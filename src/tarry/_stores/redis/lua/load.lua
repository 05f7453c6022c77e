-- ARGV: lists of job ids, record keys, wait queues, the number of jobs to read from each of those,
-- and stored queue names. Then 1 to read payloads, or 0. Returns them all as of one moment, and
-- whether each queue has a job.
local ids, records = take_list(), take_list()
local wait_queues, counts, queues = take_list(), take_list(), take_list()
refuse_locked('j', ids)
refuse_locked('r', records)
for i, key in ipairs(records) do
  records[i] = call('GET', P .. 'record:' .. key)
end
local waiters = {}
for i, name in ipairs(wait_queues) do
  for _, entry in ipairs(call('ZRANGE', P .. 'gate:' .. name, 0, counts[i] - 1)) do
    local id = entry:sub(17) -- after the due time and the sequence number
    ids[#ids + 1], waiters[#waiters + 1] = id, id
  end
end
for i, name in ipairs(queues) do
  queues[i] = call('EXISTS', P .. 'queue:' .. name)
end
local headers, revisions = fetch_headers(ids)
local payloads = take() == '1' and get_fields(PAYLOADS, ids) or {}
return { number_text(now), headers, revisions, payloads, records, waiters, queues }
