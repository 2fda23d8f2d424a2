"""Defines what a sweep needs from a job, and how a job is rerun after a fault.

A kind of job subclasses `SweptJob`. It may also subclass `JobRun` and `JobOutcome` here, and
`Planner` and `Explanation`, whose base classes know only about calls.
"""

from __future__ import annotations

import asyncio
import inspect
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeVar

import pytest

from npipeline import ConfigurationError
from npipeline._text import brief, without_secrets
from pytest_npipeline._errors import InjectedCrash, PipelineHangError, chain
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.injection import ArmedFault, Injection, Injector
from pytest_npipeline._interception.stack import is_users_file
from pytest_npipeline._interception.unseen import UnseenUse
from pytest_npipeline._support.awaiting import awaited
from pytest_npipeline._support.comparing import missing_and_extra, place_of_difference
from pytest_npipeline._support.objects import is_hidden_file
from pytest_npipeline._support.text import brief_error, relative
from pytest_npipeline._sweep.caught_errors import CAUGHT_BY_DESIGN, is_caught_by_design
from pytest_npipeline._virtual_time.driving import Ending

if TYPE_CHECKING:
    from pytest_npipeline._sweep.planning import Choice, Planner

__tracebackhide__ = True

FindingKind = Literal[
    "assertion",
    "rerun",
    "replay",
    "invariant",
    "error",
    "hang",
    "leak",
    "blind",
    "torn",
    "timeout",
    "unseen",
    "lost",
    "repeated",
    "diverged",
    "check",
]

FAILED_TEST_KINDS = ("assertion", "rerun", "replay")
"""The kinds of problem that mean that a trial's test failed, or that its job never succeeded."""

NEVER_FIRED = "the fault never fired"
NOT_RERUN = "the run failed, and rerun=False"
SKIPPED_BY_DESIGN = "a rule skipped the item by design"


class Problem(NamedTuple):
    """Something that went wrong in a trial.

    Problems with the same `kind` and `cause` become one finding. A `node_id` of None means the
    place that got the fault.
    """

    kind: FindingKind
    cause: Hashable
    message: str
    node_id: str | None = None


MOST_RERUNS = 3
# These are SQLAlchemy's class, the class of psycopg and asyncpg, pg8000's SQLSTATE, and Django's text.
_MISSING_ROLLBACK = re.compile(
    r"^PendingRollbackError|^InFailed(Sql|SQL)Transaction|'25P02'"
    r"|^TransactionManagementError An error occurred in the current transaction"
)
_DIFFERENCE = "They differ"
_LONGEST_COMPARISON = 100


@dataclass(frozen=True)
class Recovery:
    """Says what is done after a fault. `allow` is passed to the replay.

    With `further_run_after`, the job is run once more, that many seconds after its last rerun.
    """

    rerun: bool = False
    replay: bool = False
    allow: tuple[str, ...] = ()
    further_run_after: float | None = None

    @classmethod
    def of(cls, rerun: object, replay: Any) -> Recovery:
        """Check and convert the arguments of a sweep, where `replay` may be a list of node ids."""
        ids = [replay] if isinstance(replay, str) else replay
        is_list = isinstance(ids, list | tuple | set) and all(isinstance(id_, str) for id_ in ids)
        if not isinstance(rerun, bool) or not (is_list or isinstance(replay, bool)):
            raise ConfigurationError(
                "rerun is True or False, and replay is that or a list of node ids; not "
                f"rerun={rerun!r} and replay={replay!r}."
            )
        return cls(rerun, is_list or replay, tuple(ids) if is_list else ())


@dataclass(eq=False, kw_only=True)
class JobRun:
    """One run of a job, which has ended. A kind of job may add fields in a subclass."""

    injector: Injector
    all_calls: list[Call]
    ending: Ending
    error: BaseException | None
    """The error that made the run fail, or None if it succeeded."""
    leaked_tasks: list[str]
    dependency_names: list[str]
    seed: int
    unseen: Sequence[UnseenUse] = ()
    """What a baseline run used outside any watched call. See `CallWatcher.unseen`."""
    is_replay: bool = False
    """Whether this run only finished work that an earlier run had set aside."""

    @property
    def calls(self) -> list[Call]:
        """The run's calls. A framework's call that made watched calls is replaced by those."""
        return [call for call in self.all_calls if not call.details.is_delegated]

    @property
    def listed_calls(self) -> list[Call]:
        """The calls to show to a user. Steps that write nothing are left out, unless they got a fault."""
        return [
            call
            for call in self.calls
            if call.injected or getattr(call.details.operation, "can_fail", True)
        ]

    @property
    def crashed(self) -> bool:
        return isinstance(self.error, InjectedCrash)

    def armed(self, fault: Fault) -> ArmedFault:
        return next(armed for armed in self.injector.armed if armed.fault is fault)

    def injections_of(self, faults: Iterable[Fault]) -> list[Injection]:
        wanted = set(map(id, faults))
        return [each for each in self.injector.injections if id(each.fault) in wanted]

    def is_caused_by(self, error: BaseException, faults: Iterable[Fault]) -> bool:
        """Return whether one of the faults raised this error, or fired in the attempt that raised it."""
        culprits = {id(armed.fault) for armed in self.injector.culprits(error)}
        return not culprits.isdisjoint(map(id, faults))


