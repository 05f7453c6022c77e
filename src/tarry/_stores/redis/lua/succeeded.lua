-- ARGV: first and last rank.
-- Returns the ids and headers of succeeded jobs, in the order of pruning.
local ids = call('ZRANGE', due_key(SUCCEEDED), take(), take())
return { ids, (fetch_headers(ids)) }
