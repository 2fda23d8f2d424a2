"""Reads the `Link` header, by RFC 8288.

httpx's `Response.links` cuts a URL at a semicolon, and misses `rel="next last"` and `REL=Next`.
Each would end a load early, with no error.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LINK = re.compile(rf"<(?P<target>[^<>]*+)>(?P<parameters>(?:{_QUOTED}|[^<,\"])*+)")
_PARAMETER = re.compile(rf";\s*+(?P<name>[^\s=;]++)\s*+(?:=\s*+(?P<value>{_QUOTED}|[^;]*+))?")


def next_link(headers: Iterable[str]) -> str | None:
    """The target of the first link whose relation is `next`."""
    for header in headers:
        for link in _LINK.finditer(header):
            values = (
                each["value"] or ""
                for each in _PARAMETER.finditer(link["parameters"])
                if each["name"].lower() == "rel"
            )
            if "next" in next(values, "").strip("\"' \t").lower().split():
                return link["target"].strip()
    return None
