"""Tries every fault in turn, and groups what goes wrong by its cause.

The `explore` marker and `explore()` share all of this. They differ only in who judges a trial.

A *trial* runs the job with a fault. A *site* is a place that can get faults, such as a line that calls a
service. The job may reach one site many times.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NamedTuple, TypeAlias

from npipeline._text import counted
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.injection import ArmedFault
from pytest_npipeline._sweep.explanation import Explanation
from pytest_npipeline._sweep.findings import ExplorationReport, Finding
from pytest_npipeline._sweep.job import FAILED_TEST_KINDS, JobOutcome, Problem
from pytest_npipeline._sweep.planning import Planner, Site, default_sample, site_of, spread
from pytest_npipeline._sweep.progress import progress
from pytest_npipeline._sweep.visibility import Visibility, hint_for_unnamed_fake, missing_timeouts
from pytest_npipeline._virtual_time.activity import real_seconds

__tracebackhide__ = True

_MOST_DROPS = 25
_RECOVERY_KINDS = ("replay", "rerun")
_JUDGED_BY_THE_TEST = (*FAILED_TEST_KINDS, "invariant", "check", "torn")
# An outage is a fault that fires several times in a row. Every length up to the first number is
# tried. After that, the length is multiplied by the second until the job gives up.
_EVERY_OUTAGE_UP_TO = 6
_OUTAGE_GROWTH = 4
# A job that survives this many failures is taken to retry for ever, unless it declares more attempts.
_LONGEST_OUTAGE = 500
_LONGEST_OUTAGE_BY_RULES = 5000
# A loop that really sleeps would make a longer outage look like a hang.
_MOST_SECONDS_OF_OUTAGE = 1.0


class Verdict(NamedTuple):
    """The result of one trial.

    `outcome` is that of the job which got the faults, or None if they never fired. `unjudged` is
    the reason why the trial could not be judged, if there is one.
    """

    outcome: JobOutcome[Any] | None
    problems: list[Problem]
    """The likeliest cause comes first."""
    unjudged: str | None


class _Target(NamedTuple):
    """One time that a site was reached. If `number` is None, it stands for the opening and closing there."""

    planner: Planner[Any]
    site: Site
    number: int | None

    def faults(self) -> list[Fault]:
        return (
            self.site.lifecycle_faults if self.number is None else self.site.faults_at(self.number)
        )


@dataclass
class _Cause:
    """One cause of failure, with the smallest trial that showed it."""

    planner: Planner[Any]
    problem: Problem
    outcome: JobOutcome[Any]
    faults: tuple[Fault, ...]
    trials: int = 0
    call: Hashable = None
    """The line of the call that got the fault, if the cause was grouped by it."""
    messages: set[str] = field(default_factory=set)
    """The messages of all the trials that showed this cause."""


_CauseKey: TypeAlias = tuple[frozenset[str], str, Hashable]
"""The likelier kinds that the same trials showed, the problem's own kind, and the problem's cause."""


class Sweep:
    """Runs the trials of a sweep.

    `judge(faults)` makes and judges one trial. There is one planner for each run of the test that
    is to get faults.
    """

    def __init__(
        self,
        planners: Sequence[Planner[Any]],
        judge: Callable[[tuple[Fault, ...]], Verdict],
        seed: int,
    ) -> None:
        self._planners = planners
        self._judge = judge
        self._seed = seed
        self._evidence = planners[0].new_evidence(planners)
        self._visibility = Visibility(planners)
        self._trials = self._planned = self._reruns = 0
        self._unjudged: Counter[str] = Counter()
        self._is_exhaustive = True
        self.reached_max_trials = False
        self._causes: dict[_CauseKey, _Cause] = {}
        self._blind: list[Finding] = []
        self._stalled: set[Site] = set()
        self._endless_loops: set[Site] = set()
        self._second_faults_tried: set[Hashable] = set()
        self._show: Callable[[int, int, str], None] = lambda *_: None

    @property
    def has_stalled(self) -> bool:
        return bool(self._stalled)

    def try_sample(self, sample: int | None) -> None:
        """Try up to `sample` calls or items of each site, in their order."""
        targets = []
        for planner, site in self._sites():
            indexes = spread(site.count, sample, f"{self._seed} {site.name}")
            self._is_exhaustive &= len(indexes) == site.count
            targets += [_Target(planner, site, index) for index in (*indexes, None)]
        self._try_targets(targets, len(targets), math.inf)

    def try_up_to(self, max_trials: float, sample: int | None) -> None:
        """Try every fault at each site's first call.

        While trials remain, try its last call, and the rest of its `sample` calls. With no
        `sample`, a site with few calls gets faults at each, and any other at four.
        """
        required: list[_Target] = []
        lasts: list[_Target] = []
        rest: list[_Target] = []
        for planner, site in self._sites():
            seed = f"{self._seed} {site.name}"
            numbers = (
                spread(site.count, sample, seed) if sample else default_sample(site.count, seed)
            )
            self._is_exhaustive &= len(numbers) == site.count
            targets = [_Target(planner, site, number) for number in numbers]
            required += [*targets[:1], _Target(planner, site, None)]
            lasts += targets[1:][-1:]
            rest += targets[1:-1]
        Random(self._seed).shuffle(rest)
        self._try_targets([*required, *lasts, *rest], len(required), max_trials)

    def check_for_blindness(self, notices: Callable[[Fault], bool], judge_name: str) -> None:
        """Check that the test can fail at all, by silently dropping items until `notices` reports a loss.

        If it never does, the test cannot see lost items, and we add a finding of the kind "blind".
        """
        drops = [drop for each in self._planners for drop in each.drops(_MOST_DROPS, self._seed)]
        # If a test runs its job twice, one run makes up for the other's loss, so both must drop the item.
        in_every_run = {
            (d.node_id, d.item, d.after, d.times, d.when): replace(d, run=None) for d in drops
        }
        further = in_every_run.values() if len(self._planners) > 1 else ()
        if drops and not any(map(notices, [*drops, *further])):
            summary, message, cure = self._planners[0].describe_blindness(judge_name, len(drops))
            faults = (replace(drops[0], must_fire=True),)
            blind = Finding("blind", drops[0].node_id, faults, message, len(drops), summary)
            self._blind = [replace(blind, cure=cure)]

    def report(self, other_runs: int = 0) -> ExplorationReport:
        """Return the report.

        Raise `ExplorationError` if something that the test named was never reached.
        """
        for problem in self._evidence.names_never_met():
            raise ExplorationError(problem)
        return self.report_so_far(other_runs)

    def report_so_far(self, other_runs: int = 0) -> ExplorationReport:
        """Return the report of the trials that have ended, for a sweep that may be unfinished."""
        findings = _findings_of(self._causes)
        survival = self._evidence.survival
        return ExplorationReport(
            runs=self._trials + other_runs,
            exhaustive=self._is_exhaustive,
            findings=[
                *(each for (causes, *_), each in findings.items() if not causes),
                *self._blind,
                *missing_timeouts(self._planners),
                *self._visibility.findings(),
            ],
            unprotected=[name for name, known in survival.items() if isinstance(known, Fault)],
            unreached=self._evidence.unreached(),
            trials=self._trials,
            reruns=self._reruns,
            unjudged=dict(self._unjudged.most_common()),
            unfired=self._evidence.unfired(),
            watched=self._visibility.watched(),
            _consequences=[
                (causes, finding)
                for (causes, kind, cause), finding in findings.items()
                if causes and (frozenset(), kind, cause) not in findings
            ],
            _survival=survival,
        )

    def _sites(self) -> Iterator[tuple[Planner[Any], Site]]:
        return ((planner, site) for planner in self._planners for site in planner.sites())

    def _try_targets(self, targets: list[_Target], required: int, max_trials: float) -> None:
        # The targets of one site have nearly the same number of faults.
        sizes: dict[Hashable, int] = {}
        for target in targets:
            if (kind := (target.site, target.number is None)) not in sizes:
                sizes[kind] = len(target.faults())
            self._planned += sizes[kind]
        self._planned = int(min(self._planned, max_trials))
        with progress() as self._show:
            for number, target in enumerate(targets):
                for fault in target.faults():
                    if number >= required and self._trials >= max_trials:
                        self._is_exhaustive, self.reached_max_trials = False, True
                        return
                    if target.site in self._stalled:
                        break
                    self._try_fault(target, fault)

    def _try_fault(self, target: _Target, fault: Fault) -> None:
        outcome = self._try(target, fault)
        if outcome is None:
            return
        self._evidence.note_single_fault(target.planner, target.site.node_id, fault, outcome)
        fails_before = fault.phase == "before" and not (fault.crash or fault.only_delays)
        # These two failures go on for more than one call already, so they need no longer outage.
        fails_before &= fault.failure not in ("expired_credentials", "full_disk")
        # If the job made no second attempt, a longer outage would repeat the trial just made.
        if not fails_before or not _was_tried_again(outcome, fault):
            return
        if fault.needs_call:
            self._try_outages(target, fault)
        else:
            self._try_further(target, replace(fault, times=None))

    def _try_outages(self, target: _Target, fault: Fault) -> None:
        times, tried = 1, {1}
        budget = target.planner.handling_at(target.site.node_id).most_attempts()
        longest = min(max(budget, _LONGEST_OUTAGE), _LONGEST_OUTAGE_BY_RULES)
        if target.site in self._endless_loops:
            longest = _EVERY_OUTAGE_UP_TO
        while times < longest:
            times = (
                times + 1 if times < _EVERY_OUTAGE_UP_TO else min(times * _OUTAGE_GROWTH, longest)
            )
            outage, started = replace(fault, times=times), real_seconds()
            tried.add(times)
            if (outcome := self._try_further(target, outage)) is None:
                return
            if not _was_tried_again(outcome, outage):
                # The job has given up, so also try the longest outage that it survives.
                if (
                    survived := outcome.first.armed(outage).fired - 1
                ) not in tried and survived > 0:
                    self._try_further(target, replace(fault, times=survived))
                return
            is_slow = real_seconds() - started > _MOST_SECONDS_OF_OUTAGE
            if is_slow and times >= max(budget, _EVERY_OUTAGE_UP_TO):
                break
        self._endless_loops.add(target.site)

    def _try_second_faults(self, target: _Target, first: Fault, outcome: JobOutcome[Any]) -> None:
        """Try a second fault at each calling line that only the first fault has led to."""
        planner, start = target.planner, outcome.first.injections_of([first])[0].order
        new = {
            site_of(call)
            for call in outcome.first.calls
            # A write that the full disk has refused needs no fault of its own.
            if call.details.order > start and not (first.failure == "full_disk" and call.error)
        } - planner.baseline_sites
        for site in planner.call_sites(outcome.first) if new else ():
            kind = (first.phase, first.status, first.reply, first.failure, id(first.error))
            pair = (site.key, target.site, kind)
            if site.key in new and pair not in self._second_faults_tried:
                self._second_faults_tried.add(pair)
                for second in site.faults_at(0):
                    if not second.crash:
                        self._try_further(target, first, second)

    def _try_further(self, target: _Target, *faults: Fault) -> JobOutcome[Any] | None:
        """Make a trial that was not planned, but that an earlier trial has shown the need for."""
        if target.site in self._stalled:
            return None
        self._planned += 1
        return self._try(target, *faults)

    def _try(self, target: _Target, *faults: Fault) -> JobOutcome[Any] | None:
        self._show(self._trials + 1, max(self._trials + 1, self._planned), target.site.name)
        outcome, problems, unjudged = self._judge(faults)
        self._trials += 1
        self._visibility.note_trial(target.site, None if problems else unjudged)
        if unjudged is not None and not problems:
            self._unjudged[unjudged] += 1
        if outcome is None:
            return None
        self._reruns += outcome.was_rerun
        for run in outcome.runs:
            self._evidence.note_run(run)
        if any(fault.failure == "full_disk" for fault in faults):
            problems = [each._replace(kind="torn") for each in problems[:1]]
        self._note_problems(target.planner, problems, outcome, faults)
        if any(
            run.ending.stalled for run in outcome.runs
        ):  # Each further trial at this site would cost real time too.
            self._stalled.add(target.site)
            self._is_exhaustive = False
        elif len(faults) == 1:
            self._try_second_faults(target, faults[0], outcome)
        return outcome

    def _note_problems(
        self,
        planner: Planner[Any],
        problems: list[Problem],
        outcome: JobOutcome[Any],
        faults: tuple[Fault, ...],
    ) -> None:
        likelier: frozenset[str] = frozenset()
        for problem in problems:
            cause, call = problem.cause, None
            # One assertion can fail for a different bug at each call.
            if problem.kind in _JUDGED_BY_THE_TEST:
                explanation = planner.explain(outcome)
                call = explanation.faulted_line
                is_everywhere = problem.kind in ("rerun", "invariant")
                cause = (cause, call or is_everywhere or explanation.deciding_node)
            causes = frozenset() if problem.kind == "leak" else likelier - {problem.kind}
            known = self._causes.setdefault(
                (causes, problem.kind, cause), _Cause(planner, problem, outcome, faults, call=call)
            )
            known.trials += 1
            known.messages.add(problem.message)
            if _size(faults, planner) < _size(known.faults, planner):
                known.problem, known.outcome, known.faults = problem, outcome, faults
            if problem.kind != "leak":
                likelier |= {problem.kind}


def _was_tried_again(outcome: JobOutcome[Any], fault: Fault) -> bool:
    """Return whether the job tried again after the last time that the fault fired."""
    armed: ArmedFault = outcome.first.armed(fault)
    return armed.eligible > armed.fired


def _size(faults: tuple[Fault, ...], planner: Planner[Any]) -> tuple[float, ...]:
    """Return a sort key that puts the simplest faults first: one error, once, early, at a user's call."""
    fault = faults[0]
    return (
        len(faults),
        fault.failure is not None,
        fault.times or math.inf,
        planner.is_internal(fault),
        not (fault.needs_call or fault.crash),
        fault.crash,
        not fault.needs_call,
        fault.only_delays,
        fault.phase != "before",
        fault.run or 0,
        fault.call or fault.item or 0,
    )


