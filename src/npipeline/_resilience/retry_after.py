"""Reads the wait that a server asked for from an HTTP client's error, importing no client."""

from __future__ import annotations

import email.utils
import re
from datetime import UTC, datetime

_SECONDS = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_MOST_CAUSES = 10


def requested_wait(error: BaseException, now: datetime) -> float | None:
    """The seconds in the `Retry-After` header of `error`, or of what it was raised from.

    None if there is no such header, or it is neither seconds nor a date. A past date gives 0.
    """
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if (header := _header(cause)) is not None:
            return _parse(header, now)
        cause = cause.__cause__
    return None


def _header(error: BaseException) -> str | None:
    # httpx and requests keep the headers on `response`; aiohttp and urllib keep them on the error.
    for holder in (getattr(error, "response", None), error):
        headers = getattr(holder, "headers", None)
        for name, value in headers.items() if headers and hasattr(headers, "items") else ():
            if str(name).lower() == "retry-after":
                return str(value).strip()
    return None


def _parse(header: str, now: datetime) -> float | None:
    if _SECONDS.fullmatch(header):
        return float(header)
    try:
        date = email.utils.parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    # HTTP's dates are in GMT, also in the old form that does not say so.
    return max(0.0, (date.replace(tzinfo=date.tzinfo or UTC) - now).total_seconds())
