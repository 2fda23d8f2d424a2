"""Holds the items of a source that yields `Position`s, until the position after them is known.

So the items that were given on, and the last position, always fit together, even if a page
differs when it is read again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from npipeline._errors import StateLimitError
from npipeline._graph.nodes import FailedItem, Position
from npipeline._runtime.core.failure import StopReading, fatal
from npipeline._runtime.core.node import Node
from npipeline._watching import NO_ITEM

ReadInto: TypeAlias = Callable[[list[Any]], Awaitable[Any]]
"""Adds items to a page. Gives what ended it, a `Position` or `NO_ITEM`, or None if it goes on."""


class Pages:
    """One source's position, and the items before it. An item is released only with its whole page."""

    def __init__(self, node: Node, state: dict[str, Any]) -> None:
        self._node = node
        self.position = state.get("position")
        self._released: deque[Any] = deque(state.get("released", ()))
        """Read before `position`, and not yet given on."""
        self.is_exhausted: bool = state.get("exhausted", False)

    async def next(self, read: ReadInto) -> Any:
        """The next item, or `NO_ITEM` at the end. An error in `read` discards the page."""
        while not self._released and not self.is_exhausted:
            await self._read_page(read)
        return self._released.popleft() if self._released else NO_ITEM

    def rest_of_page(self) -> Iterator[Any]:
        """Each item leaves the page only as it is taken, so a checkpoint sees the others."""
        while self._released:
            yield self._released.popleft()

    def has_bad_item(self, undelivered: Any) -> bool:
        """Whether one waits for the policy. Its error could not be stored."""
        return any(type(item) is FailedItem for item in (undelivered, *islice(self._released, 1)))

    def state(self, undelivered: Any) -> dict[str, Any]:
        released = [*([] if undelivered is NO_ITEM else [undelivered]), *self._released]
        return {"position": self.position, "released": released, "exhausted": self.is_exhausted}

    async def _read_page(self, read: ReadInto) -> None:
        node = self._node
        page: list[Any] = []
        while (item := await read(page)) is None:
            if len(page) > node.spec.max_state_items:
                error = StateLimitError(
                    f"The source gave over {node.spec.max_state_items:,} items with no Position "
                    "after them, and they are held until one comes. Yield one more often, or raise "
                    "max_state_items=."
                )
                raise fatal(node.plan, error)
        if type(item) is Position:
            self.position = node.run.context.copy(item.value)  # the source may go on changing it
        elif node.run.stop.cancelled and not node.plan.per_item:
            raise StopReading
        self.is_exhausted = item is NO_ITEM
        if node.run.progress is not None and FailedItem in map(type, page):
            # Bad items go first, so that no checkpoint has to wait for one.
            page.sort(key=lambda each: type(each) is not FailedItem)
        self._released.extend(page)
