"""Plans the faults of a pipeline's sweep from its nodes and their rules, and tracks what they reached."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from npipeline import Action, PipelineGraph, Rule, RulePolicy, UnknownNodeError
from npipeline.extend import NodeKind, NodeSpec
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._errors import ExplorationError, InjectedFault
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun
from pytest_npipeline._harness.setup import CHECKPOINT, is_harness_node, is_within
from pytest_npipeline._harness.sweeping.explanation import PipelineExplanation
from pytest_npipeline._interception.call import FRAMEWORK, Call, FrameworkOperation, NamedOperation
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._support.comparing import same
from pytest_npipeline._support.objects import listed
from pytest_npipeline._support.text import relative
from pytest_npipeline._sweep.planning import (
    Choice,
    ErrorHandling,
    Evidence,
    Planner,
    Site,
    SweptError,
    example_of,
    spread,
)
from pytest_npipeline.adapters import CallPhase, Operation

__tracebackhide__ = True

# These nodes run none of the user's code, so they are swept only when they are named.
_CODELESS = (NodeKind.UNBATCH, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)


def _last_save(run: PipelineRun) -> Call | None:
    saves = (call for call in reversed(run.all_calls) if call.name == f"{CHECKPOINT}.save")
    return next(saves, None)


_REPEATING = (Action.RETRY, Action.RESTART)


class Rules(tuple[Rule, ...], ErrorHandling):
    """The rules that apply to a node: its own, and then those of each composite around it."""

    def named(self, *actions: Action) -> list[type[Exception]]:
        """Return the errors that the rules name. If `actions` are given, only rules with those count."""
        rules = [rule for rule in self if not actions or rule.action in actions]
        return list(dict.fromkeys(error for rule in rules for error in rule.errors))

    def means_bad_input(self, error: ErrorLike) -> bool:
        """Return whether the error is not transient, and the rules name it only to give up on an item."""
        made = example_of(error)
        cls = error if isinstance(error, type) else type(made)
        is_named = cls is not Exception and cls in self.named()
        return is_named and cls not in self.named(*_REPEATING) and not is_transient(made)

    def most_attempts(self) -> int:
        """Return an upper bound on the attempts for one item, even if the rules' retries multiply."""
        return math.prod(rule.limit + 2 for rule in self)

    def should_handle(self, error: BaseException) -> bool:
        """Return whether a run must survive this error. If the rules name errors, only those count."""
        handled = self.named(*(action for action in Action if action is not Action.FAIL))
        return not handled or isinstance(error, tuple(handled))

    def default_errors(self) -> tuple[ErrorLike, ...]:
        errors = (*(error for error in self.named() if error is not Exception), ConnectionError)
        # A rule with only when= names no error, so it is asked about a timeout too.
        unfired = (rule for rule in self if not any(matches(rule, error) for error in errors))
        if any(not rule.errors and matches(rule, TimeoutError) for rule in unfired):
            return (*errors, TimeoutError)
        return errors

    def client_errors(self, operation: Operation, phase: CallPhase) -> list[type[Exception]]:
        errors, rare = super().client_errors(operation, phase), operation.rare_errors(phase)
        for rule in self:
            if rule.errors and not any(issubclass(error, rule.errors) for error in errors):
                errors += [error for error in rare if issubclass(error, rule.errors)][:1]
            elif not rule.errors and not any(matches(rule, error) for error in errors):
                errors += [error for error in rare if matches(rule, error)][:1]
        return errors


@dataclass(frozen=True)
class NodeChoice(Choice):
    """A choice that may also limit the sweep to the nodes with exactly these ids."""

    nodes: tuple[str, ...] | None = None

    @classmethod
    def of(cls, errors: object, nodes: object, *, crashes: bool = False) -> Self:
        """Make a choice from the arguments of `explore()` or `fault_plans()`."""
        given, chosen = (None if each is None else listed(each) for each in (errors, nodes))
        if () in (given, chosen):
            raise ExplorationError(
                "There is no node or no error to inject. Leave out nodes= and errors=, or fill them."
            )
        return cls(given, nodes=chosen, crashes=crashes)


