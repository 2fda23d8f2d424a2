"""Defines the findings of a sweep and its report, and prints them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from npipeline import ConfigurationError, UnknownNodeError
from npipeline._text import counted
from pytest_npipeline._faults import Fault
from pytest_npipeline._support.objects import listed
from pytest_npipeline._sweep.explanation import TimelineRow
from pytest_npipeline._sweep.job import FindingKind

__tracebackhide__ = True

_WIDTH = 96
_WIDEST_ACTOR = 32
_WIDEST_ALIGNED_ACTION = 64


@dataclass(frozen=True)
class Finding:
    """One cause of failure, with the smallest fault that shows it.

    Attributes:
        kind: What went wrong, such as "repeated" or "rerun".
        node_id: The node where it went wrong, or else the one that got the fault.
        faults: One fault, or two if the second fires in the handling of the first.
        message: What is wrong, with the line that failed if there is one.
        runs: In how many trials it showed.
        summary: One sentence on what the fault was, and what was done about it.
        steps: The calls and decisions around the fault.
        cure: What usually mends this kind of bug, or "" if the trial's calls point to no cure.
    """

    kind: FindingKind
    node_id: str
    faults: tuple[Fault, ...]
    message: str
    runs: int = 1
    summary: str = ""
    steps: tuple[TimelineRow, ...] = field(default=(), repr=False)
    cure: str = field(default="", repr=False)

    @property
    def marker(self) -> str:
        """The decorators to paste above a test to repeat this trial."""
        return "\n".join(fault.marker for fault in self.faults)

    def __str__(self) -> str:
        headline = f"{self.kind} at {self.node_id!r}, in {counted(self.runs, 'run')}"
        if self.kind in ("unseen", "timeout"):
            return self.for_test()
        if not any(fault.needs_call or fault.crash for fault in self.faults):
            return _block(headline, _wrapped(self.message), self.marker)
        parts = (_wrapped(self.message), _wrapped(f"{self.summary}:"), *_table(self.steps))
        return _block(headline, *parts, self.marker)

    def for_test(self) -> str:
        """Return the finding as the `explore` marker prints it."""
        trials = (
            "" if self.kind == "blind" or not self.runs else f", in {counted(self.runs, 'trial')}"
        )
        cure = self.cure and _wrapped(f"Usual cure: {self.cure}")
        parts = (*_table(self.steps), self.message, cure, self.marker)
        return _block(f"{self.kind}{trials}: {self.summary}", *parts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "faults": self.marker}


@dataclass(frozen=True)
class ExplorationReport:
    """The outcome of a sweep. Making one asserts nothing: call `should_be_safe()`.

    It is true only if `should_be_safe()` passes, with the `allow=` of any earlier call.

    Attributes:
        runs: The trials, and the baseline runs that they were compared with.
        exhaustive: False if items or calls were sampled, or a stall cut the sweep short.
        findings: One for each cause.
        unprotected: The nodes where one fault, fired once, fails the run. If a node's policies name
            errors to recover from, only those count.
        unreached: The chosen nodes that got no item, and so were not swept.
        trials: The runs with a fault, each with its reruns and its replay.
        reruns: How many trials needed a rerun.
        unjudged: For each reason why trials could not be judged, how many there were.
        unfired: The rules that no fault reached, and for which no error was given.
        watched: The lines that count the watched calls, and name the nodes that made none.
    """

    runs: int
    exhaustive: bool
    findings: list[Finding]
    unprotected: list[str]
    unreached: list[str]
    trials: int
    reruns: int
    unjudged: Mapping[str, int]
    unfired: list[str]
    watched: list[str]
    _consequences: list[tuple[frozenset[str], Finding]] = field(repr=False)
    """The findings that appeared only together with likelier kinds, each with the set of those kinds."""
    _survival: Mapping[str, Fault | bool] = field(repr=False)
    """For each node: the fault that failed the run, or else whether any relevant fault was tried."""
    _allowed: set[str] = field(default_factory=set, repr=False, compare=False)

    def __bool__(self) -> bool:
        return not self._complaints(self._allowed)

    @property
    def judged(self) -> int:
        """The number of trials that were judged."""
        return self.trials - sum(self.unjudged.values())

    def findings_beyond(self, allow: Iterable[str]) -> list[Finding]:
        """Return the findings that are not allowed, including those that only allowed kinds had hidden."""
        allowed = checked_kinds(allow)
        uncovered = [finding for causes, finding in self._consequences if causes <= allowed]
        return [each for each in (*self.findings, *uncovered) if each.kind not in allowed]

    def should_be_safe(self, allow: Iterable[str] = ()) -> Self:
        """Assert that every finding is of an allowed kind, and that the sweep tested all that it should.

        So this also fails if no item reached a chosen node, or if a rule never fired. The kind
        "unfired" allows the latter.
        """
        allowed = checked_kinds(allow)
        if complaints := self._complaints(allowed):
            raise AssertionError(
                "\n\n".join([f"The pipeline is not safe, after {self.runs} runs.", *complaints])
            )
        self._allowed.update(allowed)
        return self

    def _complaints(self, allowed: set[str]) -> list[str]:
        complaints = list(map(str, self.findings_beyond(allowed)))
        if self.unreached:
            complaints.append(
                f"No item reached {', '.join(map(repr, self.unreached))}, so nothing was tested there. "
                "Add input that does, or choose the others with nodes=."
            )
        if self.unfired and "unfired" not in allowed:
            complaints += [
                f"{rule} never fired, so nothing is known about it. Add an error that it matches "
                "to errors= of explore(), or of with_dependency(): errors=[lambda: TheError(...)]. "
                "If a `try` in the node catches that error, the rule is dead code."
                for rule in self.unfired
            ]
        return complaints

    def should_survive(self, *node_ids: str) -> Self:
        """Assert that one fault, fired once at any of these nodes, does not fail the run.

        It also fails if one of them was not swept.
        """
        if not node_ids:
            raise ConfigurationError(
                "should_survive() needs the ids of the nodes that must survive a fault."
            )
        if complaints := list(self._survival_complaints(node_ids)):
            raise AssertionError("\n".join(complaints))
        return self

    def __str__(self) -> str:
        sampled = "" if self.exhaustive else " (sampled)"
        summary = f"{self.runs} runs{sampled}, {counted(len(self.findings), 'finding')}"
        unprotected = f"; unprotected: {', '.join(self.unprotected)}" if self.unprotected else ""
        unjudged = f"; {self.trials - self.judged} not judged" if self.unjudged else ""
        return "\n\n".join([summary + unprotected + unjudged, *map(str, self.findings)])

    def _survival_complaints(self, node_ids: Iterable[str]) -> Iterator[str]:
        for node_id in node_ids:
            if node_id not in self._survival:
                raise UnknownNodeError.for_id(node_id, self._survival)
            known = self._survival[node_id]
            if isinstance(known, Fault):
                yield f"{node_id!r} is unprotected: this one fault fails the run.\n    {known.marker}"
            elif not known:
                yield (
                    f"Nothing is known about {node_id!r}: it was not chosen or not reached, or none of "
                    "errors= is one that its policies name."
                )


def checked_kinds(allow: Iterable[str]) -> set[str]:
    kinds, allowed = (*get_args(FindingKind), "unfired"), set(listed(allow))
    if unknown := allowed - set(kinds):
        raise ConfigurationError(f"allow= takes {', '.join(kinds)}; not {unknown.pop()!r}.")
    return allowed


def _block(headline: str, *parts: str) -> str:
    return "\n".join([headline, *(textwrap.indent(part, "    ") for part in parts if part)])


def _wrapped(text: str) -> str:
    """Wrap the first line of a message. The lines after it are the user's code, and stay as they are."""
    prose, newline, rest = text.partition("\n")
    return textwrap.fill(prose, _WIDTH) + newline + rest


def _table(steps: Iterable[TimelineRow]) -> list[str]:
    """Return a timeline as aligned lines. An actor is named only where it changes."""
    rows, last = [], None
    for step in steps:
        actor = (
            step.actor
            if len(step.actor) <= _WIDEST_ACTOR
            else f"{step.actor[: _WIDEST_ACTOR - 3]}..."
        )
        rows.append(("" if step.actor == last else actor, step.action, step.outcome))
        last = step.actor
    actors = max((len(actor) for actor, *_ in rows), default=0)
    widths = [len(action) for _, action, outcome in rows if outcome]
    actions = min(max(widths, default=0), _WIDEST_ALIGNED_ACTION)
    return [
        f"{actor:{actors}}   {action:{actions}}   {outcome}".rstrip() if outcome else action
        for actor, action, outcome in rows
    ]
