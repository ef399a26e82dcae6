-- What Redis gives its scripts, and what common.lua puts before them.
std = 'lua51'
read_globals = { 'redis', 'cmsgpack', 'KEYS', 'ARGV', 'marker_of' }
files['quota-engine/src/store/redis/common.lua'] = { ignore = { '211/marker_of' } }
