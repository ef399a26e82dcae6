-- Moves the marker KEYS[1] to the epoch ARGV[1]: in any case, or only from the epoch ARGV[2].
if ARGV[2] and redis.call('GET', KEYS[1]) ~= marker_of(ARGV[2]) then
  return redis.error_reply('the state changed hands during the rebuild')
end
return redis.call('SET', KEYS[1], marker_of(ARGV[1]))
