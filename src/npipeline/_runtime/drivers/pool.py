"""Drives an item node that has `concurrency` above 1 or an executor, and a sink that defers its writes.

Each item gets a *turn* when it is taken in. Outputs leave in the order of the turns, unless the node says
`ordered=False`. Items with the same `order_by` key run one at a time.

A sink that defers its writes gets an item only after a checkpoint has saved it with a number. After a crash
the sink gets the same items under the same numbers, and so it can tell which ones it has already written.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._graph.code import adapt
from npipeline._graph.participant import DELIVERY, Delivery
from npipeline._graph.specs import NodeKind
from npipeline._runtime.calls.segments import Segment
from npipeline._runtime.calls.step import Step
from npipeline._runtime.core.activity import DONE, TASK_STATE, Holding, TaskState, Waiting
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.failure import LeftAtStop
from npipeline._runtime.drivers.wiring import (
    Driver,
    Finished,
    Numbered,
    Wiring,
    as_waiting,
    resumed_state,
)
from npipeline._runtime.nodes.node import Emit, Entry, Loop
from npipeline._runtime.nodes.recovery import report_bad_item
from npipeline._runtime.nodes.run import TaskSet

# For each worker, this many items may wait behind a slow one.
_WINDOW_PER_WORKER = 4
_NO_KEY: Any = object()


def loop_of_one(step: Step) -> Loop:
    """Return the loop that a pool's workers run, which has only this step."""
    is_sink = step.node.spec.kind is NodeKind.SINK
    return Segment(step.node.run, [replace(step, emits_in_order=is_sink)]).loop


def pool_driver(step: Step, loop: Loop) -> Driver:
    return lambda wiring: _Pool(step, loop, wiring).run()


@dataclass(eq=False, slots=True)
class _Turn:
    """One item in a pool, from when it is taken in until its outputs are delivered."""

    entry: Entry
    key: Hashable = _NO_KEY
    key_error: Exception | None = None
    task_state: TaskState | None = None
    is_begun: bool = False
    is_done: bool = False
    is_left: bool = False
    """Whether a stop has left it unfinished, in its own backoff or behind another turn's."""
    outputs: list[Entry] = field(default_factory=list)


class _Pool:
    """Runs a node in worker tasks, which start and end with the work. One more task delivers outputs."""

    def __init__(self, step: Step, loop: Loop, wiring: Wiring) -> None:
        self._node = node = step.node
        self._slots = step.slots
        self._loop = loop
        self._wiring = wiring
        self._inbox = wiring.inbox
        self._tasks = TaskSet(node.run, is_tracked=not node.plan.per_item)
        self._ordered = node.spec.ordered and node.spec.kind is not NodeKind.SINK
        self._order_by = None if node.spec.order_by is None else adapt(node.spec.order_by, 1)
        self._workers = self._starting = 0
        self._turns: dict[_Turn, None] = {}
        """The turns that have been taken in and not yet delivered, in order."""
        self._deliverable: deque[_Turn] = deque()
        self._behind: dict[Hashable, deque[_Turn]] = {}
        """For each key that a worker is busy with, the turns that it will take next."""
        self._left_keys: set[Hashable] = set()
        """The keys of the turns that a stop has left unfinished."""

    async def run(self) -> None:
        with Holding(self._list_turns, applies=not self._node.plan.per_item):
            self._tasks.spawn(self._node.plan, self._deliver)
            await self._tasks.join()

    def _startable(self) -> int:
        room = self._slots() * _WINDOW_PER_WORKER - len(self._turns)
        return min(len(self._inbox.entries), room)

    def _needs_worker(self) -> bool:
        return self._workers < self._slots() and self._starting < self._startable()

    async def _deliver(self) -> None:
        node, inbox, deliverable = self._node, self._inbox, self._deliverable
        while not inbox.ended or self._turns:
            while self._needs_worker():
                self._workers += 1
                self._starting += 1
                self._tasks.spawn(node.plan, self._work)
            if not deliverable or not deliverable[0].is_done:
                await inbox.until_changed()
                continue
            turn = deliverable.popleft()
            del self._turns[turn]
            if turn.outputs and not turn.is_left:
                for entry in turn.outputs if node.is_watched else ():
                    node.tell_emitted(*node.unwrap(entry))
                await self._wiring.feed_outputs(node, turn.outputs)

    async def _work(self) -> None:
        self._starting -= 1
        task_state = None if self._node.plan.per_item else TASK_STATE.get()
        if task_state is not None:
            task_state.is_listed_by_pool = True
        while self._startable() > 0 and self._workers <= self._slots():
            if task_state is not None and task_state.activity.is_gate_closed:
                await task_state.activity.pass_gate()
                continue
            turn = self._take_in()
            if self._needs_worker():
                self._inbox.changed.set()  # the inbox signals only its first entry
            if turn.key is _NO_KEY:
                await self._do(turn, task_state)
            elif turn.key in self._behind:
                self._behind[turn.key].append(turn)
            else:
                queue = self._behind[turn.key] = deque([turn])
                while queue:
                    await self._do(queue.popleft(), task_state)
                    if task_state is not None:
                        await task_state.activity.pass_gate()
                del self._behind[turn.key]
        self._workers -= 1

    def _take_in(self) -> _Turn:
        turn = _Turn(entry := self._inbox.take())
        self._turns[turn] = None
        if self._ordered:
            turn.is_left = bool(self._left_keys)
            self._deliverable.append(turn)
        if self._order_by is not None and type(entry) is not Finished:
            item, _ = self._node.unwrap(entry.entry if type(entry) is Numbered else entry)
            try:
                key = self._order_by.call(self._wiring.context, item)
                hash(key)
            except Exception as error:
                turn.key_error = error
            else:
                turn.key = key
        return turn

    async def _do(self, turn: _Turn, task_state: TaskState | None) -> None:
        node, entry, context = self._node, turn.entry, self._wiring.context
        turn.is_begun, turn.task_state = True, task_state
        try:
            if turn.is_left or (turn.key is not _NO_KEY and turn.key in self._left_keys):
                turn.is_left = True
            elif type(entry) is Finished:
                turn.outputs.append(entry.entry)
            elif turn.key_error is None:
                await self._loop((entry,), context, turn.outputs.append)
            else:
                item, ticket = node.receive(entry.entry if type(entry) is Numbered else entry)
                await report_bad_item(node, context, item, ticket, turn.key_error)
        except LeftAtStop:
            if node.plan.per_item:
                raise
            self._leave(turn)
        node.run.raise_if_cancelling()
        turn.is_done = True
        if not self._ordered:
            self._deliverable.append(turn)
        self._inbox.changed.set()

    def _leave(self, turn: _Turn) -> None:
        """Leave a turn unfinished, with the later ones whose outputs must come after its own."""
        turn.is_left = self._wiring.cut_short = True
        self._left_keys.add(turn.key)
        if self._ordered:
            for later in dropwhile(lambda each: each is not turn, self._turns):
                later.is_left = True

    def _list_turns(self) -> Iterator[Waiting]:
        node = self._node
        for turn in self._turns:
            if turn.is_done:
                yield from (Waiting(node.id, node.unwrap(each)[0], DONE) for each in turn.outputs)
            elif turn.is_begun and turn.task_state is not None:
                yield from turn.task_state.list_holdings()
            else:
                yield as_waiting(node, turn.entry)


