"""Records what happens in one run of a pipeline, and at each of its nodes."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npipeline import (
    Action,
    CircuitState,
    DeadLetter,
    Failure,
    LineageRecord,
    OptimizationProfile,
    PipelineContext,
    PipelineExecutionError,
    PipelineGraph,
    ResilienceDecision,
    Rule,
    RunReport,
)
from npipeline._text import brief
from npipeline.extend import (
    NO_ITEM,
    Attempt,
    NodeKind,
    NodeSpec,
    NodeWatcher,
    Provenance,
    current_delivery,
    fingerprint,
    hookimpl,
    to_seconds,
)
from pytest_npipeline._errors import SharedItemError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.node_faults import NodeInjector, fires_after, fires_before
from pytest_npipeline._interception.injection import Injection
from pytest_npipeline._patching import Setting
from pytest_npipeline._support.comparing import Bag, same
from pytest_npipeline._virtual_time.activity import Activity
from pytest_npipeline._virtual_time.clocks import RunClock
from pytest_npipeline.adapters import INTERCEPTOR

_REUSING_ACTIONS = (Action.RETRY, Action.RESTART, Action.SPLIT, Action.DEAD_LETTER)


@dataclass(frozen=True, slots=True)
class TimelineEvent:
    """Something that happened `time` virtual seconds into a run.

    `kind` is "success", "fault", a decision ("retry", "restart", "split", "skip", "dead_letter",
    "fail"), or "circuit_open", "circuit_half_open" or "circuit_closed". `delay` is the wait that a
    decision or a fault began. `rule` made the decision, and `exhausted` says that its `then=` did.
    """

    time: float
    node_id: str
    kind: str
    item: Any = NO_ITEM
    attempt: int | None = None
    error: BaseException | None = None
    delay: float = 0.0
    rule: Rule | None = None
    exhausted: bool = False
    provenance: Provenance | None = field(default=None, repr=False, compare=False)
    order: int = field(default=0, repr=False, compare=False)


class Completion(NamedTuple):
    """Records that a node's code finished an item, or a part of a batch, without raising."""

    key: Hashable
    part: tuple[int, int] | None
    item: Any
    provenance: Provenance | None
    delivery: tuple[int, int] | None = None
    """The number by which a sink that defers its writes recognises an item that it already has."""

    @property
    def origins(self) -> frozenset[tuple[str, int]]:
        return frozenset() if self.provenance is None else self.provenance.origins()


class Recording:
    """Holds everything that happened in one run, except for its calls."""

    def __init__(
        self,
        context: PipelineContext,
        faults: Iterable[Fault],
        seed: int,
        clock: RunClock,
        activity: Activity,
        shared: Iterable[object],
    ) -> None:
        self.context = context
        self.clock = clock
        self.activity = activity

        self.injector = NodeInjector(faults, seed, clock)
        profile = context.execution_configuration.optimization_profile
        self.sharing = (
            SharingCheck(shared) if profile is OptimizationProfile.HIGH_THROUGHPUT else None
        )
        self.graph: PipelineGraph | None = None
        self.report: RunReport | None = None
        self.nodes: dict[str, NodeRecord] = {}
        self.timeline: list[TimelineEvent] = []
        self.errors: list[BaseException] = []
        self.dead_letters: list[DeadLetter] = []
        self.settled: list[LineageRecord] = []
        self.emissions: list[tuple[str, Hashable, Any]] = []
        """Every node's outputs in the order of time, as `(node id, key, item)`."""

    def copy(self, value: Any) -> Any:
        """Copy a value for the record. A watched method that the copying calls is not the job's call."""
        with Setting(INTERCEPTOR, None):
            return self.context.copy(value)

    def note(self, node_id: str, kind: str, **details: Any) -> None:
        time, order = self.clock.monotonic(), next(self.injector.order)
        self.timeline.append(TimelineEvent(time, node_id, kind, order=order, **details))

    def decisions(self, *kinds: str) -> list[TimelineEvent]:
        """Return the decisions of the policies. If `kinds` are given, return only those kinds."""
        return [
            event
            for event in self.timeline
            if event.error is not None and (not kinds or event.kind in kinds)
        ]


