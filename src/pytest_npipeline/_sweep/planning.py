"""Where a sweep can strike, and with which faults, as seen in a run that has ended."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from npipeline import UnknownNodeError
from npipeline.extend import NodeKind, NodeSpec
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import FinishedRun
from pytest_npipeline._harness.setup import is_scaffolding, is_within
from pytest_npipeline._harness.sweeping.planning import (
    Rules,
    SweptError,
    errors_around_node,
    errors_of_call,
    rules_over,
)
from pytest_npipeline._interception.call import (
    CHECKPOINT,
    ENGINE,
    Call,
    EngineOperation,
    NamedOperation,
)
from pytest_npipeline._support.objects import listed

__tracebackhide__ = True

# These run no code of the user's, so nothing can fail there. They are swept only when named.
_CODELESS = (NodeKind.BATCH, NodeKind.UNBATCH, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)
_SLOW_SECONDS = 1
_MOST_VALUES = 5


@dataclass(frozen=True, eq=False)
class Site:
    """A calling line, or a node's code. It was reached `count` times, and can be struck at each."""

    key: Hashable
    name: str
    node_id: str
    count: int
    faults_at: Callable[[int], list[Fault]]
    """The faults for one of those times. Each fires once."""
    faults_for_node: list[Fault] = field(default_factory=list)
    """Those at the node's opening and closing."""


@dataclass(frozen=True)
class Choice:
    """What a sweep was asked to try. `only` has names of any kind; `nodes` has exact node ids."""

    errors: tuple[ErrorLike, ...] | None = None
    nodes: tuple[str, ...] | None = None
    only: tuple[str, ...] | None = None
    crashes: bool = False

    @classmethod
    def of(cls, errors: object, nodes: object, *, crashes: bool = False) -> Choice:
        """From the arguments of `explore()` or `fault_plans()`."""
        given, chosen = (None if each is None else listed(each) for each in (errors, nodes))
        if () in (given, chosen):
            raise ExplorationError(
                "There is no node or no error to inject. Leave out nodes= and errors=, or fill them."
            )
        return cls(given, chosen, crashes=crashes)

    def takes_node(self, node: NodeSpec) -> bool:
        if self.nodes is not None:
            return node.id in self.nodes
        is_users = node.kind not in _CODELESS and not node.internal and not is_scaffolding(node.id)
        if self.only is None:
            return is_users
        return node.id in self.only or (is_users and any(is_within(node.id, n) for n in self.only))

    def takes_call(self, call: Call) -> bool:
        if self.nodes is not None:
            return any(is_within(call.node_id, node_id) for node_id in self.nodes)
        return self.only is None or any(names_call(name, call) for name in self.only)


def names_call(name: str, call: Call) -> bool:
    """Whether `name` is that of its dependency, its method or its node."""
    is_method = name.casefold() == call.method.casefold()
    return is_method or call.is_named(name) or is_within(call.node_id, name)


