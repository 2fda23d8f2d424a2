"""Chooses faults from the errors that the user's code catches around a call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from npipeline import ConfigurationError
from pytest_npipeline._error_making import make_error
from pytest_npipeline._interception.call import Call, FrameworkOperation, NamedOperation
from pytest_npipeline._interception.injection import Injection
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline.adapters import CallPhase, Operation

CAUGHT_BY_DESIGN = "the job caught a refusal of its input by design"


def caught_by_fake(call: Call) -> list[type[Exception]]:
    """Return the transient errors that are caught around a call of a dependency."""
    return [cls for cls in call.details.caught if (made := _example(cls)) and is_transient(made)]


def caught_by_client(call: Call, phase: CallPhase) -> Iterator[type[Exception]]:
    """Yield an error for each class that is caught around a library's call, if it can raise one."""
    operation = call.details.operation
    usual, rare = operation.errors(phase), operation.rare_errors(phase)
    for cls in () if isinstance(operation, FrameworkOperation) else call.details.caught:
        listed = [error for error in rare if issubclass(error, cls)]
        if any(issubclass(error, cls) for error in usual):
            # After a lost connection, the handler's own SQL fails too. A deadlock lets it go on.
            yield from (error for error in listed if error.__name__.startswith("Deadlock"))
        elif listed:
            yield listed[0]
        elif phase == "before" and _is_other_transport_error(cls, operation):
            yield cls


def _is_other_transport_error(cls: type[Exception], operation: Operation) -> bool:
    """Return whether this is a transient error of the call's library that its adapter does not list."""
    known = [
        *operation.errors("before"),
        *operation.errors("after"),
        *operation.rare_errors("after"),
    ]
    if not known or _package(cls) != _package(known[0]) or any(issubclass(e, cls) for e in known):
        return False
    made = _example(cls)
    # An error for a status comes from a reply, and the statuses are tried anyway.
    is_status = getattr(made, "response", None) is not None or hasattr(made, "status")
    return made is not None and is_transient(made) and not is_status


def is_caught_by_design(
    injections: Sequence[Injection], calls: Sequence[Call], baseline: Sequence[Call]
) -> bool:
    """Return whether the job ignored an error about its input on purpose, and lost no other work.

    In `except IntegrityError: pass`, the real error means that the row is there already. After an
    injected error the row is not there, so the test's assertions would blame a correct job.
    """
    refused = [each.call for each in injections if each.call and _is_caught_refusal(each.call)]
    if not refused:
        return False

    def successes(of_run: Sequence[Call]) -> int:
        lines = refused[0].details.lines
        return sum(each.error is None and each.details.lines == lines for each in of_run)

    return successes(baseline) > successes(calls) >= successes(baseline) - len(refused)


def _is_caught_refusal(call: Call) -> bool:
    operation, error = call.details.operation, call.error
    if error is None or isinstance(operation, NamedOperation) or is_transient(error):
        return False
    usual = operation.errors("before")
    return isinstance(error, tuple(operation.rare_errors("before"))) and any(
        isinstance(error, cls) and not any(issubclass(each, cls) for each in usual)
        for cls in call.details.caught
    )


def _example(cls: type[Exception]) -> BaseException | None:
    with suppress(ConfigurationError):
        return make_error(cls, "")
    return None


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
