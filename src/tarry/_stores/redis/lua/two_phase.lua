-- What prepare.lua and resolve.lua share.
local function each_name(touched, visit)
  for kind, lists in pairs(touched) do
    for _, names in ipairs(lists) do
      for _, name in ipairs(names) do
        visit(kind .. name)
      end
    end
  end
end

-- Visit those of these jobs that a claim, a poll or a purge could take.
local function each_ordered_job(ids, visit)
  for i, header in ipairs((fetch_headers(ids))) do
    local state = header and header:byte()
    if state and state ~= WAITING and state ~= RUNNING then
      local job = decode(ids[i], header)
      visit(job, order_key(job))
    end
  end
end
