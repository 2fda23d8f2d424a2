"""Works out from a finished run where a sweep can inject faults, and which faults."""

from __future__ import annotations

import functools
import itertools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar

from npipeline import ConfigurationError
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import Call, FrameworkOperation, NamedOperation
from pytest_npipeline._sweep.caught_errors import caught_by_client, caught_by_fake
from pytest_npipeline._sweep.explanation import CURES, Explanation
from pytest_npipeline._sweep.job import JobRun
from pytest_npipeline.adapters import CallPhase, Operation

__tracebackhide__ = True

_SLOW_SECONDS = 1
_MOST_VALUES = 5
_EVERY_CALL_UP_TO = 10
# Text with an id, a time, a port or a temporary path in it will be different in the next execution.
_MAY_CHANGE = re.compile(r"[0-9a-f]{8}|\d{4}|\d:\d|pytest-|\.\.\.\w")


@dataclass(frozen=True, eq=False)
class Site:
    """A place that can get faults, such as a calling line. The run reached it `count` times."""

    key: Hashable
    name: str
    node_id: str
    count: int
    faults_at: Callable[[int], list[Fault]]
    """Returns the faults for the n-th time that the site is reached. Each fault fires once."""
    lifecycle_faults: list[Fault] = field(default_factory=list)
    """The faults for the opening and closing of the site's owner."""
    call: Call | None = None
    """The first call of the line, if the site is a calling line."""


@dataclass(frozen=True)
class Choice:
    """The errors and places that a sweep was asked to try, and whether to try crashes."""

    errors: tuple[ErrorLike, ...] | None = None
    only: tuple[str, ...] | None = None
    crashes: bool = False