_Run = TypeVar("_Run", bound=JobRun)


@dataclass(eq=False)
class JobOutcome(Generic[_Run]):
    """What one start of a job led to: its first run and, in a trial, the reruns and the replay.

    Attributes:
        faults: The faults of the trial, or None outside a trial.
        baseline: The outcome of the same job with no fault, if it is known.
        broken_invariant: What an invariant raised.
        leave_unjudged: Ends the trial's test with the given reason for not judging it.
    """

    faults: tuple[Fault, ...] | None = None
    baseline: Self | None = None
    runs: list[_Run] = field(default_factory=list)
    broken_invariant: BaseException | None = None
    leave_unjudged: Callable[[str], object] = lambda reason: None

    @property
    def first(self) -> _Run:
        return self.runs[0]

    @property
    def last(self) -> _Run:
        return self.runs[-1]

    @property
    def main(self) -> _Run:
        """The last run that was not a replay."""
        return next(run for run in reversed(self.runs) if not run.is_replay)

    @property
    def was_rerun(self) -> bool:
        return self.main is not self.first

    @property
    def was_faulted(self) -> bool:
        return bool(self.first.injections_of(self.faults or ()))

    @property
    def needs_baseline(self) -> bool:
        """Whether this trial was made with no baseline, and could end differently with one."""
        return False

    def fatal_problem(self, recovery: Recovery) -> Problem | None:
        """Return the problem, if there is one, that makes it pointless to run the test's assertions."""
        if self.broken_invariant is not None:
            return Problem("invariant", *failing_line(self.broken_invariant))
        if not self.was_faulted:
            return None
        for run in self.runs:
            if isinstance(run.error, PipelineHangError):
                stuck = run.error.node_ids
                return Problem("hang", stuck[:1], str(run.error), next(iter(stuck), None))
        last = self.last
        if last.error is None or not (recovery.rerun or last.is_replay):
            return None
        kind: FindingKind = "replay" if last.is_replay else "rerun"
        runs = "The replay failed" if last.is_replay else f"All {MOST_RERUNS} reruns failed"
        cause, name = self.last_failure(last.error)
        place, line = failing_line(cause)
        where = "" if name is None else f", at {name!r}"
        return Problem(kind, (name, place), f"{runs}{where}.\n{line}", name)

    def last_failure(self, error: BaseException) -> tuple[BaseException, str | None]:
        """Return the user's own error behind the last run's `error`, and the part that raised it."""
        return error, None

    def hidden_problems(self) -> Iterator[Problem]:
        """Yield the problems that a test's assertions cannot see, such as a leaked task."""
        if self.was_faulted:
            expected = [] if self.baseline is None else self.baseline.first.leaked_tasks
            for name in missing_and_extra(expected, self.first.leaked_tasks)[1][:1]:
                yield Problem(
                    "leak", name, f"The task {name}() was still running when the run ended."
                )

    def why_unjudged(self) -> str | None:
        """Return the reason, if there is one, why a correct job may end differently from its baseline."""
        if self.was_faulted and self.last.error is not None:
            return NOT_RERUN
        if self.baseline is None or len(self.runs) > 1:
            return None
        injections, baseline = self.first.injections_of(self.faults or ()), self.baseline.first
        is_by_design = is_caught_by_design(injections, self.first.calls, baseline.calls)
        return CAUGHT_BY_DESIGN if is_by_design else None


_Outcome = TypeVar("_Outcome", bound=JobOutcome[Any])


