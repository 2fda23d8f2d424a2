"""The one driver of all operators. It does their waiting, and handles their tickets and errors."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._graph.code import NodeCode, adapt
from npipeline._graph.specs import NodeKind
from npipeline._operators.base import Operator, Port
from npipeline._operators.kinds import OPERATORS
from npipeline._report import Fate
from npipeline._runtime.core.channel import End
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.node import Entry, Node, is_awaitable
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.core.scopes import scope_key, settle
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.drivers.examining import Examiner
from npipeline._runtime.drivers.restoring import resumed_state
from npipeline._runtime.drivers.wiring import Driver, Wiring
from npipeline._runtime.tracking import tickets
from npipeline._runtime.tracking.tickets import Ticket


def operator_driver(node: Node) -> Driver:
    meter = Meter(node.run.pacer)
    adapted: dict[tuple[int, int], NodeCode] = {}  # shared by the children of a composite
    return lambda wiring: _OperatorDriver(node, wiring, meter, adapted).run()


class _OperatorDriver:
    """The operator's `Host`."""

    is_awaitable = staticmethod(is_awaitable)

    def __init__(
        self, node: Node, wiring: Wiring, meter: Meter, adapted: dict[tuple[int, int], NodeCode]
    ) -> None:
        self._node = node
        self._wiring = wiring
        self._meter = meter
        self._adapted = adapted
        self._outputs: list[Entry] = []
        self._released: list[tuple[Ticket, Fate | None]] = []
        self.node_id = node.id
        self.max_state_items = node.spec.max_state_items
        self.saves_state = node.run.progress is not None and not node.plan.per_item
        self.ports: Sequence[Port] = [
            Port(edge.source, edge.side) for edge in node.plan.level.incoming[node.id]
        ]
        self._operator = OPERATORS[node.spec.kind](node.spec.target, self)
        self._probes: dict[Port, list[Callable[..., Any]]] = {}

    async def run(self) -> None:
        node, operator, inbox, meter = self._node, self._operator, self._wiring.inbox, self._meter
        if self.saves_state and node.run.progress is not None:
            if (state := resumed_state(node).get("state")) is not None:
                operator.restore(state)
            node.run.progress.savers[node.id] = self._state
        examine = Examiner(node, self._wiring.context, self._place)
        examines = bool(node.watchers) or type(operator).place is not Operator.place
        open_ports = len(self.ports)
        while open_ports:
            if self._outputs or self._released:
                await self._hand_on()
            elif not inbox.entries:
                await self._wait()
            else:
                port, entry = inbox.take()
                if type(entry) is End:
                    open_ports -= 1
                    operator.on_end(port, cut_short=entry.cut_short, is_last=not open_ports)
                    continue
                item, ticket = node.receive(entry)
                examined = await examine(port, item, ticket) if examines else (item, None)
                if examined is not None:
                    try:
                        rest = operator.on_item(port, examined[0], ticket, examined[1])
                        if rest is not None:
                            await node.calling(rest, "item")
                            node.run.raise_if_cancelling()
                    except Exception as error:
                        raise self._failure(error) from None
                meter.count += 1
                if meter.count >= meter.limit:
                    await self._hand_on()
                    await meter.pace()
        await self._hand_on()

    async def _place(self, port: Port, item: Any) -> Any:
        probes = self._probes.get(port)
        if probes is None:
            probes = self._probes[port] = [self.bind(f, 1) for f in self._operator.probes(port)]
        answers = []
        for probe in probes:
            answer = probe(item)
            if is_awaitable(answer):
                answer = await answer
                self._node.run.raise_if_cancelling()  # the user's function may have swallowed it
            answers.append(answer)
        return self._operator.place(port, answers)

    async def _hand_on(self) -> None:
        released, outputs = self._released, self._outputs
        self._released, self._outputs = [], []
        for ticket, fate in released:
            await settle(ticket, fate, self._wiring.context)
        if outputs:
            await self._wiring.feed_outputs(self._node, outputs)

    async def _wait(self) -> None:
        """Until the inbox changes, or the operator's deadline has come."""
        inbox, clock, deadline = self._wiring.inbox, self._node.run.clock, self._operator.deadline
        if deadline == math.inf:
            await inbox.until_changed()
            return
        if (seconds := deadline - clock.monotonic()) > 0:
            timer = start_task(functools.partial(clock.sleep, seconds), self.node_id)
            timer.add_done_callback(lambda _: inbox.changed.set())
            try:
                await inbox.until_changed(is_timed=True)
                if not timer.done():
                    return
            finally:
                timer.cancel()
                await asyncio.wait([timer])
        self._operator.on_timer()

    def _failure(self, error: Exception) -> NodeFailure:
        if isinstance(error, NodeFailure | StateLimitError):
            return fatal(self._node.plan, error)
        return NodeFailure(self._node.plan, error, self._operator.failure_note)

    def _state(self) -> dict[str, Any]:
        state = self._operator.snapshot()
        return {"state": state} if state else {}

    @functools.cached_property
    def can_be_given_again(self) -> bool:
        sources = [spec for spec in self._node.plan.upstream() if spec.kind is NodeKind.SOURCE]
        return all(spec.on_settled is not None for spec in sources)

    def now(self) -> float:
        return self._node.run.clock.monotonic()

    def emit(self, item: Any, receipt: Ticket | None) -> None:
        self._outputs.append(self._node.emit(item, receipt))

    def release(self, receipt: Ticket | None, *, filtered: bool = False) -> None:
        self._node.counts.filtered += filtered
        if receipt is not None:
            self._released.append((receipt, Fate.FILTERED if filtered else None))

    def count_held_back(self, items: int) -> None:
        self._node.note_held_back(items)

    def receipt_for(self, key: Hashable, inputs: Iterable[Ticket | None]) -> Ticket | None:
        if not self._node.run.tracked:
            return None
        inputs = list(inputs)
        keys = (each and each.key for each in inputs)
        return tickets.derive((self.node_id, key, *keys), filter(None, inputs))

    def receipt_for_batch(self, elements: Sequence[Ticket]) -> Ticket | None:
        return tickets.for_batch(self.node_id, elements) if elements else None

    def receipt_for_group(self, key: Hashable) -> Ticket | None:
        run = self._node.run
        if not run.tracked:
            return None
        group = tickets.derive((self.node_id, scope_key(self._wiring.context), key))
        if self.saves_state:
            run.collectors.add(group)
        return group

    def add_to_group(self, group: Ticket | None, receipt: Ticket | None) -> None:
        if group is not None and receipt is not None:
            group.adopt(receipt)

    def copy(self, item: Any, *, again: bool) -> Any:
        node = self._node
        if again:
            return node.copy_for_another(item, "one of its pairs or windows", at_once=True)
        return node.copy(item)

    def copy_setting(self, value: Any) -> Any:
        return self._wiring.context.copy(value)

    def bind(self, function: Callable[..., Any], arity: int) -> Callable[..., Any]:
        if (key := (id(function), arity)) not in self._adapted:
            self._adapted[key] = adapt(function, arity)
        code = self._adapted[key]
        return (
            functools.partial(code.call, self._wiring.context) if code.takes_context else function
        )
