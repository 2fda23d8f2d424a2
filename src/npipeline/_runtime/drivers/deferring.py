"""Drives a sink that may be given an item only once a checkpoint holds it, with its number.

After a crash the sink then gets the same items under the same numbers, and can tell which it has.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from npipeline._context.context import PipelineContext
from npipeline._graph.participant import DELIVERY, Delivery
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.crew import Crew
from npipeline._runtime.core.node import Emit, Entry, Loop
from npipeline._runtime.core.traffic import Holding, Waiting
from npipeline._runtime.drivers.pool import pool_driver
from npipeline._runtime.drivers.restoring import Numbered, as_waiting, resumed_state
from npipeline._runtime.drivers.wiring import Wiring
from npipeline._runtime.steps.step import Step

# Past this many rows a checkpoint is asked for, so that memory does not depend on the interval.
_MOST_ROWS_HELD = 20_000


async def drive_deferred_sink(step: Step, loop: Loop, wiring: Wiring) -> None:
    await _Deferring(step, loop, wiring).run()


class _Deferring:
    """One task numbers the items, and another writes those that a checkpoint holds, in order."""

    def __init__(self, step: Step, loop: Loop, wiring: Wiring) -> None:
        self._step = step
        self._node = node = step.node
        assert node.run.progress is not None
        self._progress = node.run.progress
        self._loop = loop
        self._wiring = wiring
        self._next_number: int = resumed_state(node).get("next_number", 0)
        self._unsaved: list[Numbered] = []
        self._unsaved_rows = 0
        self._saved = Channel()
        self._lowest_listed = self._done_below = 0
        self._under_way: dict[int, Numbered] = {}
        """Handed to the sink and not finished, by identity."""

    async def run(self) -> None:
        node, progress = self._node, self._progress
        progress.savers[node.id] = self._state
        progress.after_saving[node.id] = self._release
        self._saved.add_writer(lambda: None)
        crew = Crew(node.run, has_hands=True)
        crew.spawn(node.plan, self._collect)
        crew.spawn(node.plan, self._write)
        await crew.join()

    async def _collect(self) -> None:
        inbox = self._wiring.inbox
        while not inbox.ended or self._unsaved:
            if inbox.entries and not self._is_full():
                self._number(inbox.take())
                continue
            if self._is_stuck():
                self._progress.requested.set()
            await inbox.until_changed()
        self._saved.end_writer(None, End(inbox.cut_short))

    def _is_full(self) -> bool:
        return self._unsaved_rows >= _MOST_ROWS_HELD

    def _number(self, entry: Entry) -> None:
        if type(entry) is Numbered:  # from the last checkpoint
            self._hand_over(entry)
            return
        item, _ = self._node.unwrap(entry)
        self._unsaved.append(Numbered(entry, self._next_number))
        self._unsaved_rows += len(item) if type(item) is list else 1
        self._next_number += 1

    def _hand_over(self, numbered: Numbered) -> None:
        self._under_way[id(numbered)] = numbered
        self._saved.put(numbered)

    def _state(self) -> dict[str, int]:
        held = (*self._under_way.values(), *self._unsaved)
        self._lowest_listed = min((each.number for each in held), default=self._next_number)
        return {"next_number": self._next_number}

    def _release(self) -> None:
        self._done_below = self._lowest_listed
        if not self._saved.entries:  # or the backlog of a sink that is down would grow without end
            for numbered in self._unsaved:
                self._hand_over(numbered)
            self._unsaved, self._unsaved_rows = [], 0
            self._wiring.inbox.changed.set()

    async def _write(self) -> None:
        drive = pool_driver(self._step, self._deliver)
        with Holding(self._list_waiting):
            await drive(replace(self._wiring, inbox=self._saved))

    async def _deliver(
        self, entries: Iterable[Entry], context: PipelineContext, emit: Emit
    ) -> None:
        for numbered in entries:
            DELIVERY.set(Delivery(numbered.number, numbered.start, self._done_below))
            await self._loop((numbered.entry,), context, emit)
            del self._under_way[id(numbered)]
            if not self._under_way and self._is_stuck():
                self._progress.requested.set()

    def _is_stuck(self) -> bool:
        """Whether only another checkpoint lets more be written."""
        return bool(self._unsaved) and (self._wiring.inbox.ended or self._is_full())

    def _list_waiting(self) -> Iterator[Waiting]:
        return (as_waiting(self._node, each) for each in (*self._saved.entries, *self._unsaved))