class NodeRecord(NodeWatcher):
    """Watches one node. It keeps copies of items, so a later node's changes to them do not show here."""

    def __init__(self, recording: Recording, spec: NodeSpec) -> None:
        self.spec = spec
        self.inputs: list[Any] = []
        self.arrived: dict[Hashable, Any] = {}
        """The inputs, by their keys."""
        self.outputs: list[Any] = []
        """What the node emitted. For a sink, each item that it took without raising, with repeats."""
        self.completions: list[Completion] = []
        """Completions are kept only for sinks, and for other nodes that are not idempotent."""
        self.checkpointed = 0
        """The number of completions that the last saved checkpoint covers."""
        self.restarted_at: list[int] = []
        """The number of inputs that the node had at each restart."""
        self.last_attempt = 1
        self.child_contexts: list[PipelineContext] = []
        self.recent_failures: list[BaseException] = []
        self.interruption: BaseException | None = None
        """The error that ended the last cancelled call. Its traceback shows where the call waited."""
        self._recording = recording
        self._activity = recording.activity
        self._injector = recording.injector
        self._copy = recording.copy
        self._faults = recording.injector.on_node(spec.id)
        self._is_source = spec.kind is NodeKind.SOURCE
        self._is_sink = spec.kind is NodeKind.SINK
        self._indexes: dict[Hashable, int] = {}
        self._sharing = None if self._is_source else recording.sharing

    @property
    def item_count(self) -> int:
        """The number of distinct items that the node has seen."""
        return len(self.inputs if self._is_source else self._indexes)

    def index_of(self, key: Hashable) -> int:
        """Return the number by which a fault's `item=` selects the item with this key."""
        return self._indexes.setdefault(key, len(self._indexes))

    def first_completions(self) -> list[Completion]:
        return self._sorted_completions()[0]

    def repeats(self) -> list[Completion]:
        """Return the completions for items on which the node had already done its work."""
        return self._sorted_completions()[1]

    def _sorted_completions(self) -> tuple[list[Completion], list[Completion]]:
        first: list[Completion] = []
        again: list[Completion] = []
        done: dict[Hashable, list[tuple[float, float]]] = {}
        for completion in self.completions:
            low, high = completion.part or (0, math.inf)
            spans = done.setdefault(completion.key, [])
            overlaps = any(low < end and start < high for start, end in spans)
            (again if overlaps else first).append(completion)
            spans.append((low, high))
        return first, again

    def given_again(self) -> set[tuple[str, int]]:
        """Return the items that a resuming source emitted just before a restart and again just after it.

        A value that also occurs twice with no restart in between is taken to be two different
        items.
        """
        if self.spec.on_restart != "resume" or not self.restarted_at:
            return set()
        found, bounds = set(), [0, *self.restarted_at, len(self.inputs)]
        stretches = [self.inputs[low:high] for low, high in itertools.pairwise(bounds)]
        for start, stretch in zip(bounds[1:], stretches[1:], strict=False):
            earlier = Bag(self.inputs[:start])
            for index, item in enumerate(stretch, start):
                comes_twice = any(_has_twice(each, item) for each in stretches)
                if comes_twice or not earlier.take(item):
                    break
                found.add((self.spec.id, index))
        return found

    def item_of(self, failure: Failure) -> Any:
        if failure.provenance is None:
            return NO_ITEM
        arrived = self.arrived.get(failure.provenance.key, NO_ITEM)
        return self._copy(failure.item) if arrived is NO_ITEM or self._is_source else arrived

    def received(self, item: Any, provenance: Provenance | None) -> None:
        self._activity.progress += 1
        self.inputs.append(item := self._copy(item))
        if provenance is not None and not self._is_source:
            self.arrived[key := provenance.key] = item
            # Items are numbered by key, so an item keeps its number when a composite retries it.
            self.index_of(key)

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        self._activity.progress += 1
        if self._recording.sharing is not None:
            self._recording.sharing.emitted(self.spec.id, item, provenance)
        if not self._is_sink:
            self._activity.items.count(self.spec.id)
            self.outputs.append(item := self._copy(item))
            self._recording.emissions.append(
                (self.spec.id, provenance.key if provenance else None, item)
            )

    async def before(self, attempt: Attempt) -> None:
        self.last_attempt = attempt.number
        # A node is still closed after a crash, so that it frees what it holds.
        if attempt.phase != "close":
            self._injector.raise_if_crashed()
        if self._is_source and attempt.phase == "item":
            self.index_of(attempt.key)
        if self._sharing is not None:
            self._sharing.began(attempt)
        if self._faults:
            await self._inject(attempt, fires_before)

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        # The node may have caught the crash, or raised something else on its way out.
        self._injector.raise_if_crashed()
        self._injector.note_end(self.spec.id, attempt.key, error)
        if self._sharing is not None:
            self._sharing.ended(attempt)
        if error is not None:
            self._note_failure(attempt, error)
            return
        item = self._item_in(attempt)
        if attempt.phase != "item":
            self._activity.progress += 1
        elif item is NO_ITEM:
            return  # The source has reached its end.
        elif self._is_sink or not self.spec.idempotent:
            delivery = current_delivery()
            self.completions.append(
                Completion(
                    attempt.key, attempt.part, item, attempt.provenance, delivery and delivery[:2]
                )
            )
            if self._is_sink:
                self.outputs.append(item)
        if self._faults:
            await self._inject(attempt, fires_after)
        if attempt.phase == "item":
            self._recording.note(self.spec.id, "success", item=item, attempt=attempt.number)
            breaker = self.spec.circuit_breaker
            if breaker is not None and breaker.sampling_window is None:
                self.recent_failures.clear()

    def call_began(self) -> None:
        self._activity.call_began(self.spec.id)

    def call_ended(self) -> None:
        self._activity.call_ended(self.spec.id)

    def child_started(self, context: PipelineContext) -> None:
        self.child_contexts.append(context)

    def _item_in(self, attempt: Attempt) -> Any:
        """Return the attempt's item as it was when it arrived."""
        if attempt.phase != "item" or self._is_source:
            return attempt.item
        item = self.arrived[attempt.key]
        return item if attempt.part is None else item[slice(*attempt.part)]

    async def _inject(self, attempt: Attempt, fires: Callable[..., bool]) -> None:
        faults = [
            armed
            for armed in self._faults
            if fires(armed.fault, attempt.phase, is_source=self._is_source)
        ]
        index = self.index_of(attempt.key) if attempt.phase == "item" else None
        try:
            await self._injector.inject(faults, attempt, self._item_in(attempt), index)
        except BaseException as error:
            self._note_failure(attempt, error)
            raise

    def _note_failure(self, attempt: Attempt, error: BaseException) -> None:
        if not isinstance(error, Exception):
            self.interruption = error
        if isinstance(error, asyncio.CancelledError):
            self._injector.note_cancelled(self.spec.id, error, attempt)
        if self.spec.circuit_breaker is not None:
            self.recent_failures.append(error)


