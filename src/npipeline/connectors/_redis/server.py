"""Connects to a Redis server, translates its errors, and holds the Lua scripts that run on it.

Redis's own commands silently skip entries that were trimmed from a stream. The scripts leave a record
of each such loss in the consumer group, until a worker has reported it. They run atomically, so a trim
cannot come between their check and their read.
"""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from npipeline import ConfigurationError
from npipeline._text import without_secrets
from npipeline.connectors._errors import import_extra
from npipeline.connectors._messages import BrokerError, BrokerUnavailableError

_TIMEOUT_SECONDS = 5
# A server gives these replies while it changes its role, or cannot serve for a moment.
_TRANSIENT_REPLY = re.compile(r"\b(READONLY|MASTERDOWN|NOREPLICAS|LOADING|BUSY)\b|state changed")


GAP_PREFIX = "npipeline-trimmed:"
"""A gap is a run of entries that were trimmed before the group read them.

We record it as a consumer named `<prefix><count>:<id>:<total>`. The `count` lost entries came after
`id`, and `count` is empty if it is unknown. `total` counts all removed entries, to make the name
unique.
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
"""This claims the entries that still exist. XCLAIM alone would drop the others from the pending list."""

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
"""This reads up to `count` new entries. It returns them, the group's last id, and a gap's name or nil."""


class RedisServer:
    """Holds a checked Redis URL. Its `name` has no user or password, so that errors can show it."""

    def __init__(self, url: str) -> None:
        self.library = redis = import_extra("redis", "redis", "A Redis connector")
        try:
            options = redis.connection.parse_url(url)
            parts = urlsplit(url)
            # An unescaped / ? or # in a password puts the @ here, and makes the password look like a port.
            is_valid = "@" not in parts.path + parts.fragment + parts.query.partition("=")[0]
        except (ValueError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise ConfigurationError(
                "url must look like redis://user:password@host:6379/0, or start with rediss:// or "
                "unix://. Percent-encode any / ? # or @ in the password."
            )
        host = (
            options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        )
        self.name = f"Redis at {host}/{options.get('db', 0)}"
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        # Only with protocol 2 do all versions of redis-py return replies of the same shape.
        self._options = timeouts | options | {"protocol": 2, "decode_responses": False}

    def client(self) -> Any:
        """Return a new client, which connects at its first command and never retries one."""
        return self.library.Redis.from_pool(self.library.ConnectionPool(**self._options))

    def is_transient(self, error: BaseException) -> bool:
        errors = self.library.exceptions
        transient = (errors.ConnectionError, errors.TimeoutError, errors.ReadOnlyError)
        refusals = (errors.AuthenticationError, errors.AuthorizationError)
        if isinstance(error, transient):
            return not isinstance(error, refusals)
        reply = without_secrets(str(error))
        return isinstance(error, errors.MasterDownError) or bool(_TRANSIENT_REPLY.search(reply))

    def explain(self, place: str, error: Exception) -> BrokerError:
        """Translate an error from redis-py. It is kept as the cause, unless its text may hold a secret."""
        reply = without_secrets(str(error))
        text = reply.rstrip(". ")
        explained: BrokerError
        if self.is_transient(error):
            explained = BrokerUnavailableError(
                f"{place}: the server is not available ({text}). Check the address, and that Redis "
                "is running."
            )
        elif isinstance(error, self.library.ConnectionError):
            explained = BrokerError(
                f"{place}: the login was refused ({text}). Check the user and password in the URL."
            )
        elif "WRONGTYPE" in text:
            explained = BrokerError(f"{place}: this key holds something else. Name another stream.")
        elif text.startswith(("NOGROUP", "no such key")):
            explained = BrokerError(
                f"{place}: the stream or its group was deleted while it was being read. A new run "
                "makes the group again, and starts at the first message."
            )
        else:
            explained = BrokerError(f"{place}: the server refused a command ({text}).")
        explained.__cause__ = error if reply == str(error) else None
        return explained
