-- Put before each script.

-- A marker names its epoch and the history of the primary that it was set on. A restart or a failover starts a
-- new history, and either may have lost writes.
---@param epoch string
---@return string
local function marker_of(epoch)
  return epoch .. ':' .. string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
end