def _has_twice(items: list[Any], item: Any) -> bool:
    return sum(same(item, other) for other in items) > 1


class Recorder:
    """The engine plugin that fills a run's recording."""

    observes_isolated_children = True

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        recording.injector.on_injection = self._note_injection

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher:
        record = self._recording.nodes[node.id] = NodeRecord(self._recording, node)
        return record

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        recording = self._recording
        recording.graph = graph
        for armed in recording.injector.armed:
            is_node = any(node.id == armed.fault.node_id for node in graph.walk())
            armed.targets_calls = armed.fault.needs_call or not is_node
        if recording.sharing is not None:
            recording.sharing.note_graph(graph)

    @hookimpl
    def npipeline_run_finished(self, report: RunReport, error: BaseException | None) -> None:
        recording = self._recording
        recording.report = report
        cause = None if error is None else error.__cause__
        if cause is not None and isinstance(error, PipelineExecutionError):
            recording.injector.note_end(error.node_id, None, cause)
            recording.injector.credit(cause, "fail")
            if all(cause is not known for known in recording.errors):
                recording.errors.append(cause)

    @hookimpl
    def npipeline_decision(self, failure: Failure, decision: ResilienceDecision) -> None:
        recording = self._recording
        record = recording.nodes[failure.node_id]
        # A composite only passes its child's error on.
        if failure.origin_node_id == failure.node_id:
            recording.errors.append(failure.error)
        if recording.sharing is not None:
            recording.sharing.decided(failure, decision.action)
        if decision.action.value == "restart":
            record.restarted_at.append(len(record.inputs))
        recording.note(
            failure.node_id,
            decision.action.value,
            item=record.item_of(failure),
            attempt=failure.attempt,
            error=failure.error,
            delay=decision.delay,
            rule=decision.rule,
            exhausted=decision.exhausted,
            provenance=failure.provenance,
        )
        recording.injector.note_decision(failure, decision.action.value)

    @hookimpl
    def npipeline_dead_lettered(self, letter: DeadLetter) -> None:
        recording = self._recording
        recording.dead_letters.append(letter)
        recording.injector.credit(letter.error, "dead_letter")

    @hookimpl
    def npipeline_circuit_changed(self, node_id: str, state: CircuitState) -> None:
        recording = self._recording
        recording.note(node_id, f"circuit_{state}")
        failures = recording.nodes[node_id].recent_failures
        if state is CircuitState.OPEN:
            for error in failures:
                recording.injector.credit(error, "circuit_open")
        failures.clear()

    @hookimpl
    def npipeline_item_settled(self, record: LineageRecord) -> None:
        recording = self._recording
        recording.activity.progress += 1
        recording.settled.append(record)

    def _note_injection(self, injection: Injection) -> None:
        recording = self._recording
        record, delay = (
            recording.nodes.get(injection.node_id),
            to_seconds(injection.fault.delay, "delay"),
        )
        attempt = 1 if record is None else record.last_attempt
        recording.note(
            injection.node_id, "fault", item=injection.item, attempt=attempt, delay=delay
        )


