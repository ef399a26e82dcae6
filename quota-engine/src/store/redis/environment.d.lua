---@meta
-- What Redis gives its scripts, and what common.lua puts before them. Only the type checker reads this.

---@type string[]
KEYS = {}
---@type string[]
ARGV = {}

---@type { call: (fun(command: string, ...: string|number): any), error_reply: (fun(message: string): table) }
redis = redis
---@type { pack: (fun(...: any): string), unpack: (fun(bytes: string): number, string[]) }
cmsgpack = cmsgpack
---@type fun(epoch: string): string
marker_of = marker_of
