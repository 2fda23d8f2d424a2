"""Drives every operator, such as a batch, a join or an aggregate.

An operator is a plain object without asyncio. This module does its waiting, handles its tickets and errors,
and moves its watermark. What the operator calls a receipt is a ticket, and the holds on a ticket keep a
later node's watermark from passing the item.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from datetime import datetime
from typing import Any

from npipeline._copying import IMMUTABLE_TYPES
from npipeline._errors import CheckpointError, StateLimitError
from npipeline._graph.code import NodeCode, adapt
from npipeline._graph.specs import STARTS, NodeKind
from npipeline._operators.base import Operator, Port
from npipeline._operators.event_time import PartitionKey
from npipeline._report import Fate
from npipeline._runtime.core import tickets
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.drivers.wiring import Driver, Wiring, resumed_state
from npipeline._runtime.nodes.node import Entry, Node, is_awaitable
from npipeline._runtime.nodes.recovery import Classifier
from npipeline._runtime.nodes.scopes import scope_key, settle
from npipeline._runtime.watermarks.paths import regroups
from npipeline._runtime.watermarks.tracker import PartitionsError

_PLAIN_TYPES = IMMUTABLE_TYPES | {tuple}


def operator_driver(node: Node) -> Driver:
    meter = Meter(node.run.pacer)
    adapted: dict[tuple[int, int], NodeCode] = {}  # all the children of a composite share it
    return lambda wiring: _OperatorDriver(node, wiring, meter, adapted).run()


class _OperatorDriver:
    """Runs one operator to the end of its input, and implements the `Host` protocol for it."""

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
        self.saves_state = node.job_state is not None
        self.ports: Sequence[Port] = [
            Port(edge.source, edge.side) for edge in node.plan.level.incoming[node.id]
        ]
        assert node.spec.operator is not None
        self._operator = node.spec.operator.create(self)
        self._probes = {
            port: [self.bind(probe, 1) for probe in self._operator.probes(port)]
            for port in self.ports
        }
        self._classify = Classifier(node, wiring.context, self._place)
        self._updater = _WatermarkUpdater(node, self._operator, self.ports)
        self._regroups = regroups(node.spec)
        self._open_ports = len(self.ports)
        self._restored: list[Ticket] = []

    async def run(self) -> None:
        updater, inbox, has_ended = self._updater, self._wiring.inbox, False
        try:
            self._restore()
            updater.start(inbox)
            await self._take_all()
            has_ended = not inbox.cut_short
        finally:
            updater.close(has_ended=has_ended or inbox.abandoned)

    def _restore(self) -> None:
        node, run = self._node, self._node.run
        if node.job_state is None:
            return
        if (state := resumed_state(node).get("state")) is not None:
            try:
                self._operator.restore(state)
            except CheckpointError as error:
                raise fatal(node.plan, error) from None
        run.watermarks.hold_restored((node.id, "state"), self._restored)
        self._restored = []
        node.job_state.savers[node.id] = self._state

    async def _take_all(self) -> None:
        updater, inbox, meter = self._updater, self._wiring.inbox, self._meter
        tracker = updater.tracker
        while self._open_ports:
            if self._outputs or self._released:
                await self._hand_on()
            elif meter.count and meter.count >= meter.limit:
                await meter.pace()
                updater.check_idleness()
            elif tracker is not None and tracker.has_news:
                updater.catch_up()
            elif not inbox.entries:
                await self._wait()
            elif (rest := self._take_some()) is not None:
                await rest
        await self._hand_on()

    def _take_some(self) -> Awaitable[None] | None:
        """Take items until there is an output to pass on, or one of them has to wait.

        Most items run no other code in the driver, so for speed this loop makes the first attempt itself.
        """
        node, operator, updater, meter = self._node, self._operator, self._updater, self._meter
        inbox, outputs, released = self._wiring.inbox, self._outputs, self._released
        entries, probes, is_bare = inbox.entries, self._probes, not node.run.tracked
        is_watched, keeps_items, place = node.is_watched, node.keeps_items, None
        while entries:
            port, item = inbox.take()
            if type(item) is End:
                self._end_port(port, item)
                break
            meter.count += 1
            if is_bare and not is_watched:
                node.counts.received += 1
                ticket = None
            else:
                item, ticket = node.receive(item)
                if is_watched:
                    return self._after(self._classify(port, item, ticket), port, ticket)
            if own_probes := probes[port]:
                arrived = node.copy(item) if keeps_items else item
                answers: list[Any] = []
                begun: Awaitable[Any] | BaseException | None = None
                try:
                    for probe in own_probes:
                        answers.append(answer := probe(item))
                        if type(answer) not in _PLAIN_TYPES and is_awaitable(answer):
                            begun = self._place(port, item, answers)
                            break
                    else:
                        place = operator.place(port, answers)
                except BaseException as error:
                    begun = error
                if begun is not None:
                    classifying = self._classify.go_on(port, item, arrived, ticket, begun)
                    return self._after(classifying, port, ticket)
            if (rest := self._take(port, item, ticket, place)) is not None:
                return rest
            if outputs or released or meter.count >= meter.limit or updater.tracker is not None:
                break
        return None

    def _take(
        self, port: Port, item: Any, ticket: Ticket | None, place: Any
    ) -> Awaitable[None] | None:
        updater = self._updater
        if ticket is not None and self._regroups:
            if updater.tracker is not None and self._operator.time is not None:
                updater.tracker.arrive(ticket, place[0], place[1])
            ticket.drop_holds()
        try:
            rest = self._operator.on_item(port, item, ticket, place)
        except Exception as error:
            raise self._failure(error) from None
        if rest is not None:
            return self._finish(rest, port, place)
        if updater.partitions:
            self._operator.time.note(updater.partitions[port], place[0], place[1])  # type: ignore[union-attr]
        return None

    async def _finish(self, rest: Awaitable[None], port: Port, place: Any) -> None:
        node, time, partitions = self._node, self._operator.time, self._updater.partitions
        try:
            await node.calling(rest, "item")
            node.run.raise_if_cancelling()
        except Exception as error:
            raise self._failure(error) from None
        if time is not None and partitions:
            time.note(partitions[port], place[0], place[1])

    async def _after(
        self, classifying: Awaitable[tuple[Any, Any] | None], port: Port, ticket: Ticket | None
    ) -> None:
        if (classified := await classifying) is not None:
            item, place = classified
            if (rest := self._take(port, item, ticket, place)) is not None:
                await rest

    async def _place(self, port: Port, item: Any, answers: list[Any] | None = None) -> Any:
        """Work out the item's key and time. `answers` holds earlier results; the last is not yet awaited."""
        answers = answers or []
        for index, probe in enumerate(self._probes[port]):
            if index == len(answers):
                answers.append(probe(item))
            if is_awaitable(answers[index]):
                answers[index] = await answers[index]
                # The user's function may have swallowed a cancellation.
                self._node.run.raise_if_cancelling()
        return self._operator.place(port, answers)

    def _end_port(self, port: Port, end: End) -> None:
        self._open_ports -= 1
        is_last = not self._open_ports
        self._operator.on_end(port, cut_short=end.cut_short, is_last=is_last)
        self._updater.end_port(port, cut_short=end.cut_short, is_last=is_last)

    async def _hand_on(self) -> None:
        released, outputs = self._released, self._outputs
        self._released, self._outputs = [], []
        for ticket, fate in released:
            await settle(ticket, fate, self._wiring.context)
        if outputs:
            await self._wiring.feed_outputs(self._node, outputs)

    async def _wait(self) -> None:
        """Wait until the inbox changes, or a deadline has come."""
        inbox, clock, updater = self._wiring.inbox, self._node.run.clock, self._updater
        updater.check_idleness()
        if self._outputs or self._released or (updater.tracker and updater.tracker.has_news):
            return
        own = self._operator.deadline
        deadline = min(own, updater.deadline)
        if deadline == math.inf:
            await inbox.until_changed()
            return
        if (seconds := deadline - clock.monotonic()) > 0:
            timer = start_task(functools.partial(clock.sleep, seconds), self.node_id)
            timer.add_done_callback(lambda _: inbox.changed.set())
            try:
                # No timed wait is counted here: idleness matters only while a read waits, and that is
                # counted.
                await inbox.until_changed(is_timed=own < math.inf)
                if not timer.done():
                    return
            finally:
                timer.cancel()
                await asyncio.wait([timer])
        if deadline == own:
            self._operator.on_timer()
        else:
            updater.check_idleness(deadline)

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

    @functools.cached_property
    def ports_end_together(self) -> bool:
        plan = self._node.plan
        sources = [
            {spec.id for spec in plan.upstream(port.feeder) if spec.kind in STARTS}
            for port in self.ports
        ]
        return all(each == sources[0] for each in sources)

    def is_sure_to_end(self, port: Port) -> bool:
        upstream = self._node.plan.upstream(port.feeder)
        return all(is_plain_sequence(spec) for spec in upstream if spec.kind is NodeKind.SOURCE)

    def date(self) -> datetime:
        return self._node.run.clock.now()

    def now(self) -> float:
        return self._node.run.clock.monotonic()

    def emit(self, item: Any, receipt: Ticket | None) -> None:
        if receipt is not None and self._updater.feed is not None:
            self._updater.feed.add_hold(receipt)
        self._outputs.append(self._node.emit(item, receipt))

    def emit_early(self, item: Any, receipt: Ticket | None) -> Callable[[], None] | None:
        self.emit(item, receipt)
        if receipt is None or not (holds := receipt.holds):
            return None
        for hold in holds:
            hold.counts = False

        def let_it_count() -> None:
            for hold in holds:
                hold.count_from_now()

        return let_it_count

    def let_time_pass(self, receipt: Ticket | None) -> None:
        if receipt is not None:
            receipt.drop_holds()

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

    def receipt_for_restored(self, key: Hashable) -> Ticket | None:
        ticket = self.receipt_for(("restored", key), ())
        if ticket is not None:
            self._restored.append(ticket)
        return ticket

    def receipt_for_batch(self, elements: Sequence[Ticket]) -> Ticket | None:
        return tickets.for_batch(self.node_id, elements) if elements else None

    def receipt_for_group(self, key: Hashable) -> Ticket | None:
        if not self._node.run.tracked:
            return None
        group = tickets.derive((self.node_id, scope_key(self._wiring.context), key))
        if self._node.job_state is not None:
            self._node.job_state.collectors.add(group)
        return group

    def add_to_group(self, group: Ticket | None, receipt: Ticket | None) -> None:
        if group is not None and receipt is not None and self._node.run.settles:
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