class SweptJob(ABC, Generic[_Outcome]):
    """Something that a sweep can run again and again. A pipeline is one kind of job.

    Unless `is_async` is set, its coroutines must never suspend, so that `finish_now` can run them
    with no event loop.
    """

    def __init__(
        self,
        dependencies: Sequence[Dependency] = (),
        invariants: Sequence[Callable[[], object]] = (),
        *,
        is_async: bool = False,
    ) -> None:
        self.dependencies = dependencies
        self.invariants = invariants
        self.is_async = is_async

    @abstractmethod
    def new_outcome(self, faults: tuple[Fault, ...] | None, baseline: _Outcome | None) -> _Outcome:
        """Return an outcome that has no runs yet."""

    @abstractmethod
    async def run(self, outcome: _Outcome, recovery: Recovery) -> JobRun:
        """Make the next run of `outcome`, and return it whether it succeeded or failed.

        The first run gets `outcome.faults`. A later one is a rerun, and does not get them.
        """

    @abstractmethod
    def planner(self, baseline: _Outcome, choice: Choice, number: int | None) -> Planner[Any]:
        """Return the planner for a baseline. Its faults get `number` as their `run=`."""

    async def recover(self, outcome: _Outcome, recovery: Recovery) -> None:
        """Finish the work that a trial's runs set aside. This is called if the last run succeeded."""
        return

    def describe(self, outcome: _Outcome) -> str:
        """Return the details to print below a fatal problem."""
        return ""

    async def run_once(self) -> _Outcome:
        """Run the job as the test wrote it, with no rerun."""
        outcome = self.new_outcome(None, None)
        await self.add_run(outcome, await self.run(outcome, Recovery()))
        return outcome

    async def run_trial(
        self, faults: tuple[Fault, ...], recovery: Recovery, baseline: _Outcome | None
    ) -> _Outcome:
        """Run the job with `faults`, and then recover from them as `recovery` allows."""
        outcome = self.new_outcome(faults, baseline)
        await self.add_run(outcome, await self.run(outcome, recovery))
        if not outcome.was_faulted:
            return outcome
        while recovery.rerun and _can_be_rerun(outcome):
            await self.add_run(outcome, await self.run(outcome, recovery))
        if recovery.further_run_after is not None and not _is_beyond_recovery(outcome):
            clock = outcome.last.injector.clock
            clock.skip_to(clock.monotonic() + recovery.further_run_after)
            await self.add_run(outcome, await self.run(outcome, recovery))
        if outcome.last.error is None and outcome.broken_invariant is None:
            await self.recover(outcome, recovery)
        return outcome

    async def add_run(self, outcome: _Outcome, run: JobRun) -> None:
        """Record a run, disconnect the dependencies if it failed, and check the invariants."""
        outcome.runs.append(run)
        for dependency in self.dependencies if run.error is not None else ():
            if dependency.on_disconnect is not None:
                await self._call(dependency.on_disconnect)
        try:
            for invariant in self.invariants:
                require_truth(await self._call(invariant), invariant, "The invariant")
        except (Exception, pytest.fail.Exception) as error:
            outcome.broken_invariant = error

    async def _call(self, function: Callable[[], object]) -> object:
        result = function()
        if inspect.iscoroutine(result) and not self.is_async:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(result)
        return await awaited(result)


def _can_be_rerun(outcome: JobOutcome[Any]) -> bool:
    has_failed = outcome.last.error is not None and not _is_beyond_recovery(outcome)
    return has_failed and len(outcome.runs) <= MOST_RERUNS


def _is_beyond_recovery(outcome: JobOutcome[Any]) -> bool:
    return isinstance(outcome.last.error, PipelineHangError) or outcome.broken_invariant is not None


def reports_missing_rollback(error: BaseException) -> bool:
    """Return whether a database driver has refused to go on, because nobody rolled back."""
    return any(_MISSING_ROLLBACK.search(f"{type(link).__name__} {link}") for link in chain(error))


def require_truth(answer: Any, function: Callable[..., object], role: str) -> None:
    """Raise `AssertionError` if a user's check returned a false value other than None."""
    if inspect.isgenerator(answer) or inspect.isasyncgen(answer):
        raise ConfigurationError(
            f"{role} gave a generator, whose body would never run. Assert, or return all(...)."
        )
    try:
        holds = answer is None or bool(answer)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"{role} gave a {type(answer).__name__}, which is neither true nor false. Assert, or "
            "return its all()."
        ) from None
    if not holds:
        code = getattr(function, "__code__", None)
        place = f" (at {relative(code.co_filename)}:{code.co_firstlineno})" if code else ""
        raise AssertionError(f"{role} returned {brief(answer)}.{place}")


def with_place_of_difference(lines: list[str], left: object, right: object) -> list[str]:
    """Add to pytest's explanation of a failed `==`, if its first line cannot show the difference."""
    is_long = "..." in lines[0] or len(lines[0]) > _LONGEST_COMPARISON
    if not is_long or (place := place_of_difference(left, right)) is None:
        return lines
    return [lines[0], f"{_DIFFERENCE} {place}", *lines[1:]]


def failing_line(error: BaseException) -> tuple[Hashable, str]:
    """Return the place where the user's code raised an error, and a `file:line: message` text for it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_hidden_file(frame.filename) and is_users_file(frame.filename)
    ]
    text, differences = brief_error(error), list[str]()
    if isinstance(error, AssertionError) and str(error):
        # A message of the test's own, or of a `should_` method, has the values on its second line.
        text, *more = without_secrets(str(error)).splitlines()
        if not text.startswith("assert "):
            text = "\n    ".join([text, *filter(None, more[:1])])
        differences = [line.strip() for line in more if line.lstrip().startswith(_DIFFERENCE)][:1]
    if not frames:
        return text, text
    frame = frames[-1]
    # pytest spreads `a == b and c == d` over many lines, and the first line alone would mislead.
    if text.startswith("assert (") and text.count("(") > text.count(")"):
        text = frame.line or text
    elif not text.startswith("assert "):
        text = f"{frame.line}\n    {text}"
    text = "\n    ".join([text, *(line for line in differences if line not in text)])
    return (frame.filename, frame.lineno), f"{relative(frame.filename)}:{frame.lineno}: {text}"
