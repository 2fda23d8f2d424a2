"""Tells the SQL that controls a transaction from the SQL that reads or changes data."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "statement", "begin", "commit", "rollback", "savepoint", "release", "rollback to", "setting"
]

_NAME = r"\s+(?:savepoint\s+)?(?P<name>[^\s;]+)"
_STARTS: dict[Kind, str] = {
    "commit": r"(commit|end)\b",
    "rollback to": rf"rollback(\s+(transaction|work))?\s+to{_NAME}",
    "rollback": r"(rollback|abort)\b",
    "begin": r"(begin|start)\b",
    "savepoint": rf"savepoint{_NAME}",
    "release": rf"release{_NAME}",
    "setting": r"((set|show|pragma)\b|$)",  # a pool tests a connection with an empty query
}
_PATTERNS = {kind: re.compile(rf"{start}[^;]*;?", re.IGNORECASE) for kind, start in _STARTS.items()}
_LEADING_COMMENTS = re.compile(r"\A(?:\s|--[^\n]*|/\*(?!!).*?\*/)*+", re.DOTALL)
_WRITE = re.compile(r"\b(insert|update|delete|replace|merge|copy|create|drop|alter)\b", re.I)


class Command(NamedTuple):
    """One piece of SQL that a client is about to send. `name` is that of its savepoint."""

    kind: Kind
    text: str
    parameters: object = None
    name: str = ""

    @classmethod
    def of(cls, text: str | bytes, parameters: object = None) -> Command:
        text = text if isinstance(text, str) else text.decode(errors="replace")
        bare = _LEADING_COMMENTS.sub("", text).rstrip()
        for kind, pattern in _PATTERNS.items():
            if match := pattern.fullmatch(bare):
                name = match.groupdict().get("name", "")
                return cls(kind, text, parameters, name)
        return cls("statement", text, parameters)

    @property
    def writes(self) -> bool:
        """Whether it looks like a change, which the database could refuse for its values."""
        return _WRITE.search(self.text) is not None


COMMIT = Command("commit", "COMMIT")
ROLLBACK = Command("rollback", "ROLLBACK")
