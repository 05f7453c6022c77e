-- ARGV: a list of job ids and a list of record keys. Returns them all as of one moment.
local ids, records = take_list(), take_list()
for i, key in ipairs(records) do
  records[i] = call('GET', P .. 'record:' .. key)
end
local headers, revisions = fetch_headers(ids)
return { number_text(now), headers, revisions, get_fields(PAYLOADS, ids), records }