class SharingCheck:
    """Detects a node that changes an item which `HIGH_THROUGHPUT` passes on without a copy.

    `error` describes the first such change in the run. Objects in `shared` may change.
    """

    def __init__(self, shared: Iterable[object]) -> None:
        self.error: SharedItemError | None = None
        self._shared = {id(value): value for value in shared}
        self._broadcasters: set[str] = set()
        self._arrivals: dict[tuple[str, Hashable], int] = {}
        self._broadcasts: dict[tuple[str, int], list[tuple[str, Any, int]]] = defaultdict(list)

    def note_graph(self, graph: PipelineGraph) -> None:
        consumers = Counter(edge.source for edge in graph.edges)
        for node in graph.nodes:
            if consumers[node.id] > 1 and node.kind is not NodeKind.ROUTE:
                self._broadcasters.add(node.id)
            if node.child is not None:
                self.note_graph(node.child)

    def emitted(self, node_id: str, item: Any, provenance: Provenance | None) -> None:
        if node_id in self._broadcasters and provenance is not None:
            broadcast = (node_id, item, self._mark(item))
            for origin in provenance.origins():
                self._broadcasts[origin].append(broadcast)

    def began(self, attempt: Attempt) -> None:
        if attempt.phase == "item" and attempt.provenance is not None:
            place = (attempt.node_id, attempt.provenance.key)
            self._arrivals.setdefault(place, self._mark(attempt.item))

    def ended(self, attempt: Attempt) -> None:
        if not self._was_changed(attempt.node_id, attempt.item, attempt.provenance):
            return
        assert attempt.provenance is not None
        for origin in attempt.provenance.origins():
            for sender, item, mark in self._broadcasts.get(origin, ()):
                if self._mark(item) != mark:
                    self._note(attempt.node_id, item, f"the other branches of {sender!r} get")

    def decided(self, failure: Failure, action: Action) -> None:
        node_id, item = failure.node_id, failure.item
        if action in _REUSING_ACTIONS and self._was_changed(node_id, item, failure.provenance):
            receiver = "the dead letter" if action is Action.DEAD_LETTER else "its next attempt"
            self._note(node_id, item, f"{receiver} gets")

    def _was_changed(self, node_id: str, item: Any, provenance: Provenance | None) -> bool:
        mark = None if provenance is None else self._arrivals.get((node_id, provenance.key))
        return mark is not None and mark != self._mark(item)

    def _mark(self, item: Any) -> int:
        return fingerprint(item, self._shared)

    def _note(self, node_id: str, item: Any, receiver: str) -> None:
        self.error = self.error or SharedItemError(
            f"{node_id!r} changed its item to {brief(item)}, and under HIGH_THROUGHPUT {receiver} "
            "the same object. Build a new item in the node, or use the default profile."
        )
