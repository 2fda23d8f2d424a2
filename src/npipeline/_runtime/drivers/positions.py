"""Tracks how far a source has been read, so that a restart or a resume delivers each item once.

The place that a checkpoint saves is always just after the last item that was fed to the pipeline. It is one
of:

- a `Position`, with the items of its page that were not yet fed;
- a count and a digest of the items fed, for a source that is read again from its start;
- the source's own `snapshot()`, and a count of the items that were fed after it.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

from npipeline._copying import chain, fingerprint
from npipeline._errors import (
    CheckpointError,
    NestingLimitError,
    ReplayDivergedError,
    StateLimitError,
)
from npipeline._graph.code import NodeCode
from npipeline._graph.nodes import FailedItem, Position
from npipeline._graph.specs import NodeSpec
from npipeline._plugins import NO_ITEM
from npipeline._runtime.core.failure import NodeFailure, StopReading, fatal
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.drivers.wiring import resumed_state
from npipeline._runtime.nodes.node import Node


class ResumePoint:
    """One source's place in its stream. A restart needs `pages` and `replay` even without a checkpoint."""

    def __init__(self, node: Node, meter: Meter, *, restarts: bool) -> None:
        self._node = node
        self._meter = meter
        spec, code = node.spec, node.plan.code
        self.kind = None if node.job_state is None else spec.resume_kind
        self._saved = saved = resumed_state(node)
        self._range = code.instance if type(code.instance) is range else None
        self.pages = PageBuffer(node, saved) if code.takes_position else None
        self.replays = self.pages is None and spec.on_restart == "replay"
        # A list is not checked in a restart: it gives the same objects, which later nodes may have changed.
        checks = restarts and self.replays and not is_plain_sequence(spec)
        self.replay = ReplayFilter(
            node, checks=self._range is None if self.kind == "replay" else checks
        )
        self.replay.resume(saved.get("skip", 0), saved.get("digest"))
        self.undelivered: Any = NO_ITEM
        """An item that was read but not fed, because a watcher raised, or a checkpoint or stop came."""
        self.is_stream_in_step = False
        """Whether the source has been opened, and is not about to start over."""
        self._counted_before = meter.total - self.replay.delivered
        self._fed_at_snapshot = 0
        self._pinned: dict[str, Any] | None = None

    def note_opened(self) -> None:
        self.is_stream_in_step = True
        if self.replays:
            self.replay.rewind()
            self.undelivered = NO_ITEM
        digest = self._saved.get("range") if self._range is not None else None
        if digest is not None and digest != self._range_digest(self._saved["skip"]):
            raise self.replay.diverged()

    def cannot_be_saved(self) -> bool:
        """Whether an item that has been read must be fed before the place can be saved."""
        if self.kind == "position" and self.pages is not None:
            return self.pages.has_bad_item(self.undelivered)
        # Such a source may give its items in another order next time, so no count finds the place.
        may_reorder = self._node.plan.code.participant is not None and not self.replays
        return self.kind == "snapshot" and may_reorder and self.undelivered is not NO_ITEM

    def pin(self) -> None:
        """Record the place now, because a stop has left a read waiting whose item will not be fed."""
        if self.kind == "snapshot":
            with suppress(Exception):  # the checkpoint asks again, and reports the error
                self._pinned = self.state()

    def state(self) -> dict[str, Any]:
        if self._pinned is not None:
            return self._pinned
        if self.cannot_be_saved():
            raise CheckpointError("the stop came between the reading of an item and its delivery.")
        fed = self._meter.total - self._counted_before
        if self.pages is not None:
            return self.pages.state(self.undelivered)
        if self._range is not None:
            return {"skip": fed, "range": self._range_digest(fed)}
        if self.kind == "replay":
            return {"skip": self.replay.delivered, "digest": self.replay.digest}
        if self.is_stream_in_step and not self.replay.is_behind and self.undelivered is NO_ITEM:
            self._saved, self._fed_at_snapshot = {"state": self._snapshot()}, fed
            return self._saved
        # The source is ahead of what was fed, or behind it. So count on from its last snapshot.
        return {**self._saved, "skip": fed - self._fed_at_snapshot}

    @property
    def is_final_at_its_end(self) -> bool:
        """Whether a resumed run must not read the source again, once it has ended.

        A broker may have more items by then. They can go to item nodes and file sinks. But if a node has
        already acted on the end of its input, they must wait for the next job.
        """
        if self.kind != "acknowledge":
            return self.kind is not None
        return any(map(_acts_on_the_end, self._node.plan.downstream()))

    def _snapshot(self) -> Any:
        state = self._node.plan.code.instance.snapshot()
        if inspect.iscoroutine(state):
            state.close()
            raise CheckpointError(
                "a source's snapshot() is called between two items, and cannot wait. Write it "
                "with def, not async def."
            )
        return self._node.run.context.copy(state)

    def _range_digest(self, length: int) -> int:
        assert self._range is not None
        first = self._range[:length]
        return fingerprint([len(first), *first[:2]], {}, lasting=True)


