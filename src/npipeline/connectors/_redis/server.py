"""A Redis server's address, and its errors in our words. No message holds a part of the login."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from npipeline import ConfigurationError
from npipeline.connectors._errors import import_extra
from npipeline.connectors._messages import BrokerError, BrokerUnavailableError

_TIMEOUT_SECONDS = 5
# The replies of a server that is changing its role, or cannot serve for a moment.
_PASSING_REPLY = re.compile(r"\b(READONLY|MASTERDOWN|NOREPLICAS|LOADING|BUSY)\b|state changed")


class Server:
    def __init__(self, url: str) -> None:
        self.library = redis = import_extra("redis", "redis", "A Redis connector")
        try:
            options = redis.connection.parse_url(url)
            parts = urlsplit(url)
            # What a password with a bare / ? or # leaves behind. Its start is then taken as the port.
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
        # Replies have one shape only in protocol 2, whichever version of redis-py parses them.
        self._options = timeouts | options | {"protocol": 2, "decode_responses": False}

    def client(self) -> Any:
        """It connects at its first command, and repeats none by itself."""
        return self.library.Redis.from_pool(self.library.ConnectionPool(**self._options))

    def is_passing(self, error: BaseException) -> bool:
        errors = self.library.exceptions
        passing = (errors.ConnectionError, errors.TimeoutError, errors.ReadOnlyError)
        refusals = (errors.AuthenticationError, errors.AuthorizationError)
        if isinstance(error, passing):
            return not isinstance(error, refusals)
        return isinstance(error, errors.MasterDownError) or bool(
            _PASSING_REPLY.search(_said(error))
        )

    def explain(self, place: str, error: Exception) -> BrokerError:
        """Translate an error of redis-py's. It becomes the cause, unless it quotes a command."""
        said = _said(error)
        text = said.rstrip(". ")
        explained: BrokerError
        if self.is_passing(error):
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
        explained.__cause__ = error if said == str(error) else None
        return explained


def _said(error: BaseException) -> str:
    """Return the server's reply, without the arguments of a command, which may be secret."""
    # redis-py puts the failed command of a transaction first, with its payload.
    reply = str(error).rpartition(" caused error: ")[2]
    # Redis echoes the arguments of a command that it does not know, which may be AUTH.
    return reply.partition(", with args")[0]