def spread(count: int, sample: int | None, seed: str) -> list[int]:
    """Sample `range(count)`: the first, the last, and a random one from each equal stretch between."""
    if sample is None or count <= sample:
        return list(range(count))
    random, stretches = Random(seed), max(sample - 2, 1)
    bounds = [1 + (count - 2) * n // stretches for n in range(stretches + 1)] if sample > 2 else []
    between = [random.randrange(low, high) for low, high in itertools.pairwise(bounds)]
    return [0, *between, count - 1][:sample]


def default_sample(count: int, seed: str) -> list[int]:
    """Return all of a short `range(count)`, or else its first two, its last, and a random one."""
    if count <= _EVERY_CALL_UP_TO:
        return list(range(count))
    return [0, 1, Random(seed).randrange(2, count - 1), count - 1]


_BOTH: tuple[CallPhase, ...] = ("before", "after")


class SweptError(NamedTuple):
    """An error to try, and its phases.

    A refusal means that nothing was done, so it comes only "before".
    """

    error: ErrorLike
    phases: tuple[CallPhase, ...]


class ErrorHandling:
    """Chooses the errors to try at a call. A subclass adds those that the job is known to handle."""

    def default_errors(self) -> tuple[ErrorLike, ...]:
        """Return the errors to try at a named dependency for which the test gave none."""
        return (ConnectionError,)

    def client_errors(self, operation: Operation, phase: CallPhase) -> list[type[Exception]]:
        """Return the errors to try at a call of a client library."""
        return list(operation.errors(phase))

    def means_bad_input(self, error: ErrorLike) -> bool:
        """Return whether the job takes this error to mean that its input was refused."""
        return False

    def most_attempts(self) -> int:
        """Return an upper bound on the attempts that the job declares for one call."""
        return 1

    def errors_of(self, call: Call, given: tuple[ErrorLike, ...] | None) -> list[SweptError]:
        """Return every error to try at a call. `given` are those that were passed to the sweep."""
        operation = call.details.operation
        if not isinstance(operation, NamedOperation):
            own = [
                SweptError(error, (at,))
                for at in _BOTH
                for error in dict.fromkeys(
                    [*self.client_errors(operation, at), *caught_by_client(call, at)]
                )
            ]
            return own + [SweptError(error, ("before",)) for error in given or ()]
        named = operation.named
        errors = given if named.errors is None else named.errors
        errors = (*self.default_errors(), *caught_by_fake(call)) if errors is None else errors
        distinct = {id(error): error for error in (*errors, *named.refusals)}
        return [self.with_phases(error, named.refusals) for error in distinct.values()]

    def with_phases(self, error: ErrorLike, refusals: tuple[ErrorLike, ...] = ()) -> SweptError:
        classes = [each if isinstance(each, type) else type(example_of(each)) for each in refusals]
        is_refusal = isinstance(example_of(error), (ConnectionRefusedError, *classes))
        return SweptError(
            error, ("before",) if is_refusal or self.means_bad_input(error) else _BOTH
        )


def example_of(error: ErrorLike) -> BaseException:
    try:
        return make_error(error, "")
    except ConfigurationError as problem:
        if not isinstance(error, type):
            raise
        raise ExplorationError(
            f"A policy names {error.__name__}, and the harness cannot make one. Pass "
            f"errors=[lambda: {error.__name__}(...)] to explore() or with_dependency(), or leave "
            "the node out of the sweep."
        ) from problem


_Run = TypeVar("_Run", bound=JobRun)


class Planner(Generic[_Run]):
    """Plans the faults for one of a test's runs. Its faults get `number` as their `run=`.

    This base class plans faults at calls. A kind of job overrides the methods that it knows more
    about.
    """

    needs_calls = False
    """Whether a job that makes no watched call gets no fault at all."""

    def __init__(self, baseline: _Run, choice: Choice, number: int | None = None) -> None:
        self.baseline = baseline
        self.choice = choice
        self.baseline_sites = set(map(site_of, baseline.calls))
        self._fault = functools.partial(Fault, run=number, must_fire=False)
        self._errors: dict[Hashable, list[SweptError]] = {}

    def has_work(self) -> bool:
        """Return whether the baseline run did anything that a sweep could test."""
        return bool(self.baseline.calls)

    def sites(self) -> list[Site]:
        """Return every place where a fault can be injected, in the order in which to try them."""
        return list(self.call_sites(self.baseline))

    def parts_without_calls(self) -> Iterable[str]:
        """Return the names of the parts of the job that ran the user's code and made no watched call."""
        return ()

    def drops(self, most: int, seed: int) -> Iterable[Fault]:
        """Return faults that each lose some input silently, so that a good test must fail."""
        return ()

    def describe_blindness(self, judge_name: str, drops: int) -> tuple[str, str, str]:
        """Return the summary, the message and the cure for a test or check that noticed no dropped item."""
        return (
            f"{judge_name} passed whichever single item was silently dropped",
            f"{judge_name.capitalize()} noticed none of {drops} losses of one item or of many.",
            CURES["blind"],
        )

    def handling_at(self, caller: str) -> ErrorHandling:
        """Return what is known about the errors that this part of the job handles."""
        return ErrorHandling()

    def timeouts_over(self, call: Call) -> Iterable[float]:
        """Return the timeouts, in seconds, that the job declares around a call."""
        return ()

    def is_named(self, name: str, call: Call) -> bool:
        """Return whether this name in `only=` selects the call."""
        return name.casefold() == call.method.casefold() or call.is_named(name)

    def takes_call(self, run: _Run, call: Call) -> bool:
        """Return whether the sweep should inject faults into this call of `run`."""
        only = self.choice.only
        return only is None or any(self.is_named(name, call) for name in only)

    def may_race(self, call: Call) -> bool:
        """Return whether the call's place among the others can depend on real time."""
        return call.details.thread is not threading.current_thread()

    def is_internal(self, fault: Fault) -> bool:
        """Return whether the fault is in a framework's own work. Findings prefer other faults."""
        return False

    def new_evidence(self, planners: Sequence[Any]) -> Evidence:
        """Return the object that collects what the trials of these planners reach."""
        return Evidence(planners)

    def explain(self, outcome: Any) -> Explanation[Any]:
        """Return the explanation of a trial's outcome."""
        return Explanation(outcome)

    def call_sites(self, run: _Run) -> Iterator[Site]:
        by_line: dict[Hashable, list[Call]] = defaultdict(list)
        last_of_item: dict[Hashable, Call] = {}
        for call in filter(_can_get_fault, run.calls):
            last_of_item[call.node_id, call.details.key] = call
            if self.takes_call(run, call):
                by_line[site_of(call)].append(call)
        lasts = set(last_of_item.values())
        for key, calls in by_line.items():
            faults_at = functools.partial(self._aimed_faults, run, calls, lasts)
            yield Site(key, calls[0].name, calls[0].node_id, len(calls), faults_at, call=calls[0])

    def _aimed_faults(
        self, run: _Run, calls: Sequence[Call], lasts: set[Call], index: int
    ) -> list[Fault]:
        faults, aim = self._faults_of_call(calls, lasts, index), self._aim_at(run, calls[index])
        return [replace(fault, **aim) for fault in faults] if aim else faults

    def _aim_at(self, run: _Run, call: Call) -> dict[str, Any]:
        """Return the fault options that select this call, if its number among all the calls can change."""
        rivals = [c for c in run.all_calls if c.name == call.name and c.details.purpose is not None]
        if not any(map(self.may_race, rivals)):
            return {}
        aim: dict[str, Any] = {}
        if call.details.index is not None:
            aim["item"] = call.details.index
            rivals = [each for each in rivals if each.details.index == call.details.index]
        if len(rivals) > 1 and any(map(self.may_race, rivals)):
            when = _HasArguments(call)
            alike = list(filter(when, rivals))
            if len(alike) < len(rivals) and not _MAY_CHANGE.search(when.text):
                aim["when"], rivals = when, alike
        return aim | {"call": rivals.index(call)}

    def _faults_of_call(self, calls: Sequence[Call], lasts: set[Call], index: int) -> list[Fault]:
        call = calls[index]
        details, operation = call.details, call.details.operation
        fault = functools.partial(self._fault, call.name, call=details.number)
        errors = self._errors_of(call)
        faults = [fault(error, phase=phase) for error, phases in errors for phase in phases]
        faults += [fault(status=status, phase=at) for status, at in operation.statuses.items()]
        if isinstance(operation, NamedOperation) and operation.bad_reply is not None:
            faults.append(fault(reply=True))
        faults += [fault(failure=failure) for failure in operation.failures()]
        between = [k + 1 for k in spread(details.values - 1, _MOST_VALUES, call.name)]
        faults += [fault(error, value=k) for error, at in errors if "after" in at for k in between]
        for delay in self._delays(call):
            faults += [fault(None, delay=delay, phase=phase) for phase in details.slow_phases]
        if self.choice.crashes:
            faults += [fault(crash=True), *(fault(crash=True, value=k) for k in between)]
            # After any other call, a crash has the same result as the crash before the next call.
            if call in lasts and getattr(operation, "can_fail", True):
                faults.append(fault(crash=True, phase="after"))
        return faults

    def _errors_of(self, call: Call) -> list[SweptError]:
        operation = call.details.operation
        if (key := site_of(call)) not in self._errors:
            is_frameworks = isinstance(operation, FrameworkOperation)
            given = None if is_frameworks else self.choice.errors
            self._errors[key] = self.handling_at(call.node_id).errors_of(call, given)
        return self._errors[key]

    def _delays(self, call: Call) -> list[float]:
        """Return one delay that lets other calls overtake this one, and one past each timeout around it."""
        timeouts = sorted(set(self.timeouts_over(call)))
        delays = [min([_SLOW_SECONDS, *(each / 2 for each in timeouts)])]
        delays += [timeout + _SLOW_SECONDS for timeout in timeouts]
        if (left := call.details.time_left) is not None and max(delays) <= left:
            delays.append(math.ceil(left) + _SLOW_SECONDS)
        return [int(delay) if delay == int(delay) else delay for delay in delays]


class _HasArguments:
    """A fault's `when=` that accepts the calls with the arguments of this one. It prints as source."""

    def __init__(self, call: Call) -> None:
        # A test's server may have another port next time, so only the path of a URL counts.
        self._is_url = call.dependency == "http" and "/" in call.arguments
        self.text = call.arguments[call.arguments.index("/") if self._is_url else 0 :]

    def __call__(self, call: Call) -> bool:
        return call.arguments.endswith(self.text) if self._is_url else call.arguments == self.text

    def __repr__(self) -> str:
        test = f".endswith({self.text!r})" if self._is_url else f" == {self.text!r}"
        return f"lambda call: call.arguments{test}"


def site_of(call: Call) -> Hashable:
    return call.node_id, call.name, call.details.lines


def _can_get_fault(call: Call) -> bool:
    return call.details.purpose is not None and not call.details.operation.reliable


class Evidence:
    """Collects what a sweep's runs have reached, so that the sweep can say what it did not test."""

    def __init__(self, planners: Sequence[Planner[Any]], parts: Iterable[str] = ()) -> None:
        self.survival: dict[str, Fault | bool] = dict.fromkeys(parts, False)
        """For each part of the job: the fault that failed the run, or else whether any was tried."""
        self._is_named = planners[0].is_named
        self._only = planners[0].choice.only
        self._unmet = set(self._only or ()) - set(self.survival)
        self._dependencies = {name for each in planners for name in each.baseline.dependency_names}
        self._call_names: set[str] = set()
        self._called: set[str] = set()
        for planner in planners:
            self.note_run(planner.baseline)

    def note_run(self, run: Any) -> None:
        """Record the calls of a baseline run, or of a trial's run."""
        for call in run.all_calls:
            self._called.add(call.dependency)
            self._call_names.add(call.name)
            self._unmet -= {name for name in self._unmet if self._is_named(name, call)}

    def note_single_fault(self, planner: Any, caller: str, fault: Fault, outcome: Any) -> None:
        """Record whether the job survived one fault that fired once."""

    def unreached(self) -> list[str]:
        """Return the chosen parts of the job that the baseline run did not reach."""
        return []

    def unfired(self) -> list[str]:
        """Return a description of each declared handler that no fault reached."""
        return []

    def names_never_met(self) -> Iterator[str]:
        for name in sorted(self._unmet):
            known = ", ".join(sorted({*self._call_names, *self.survival}))
            yield f"only= names {name!r}, which the job does not have. Use one of: {known}."
        for name in sorted(self._dependencies - self._called):
            if self._only is None or name in self._only:
                yield (
                    f"The dependency {name!r} got no call, in any run, so nothing about it was tested. "
                    "Check that the job uses this very object, and does not use a method that "
                    "was bound before the run."
                )