def carried_by(code: NodeCode, state: dict[str, Any]) -> Any:
    """Return the value from which the next job would start this source, or None to start it over."""
    value = state.get("position" if code.takes_position else "state")
    if code.participant is not None:
        return code.participant.carry_over(value)
    return value if code.takes_position else None


def _acts_on_the_end(spec: NodeSpec) -> bool:
    if spec.operator is not None:
        return spec.operator.acts_on_end
    return spec.is_stream_node and (spec.code is None or spec.code.participant is None)


ReadInto: TypeAlias = Callable[[list[Any]], Awaitable[Any]]
"""A function that adds items to a page. It returns a `Position` or `NO_ITEM` at its end, else None."""


class PageBuffer:
    """Holds back the items of a source that yields `Position`s, until the position after them is known.

    So the items that were passed on always match the last position, even if a page differs when read again.
    """

    def __init__(self, node: Node, state: dict[str, Any]) -> None:
        self._node = node
        self.position = state.get("position")
        self._released: deque[Any] = deque(state.get("released", ()))
        """The items that were read before `position`, and have not yet been passed on."""
        self.is_exhausted: bool = state.get("exhausted", False)

    async def next(self, read: ReadInto) -> Any:
        """Return the next item, or `NO_ITEM` at the end. An error in `read` discards the page."""
        while not self._released and not self.is_exhausted:
            await self._read_page(read)
        return self._released.popleft() if self._released else NO_ITEM

    def rest_of_page(self) -> Iterator[Any]:
        """Yield the rest of the page one item at a time, so that a checkpoint still sees the others."""
        while self._released:
            yield self._released.popleft()

    def has_bad_item(self, undelivered: Any) -> bool:
        """Whether a `FailedItem` still waits for the policy. A checkpoint could not store its error."""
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
        elif node.must_stop_reading:
            raise StopReading
        self.is_exhausted = item is NO_ITEM
        if node.run.job_state is not None and FailedItem in map(type, page):
            # Bad items go first, so that no checkpoint has to wait for one.
            page.sort(key=lambda each: type(each) is not FailedItem)
        self._released.extend(page)


class ReplayFilter:
    """Leaves out the items that a stream gives again when it starts over, after a restart or a resume.

    With `checks`, a running digest proves that those items are the same as the ones that were delivered.
    """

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
        """Note how many items an earlier run delivered. Without a `digest`, they cannot be checked."""
        self._resumed_at = self.delivered = delivered
        self.digest = digest or 0
        self._knows_digest = digest is not None or not delivered

    def rewind(self) -> None:
        self.position = self._running_digest = 0

    def forget(self) -> None:
        """Start counting from zero, because what was delivered will never be made again."""
        self.position = self.delivered = self._running_digest = self.digest = 0

    def is_new(self, item: Any) -> bool:
        """Count the next output, and return False if it was delivered before."""
        self.position += 1
        if self._checks:
            value, run = item.item if type(item) is FailedItem else item, self._node.run
            try:
                mark = fingerprint(value, run.shared, lasting=run.job_state is not None)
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
