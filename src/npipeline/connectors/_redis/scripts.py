"""The two steps that must not be interrupted by a trim, as Lua scripts.

Redis's own commands pass over trimmed entries without a word. These leave a record of each loss in
the group, where it stays until a worker has reported it.
"""

from __future__ import annotations

GAP_PREFIX = "npipeline-trimmed:"
"""A consumer named `<prefix><count>:<id>:<total>` records entries that the group never read.

They came after `id`. The count is empty if it is not known. The total of all entries that have been
removed makes the name unique.
"""

CLAIM = """
local stream, group, consumer, min_idle = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local options, claimed, deleted = cjson.decode(ARGV[4]), {}, {}
for i = 5, #ARGV do
  if #redis.call('XRANGE', stream, ARGV[i], ARGV[i]) == 0 then
    table.insert(deleted, ARGV[i])
  else
    local reply = redis.call('XCLAIM', stream, group, consumer, min_idle, ARGV[i], unpack(options))
    claimed[#claimed + 1] = reply[1]
  end
end
return {claimed, deleted}
"""
"""Claim the entries that still exist. XCLAIM would drop the others from the pending list."""

READ = """
local stream, group, consumer, count = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local function as_map(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end
local info, place = as_map(redis.call('XINFO', 'STREAM', stream)), nil
for _, each in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  if as_map(each)['name'] == group then place = as_map(each) end
end
if not place then return redis.error_reply('NOGROUP') end

-- The group's counter of entries read is false where Redis does not know it.
local last, read, gap = place['last-delivered-id'], place['entries-read'], false
local removed = info['entries-added'] - info['length']
if #redis.call('XRANGE', stream, '-', last, 'COUNT', 1) == 0 then
  if removed > (read or 0) and last ~= info['last-generated-id'] then
    gap = ARGV[4] .. (read and string.format('%d', removed - read) or '') .. ':' .. last
    gap = gap .. ':' .. string.format('%d', removed)
  end
  read = removed
end

local entries = {}
if count > 0 then
  local reply = redis.call(
    'XREADGROUP', 'GROUP', group, consumer, 'COUNT', count, 'STREAMS', stream, '>')
  entries = reply and reply[1][2] or {}
end
if #entries > 0 then last = entries[#entries][1] end
read = #entries < count and info['entries-added'] or (read and read + #entries)

-- Redis 7.0 neither counts trimmed entries as read, nor sends this counter to its replicas.
if read and (#entries > 0 or read ~= place['entries-read']) then
  redis.call('XGROUP', 'SETID', stream, group, last, 'ENTRIESREAD', string.format('%d', read))
end
if gap then redis.call('XGROUP', 'CREATECONSUMER', stream, group, gap) end
return {entries, last, gap}
"""
"""Read up to `count` new entries. Return them, the group's last id, and a gap before them or nil."""
