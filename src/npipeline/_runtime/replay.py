"""Makes a restarted stream deliver each output once."""

from __future__ import annotations

from typing import Any

from npipeline._errors import NestingLimitError, ReplayDivergedError
from npipeline._fingerprint import fingerprint
from npipeline._graph.nodes import FailedItem
from npipeline._runtime.failure import NodeFailure, blame
from npipeline._runtime.node import Node


class Ledger:
    """Counts a stream's outputs. With `checks`, one running hash stands for all that was delivered."""

    def __init__(self, node: Node, *, checks: bool) -> None:
        self._node = node
        self._checks = checks
        self.position = self._delivered = 0
        self._running_hash = self._delivered_hash = 0

    def rewind(self) -> None:
        self.position = self._running_hash = 0

    def is_new(self, item: Any) -> bool:
        """Count the next output. False for one that was delivered before the restart."""
        self.position += 1
        if self._checks:
            try:
                mark = fingerprint(
                    item.item if type(item) is FailedItem else item, self._node.run.shared
                )
            except NestingLimitError as error:
                raise blame(self._node, error) from None
            self._running_hash = hash((self._running_hash, mark))
        if self.position > self._delivered:
            self._delivered, self._delivered_hash = self.position, self._running_hash
            return True
        if self.position == self._delivered and self._running_hash != self._delivered_hash:
            raise self._diverged(
                f"its first {self._delivered:,} items differ from those it had delivered"
            )
        return False

    def finish(self) -> None:
        if self.position < self._delivered:
            raise self._diverged(
                f"it ended after {self.position:,} items, but had delivered {self._delivered:,}"
            )

    def _diverged(self, how: str) -> NodeFailure:
        error = ReplayDivergedError(
            f"{self._node.id!r} was restarted, and {how}. Make it give the same items in the same "
            'order each time; a source that carries on by itself takes on_restart="resume".'
        )
        return blame(self._node, error)