def spread(count: int, sample: int | None, seed: str) -> list[int]:
    """Of `range(count)`: the first, the last, and one at random from each equal stretch between."""
    if sample is None or count <= sample:
        return list(range(count))
    random, stretches = Random(seed), max(sample - 2, 1)
    bounds = [1 + (count - 2) * n // stretches for n in range(stretches + 1)] if sample > 2 else []
    between = [random.randrange(low, high) for low, high in itertools.pairwise(bounds)]
    return [0, *between, count - 1][:sample]


class Planner:
    """Plans for one of a test's runs. `number` is what its faults get as `run=`."""

    def __init__(self, baseline: FinishedRun, choice: Choice, number: int | None = None) -> None:
        self.baseline = baseline
        self.choice = choice
        self.rules = {node.id: rules for node, rules in rules_over(baseline.graph)}
        self._fault = functools.partial(Fault, run=number, must_fire=False)
        self._errors: dict[Hashable, list[SweptError]] = {}
        self._last_save = _last_save(baseline)
        self.usual_sites = set(map(site_of, baseline.calls))
        known = [node_id for node_id in self.rules if not is_scaffolding(node_id)]
        for node_id in choice.nodes or ():
            if node_id not in known:
                raise UnknownNodeError.for_id(node_id, known)

    def chosen_nodes(self) -> list[NodeSpec]:
        return list(filter(self.choice.takes_node, self.baseline.graph.walk()))

    def sites(self) -> list[Site]:
        """In the order of the nodes, and within a node in that of the calls."""
        around = [self._node_site(node) for node in self.chosen_nodes()]
        sites = [*filter(None, around), *self.call_sites(self.baseline)]
        places = {node_id: place for place, node_id in enumerate(self.rules)}
        return sorted(sites, key=lambda site: places.get(site.node_id, len(places)))

    def call_sites(self, run: FinishedRun) -> Iterator[Site]:
        by_line: dict[Hashable, list[Call]] = defaultdict(list)
        last_of_item: dict[Hashable, Call] = {}
        for call in filter(_can_be_struck, run.calls):
            last_of_item[call.node_id, call.details.key] = call
            if self.choice.takes_call(call) and not self._follows_the_job(run, call):
                by_line[site_of(call)].append(call)
        lasts = set(last_of_item.values())
        for key, calls in by_line.items():
            faults_at = functools.partial(self._faults_of_call, calls, lasts)
            yield Site(key, calls[0].name, calls[0].node_id, len(calls), faults_at)

    def drops(self, most: int, seed: int) -> Iterator[Fault]:
        """Faults that each drop one item of a source."""
        for node_id, record in self.baseline.recording.nodes.items():
            if record.spec.kind is NodeKind.SOURCE:
                for item in spread(len(record.outputs), most, f"{seed} {node_id}"):
                    yield self._fault(node_id, item=item, drop=True)

    def _faults_of_call(self, calls: Sequence[Call], lasts: set[Call], index: int) -> list[Fault]:
        call = calls[index]
        details, operation = call.details, call.details.operation
        fault = functools.partial(self._fault, call.name, call=details.number)
        errors = self._errors_of(call)
        faults = [fault(error, phase=phase) for error, phases in errors for phase in phases]
        faults += [fault(status=status, phase=at) for status, at in operation.statuses.items()]
        if isinstance(operation, NamedOperation) and operation.bad_reply is not None:
            faults.append(fault(reply=True))
        between = [k + 1 for k in spread(details.values - 1, _MOST_VALUES, call.name)]
        faults += [fault(error, value=k) for error, at in errors if "after" in at for k in between]
        for delay in self._delays(call):
            faults += [fault(None, delay=delay, phase=phase) for phase in details.slow_phases]
        if self.choice.crashes:
            faults += [fault(crash=True), *(fault(crash=True, value=k) for k in between)]
            # Otherwise the crash before the next call leaves the same behind.
            if call in lasts and getattr(operation, "can_fail", True):
                faults.append(fault(crash=True, phase="after"))
        return [each for each in faults if call is not self._last_save or each.phase == "before"]

    def _follows_the_job(self, run: FinishedRun, call: Call) -> bool:
        """Once a checkpoint says that the job is finished, a rerun would rightly be a new job."""
        if run is not self.baseline or self._last_save is None:
            return False
        is_acknowledgement = call.details.purpose == ENGINE and call.dependency != CHECKPOINT
        return call.details.order > self._last_save.details.order and not is_acknowledgement

    def _errors_of(self, call: Call) -> list[SweptError]:
        operation = call.details.operation
        if (key := site_of(call)) not in self._errors:
            is_engines = isinstance(operation, EngineOperation)
            rules = self.rules.get(call.node_id, Rules())
            self._errors[key] = errors_of_call(
                operation, rules, None if is_engines else self.choice.errors
            )
        return self._errors[key]

    def _delays(self, call: Call) -> list[float]:
        """One that lets other calls overtake, and one past each timeout over the call."""
        nodes = (node for node in self.baseline.graph.walk() if is_within(call.node_id, node.id))
        timeouts = sorted({node.timeout for node in nodes if node.timeout is not None})
        delays = [min([_SLOW_SECONDS, *(each / 2 for each in timeouts)])]
        delays += [timeout + _SLOW_SECONDS for timeout in timeouts]
        if (left := call.details.time_left) is not None and max(delays) <= left:
            delays.append(math.ceil(left) + _SLOW_SECONDS)
        return [int(delay) if delay == int(delay) else delay for delay in delays]

    def _node_site(self, node: NodeSpec) -> Site | None:
        """Faults around the node's code stand in for the calls that cannot be seen."""
        calls = self.baseline.calls_within(node.id)
        errors = self._errors_around(node, calls)
        if calls and not errors:
            return None
        fault = functools.partial(self._fault, node.id)
        crashes: list[Any] = ["before", "after"] if self.choice.crashes and not calls else []

        def faults_at(item: int) -> list[Fault]:
            faults = [
                fault(error, item=item, phase=at) for error, phases in errors for at in phases
            ]
            return faults + [fault(item=item, phase=phase, crash=True) for phase in crashes]

        for_node = []
        if node.has_lifecycle and not calls:
            for_node = [fault(e, phase="open") for e, _ in errors]
        # These are exited only once the checkpoint says that the job is finished.
        exits_late = self._last_save is not None and node.code and node.code.participant
        if node.has_lifecycle and not calls and not exits_late:
            for_node += [fault(e, phase="close") for e, _ in errors]
            for_node += [fault(phase="close", crash=True)] if crashes else []
        count = self.baseline.recording.nodes[node.id].item_count
        return Site(node.id, node.id, node.id, count, faults_at, for_node)

    def _errors_around(self, node: NodeSpec, calls: list[Call]) -> list[SweptError]:
        rules, given = self.rules[node.id], self.choice.errors
        if not calls:
            return errors_around_node(rules, given)
        # What follows is never a lost reply: that is known to happen only at the calls.
        if all(call.details.purpose in ("open", "close") for call in calls):
            return [SweptError(error, ("before",)) for error, _ in errors_around_node(rules, given)]
        if (
            given
            or node.child
            or any(isinstance(c.details.operation, NamedOperation) for c in calls)
        ):
            return []
        # A client library raises only its own errors. That of a bad item comes from the node.
        tried = {error for call in calls for error, _ in self._errors_of(call)}
        bad_items = (e for e in rules.named() if e not in tried and rules.names_as_bad_item(e))
        return [SweptError(error, ("before",)) for error in bad_items]


def site_of(call: Call) -> Hashable:
    return call.node_id, call.name, call.details.lines


def _last_save(run: FinishedRun) -> Call | None:
    saves = (call for call in reversed(run.all_calls) if call.name == f"{CHECKPOINT}.save")
    return next(saves, None)


def _can_be_struck(call: Call) -> bool:
    return call.details.purpose is not None and not call.details.operation.reliable