class PipelinePlanner(Planner[PipelineRun]):
    """Adds the faults around the code of nodes, and the errors that their policies name."""

    def __init__(self, baseline: PipelineRun, choice: Choice, number: int | None = None) -> None:
        super().__init__(baseline, choice, number)
        self.rules = {node.id: rules for node, rules in rules_over(baseline.graph)}
        self._nodes = choice.nodes if isinstance(choice, NodeChoice) else None
        self._last_save = _last_save(baseline)
        self._concurrent = [
            node.id for node in baseline.graph.walk() if (node.concurrency or 1) > 1
        ]
        known = [node_id for node_id in self.rules if not is_harness_node(node_id)]
        for node_id in self._nodes or ():
            if node_id not in known:
                raise UnknownNodeError.for_id(node_id, known)

    def has_work(self) -> bool:
        records = self.baseline.recording.nodes.values()
        return any(each.outputs and each.spec.kind is NodeKind.SOURCE for each in records)

    def handling_at(self, caller: str) -> Rules:
        return self.rules.get(caller, Rules())

    def timeouts_over(self, call: Call) -> Iterable[float]:
        nodes = (node for node in self.baseline.graph.walk() if is_within(call.node_id, node.id))
        return (node.timeout for node in nodes if node.timeout is not None)

    def is_named(self, name: str, call: Call) -> bool:
        return super().is_named(name, call) or is_within(call.node_id, name)

    def takes_call(self, run: PipelineRun, call: Call) -> bool:
        # Once the last checkpoint says that the job is finished, a rerun would start a new job.
        if run is self.baseline and (save := self._last_save) is not None:
            is_acknowledgement = call.details.purpose == FRAMEWORK and call.dependency != CHECKPOINT
            if call.details.order > save.details.order and not is_acknowledgement:
                return False
        if self._nodes is not None:
            return any(is_within(call.node_id, node_id) for node_id in self._nodes)
        return super().takes_call(run, call)

    def may_race(self, call: Call) -> bool:
        if super().may_race(call):
            return True
        # Virtual time orders the calls to fakes, but a real server answers when it likes.
        is_to_a_client = not isinstance(call.details.operation, NamedOperation | FrameworkOperation)
        return is_to_a_client and any(is_within(call.node_id, each) for each in self._concurrent)

    def is_internal(self, fault: Fault) -> bool:
        return fault.node_id.startswith(f"{CHECKPOINT}.")

    def new_evidence(self, planners: Sequence[PipelinePlanner]) -> Evidence:
        return _NodeEvidence(planners)

    def explain(self, outcome: PipelineOutcome) -> PipelineExplanation:
        return PipelineExplanation(outcome)

    def chosen_nodes(self) -> list[NodeSpec]:
        return list(filter(self._takes_node, self.baseline.graph.walk()))

    def parts_without_calls(self) -> Iterator[str]:
        for node in self.chosen_nodes():
            is_data = node.kind is NodeKind.SOURCE and isinstance(node.target, Collection)
            if not is_data and not self.baseline.calls_within(node.id):
                yield node.id

    def sites(self) -> list[Site]:
        """Return the sites in the order of the nodes and, within a node, in the order of its calls."""
        around = [self._node_site(node) for node in self.chosen_nodes()]
        sites = [*filter(None, around), *self.call_sites(self.baseline)]
        places = {node_id: place for place, node_id in enumerate(self.rules)}
        return sorted(sites, key=lambda site: places.get(site.node_id, len(places)))

    def drops(self, most: int, seed: int) -> Iterator[Fault]:
        """Yield faults that drop one item of a source, all of its items but one, or equal items."""
        for node_id, record in self.baseline.recording.nodes.items():
            if record.spec.kind is not NodeKind.SOURCE or not (items := record.outputs):
                continue
            drop = functools.partial(self._fault, node_id, drop=True)
            first, *others = spread(len(items), most, f"{seed} {node_id}")
            yield drop(item=first)
            if len(items) > 2:
                yield drop(after=1, times=None)
                yield drop(times=len(items) - 1)
            yield from (drop(item=index) for index in others)
            dropped: list[Any] = []
            for index in (first, *others):
                is_equal = functools.partial(same, items[index])
                if sum(map(is_equal, items)) > 1 and not any(map(is_equal, dropped)):
                    dropped.append(items[index])
                    yield drop(when=is_equal, times=None)

    def _node_site(self, node: NodeSpec) -> Site | None:
        """Return the site around a node's code. Its faults stand in for calls that cannot be seen."""
        # Files are often only a node's scratch space, while its real work is unseen.
        calls = [call for call in self.baseline.calls_within(node.id) if call.dependency != "file"]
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
        # Such a node is closed only after the checkpoint has said that the job is finished.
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
        # The node's calls are visible, and only they can lose a reply, so these errors come only before.
        if all(call.details.purpose in ("open", "close") for call in calls):
            return [SweptError(error, ("before",)) for error, _ in errors_around_node(rules, given)]
        if (
            given
            or node.child
            or any(isinstance(c.details.operation, NamedOperation) for c in calls)
        ):
            return []
        # A client library raises only its own errors, so the error of a bad item comes from the node.
        tried = {error for call in calls for error, _ in self._errors_of(call)}
        bad_items = (e for e in rules.named() if e not in tried and rules.means_bad_input(e))
        return [SweptError(error, ("before",)) for error in bad_items]

    def _takes_node(self, node: NodeSpec) -> bool:
        if self._nodes is not None:
            return node.id in self._nodes
        has_code = any(node.operator.callbacks()) if node.operator else node.kind not in _CODELESS
        is_users = has_code and not node.internal and not is_harness_node(node.id)
        if self.choice.only is None:
            return is_users
        return node.id in self.choice.only or (
            is_users and any(is_within(node.id, n) for n in self.choice.only)
        )

    def _faults_of_call(self, calls: Sequence[Call], lasts: set[Call], index: int) -> list[Fault]:
        faults = super()._faults_of_call(calls, lasts, index)
        is_last_save = calls[index] is self._last_save
        return [each for each in faults if not is_last_save or each.phase == "before"]


