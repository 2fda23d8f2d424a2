"""Turns a finished run into data for the reports: its recovery coverage and its timeline."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from npipeline import Action, CompositeNaming, PipelineGraph, RulePolicy
from npipeline._text import brief
from npipeline.extend import NO_ITEM, Edge, Location, NodeKind, NodeSpec, to_seconds
from pytest_npipeline._current import CurrentTest, session_options
from pytest_npipeline._harness.rendering import describe_event
from pytest_npipeline._harness.setup import WRAPPER_ID, is_gate, is_harness_node
from pytest_npipeline._reporting.coverage import WHOLE_PIPELINE, Coverage, PathKey, learn
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._support.objects import is_hidden_file
from pytest_npipeline._support.text import brief_error

if TYPE_CHECKING:
    from pytest_npipeline._faults import Fault
    from pytest_npipeline._harness.outcome import PipelineRun
    from pytest_npipeline._harness.recording import TimelineEvent

_NOWHERE = Location("", 0)
_PORTS = (NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)


def report_run(test: CurrentTest, run: PipelineRun) -> None:
    """Add a finished run to the test's journal, with its recovery coverage and its timeline."""
    journal = journal_of(test)
    journal.add_run(len(run.injector.injections), run.injector.clock.skipped, run.seed)
    # A replay, and a run with a gate in it, do not have the graph that the user wrote.
    is_users_graph = not run.is_replay and not any(map(is_gate, run.recording.nodes))
    if session_options().measures_coverage and is_users_graph and run.graph.nodes:
        _Observation(run, journal.coverage).add(run.graph.child_graphs.get(WRAPPER_ID, run.graph))
    if not run.setup.generated:
        journal.add_timeline(functools.partial(timeline_of, run))


class _Observation:
    def __init__(self, run: PipelineRun, coverage: Coverage) -> None:
        self._run = run
        self._coverage = coverage
        self._events: dict[str, list[TimelineEvent]] = defaultdict(list)
        for event in run.recording.timeline:
            self._events[event.node_id].append(event)

    def add(self, graph: PipelineGraph) -> str:
        coverage = self._coverage
        key, location = _identify(graph)
        learn(coverage.names, (key,), (graph.name, *location))
        for edge in graph.edges:
            learn(coverage.edges, (key, _short(edge.source), _short(edge.target)), (_label(edge),))
        for node in graph.nodes:
            name, is_mocked = _short(node.id), node.id in self._run.mocked
            learn(coverage.kinds, (key, name), ("" if is_mocked else node.kind_name,))
            # A definition that stands in for a composite is a mock, and not the user's pipeline.
            if node.child is not None and not is_mocked:
                learn(coverage.children, (key, name, self.add(node.child)), ())
            if makes_calls := bool(self._run.calls_within(node.id)):
                learn(coverage.callers, (key, name), ())
            for path, taken, description in self._node_paths(key, node):
                learn(coverage.paths, path, (taken, taken, description))
            for path, events, description in self._policy_paths(key, node):
                # Once a node with no calls has taken a default policy's rule, the rule cannot be dead code.
                is_sure = node.policy is None and not makes_calls
                within = any(is_sure or not self._came_from_around(event) for event in events)
                learn(coverage.paths, path, (bool(events), within, description))
        return key

    def _node_paths(self, key: str, node: NodeSpec) -> Iterator[tuple[PathKey, bool, str]]:
        name, events, place = _short(node.id), self._events[node.id], _in_users_code(node.location)
        if node.kind not in _PORTS:
            yield PathKey(key, name, *place, 0, "node"), self._ran(node), "runs unmocked"
        if node.circuit_breaker is not None:
            opened = any(event.kind == "circuit_open" for event in events)
            yield PathKey(key, name, *place, 0, "open"), opened, "circuit breaker opens"

    def _policy_paths(
        self, key: str, node: NodeSpec
    ) -> Iterator[tuple[PathKey, list[TimelineEvent], str]]:
        """Yield each path of the node's policy, with the decisions that took it."""
        name, events, policy = _short(node.id), self._events[node.id], node.effective_policy
        owner = WHOLE_PIPELINE if node.policy is None else name
        decisions = [event for event in events if event.error is not None]
        if isinstance(policy, RulePolicy):
            on_line: Counter[Location] = Counter()
            for rule in policy.rules:
                on_line[rule.location] += 1
                path = PathKey(
                    key, owner, *_in_users_code(rule.location), on_line[rule.location], rule.action
                )
                fired = [event for event in decisions if event.rule is rule]
                yield path, fired, f"{rule} fires"
                if rule.then is not Action.FAIL:
                    reached = [
                        event for event in fired if event.exhausted and event.kind == rule.then
                    ]
                    yield path._replace(kind=f"then {rule.then}"), reached, f"{rule} reaches then="
        elif policy is not None:
            # We cannot know what a custom policy may decide, so it is one path.
            cls = type(policy).__name__
            path = PathKey(key, owner, *_defined_at(policy.decide), 0, f"custom {cls}")
            yield path, decisions, f"{cls} decides"

    def _came_from_around(self, decision: TimelineEvent) -> bool:
        assert decision.error is not None
        culprits = self._run.injector.culprits(decision.error)
        return bool(culprits) and not any(armed.targets_calls for armed in culprits)

    def _ran(self, node: NodeSpec) -> bool:
        """Return whether an item reached the node's own code, and not only a mock or a fault before it."""
        report = self._run.report.nodes[node.id]
        if node.id in self._run.mocked or not report.received:
            return False
        if report.emitted or report.filtered:
            return True
        kinds = Counter(event.kind for event in self._events[node.id])
        failures = sum(event.error is not None for event in self._events[node.id])
        intercepted = sum(
            armed.fired
            for armed in self._run.recording.injector.on_node(node.id)
            if _stops_the_call(armed.fault, node)
        )
        if not intercepted or kinds["success"]:
            return True
        # An open breaker fails attempts too, without calling the node.
        return failures > intercepted and not kinds["circuit_open"]


