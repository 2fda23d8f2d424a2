"""Finds the `:name` parameters of SQL text. SQLAlchemy alone would find them inside literals too."""

from __future__ import annotations

import re

_STRING, _NAME = r"'[^']*'", r'"[^"]*"'
_COMMENTS = [r"--[^\n]*", r"/\*.*?\*/"]
_ESCAPING_STRING = r"'(?:[^'\\]|\\.|'')*+'"
_NOT_CODE = {
    "postgresql": [
        rf"(?<!\w)[eE]{_ESCAPING_STRING}",
        r"(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
        *(_STRING, _NAME, *_COMMENTS),
    ],
    "mysql": [
        _ESCAPING_STRING,
        r'"(?:[^"\\]|\\.)*+"',
        "`[^`]*`",
        r"(?:#|--\s)[^\n]*",
        _COMMENTS[1],
    ],
    "sqlite": [_STRING, _NAME, "`[^`]*`", r"\[[^\]]*\]", *_COMMENTS],
}
_PARAMETER = r"(?<![:\w\\]):(?P<parameter>[^\W\d]\w*)"


def for_sqlalchemy(query: str, kind: str) -> tuple[str, set[str]]:
    """`query` as `sqlalchemy.text` must be given it, also for a subquery, and its parameters."""
    not_code = _NOT_CODE.get(kind, [_STRING, _NAME, *_COMMENTS])
    last_semicolon = r"(?P<end>;(?=(?:[\s;]|--[^\n]*+)*+\Z))"
    names = set()

    def rewrite(found: re.Match[str]) -> str:
        if found["parameter"]:
            names.add(found["parameter"])
            return f"{found[0]} "  # or SQLAlchemy would misread :id::int
        # A colon with a backslash before it is escaped already, in SQLAlchemy's way.
        return "" if found["end"] else re.sub(r"(?<!\\):", r"\\:", found[0])

    pattern = "|".join([*not_code, _PARAMETER, last_semicolon, r"(?<![:\w\\]):\d"])
    # The line break ends a last comment, which would swallow a closing bracket.
    return re.sub(pattern, rewrite, query, flags=re.DOTALL) + "\n", names
