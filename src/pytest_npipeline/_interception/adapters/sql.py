"""What a statement is, whichever SQL client sends it."""

from __future__ import annotations

import re
import textwrap

from pytest_npipeline.adapters import Operation

CUT = "server closed the connection unexpectedly"
FAILING_SQL = "SELECT 1/0"
"""PostgreSQL refuses all further statements of a transaction once one has failed. This one does."""

_COMMIT = re.compile(r"\s*(commit|end)\b[^;]*;?\s*", re.IGNORECASE)
_HOUSEKEEPING = re.compile(
    r"\s*(begin|start|rollback|abort|savepoint|release|set|show|pragma)\b[^;]*;?\s*", re.IGNORECASE
)
_WRITE = re.compile(r"\b(insert|update|delete|merge|copy)\b", re.IGNORECASE)
_QUOTED = re.compile(r"'(?:[^']|'')*'?")


def is_housekeeping(text: str) -> bool:
    """Such a statement changes no data, and is no call. A rollback must work after a crash too."""
    return _HOUSEKEEPING.fullmatch(text) is not None


class Statement(Operation):
    """A fault's `when=` gets the SQL and its parameters as `args`. Values are never printed."""

    def __init__(self, text: str, parameters: object = None) -> None:
        if _COMMIT.fullmatch(text):
            super().__init__("sql", "commit")
        else:
            super().__init__("sql", "execute", (text, parameters))
        self.text = text

    @property
    def writes(self) -> bool:
        """Whether the database could refuse it for its values."""
        return _WRITE.search(self.text) is not None

    def describe(self) -> str:
        if self.method == "commit":
            return ""
        return textwrap.shorten(_QUOTED.sub("'...'", self.text[:1000]), 70, placeholder=" ...")