# Past this many rows we ask for a checkpoint, so that memory does not depend on the interval. If the
# job's state is larger than they are, we wait until they match it, as each checkpoint saves it again.
_MOST_ROWS_HELD = 20_000


async def drive_deferred_sink(step: Step, loop: Loop, wiring: Wiring) -> None:
    await _DeferredSink(step, loop, wiring).run()


class _DeferredSink:
    """Drives a sink that defers its writes. One task numbers items, and another writes the saved ones."""

    def __init__(self, step: Step, loop: Loop, wiring: Wiring) -> None:
        self._step = step
        self._node = node = step.node
        assert node.run.job_state is not None
        self._job_state = node.run.job_state
        self._loop = loop
        self._wiring = wiring
        self._next_number: int = resumed_state(node).get("next_number", 0)
        self._unsaved: list[Numbered] = []
        self._unsaved_rows = 0
        self._most_rows: float = _MOST_ROWS_HELD
        self._saved = Channel()
        self._lowest_listed = self._done_below = 0
        self._under_way: dict[int, Numbered] = {}
        """The items that the sink has been given and has not finished, by their `id()`."""

    async def run(self) -> None:
        node, job_state = self._node, self._job_state
        job_state.savers[node.id] = self._state
        job_state.after_saving[node.id] = self._release
        self._saved.add_writer(lambda: None)
        tasks = TaskSet(node.run, is_tracked=True)
        tasks.spawn(node.plan, self._collect)
        tasks.spawn(node.plan, self._write)
        await tasks.join()

    async def _collect(self) -> None:
        inbox = self._wiring.inbox
        while not inbox.ended or self._unsaved:
            if inbox.entries and not self._is_full():
                self._number(inbox.take())
                continue
            if self._is_stuck():
                self._job_state.requested.set()
            await inbox.until_changed()
        self._saved.end_writer(None, End(inbox.cut_short))

    def _is_full(self) -> bool:
        return self._unsaved_rows >= self._most_rows

    def _number(self, entry: Entry) -> None:
        if type(entry) is Numbered:  # the last checkpoint already holds it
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

    def _release(self, state_per_waiting_byte: float) -> None:
        self._done_below = self._lowest_listed
        if not self._saved.entries:  # Otherwise a sink that is down would build an endless backlog.
            for numbered in self._unsaved:
                self._hand_over(numbered)
            self._most_rows = max(_MOST_ROWS_HELD, self._unsaved_rows * state_per_waiting_byte)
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
                self._job_state.requested.set()

    def _is_stuck(self) -> bool:
        """Whether nothing more can be written until another checkpoint is taken."""
        return bool(self._unsaved) and (self._wiring.inbox.ended or self._is_full())

    def _list_waiting(self) -> Iterator[Waiting]:
        return (as_waiting(self._node, each) for each in (*self._saved.entries, *self._unsaved))
