"""Where in the user's code something was declared."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's code, such as the one that added a node. Prints as `file:line`."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller_location() -> Location:
    """The innermost line on the stack that is outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_ours(frame):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def _is_ours(frame: FrameType) -> bool:
    # By module, since a dataclass's generated __init__ has no file.
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "npipeline"
