"""How an error travels from a node to the runner."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npipeline._runtime.node import Node


class NodeFailure(Exception):
    """An error that its node's policy did not absorb.

    It passes through upstream nodes without touching their policies, and stops at an enclosing
    composite unless it is `fatal`. `note` tells the user why, and what to do.
    """

    def __init__(
        self, node: Node, error: BaseException, note: str = "", *, fatal: bool = False
    ) -> None:
        super().__init__(node.id)
        self.node = node
        self.error = error
        self.note = note
        self.fatal = fatal


class StopReading(BaseException):
    """Ends a source's loop after `request_stop()`."""


def cause_of(error: BaseException) -> BaseException:
    """The exception that user code raised."""
    return error.error if isinstance(error, NodeFailure) else error


def blame(node: Node, error: Exception, note: str = "") -> NodeFailure:
    """An error in machinery around `node`, which no policy may absorb."""
    return error if isinstance(error, NodeFailure) else NodeFailure(node, error, note, fatal=True)
