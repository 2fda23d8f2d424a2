"""Ends a run that emits items without end. The harness keeps every item, so memory would fill."""

from __future__ import annotations

import sys

from npipeline.extend import require_count
from pytest_npipeline._errors import PipelineHangError

MAX_ITEMS = 200_000
_MAX_GROWTH_BYTES = 2**30
_ITEMS_PER_MEMORY_CHECK = 64
_ADVICE = (
    "and the harness keeps every item. If it is endless, replace the source with with_input(), or "
    "end the run with context.request_stop(). If it does end, raise the limit with with_max_items()."
)


class Endless(BaseException):
    """This ends an endless run. It is not an `Exception`, so no policy sees it."""

    def __init__(self, hang: PipelineHangError) -> None:
        self.hang = hang


class ItemLimit:
    """Limits the items that a node emits.

    By default, a node may emit `MAX_ITEMS` more than `inputs`, and the run may grow by one
    gigabyte.
    """

    def __init__(self, max_items: int | None = None, inputs: int = 0) -> None:
        if max_items is not None:
            require_count("The count in with_max_items()", max_items)
        self._max_items = MAX_ITEMS + inputs if max_items is None else max_items
        self._watches_memory = max_items is None
        self._counts: dict[str, int] = {}
        self._first_peak: int | None = None

    def count(self, node_id: str) -> None:
        """Count an item that the node emitted, and raise `Endless` if that is past the limit."""
        self._counts[node_id] = count = self._counts.get(node_id, 0) + 1
        if count > self._max_items:
            reason = f"it has given more than {self._max_items:,} items"
        elif count % _ITEMS_PER_MEMORY_CHECK == 0 and self._has_filled_memory():
            reason = f"the run has grown by more than 1 GiB in {count:,} items"
        else:
            return
        raise Endless(PipelineHangError(f"{reason}, {_ADVICE}", (node_id,)))

    def _has_filled_memory(self) -> bool:
        if not self._watches_memory:
            return False
        # Growth is counted from the first check, to leave out what nodes load when they open.
        if self._first_peak is None:
            self._first_peak = _peak_memory()
        return _peak_memory() - self._first_peak > _MAX_GROWTH_BYTES


def _peak_memory() -> int:
    """Return the most bytes that the process has ever held, or 0 on Windows."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
