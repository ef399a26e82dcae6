-- Compares and swaps opaque states, and journals the groups that swapped. No limit is worked out here.
--
-- KEYS: marker, this writer's record, its journal, the set of writers, the turns, then each group's states.
-- ARGV: epoch, writer, sequence, 1 to claim a turn, then for each group its size and its entries, and for each
--       of its states the expected bytes, the new bytes and a lifetime: milliseconds, keep, drop or forever.
local marker, record, journal, writers, turns = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local epoch, writer, sequence, claims_turn = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local FIRST_STATE, TURN_MS, RECORD_MS = 6, 250, 86400000

---@type (string|false)[]
local last = redis.call('HMGET', record, 'sequence', 'applied')
if last[1] == sequence and last[2] == 'wrong epoch' then
  return { 'wrong epoch', '', {} }
elseif last[1] == sequence then
  return { 'repeat', last[2], {} }
elseif last[1] and tonumber(last[1]) > tonumber(sequence) then
  return redis.error_reply('a later exchange has overtaken this one')
end
-- Scripts are not rolled back, so the first write is harmless alone. It fails on a replica or a full Redis.
redis.call('HSET', record, 'sequence', sequence, 'applied', 'wrong epoch')
redis.call('PEXPIRE', record, RECORD_MS)
if redis.call('GET', marker) ~= marker_of(epoch) then
  return { 'wrong epoch', '', {} }
end

---@return number
local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

---@type table<string, boolean>
local in_other_turn = {}
local claimed = redis.call('HGETALL', turns)
for index = 1, #claimed, 2 do
  local ends_at, keys = cmsgpack.unpack(claimed[index + 1])
  if claimed[index] == writer or ends_at <= now_ms() then
    redis.call('HDEL', turns, claimed[index])
  else
    for _, key in ipairs(keys) do
      in_other_turn[key] = true
    end
  end
end

-- By position in KEYS. Lua passes only so many arguments at once.
---@type table<integer, string>
local current = {}
for first = FIRST_STATE, #KEYS, 1000 do
  for offset, state in ipairs(redis.call('MGET', unpack(KEYS, first, math.min(first + 999, #KEYS)))) do
    current[first + offset - 1] = state or ''
  end
end

---@type string[], string[], (integer|string)[], string[]
local applied, entries, found, my_turn = {}, {}, {}, {}
local first, at = FIRST_STATE, 5
while at <= #ARGV do
  local size = tonumber(ARGV[at]) --[[@as integer]]
  local same, free = true, true
  for offset = 0, size - 1 do
    free = free and not in_other_turn[KEYS[first + offset]]
    if current[first + offset] ~= ARGV[at + 2 + offset * 3] then
      same = false
      found[#found + 1] = first + offset - FIRST_STATE
      found[#found + 1] = current[first + offset]
    end
  end
  applied[#applied + 1] = same and free and '1' or '0'
  if same and free then
    entries[#entries + 1] = ARGV[at + 1]
    for offset = 0, size - 1 do
      local key, state, lifetime = KEYS[first + offset], ARGV[at + 3 + offset * 3], ARGV[at + 4 + offset * 3]
      if lifetime == 'drop' then
        redis.call('DEL', key)
      elseif lifetime == 'forever' then
        redis.call('SET', key, state)
      elseif lifetime ~= 'keep' then
        redis.call('SET', key, state, 'PX', lifetime)
      end
    end
  elseif free and claims_turn then
    for offset = 0, size - 1 do
      my_turn[#my_turn + 1] = KEYS[first + offset]
    end
  end
  first, at = first + size, at + 2 + size * 3
end

local outcome, page = table.concat(applied), table.concat(entries)
redis.call('HSET', record, 'applied', outcome)
if page ~= '' then
  redis.call('XADD', journal, sequence .. '-0', 'entries', page)
  redis.call('SADD', writers, writer)
end
if #my_turn > 0 then
  redis.call('HSET', turns, writer, cmsgpack.pack(now_ms() + TURN_MS, my_turn))
  redis.call('PEXPIRE', turns, TURN_MS)
end
return { 'done', outcome, found }