def _findings_of(causes: dict[_CauseKey, _Cause]) -> dict[_CauseKey, Finding]:
    """Make the findings. A failure after a rerun or a replay joins a simpler one of the same bug."""
    explanations = {key: cause.planner.explain(cause.outcome) for key, cause in causes.items()}
    findings: dict[_CauseKey, Finding] = {}
    heads: list[_CauseKey] = []
    joined: dict[_CauseKey, Counter[str]] = defaultdict(Counter)

    def is_same_bug(head: _CauseKey, key: _CauseKey) -> bool:
        first, other = causes[head], causes[key]
        has_same_values = not first.messages.isdisjoint(other.messages)
        if has_same_values and (not other.call or other.call == first.call):
            return True
        # A rerun can repeat or lose one write wherever the fault was, and then that write is the bug.
        theirs, its = explanations[head].writes, explanations[key].writes
        if first.problem.cause != other.problem.cause:
            return False
        if its.missing or theirs.missing:
            return its.missing == theirs.missing
        compared = slice(1 if has_same_values else None)
        return bool(its.repeated) and its.repeated[compared] == theirs.repeated[compared]

    def order(key: _CauseKey) -> tuple[object, ...]:
        # A rerun repeats everything, so its finding says least about where a bug is.
        cause = causes[key]
        size = _size(cause.faults, cause.planner) if key[1] in _RECOVERY_KINDS else ()
        return key[1] == "rerun", key[1] == "replay", size

    for key in sorted(causes, key=order):
        (likelier, kind, _), finding = key, _finding(causes[key], explanations[key])
        alike = (head for head in heads if is_same_bug(head, key))
        if not likelier and kind in _RECOVERY_KINDS and (head := next(alike, None)):
            if head[1] == kind:
                findings[head] = replace(findings[head], runs=findings[head].runs + finding.runs)
                continue
            joined[head][kind] += finding.runs
            key = (frozenset([head[1]]), kind, head)
            if key in findings:
                finding = replace(findings[key], runs=joined[head][kind])
        elif not likelier and kind in FAILED_TEST_KINDS:
            heads.append(key)
        findings[key] = finding
    for head, kinds in joined.items():
        notes = (
            f"The same happens after a {k}, in {counted(n, 'more trial')}."
            for k, n in kinds.items()
        )
        findings[head] = replace(
            findings[head], message="\n".join([findings[head].message, *notes])
        )
    return findings


def _finding(cause: _Cause, explanation: Explanation[Any]) -> Finding:
    problem = cause.problem
    notes, cure = [], explanation.cure_of_failure(problem.kind) or explanation.cure(problem.kind)
    if problem.kind != "leak" and (used_up := explanation.used_up_fixture()):
        notes, cure = [used_up], ""
    elif problem.kind in _JUDGED_BY_THE_TEST and (repeated := explanation.writes.repeated):
        names = dict.fromkeys(name for name, _ in repeated)
        notes = [f"{' and '.join(names)} took effect twice."]
    return Finding(
        problem.kind,
        problem.node_id or explanation.faulted_node,
        tuple(replace(fault, must_fire=True) for fault in cause.faults),
        "\n".join([problem.message, *notes, *hint_for_unnamed_fake(cause.outcome)]),
        cause.trials,
        explanation.sentence(),
        tuple(explanation.steps()),
        cure,
    )
