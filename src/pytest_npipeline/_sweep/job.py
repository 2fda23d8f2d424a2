"""What is wrong with a trial's job whatever the test asserts, and when it cannot be judged."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

from npipeline import Action, PipelineExecutionError
from pytest_npipeline._errors import InjectedFault, PipelineHangError, SharedItemError
from pytest_npipeline._harness.outcome import FinishedRun, Job
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.sweeping.job import MOST_RERUNS, Remedies
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._support.comparing import missing_and_extra
from pytest_npipeline._support.objects import is_hidden_file, is_library_file
from pytest_npipeline._support.text import brief_error, redact, relative

FindingKind = Literal[
    "assertion",
    "rerun",
    "replay",
    "invariant",
    "error",
    "hang",
    "leak",
    "blind",
    "lost",
    "repeated",
    "diverged",
    "check",
]

NEVER_FIRED = "the fault never fired"
NOT_RERUN = "the run failed, and rerun=False"
SKIPPED_BY_DESIGN = "a rule skipped the item by design"


class Symptom(NamedTuple):
    """Symptoms of one kind and one `cause` are one finding. `node_id` is None for the struck node."""

    kind: FindingKind
    cause: Hashable
    message: str
    node_id: str | None = None


def fatal_symptom(job: Job, remedies: Remedies) -> Symptom | None:
    """What makes it pointless to go on to the test's assertions."""
    last = job.last
    if job.broken_invariant is not None:
        place, line = failing_line(job.broken_invariant)
        return Symptom("invariant", place, line)
    if not job.was_struck:
        return None
    for run in job.runs:
        if isinstance(run.error, PipelineHangError):
            stuck = run.error.node_ids
            return Symptom("hang", stuck[:1], str(run.error), next(iter(stuck), None))
    if last.error is None or not (remedies.rerun or last.is_replay):
        return None
    kind: FindingKind = "replay" if last.is_replay else "rerun"
    runs = "The replay failed" if last.is_replay else f"All {MOST_RERUNS} reruns failed"
    cause = last.error.__cause__ or last.error
    place, line = failing_line(cause)
    node_id = next(iter(last.failed_node_ids), None)
    return Symptom(kind, (node_id, place), f"{runs}, at {node_id!r}.\n{line}", node_id)


def side_symptoms(job: Job) -> Iterator[Symptom]:
    """What is wrong even if the world ends as it should."""
    if not job.was_struck:
        return
    for run in job.runs:
        if symptom := _unexpected_error(job, run):
            yield symptom
            break
    usual = [] if job.usual is None else job.usual.first.leaked_tasks
    for name in missing_and_extra(usual, job.first.leaked_tasks)[1][:1]:
        yield Symptom("leak", name, f"The task {name}() was still running when the run ended.")


def why_unjudged(job: Job) -> str | None:
    """Why the world may rightly end otherwise than with no fault."""
    if not job.was_struck:
        return None
    if job.last.error is not None:
        return NOT_RERUN
    if job.refusal is not None:
        return f"the replay was refused: {job.refusal}"
    first = job.first
    for skip in first.recording.decisions("skip"):
        assert skip.error is not None
        if first.is_caused_by(skip.error, job.faults or ()) and is_by_design(first, skip):
            return SKIPPED_BY_DESIGN
    return None


def is_by_design(run: FinishedRun, skip: TimelineEvent) -> bool:
    """Whether a rule names the error as that of a bad item, and skips at once."""
    rule, error = skip.rule, skip.error
    if rule is None or error is None or rule.action not in (Action.SKIP, Action.SPLIT):
        return False
    if skip.attempt != 1 or rule.matches_everything or Exception in rule.errors:
        return False
    if isinstance(error, InjectedFault) and InjectedFault not in rule.errors:
        return False  # a when= that accepts an error of which it knows nothing
    statuses = [armed.fault.status or 0 for armed in run.recording.injector.culprits(error)]
    return not is_transient(error) and not any(each == 429 or each >= 500 for each in statuses)


def failing_line(error: BaseException) -> tuple[Hashable, str]:
    """Where the user's code raised it, and `file:line: message` with the line's source if needed."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_hidden_file(frame.filename) and not is_library_file(frame.filename)
    ]
    text = brief_error(error)
    if isinstance(error, AssertionError) and str(error):
        # A message of the test's own, or of a `should_` method, has the values on its second line.
        text, *more = redact(str(error)).splitlines()
        if not text.startswith("assert "):
            text = "\n    ".join([text, *filter(None, more[:1])])
    if not frames:
        return text, text
    frame = frames[-1]
    # pytest spreads `a == b and c == d` over many lines, of which the first alone would mislead.
    if text.startswith("assert (") and text.count("(") > text.count(")"):
        text = frame.line or text
    elif not text.startswith("assert "):
        text = f"{frame.line}\n    {text}"
    return (frame.filename, frame.lineno), f"{relative(frame.filename)}:{frame.lineno}: {text}"


def _unexpected_error(job: Job, run: FinishedRun) -> Symptom | None:
    if isinstance(run.error, SharedItemError):
        return Symptom("error", SharedItemError, str(run.error))
    if not isinstance(run.error, PipelineExecutionError) or run.error.__cause__ is None:
        return None
    node_id, cause = run.error.node_id, run.error.__cause__
    if run.error.raised_by == "policy":
        what = f"The policy of {node_id!r} itself raised."
    elif (
        run.error.raised_by != "node"
        or run is not job.first
        or is_transient(cause)
        or run.recording.injector.culprits(cause)
    ):
        return None
    else:
        what = f"{node_id!r} raised in an attempt that no fault struck, and the run failed."
    place, line = failing_line(cause)
    return Symptom("error", (node_id, place), f"{what}\n{line}", node_id)
