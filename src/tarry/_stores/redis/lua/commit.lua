-- Applies a transaction's writes if nothing that it read has changed. Returns {'done'}, or what
-- `check` in plan_commit.lua returned.
-- A transaction that spans partitions gives its id and the time of its reads. This is then its
-- last partition, and this script decides for all of them. See prepare.lua.
local saved_reply, save_reply = deduplicate()
if saved_reply then
  return saved_reply
end

local DAY = 86400
local id, read_at = take(), tonumber(take())
local check, apply = plan_commit()
local outcome = P .. 'outcome:' .. id
-- The outcome of an abort is kept for a day.
local is_aborted = id ~= '' and (now - read_at > DAY / 2 or call('EXISTS', outcome) == 1)
local reply = is_aborted and { 'stale', '' } or check()
if not reply then
  apply()
  reply = { 'done' }
  if id ~= '' then
    call('SET', outcome, 'commit', 'EX', 30 * DAY)
  end
end
save_reply(reply)
return reply