class _WatermarkUpdater:
    """Moves an operator's watermark, and tells later nodes. Without event time, it does nothing."""

    def __init__(self, node: Node, operator: Operator, ports: Sequence[Port]) -> None:
        watermarks = node.run.watermarks
        self._node = node
        self._operator = operator
        self._time = operator.time
        self._paths = paths = watermarks.path_finder.by_node.get(node.id)
        self._throttles = watermarks.throttles.get(node.id, [])
        self.tracker = watermarks.trackers.get(node.id)
        self.feed = watermarks.feeds.get(node.id)
        """The operator's outputs, if a later node tracks them with holds."""
        self.partitions: dict[Port, PartitionKey] = {}
        """The partition behind each open port, if the watermark can simply follow each port's items."""
        if paths is not None and paths.method == "edges" and self._time is not None:
            self.partitions = {port: (paths.origins[port.feeder][0].id, None) for port in ports}

    def start(self, inbox: Channel) -> None:
        """Begin to follow the inputs. Call this after the operator has restored its saved state."""
        tracker, operator = self.tracker, self._operator
        if tracker is not None:
            tracker.attach(self._time, inbox.changed.set)
            if self.feed is not None:
                self.feed.quiet_since = lambda: None if operator.size else tracker.quiet_since()
        elif self._time is not None:
            self._time.follow(list(self.partitions.values()))
            self._warn_if_blind()

    def end_port(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        if cut_short or is_last:
            return
        if self.tracker is not None:
            self.tracker.end_edge(port.feeder)
        elif self._time is not None and self.partitions.pop(port, None):
            self._time.follow(list(self.partitions.values()))

    @property
    def deadline(self) -> float:
        deadline = math.inf if self.tracker is None else self.tracker.deadline
        for throttle in self._throttles:
            deadline = min(deadline, throttle.deadline)
        return deadline

    def catch_up(self) -> None:
        assert self.tracker is not None
        try:
            self.tracker.catch_up()
        except PartitionsError as error:
            raise self._failure(error) from None

    def check_idleness(self, at_least: float = -math.inf) -> None:
        """Check for idle and far-ahead sources. A timer may fire early, so its deadline is `at_least`."""
        if self._time is None or (self.tracker is None and not self._throttles):
            return
        run = self._node.run
        now = max(at_least, run.clock.monotonic())
        if self.tracker is not None:
            try:
                self.tracker.check_idleness(now)
            except PartitionsError as error:
                raise self._failure(error) from None
        # If items are acknowledged, each one in a group keeps its ticket, and so takes memory too.
        held = math.inf if run.settles else self._operator.size
        for throttle in self._throttles:
            throttle.adjust(self._time, held, now)

    def close(self, *, has_ended: bool) -> None:
        for throttle in self._throttles:
            throttle.resume()
        if self.feed is not None:
            self.feed.end(cut_short=not has_ended)

    def _warn_if_blind(self) -> None:
        node, paths = self._node, self._paths
        if paths is None or node.plan.per_item:
            return
        assert self._time is not None
        if paths.method == "end" or self._time.idle_timeout is not None:
            effect = "time passes only at the end of its input"
            node.services.logger.warning(
                "Node %r cannot see which items are on their way through %r, since that may be "
                "restarted, so %s. Give the nodes inside that composite their own policies, in "
                "place of its restart.",
                node.id,
                paths.obstacle,
                effect if paths.method == "end" else "idle_timeout= has no effect",
                extra={"node_id": node.id},
            )

    def _failure(self, error: PartitionsError) -> NodeFailure:
        assert isinstance(error.__cause__, Exception)
        note = f"The partitions() of the source {error.args[0]!r} raised this."
        return fatal(self._node.plan, error.__cause__, note, "node")
