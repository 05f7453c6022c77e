-- ARGV: the owner that was searched for, and a list of ids that indexes gave. Returns their heads.
local owner, ids, lost = take(), take_list(), {}
local heads = fetch_heads(ids)
for i, head in ipairs(heads) do
  if not head then
    lost[#lost + 1] = ids[i]
  end
end
for state = 1, #STATES do
  forget(state, lost)
end
if owner ~= '' then
  call_with('ZREM', P .. 'owner' .. owner, lost)
end
return heads
