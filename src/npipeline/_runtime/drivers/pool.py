"""Drives an item node with `concurrency` above 1, or an executor.

Each item gets a turn as it is taken in. Outputs leave in the order of turns, unless the node says
`ordered=False`, and items with one `order_by` key run one at a time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from npipeline._graph.code import adapt
from npipeline._graph.specs import NodeKind
from npipeline._runtime.core.crew import Crew
from npipeline._runtime.core.node import Entry, Loop
from npipeline._runtime.core.recovery import report_bad_item
from npipeline._runtime.core.traffic import DONE, HAND, Hand, Holding, Waiting
from npipeline._runtime.drivers.restoring import Finished, Numbered, as_waiting
from npipeline._runtime.drivers.wiring import Driver, Wiring
from npipeline._runtime.steps.segments import Segment
from npipeline._runtime.steps.step import Step

# How many items may wait behind a slow one, per worker.
_WINDOW_PER_WORKER = 4
_NO_KEY: Any = object()


def loop_of_one(step: Step) -> Loop:
    """The loop that a pool's workers run."""
    is_sink = step.node.spec.kind is NodeKind.SINK
    return Segment(step.node.run, [replace(step, emits_in_order=is_sink)]).loop


def pool_driver(step: Step, loop: Loop) -> Driver:
    return lambda wiring: _Pool(step, loop, wiring).run()


@dataclass(eq=False, slots=True)
class _Turn:
    """One item in a pool, from its taking in until its outputs are delivered."""

    entry: Entry
    key: Hashable = _NO_KEY
    key_error: Exception | None = None
    hand: Hand | None = None
    is_begun: bool = False
    is_done: bool = False
    outputs: list[Entry] = field(default_factory=list)


class _Pool:
    """Workers start when there is work and end when there is none. One more task delivers."""

    def __init__(self, step: Step, loop: Loop, wiring: Wiring) -> None:
        self._node = node = step.node
        self._slots = step.slots
        self._loop = loop
        self._wiring = wiring
        self._inbox = wiring.inbox
        self._crew = Crew(node.run, has_hands=not node.plan.per_item)
        self._ordered = node.spec.ordered and node.spec.kind is not NodeKind.SINK
        self._order_by = None if node.spec.order_by is None else adapt(node.spec.order_by, 1)
        self._workers = self._starting = 0
        self._turns: dict[_Turn, None] = {}
        """Taken in and not yet delivered, in order."""
        self._deliverable: deque[_Turn] = deque()
        self._behind: dict[Hashable, deque[_Turn]] = {}
        """For each key that a worker is on, the turns that it will take next."""

    async def run(self) -> None:
        with Holding(self._list_turns, applies=not self._node.plan.per_item):
            self._crew.spawn(self._node.plan, self._deliver)
            await self._crew.join()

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
                self._crew.spawn(node.plan, self._work)
            if not deliverable or not deliverable[0].is_done:
                await inbox.until_changed()
                continue
            turn = deliverable.popleft()
            del self._turns[turn]
            if turn.outputs:
                for entry in turn.outputs if node.is_watched else ():
                    node.tell_emitted(*node.unwrap(entry))
                await self._wiring.feed_outputs(node, turn.outputs)

    async def _work(self) -> None:
        self._starting -= 1
        hand = None if self._node.plan.per_item else HAND.get()
        if hand is not None:
            hand.is_listed_by_pool = True
        while self._startable() > 0 and self._workers <= self._slots():
            if hand is not None and hand.traffic.is_gate_closed:
                await hand.traffic.pass_gate()
                continue
            turn = self._take_in()
            if self._needs_worker():
                self._inbox.changed.set()  # the inbox signals only its first entry
            if turn.key is _NO_KEY:
                await self._do(turn, hand)
            elif turn.key in self._behind:
                self._behind[turn.key].append(turn)
            else:
                queue = self._behind[turn.key] = deque([turn])
                while queue:
                    await self._do(queue.popleft(), hand)
                    if hand is not None:
                        await hand.traffic.pass_gate()
                del self._behind[turn.key]
        self._workers -= 1

    def _take_in(self) -> _Turn:
        turn = _Turn(entry := self._inbox.take())
        self._turns[turn] = None
        if self._ordered:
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

    async def _do(self, turn: _Turn, hand: Hand | None) -> None:
        node, entry, context = self._node, turn.entry, self._wiring.context
        turn.is_begun, turn.hand = True, hand
        if type(entry) is Finished:
            turn.outputs.append(entry.entry)
        elif turn.key_error is None:
            await self._loop((entry,), context, turn.outputs.append)
        else:
            item, ticket = node.receive(entry.entry if type(entry) is Numbered else entry)
            await report_bad_item(node, context, item, ticket, turn.key_error)
        node.run.raise_if_cancelling()
        turn.is_done = True
        if not self._ordered:
            self._deliverable.append(turn)
        self._inbox.changed.set()

    def _list_turns(self) -> Iterator[Waiting]:
        node = self._node
        for turn in self._turns:
            if turn.is_done:
                yield from (Waiting(node.id, node.unwrap(each)[0], DONE) for each in turn.outputs)
            elif turn.is_begun and turn.hand is not None:
                yield from turn.hand.list_holdings()
            else:
                yield as_waiting(node, turn.entry)
