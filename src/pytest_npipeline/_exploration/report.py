"""What a sweep found."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

from npipeline import ConfigurationError, UnknownNodeError
from pytest_npipeline._counting import counted
from pytest_npipeline._faults import Fault

__tracebackhide__ = True

FindingKind = Literal["lost", "repeated", "diverged", "hang", "leak", "check"]


@dataclass(frozen=True)
class Finding:
    """One cause, at `node_id`, with the smallest `faults` that show it. It showed in `runs` runs."""

    kind: FindingKind
    node_id: str
    faults: tuple[Fault, ...]
    message: str
    runs: int = 1

    @property
    def marker(self) -> str:
        """Paste this above a test to get the same run."""
        return "\n".join(fault.marker for fault in self.faults)

    def __str__(self) -> str:
        body = textwrap.indent(f"{textwrap.fill(self.message, 96)}\n{self.marker}", "    ")
        return f"{self.kind} at {self.node_id!r}, in {counted(self.runs, 'run')}\n{body}"


@dataclass(frozen=True)
class ExplorationReport:
    """`exhaustive` is False if items were sampled. `unreached` nodes got no item, so were not swept."""

    runs: int
    exhaustive: bool
    findings: list[Finding]
    unprotected: list[str]
    unreached: list[str]
    _consequences: list[tuple[frozenset[str], Finding]] = field(repr=False)
    """Findings that showed only in runs that also had one of the given, likelier kinds."""
    _survival: Mapping[str, Fault | bool] = field(repr=False)
    """For each node: the fault that failed the run, or whether any that counts was tried."""

    def should_be_safe(self, allow: Iterable[FindingKind] = ()) -> Self:
        """No finding but of the allowed kinds, and no chosen node that the input never reached."""
        allowed = {allow} if isinstance(allow, str) else set(allow)
        if unknown := allowed - set(get_args(FindingKind)):
            raise ConfigurationError(
                f"allow= takes {', '.join(get_args(FindingKind))}; not {unknown.pop()!r}."
            )
        uncovered = [finding for causes, finding in self._consequences if causes <= allowed]
        complaints = [
            str(each) for each in (*self.findings, *uncovered) if each.kind not in allowed
        ]
        if self.unreached:
            complaints.append(
                f"No item reached {', '.join(map(repr, self.unreached))}, so nothing was tested there. "
                "Add input that does, or choose the others with nodes=."
            )
        if complaints:
            raise AssertionError(
                "\n\n".join([f"The pipeline is not safe, after {self.runs} runs.", *complaints])
            )
        return self

    def should_survive(self, *node_ids: str) -> Self:
        """One fault, fired once, at any of these nodes does not fail the run."""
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
        return "\n\n".join([summary + unprotected, *map(str, self.findings)])

    def _survival_complaints(self, node_ids: Iterable[str]) -> Iterator[str]:
        for node_id in node_ids:
            if node_id not in self._survival:
                raise UnknownNodeError.for_id(node_id, self._survival)
            outcome = self._survival[node_id]
            if isinstance(outcome, Fault):
                yield f"{node_id!r} is unprotected: this one fault fails the run.\n    {outcome.marker}"
            elif not outcome:
                yield (
                    f"Nothing is known about {node_id!r}: it was not chosen or not reached, or none of "
                    "errors= is one that its policies name."
                )
