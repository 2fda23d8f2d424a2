"""Makes the finding "timeout", for the requests that would wait for ever for a silent server."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from typing import Any

from npipeline._text import counted, without_secrets
from pytest_npipeline._support.text import relative
from pytest_npipeline._sweep.findings import Finding
from pytest_npipeline._sweep.planning import Planner


def missing_timeouts(planners: Iterable[Planner[Any]]) -> list[Finding]:
    """Return one finding that lists all such lines of the baseline runs, or none."""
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