def _stops_the_call(fault: Fault, node: NodeSpec) -> bool:
    times_out = node.timeout is not None and to_seconds(fault.delay, "delay") >= node.timeout
    return fault.phase in ("before", "open") and (not fault.only_delays or times_out)


def _identify(graph: PipelineGraph) -> tuple[str, Location]:
    """Return a key and a location.

    The key is equal in every process, and for every instance or closure.
    """
    definition = graph.definition
    owner: Any
    function: Any
    while isinstance(definition, functools.partial):
        definition = definition.func
    if inspect.isroutine(definition):
        owner = function = definition
    else:
        owner = definition if isinstance(definition, type) else type(definition)
        function = getattr(owner, "define", owner.__call__)
    location = _defined_at(function)
    key = f"{graph.name}\0{owner.__module__}.{owner.__qualname__}\0{location}"
    if location == _NOWHERE:
        # It was built from data, so only its nodes tell it from others of its class.
        key += "".join(f"\0{_short(node.id)}" for node in graph.nodes)
    return key, location


def _defined_at(function: Any) -> Location:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _in_users_code(Location(code.co_filename, code.co_firstlineno)) if code else _NOWHERE


def _in_users_code(location: Location) -> Location:
    return _NOWHERE if is_hidden_file(location.file) else location


def _short(node_id: str) -> str:
    return CompositeNaming.split(node_id)[-1]


def _label(edge: Edge) -> str:
    if edge.predicate is not None:
        name = getattr(edge.predicate, "__name__", "")
        return name if name.isidentifier() else "when"
    return "otherwise" if edge.otherwise else edge.side or ""


_MOST_ROWS = 100
_MOST_DEAD_LETTERS = 20


def timeline_of(run: PipelineRun, number: int) -> dict[str, Any]:
    events = [event for event in run.recording.timeline if not is_harness_node(event.node_id)]
    ends = _breaker_state_ends(events, run.ending.duration)
    groups = list(_grouped(events))
    rows = [_row(group, ends) for group in groups[: _MOST_ROWS // 2]]
    later = groups[_MOST_ROWS // 2 :]
    if left_out := later[: -_MOST_ROWS // 2]:
        text = f"{sum(map(len, left_out))} events left out"
        rows.append(_span(left_out[0][0].time, left_out[-1][-1].time, "gap", text))
    rows += [_row(group, ends) for group in later[len(left_out) :]]
    dead_letters = run.recording.dead_letters
    return {
        "number": number,
        "pipeline": run.graph.name,
        "seed": run.seed,
        "duration": run.ending.duration,
        "error": None if run.error is None else _safely(brief_error, run.error),
        "rows": rows,
        "dead_letter_count": len(dead_letters),
        "dead_letters": [
            (
                dead_letter.origin_node_id,
                _safely(brief, dead_letter.item),
                _safely(brief_error, dead_letter.error),
            )
            for dead_letter in dead_letters[:_MOST_DEAD_LETTERS]
        ],
    }


def _grouped(events: Sequence[TimelineEvent]) -> Iterator[list[TimelineEvent]]:
    """Yield each event alone, but group consecutive attempts that succeeded the first time."""
    for is_plain, group in itertools.groupby(events, _is_plain):
        together = list(group)
        yield from [together] if is_plain else ([event] for event in together)


def _is_plain(event: TimelineEvent) -> bool:
    return event.kind == "success" and event.attempt == 1


def _breaker_state_ends(events: Sequence[TimelineEvent], duration: float) -> dict[int, float]:
    """Return when each open or half-open state ended, by the `id` of the event that began it."""
    ends: dict[int, float] = {}
    next_change: dict[str, float] = {}
    for event in reversed(events):
        if event.kind.startswith("circuit_"):
            if event.kind != "circuit_closed":
                ends[id(event)] = next_change.get(event.node_id, duration)
            next_change[event.node_id] = event.time
    return ends


def _row(group: list[TimelineEvent], ends: dict[int, float]) -> dict[str, Any]:
    event = group[0]
    if len(group) > 1:
        text = f"{len(group)} attempts succeeded first time"
        return _span(event.time, group[-1].time, event.kind, text)
    text = _safely(describe_event, event)
    item = "" if event.item is NO_ITEM else _safely(brief, event.item)
    end = ends.get(id(event), event.time + event.delay)
    return _span(event.time, end, event.kind, text, event.node_id, item)


def _span(
    start: float, end: float, kind: str, text: str, node: str = "", item: str = ""
) -> dict[str, Any]:
    return {"start": start, "end": end, "kind": kind, "text": text, "node": node, "item": item}


def _safely(describe: Callable[[Any], str], value: object) -> str:
    """Describe a value. An error from a user's `__str__` in a pytest hook would end the whole session."""
    try:
        return describe(value)
    except Exception as error:
        return f"<printing it raised {type(error).__name__}>"