class _NodeEvidence(Evidence):
    """Also tracks which nodes survived a fault, and which rules fired."""

    def __init__(self, planners: Sequence[PipelinePlanner]) -> None:
        self._planners = planners
        self._exercised: set[Hashable] = set()
        ids = (node_id for each in planners for node_id in each.rules)
        super().__init__(planners, itertools.filterfalse(is_harness_node, ids))

    def note_single_fault(
        self, planner: PipelinePlanner, node_id: str, fault: Fault, outcome: PipelineOutcome
    ) -> None:
        [injection, *_] = outcome.first.injections_of([fault])
        if not fault.raises or node_id not in self.survival or fault.error is None:
            return
        call, rules = injection.call, planner.rules[node_id]
        # A `try` in the node may hide a call's error from a rule, but not an error from around the node.
        if call is None or _is_given(planner, fault, call.details.operation):
            self._exercised.update(_identity(r) for r in rules if matches(r, fault.error))
        # Only faults on items count: no policy can skip or dead-letter an opening or a closing.
        on_item = fault.phase in ("before", "after") and (
            call is None or call.details.purpose in ("item", "read")
        )
        error = fault.make_error() if call is None else call.error
        if not on_item or error is None or not rules.should_handle(error):
            return
        # A composite whose nodes make calls gets its faults only through those calls.
        for each in self.survival:
            is_faulted = each == node_id or (call is not None and is_within(node_id, each))
            if is_faulted and not isinstance(self.survival[each], Fault):
                self.survival[each] = outcome.first.error is None or fault

    def unreached(self) -> list[str]:
        return [
            node.id
            for planner in self._planners
            for node in planner.chosen_nodes()
            if not planner.baseline.recording.nodes[node.id].item_count
        ]

    def unfired(self) -> list[str]:
        found: dict[Hashable, str] = {}
        unreached = self.unreached()
        for node in (node for planner in self._planners for node in planner.chosen_nodes()):
            policy = node.effective_policy
            if not isinstance(policy, RulePolicy) or node.id in unreached:
                continue
            for rule in policy.rules:
                if _identity(rule) not in self._exercised:
                    place = f"{relative(rule.location.file)}:{rule.location.line}"
                    found.setdefault(_identity(rule), f"The rule {rule} of {node.id!r} ({place})")
        return list(found.values())

    def note_run(self, run: PipelineRun) -> None:
        super().note_run(run)
        self._exercised.update(_identity(e.rule) for e in run.recording.decisions() if e.rule)


def _identity(rule: Rule) -> Hashable:
    """Return a key for a rule that is equal in every run, although `define` may build the rule anew."""
    return rule.location, str(rule)


def _is_given(planner: PipelinePlanner, fault: Fault, operation: object) -> bool:
    given = [*(planner.choice.errors or ())]
    if isinstance(operation, NamedOperation):
        given += [*(operation.named.errors or ()), *operation.named.refusals]
    return any(fault.error is error for error in given)


def rules_over(
    graph: PipelineGraph, outer: tuple[Rule, ...] = ()
) -> Iterator[tuple[NodeSpec, Rules]]:
    for node in graph.nodes:
        policy = node.effective_policy
        rules = Rules((*policy.rules, *outer) if isinstance(policy, RulePolicy) else outer)
        yield node, rules
        if node.child is not None:
            yield from rules_over(node.child, rules)


def errors_around_node(rules: Rules, given: tuple[ErrorLike, ...] | None) -> list[SweptError]:
    errors = given or dict.fromkeys([*rules.named(), InjectedFault])
    return [rules.with_phases(error) for error in errors]


def matches(rule: Rule, error: ErrorLike) -> bool:
    with suppress(Exception):  # If a when= raises on this error, the trial itself reports that.
        made = make_error(error, "")
        return isinstance(made, Exception) and rule.matches(made)
    return False
