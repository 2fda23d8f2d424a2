"""Identifies a node: by its id, and by the line of the user's code that added it."""

from __future__ import annotations

import sys
from typing import NamedTuple


class CompositeNaming:
    """Joins and splits ids such as `process::validate::check`."""

    SEPARATOR = "::"

    @classmethod
    def join(cls, *names: str) -> str:
        """Return the id of a nested node. Empty names are left out."""
        return cls.SEPARATOR.join(filter(None, names))

    @classmethod
    def split(cls, node_id: str) -> tuple[str, ...]:
        """Return the names in an id, outermost first."""
        return tuple(node_id.split(cls.SEPARATOR))


class Location(NamedTuple):
    """A line of the user's code, such as the one that added a node. It prints as `file:line`."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller_location() -> Location:
    """Return the innermost line on the stack that is outside this package."""
    frame = sys._getframe(1)
    # We test the module's name, since a dataclass's generated __init__ has no file.
    while f"{frame.f_globals.get('__name__')}".startswith("npipeline.") and (outer := frame.f_back):
        frame = outer
    return Location(frame.f_code.co_filename, frame.f_lineno)
