-- `Store.insert_if`. conditional.py builds ARGV. Returns whether the job is stored, the time, and
-- after a refusal the records.
local id, payload, lag, max_lag = take(), take(), now - take(), tonumber(take())
local read_keys, expected = take_list(), take_list()
local keys, values, expiries, pause_records = take_list(), take_list(), take_list(), take_list()
refuse_locked('j', { id })
refuse_locked('r', read_keys)

if call('HEXISTS', STATUSES, id) == 0 then
  local holds, found = 0 <= lag and lag <= max_lag, {}
  for i, key in ipairs(read_keys) do
    local stored = call('GET', RECORD .. key)
    found[i] = stored and stored:sub(RECORD_HEADER_BYTES + 1)
    -- A reserved key belongs to a transaction that has lost too often. See plan_commit.lua.
    holds = holds and (stored and ':' .. found[i] or '') == expected[i]
      and call('HEXISTS', P .. 'turns', 'r' .. key) == 0
  end
  if not holds then
    return { 0, number_text(now), found }
  end
  add_jobs({ id }, { payload }, pause_records, function(job)
    job.enqueued, job.due = now, now
  end)
  write_records(keys, values, expiries)
  flush()
end
return { 1, number_text(now) }
