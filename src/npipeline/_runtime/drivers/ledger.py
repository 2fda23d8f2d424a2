"""Makes a stream that starts over, after a restart or a resume, deliver each output once."""

from __future__ import annotations

from typing import Any

from npipeline._errors import NestingLimitError, ReplayDivergedError
from npipeline._fingerprint import chain, fingerprint
from npipeline._graph.nodes import FailedItem
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.node import Node


class Ledger:
    """Counts a stream's outputs. With `checks`, one running digest stands for all that was delivered."""

    def __init__(self, node: Node, *, checks: bool) -> None:
        self._node = node
        self._checks = checks
        self._resumed_at = 0
        self._knows_digest = True
        self.position = self.delivered = 0
        self._running_digest = self.digest = 0

    @property
    def is_behind(self) -> bool:
        return self.position < self.delivered

    def resume(self, delivered: int, digest: int | None) -> None:
        """An earlier run has delivered so many. With no `digest`, nothing is known of them."""
        self._resumed_at = self.delivered = delivered
        self.digest = digest or 0
        self._knows_digest = digest is not None or not delivered

    def rewind(self) -> None:
        self.position = self._running_digest = 0

    def forget(self) -> None:
        """What was delivered will never be made again."""
        self.position = self.delivered = self._running_digest = self.digest = 0

    def is_new(self, item: Any) -> bool:
        """Count the next output. False for one that was delivered before."""
        self.position += 1
        if self._checks:
            value, run = item.item if type(item) is FailedItem else item, self._node.run
            try:
                mark = fingerprint(value, run.shared, lasting=run.progress is not None)
            except NestingLimitError as error:
                raise fatal(self._node.plan, error) from None
            self._running_digest = chain(self._running_digest, mark)
        if self.position > self.delivered:
            self.delivered, self.digest = self.position, self._running_digest
            return True
        if self.position == self.delivered and self._checks and self._running_digest != self.digest:
            if self._knows_digest:
                raise self.diverged()
            self.digest, self._knows_digest = self._running_digest, True
        return False

    def finish(self) -> None:
        if self.is_behind:
            raise self.diverged(
                f"it ended after {self.position:,} items, but had delivered {self.delivered:,}"
            )

    def diverged(self, how: str = "") -> NodeFailure:
        how = how or f"its first {self.delivered:,} items differ from those it had delivered"
        if self.delivered == self._resumed_at:
            message = (
                f"{self._node.id!r} was read again for a resume, and {how}. Make it give the same "
                "items in the same order, or let it go on by itself, with cursor= for a table or "
                "position= for a function. To start the job over, run `npipeline checkpoint reset`."
            )
        else:
            message = (
                f"{self._node.id!r} was restarted, and {how}. Make it give the same items in the "
                'same order each time; a source that carries on by itself takes on_restart="resume".'
            )
        return fatal(self._node.plan, ReplayDivergedError(message))
