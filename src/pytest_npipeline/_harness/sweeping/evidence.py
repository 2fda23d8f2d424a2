"""What a sweep's trials have shown besides findings."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from npipeline import Rule, RulePolicy
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import FinishedRun, Job
from pytest_npipeline._harness.setup import is_scaffolding, is_within
from pytest_npipeline._harness.sweeping.planning import matches
from pytest_npipeline._interception.call import NamedOperation
from pytest_npipeline._support.text import relative
from pytest_npipeline._sweep.planning import Planner, names_call


class Evidence:
    """`survival` has, by node: the fault that failed the run, or whether one that counts was tried."""

    def __init__(self, planners: Sequence[Planner]) -> None:
        self._planners = planners
        ids = [
            node_id for each in planners for node_id in each.rules if not is_scaffolding(node_id)
        ]
        self.survival: dict[str, Fault | bool] = dict.fromkeys(ids, False)
        self._only = planners[0].choice.only
        self._unmet = set(self._only or ()) - set(ids)
        self._call_names: set[str] = set()
        self._called: set[str] = set()
        self._exercised: set[Hashable] = set()
        for planner in planners:
            self._note_run(planner.baseline)

    def note_trial(self, job: Job) -> None:
        for run in job.runs:
            self._note_run(run)

    def note_single_fault(self, planner: Planner, node_id: str, fault: Fault, job: Job) -> None:
        [strike, *_] = job.first.strikes_of([fault])
        if not fault.raises or node_id not in self.survival or fault.error is None:
            return
        call, rules = strike.call, planner.rules[node_id]
        # A `try` in the node may keep a call's error from a rule, but not one from around the node.
        if call is None or _is_given(planner, fault, call.details.operation):
            self._exercised.update(_identity(r) for r in rules if matches(r, fault.error))
        # Only faults on items count: no policy can skip or dead-letter an opening or a closing.
        on_item = fault.phase in ("before", "after") and (
            call is None or call.details.purpose in ("item", "read")
        )
        error = fault.make_error() if call is None else call.error
        if not on_item or error is None or not rules.should_handle(error):
            return
        # A composite whose nodes make calls is struck only through them.
        for each in self.survival:
            is_struck = each == node_id or (call is not None and is_within(node_id, each))
            if is_struck and not isinstance(self.survival[each], Fault):
                self.survival[each] = job.first.error is None or fault

    def unreached_nodes(self) -> list[str]:
        return [
            node.id
            for planner in self._planners
            for node in planner.chosen_nodes()
            if not planner.baseline.recording.nodes[node.id].item_count
        ]

    def unfired_rules(self) -> list[str]:
        found: dict[Hashable, str] = {}
        unreached = self.unreached_nodes()
        for node in (node for planner in self._planners for node in planner.chosen_nodes()):
            policy = node.effective_policy
            if not isinstance(policy, RulePolicy) or node.id in unreached:
                continue
            for rule in policy.rules:
                if _identity(rule) not in self._exercised:
                    place = f"{relative(rule.location.file)}:{rule.location.line}"
                    found.setdefault(_identity(rule), f"The rule {rule} of {node.id!r} ({place})")
        return list(found.values())

    def names_never_met(self) -> Iterator[str]:
        for name in sorted(self._unmet):
            known = ", ".join(sorted({*self._call_names, *self.survival}))
            yield f"only= names {name!r}, which is no dependency, method or node. Use one of: {known}."
        named = {d.name for each in self._planners for d in each.baseline.setup.dependencies}
        for name in sorted(named - self._called):
            if self._only is None or name in self._only:
                yield (
                    f"The dependency {name!r} got no call, in any run, so nothing about it was tested. "
                    "Check that the pipeline uses this very object, and does not use a method that "
                    "was bound before the run."
                )

    def _note_run(self, run: FinishedRun) -> None:
        self._exercised.update(_identity(e.rule) for e in run.recording.decisions() if e.rule)
        for call in run.all_calls:
            self._called.add(call.dependency)
            self._call_names.add(call.name)
            self._unmet -= {name for name in self._unmet if names_call(name, call)}


def _identity(rule: Rule) -> Hashable:
    """Each run's `define` may build the rule anew."""
    return rule.location, str(rule)


def _is_given(planner: Planner, fault: Fault, operation: object) -> bool:
    given = [*(planner.choice.errors or ())]
    if isinstance(operation, NamedOperation):
        given += [*(operation.named.errors or ()), *operation.named.refusals]
    return any(fault.error is error for error in given)
