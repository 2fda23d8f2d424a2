"""A node's running counts."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from npipeline._report import NodeExecutionStatus, NodeReport

# A frozen dataclass is slow to build, and the nodes of a line mostly have the same counts.
_report = functools.lru_cache(maxsize=16)(NodeReport)


@dataclass(slots=True)
class Counts:
    """As in `NodeReport`. For a node that a segment calls itself, `Segment.tally` sets the first two."""

    received: int = 0
    emitted: int = 0
    filtered: int = 0
    skipped: int = 0
    dead_lettered: int = 0
    retries: int = 0
    restarts: int = 0
    circuit_opens: int = 0
    splits: int = 0
    held_back: int = 0
    not_passed_on: int = 0
    """Items that an error kept from going on, from which `Segment.tally` works out `emitted`."""

    def report(self, status: NodeExecutionStatus) -> NodeReport:
        return _report(
            status,
            self.received,
            self.emitted,
            self.filtered,
            self.skipped,
            self.dead_lettered,
            self.retries,
            self.restarts,
            self.circuit_opens,
            self.splits,
            self.held_back,
        )
