"""Drives an item node with `concurrency` above 1, or an executor."""

from __future__ import annotations

from npipeline._graph.specs import NodeKind
from npipeline._runtime.crew import Crew
from npipeline._runtime.node import Entry, Node
from npipeline._runtime.segments import Loop, Segment
from npipeline._runtime.wiring import Driver, Wiring

# How many finished items may wait behind a slow one, per worker.
_WINDOW_PER_WORKER = 4


def concurrent_driver(node: Node) -> Driver:
    loop = Segment(node.run, [node]).loop
    if node.spec.kind is not NodeKind.SINK:
        node.emit_tells_watchers = False

    async def drive(wiring: Wiring) -> None:
        await _Pool(node, loop, wiring).run()

    return drive


class _Pool:
    """Workers start when there is work and end when there is none. One more task delivers."""

    def __init__(self, node: Node, loop: Loop, wiring: Wiring) -> None:
        self._node = node
        self._loop = loop
        self._wiring = wiring
        self._inbox = wiring.inbox
        self._crew = Crew(node.run)
        self._ordered = node.spec.ordered and node.spec.kind is not NodeKind.SINK
        self._workers = self._starting = 0
        self._started = self._finished = self._delivered = 0
        self._results: dict[int, list[Entry]] = {}

    async def run(self) -> None:
        self._crew.spawn(self._node, self._deliver)
        await self._crew.join()

    def _startable(self) -> int:
        room = self._node.slots * _WINDOW_PER_WORKER - self._started + self._delivered
        return min(len(self._inbox.entries), room)

    async def _deliver(self) -> None:
        inbox = self._inbox
        while not inbox.ended or self._delivered < self._started:
            while self._workers < self._node.slots and self._starting < self._startable():
                self._workers += 1
                self._starting += 1
                self._crew.spawn(self._node, self._work)
            outputs = self._results.pop(self._delivered, None)
            if outputs is None:
                inbox.changed.clear()
                await inbox.changed.wait()
                continue
            self._delivered += 1
            if outputs:
                for entry in outputs if self._node.watchers else ():
                    self._node.tell_emitted(*self._node.unwrap(entry))
                await self._wiring.feed(outputs)

    async def _work(self) -> None:
        self._starting -= 1
        while self._startable() > 0 and self._workers <= self._node.slots:
            turn = self._started
            self._started += 1
            outputs: list[Entry] = []
            entry = self._inbox.take()
            if self._workers < self._node.slots and self._starting < self._startable():
                self._inbox.changed.set()  # the inbox signals only its first entry
            await self._loop((entry,), self._wiring.context, outputs.append)
            self._node.run.raise_if_cancelling()
            self._results[turn if self._ordered else self._finished] = outputs
            self._finished += 1
            self._inbox.changed.set()
        self._workers -= 1
