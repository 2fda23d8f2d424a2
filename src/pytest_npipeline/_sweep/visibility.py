"""Says what a sweep watched, and makes the findings that no single trial shows.

"unseen" reports what the sweep could not see or judge. "timeout" reports the requests that would wait
for ever for a silent server.
"""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from npipeline._text import counted, without_secrets
from pytest_npipeline._current import has_plain_job
from pytest_npipeline._interception.call import Call, FrameworkOperation, NamedOperation
from pytest_npipeline._support.text import relative
from pytest_npipeline._sweep.caught_errors import CAUGHT_BY_DESIGN
from pytest_npipeline._sweep.findings import Finding
from pytest_npipeline._sweep.job import NOT_RERUN, SKIPPED_BY_DESIGN, JobOutcome
from pytest_npipeline._sweep.planning import Planner, Site

# The user has asked for these, so they are no gap in the sweep.
_EXPECTED_REASONS = (NOT_RERUN, SKIPPED_BY_DESIGN, CAUGHT_BY_DESIGN)
_ALLOW = 'To accept the gap, pass allow="unseen".'


class Visibility:
    """Collects what the baseline runs of some planners used, and which lines' trials were judged."""

    def __init__(self, planners: Sequence[Planner[Any]]) -> None:
        self._planners = planners
        self._reasons: dict[Site, Counter[str | None]] = defaultdict(Counter)

    def note_trial(self, site: Site, unjudged: str | None) -> None:
        self._reasons[site][unjudged] += 1

    def watched(self) -> list[str]:
        """Return the lines that count the watched calls, and name the parts that made none."""
        counts = Counter(
            call.dependency
            for planner in self._planners
            for call in planner.baseline.calls
            if not isinstance(call.details.operation, FrameworkOperation)
        )
        parts = [
            f"{name} ({counted(count, 'call') if number == 0 else count})"
            for number, (name, count) in enumerate(counts.items())
        ]
        lines = [f"watched: {', '.join(parts) or 'no calls'}"]
        idle = dict.fromkeys(name for each in self._planners for name in each.parts_without_calls())
        return [*lines, f"no watched call in: {', '.join(idle)}"] if idle else lines

    def findings(self) -> Iterator[Finding]:
        uses = {(use.line or use): use for each in self._planners for use in each.baseline.unseen}
        for use in uses.values():
            summary = f"{_subject(use.caller)} used {use.what}, and no fault can reach that"
            yield _unseen(use.caller, summary, use.line, f"{use.advice} {_ALLOW}")
        if not uses and all(p.needs_calls and not p.baseline.calls for p in self._planners):
            advice = (
                "Name what it reads and writes with watch=, as in watch=['store'] for a fixture, "
                "or watch=['shop.billing.charge'] for a function."
            )
            yield _unseen(
                "", "the job made no watched call, so no fault can reach it", None, advice
            )
        for site, reasons in self._reasons.items():
            gaps = [reason for reason in reasons if reason not in _EXPECTED_REASONS]
            if site.call is not None and gaps and None not in gaps:
                summary = f"no trial of {site.name} in {_subject(site.node_id)} could be judged"
                advice = f"The reason was that {'; and that '.join(map(str, gaps))}. {_ALLOW}"
                line = next(iter(site.call.details.lines), None)
                yield _unseen(site.node_id, summary, line, advice)


def _subject(caller: str) -> str:
    return repr(caller) if caller else "the job"


def _unseen(caller: str, summary: str, line: tuple[str, int] | None, advice: str) -> Finding:
    message = advice
    if line is not None:
        source = without_secrets(linecache.getline(*line).strip())
        message += f"\n{relative(line[0])}:{line[1]}: {source}"
    return Finding("unseen", caller, (), message, 0, summary)


def hint_for_unnamed_fake(outcome: JobOutcome[Any]) -> list[str]:
    """Return a further line for a finding whose error was injected into a fake that is not named."""
    for injection in outcome.first.injections_of(outcome.faults or ()):
        if injection.fault.raises and injection.call is not None and _is_unnamed(injection.call):
            name, way = injection.call.dependency, "with_dependency(obj, errors=[])"
            if has_plain_job():
                way = f'watch={{"{name}": {{"errors": []}}}}'
            return [f"{name} was watched as a fake. If the real one cannot fail, {way} spares it."]
    return []


def _is_unnamed(call: Call) -> bool:
    operation = call.details.operation
    return isinstance(operation, NamedOperation) and not operation.named.is_named


def missing_timeouts(planners: Iterable[Planner[Any]]) -> list[Finding]:
    """Return one finding that lists each line of the baseline runs whose request had no timeout, or none."""
    callers = {
        call.details.lines[0]: call.node_id
        for planner in planners
        for call in planner.baseline.calls
        if call.details.operation.lacks_timeout
        and call.details.lines
        and planner.takes_call(planner.baseline, call)
    }
    if not callers:
        return []
    lines = [
        f"{relative(file)}:{number}: {without_secrets(linecache.getline(file, number).strip())}"
        for file, number in callers
    ]
    message = "\n".join(["If the server never answers, the job waits for ever.", *lines])
    summary = f"{counted(len(lines), 'line')} sent a request with no read timeout"
    cure = "Pass timeout= to the request, or to its client."
    return [Finding("timeout", next(iter(callers.values())), (), message, 0, summary, cure=cure)]
