"""Defines the engine's errors, and the functions that describe errors and check options."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from npipeline._text import printable, without_rows, without_secrets

if TYPE_CHECKING:
    from npipeline._report import RunReport

Culprit = Literal["node", "policy", "dead_letter_sink", "plugin", "engine"]
E = TypeVar("E", bound=BaseException)

_MOST_MEMBERS_SHOWN = 5
_PRINTED_BY_BUILT_IN_ERRORS = ("strerror", "filename", "filename2", "msg")


class NPipelineError(Exception):
    """The base of all of npipeline's errors. Each can be pickled, with its attributes."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than their message, which the default would pass.
        return _restore_error, (type(self), self.args), self.__dict__


def _restore_error(cls: type[NPipelineError], args: tuple[Any, ...]) -> NPipelineError:
    return cls.__new__(cls, *args)


class ConfigurationError(NPipelineError, ValueError):
    """An option has a value that cannot work.

    Constructors raise it at once. In a definition it becomes one of the problems of a
    `PipelineValidationError`.
    """


class UnknownNodeError(NPipelineError, LookupError):
    """A node id or instance is not part of the pipeline."""

    @classmethod
    def for_id(cls, node_id: str, known: Iterable[str]) -> UnknownNodeError:
        """Return the error for a mistyped id. It suggests the nearest of the `known` ids."""
        ids = list(known)
        name = str(node_id).rpartition("::")[2]
        nearest = [other for other in ids if other.rpartition("::")[2] == name]
        nearest += difflib.get_close_matches(str(node_id), ids, n=3, cutoff=0.6)
        if nearest:
            hint = f"Did you mean {' or '.join(map(repr, dict.fromkeys(nearest)))}?"
        elif ids:
            hint = f"Use one of: {', '.join(map(repr, ids))}."
        else:
            hint = "Nodes are known once the run has started."
        return cls(f"There is no node {node_id!r}. {hint}")


class PipelineValidationError(NPipelineError):
    """The graph cannot run. Nothing has been opened or read.

    `problems` lists every reason, at every level of composites, each with its node and its fix. If
    a definition or a constructor raised, the first such error is `__cause__`. If a problem is that
    the graph could not resume a checkpoint, the error is a `CheckpointError` too.
    """

    def __init__(self, pipeline_name: str, problems: Iterable[str]) -> None:
        self.pipeline_name = pipeline_name
        self.problems = tuple(map(without_secrets, problems))
        listing = "".join(f"\n  - {printable(problem)}" for problem in self.problems)
        super().__init__(f"Pipeline {pipeline_name!r} is invalid:{listing}")


class PipelineExecutionError(NPipelineError):
    """A run failed at `node_id`. The original exception is `__cause__`.

    `raised_by` says whose code raised it: the node's, its policy's (`decide`, `when=` or
    `backoff=`), the dead-letter sink's, a plugin's, or the engine's, as when a limit is passed.
    """

    def __init__(
        self, message: str, node_id: str, report: RunReport, raised_by: Culprit = "node"
    ) -> None:
        super().__init__(message)
        self.raised_by = raised_by
        self.node_id = node_id
        self.report = report


class PipelineCancelledError(NPipelineError):
    """The run's token was cancelled. `report` is set when a runner raises it."""

    def __init__(self, message: str, report: RunReport | None = None) -> None:
        super().__init__(message)
        self.report = report


class CircuitOpenError(NPipelineError):
    """A node was not called because its circuit breaker is open.

    With `when_open="reject"` it goes to the node's policy. After `max_open_duration` it fails the
    run, whatever the policy.
    """


class MaterializationLimitError(NPipelineError):
    """A stream node cannot restart because its input outgrew the replay buffer."""


class ReplayDivergedError(NPipelineError):
    """A restarted node did not reproduce what it had already delivered."""


class StateLimitError(NPipelineError):
    """A node holds more items than its limit allows. The run fails, whatever the policy."""


class LateItemError(NPipelineError):
    """An item belongs to a window that has closed. The node's policy can drop the item."""


class EarlyItemError(NPipelineError):
    """An item's timestamp is further ahead of the clock than its node's `max_ahead`."""


class ErrorBudgetError(NPipelineError):
    """More items were skipped or dead-lettered than `set_error_budget()` allows."""


class CheckpointError(NPipelineError):
    """A job cannot be resumed, or its checkpoint cannot be saved."""


class NotResumableError(PipelineValidationError, CheckpointError):
    """The graph is invalid, and some of its `problems` are that it could not resume a checkpoint."""


class ReadOnceError(NPipelineError):
    """An iterator or open file that has been read would have been handed on a second time."""


class UnmatchedRouteError(NPipelineError):
    """No branch of a route accepts an item. The route's policy can drop the item."""


class DeadLetterSinkFullError(NPipelineError):
    """A dead-letter sink has no room for another dead letter. It fails the run."""


class ExecutorError(NPipelineError):
    """A node's executor failed, or something could not travel to or from its workers."""


class NestingLimitError(NPipelineError):
    """A value is nested too deeply to be copied or compared."""


def describe_error(error: BaseException) -> str:
    """Return one line for a log, such as `ValueError: the message`. This never raises.

    Control characters are escaped. The statement, parameters and row that SQLAlchemy or a database
    adds to a message are left out, and so are pydantic's input and the secrets of URLs. Anything
    else that your own code puts there stays.

    An `ExceptionGroup` is followed by the first few distinct errors in it. An error that has no
    message, or whose `str()` raises, is its type alone.
    """
    text = _describe_one(error)
    if isinstance(error, BaseExceptionGroup):
        members = list(dict.fromkeys(map(_describe_one, leaf_errors(error))))
        if len(members) > _MOST_MEMBERS_SHOWN:
            members[_MOST_MEMBERS_SHOWN:] = [f"and {len(members) - _MOST_MEMBERS_SHOWN:,} more"]
        text += f" [{'; '.join(members)}]"
    return text


def _describe_one(error: BaseException) -> str:
    try:
        message = without_rows(str(error), type(error))
    except Exception:  # a broken __str__ must not keep the error from its policy
        message = ""
    return printable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def hide_secrets(error: BaseException) -> None:
    """Take the secrets out of what a traceback would print for `error`. It never raises.

    Python and `logging` print an error's causes, members and notes themselves, so we have to
    change the errors. Attributes that are not printed, such as `request`, stay as they are.
    """
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        current = waiting.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        waiting += (current.__cause__, current.__context__)
        if isinstance(current, BaseExceptionGroup):
            waiting += current.exceptions
        with suppress(Exception):  # a broken __str__ must not replace the run's error
            if isinstance(notes := getattr(current, "__notes__", None), list):
                notes[:] = map(_cleaned, notes)
            _reword(current)


def _reword(error: BaseException) -> None:
    message = without_secrets(str(error))
    if message == str(error):
        return
    # These calls go past the `__setattr__` of a frozen exception.
    for name in _PRINTED_BY_BUILT_IN_ERRORS:
        if (value := getattr(error, name, None)) is not None:
            with suppress(AttributeError):  # a subclass may have made it a property
                object.__setattr__(error, name, _cleaned(value))
    object.__setattr__(error, "args", tuple(map(_cleaned, error.args)))
    if without_secrets(str(error)) != str(error):
        object.__setattr__(error, "__class__", _with_message(type(error), message))


def _cleaned(value: object) -> object:
    text = without_secrets(str(value))
    return value if text == str(value) else text


def _with_message(cls: type[BaseException], message: str) -> type[BaseException]:
    """Return a subclass of `cls` with the same name, whose `str()` gives `message`."""

    def reduce(error: BaseException, protocol: int) -> tuple[Any, ...]:
        make, *rest = tuple(cls.__reduce_ex__(error, protocol))
        return cls if make is type(error) else make, *rest

    members = {"__str__": lambda _: message, "__reduce_ex__": reduce, "__slots__": ()}
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), members | names)


def leaf_errors(error: E, whole: tuple[type, ...] = ()) -> list[E]:
    """Return the errors in a group, at any depth and in order. Any other error is returned alone.

    A group that is an instance of one of the classes in `whole` is not taken apart.
    """
    leaves: list[E] = []
    waiting: list[Any] = [error]
    while waiting:
        current = waiting.pop()
        if isinstance(current, BaseExceptionGroup) and not isinstance(current, whole):
            waiting += reversed(current.exceptions)
        else:
            leaves.append(current)
    return leaves


def add_note(error: BaseException, note: str) -> None:
    """Add a note as `error.add_note` does, even to a frozen exception."""
    vars(error).setdefault("__notes__", []).append(note)


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise `ConfigurationError` unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigurationError(
            f"{name} must be a whole number, {minimum} or more, not {value!r}."
        )


def require_instance(name: str, value: object, cls: type) -> None:
    """Raise `ConfigurationError` unless `value` is an instance of `cls`."""
    if not isinstance(value, cls):
        raise ConfigurationError(f"{name} must be an instance of {cls.__name__}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise `ConfigurationError` unless `value` is one of `choices`."""
    allowed = tuple(choices)
    if value not in allowed:
        listing = ", ".join(map(repr, allowed))
        raise ConfigurationError(f"{name} must be one of {listing}, not {value!r}.")


_STEPS_SHOWN = 8


class CodecError(NPipelineError):
    """A value cannot be stored, or what was stored cannot be made a value again."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.steps: list[str] = []
        """The indexes and attributes that lead to the faulty part, innermost first."""

    def describe(self, name: str) -> str:
        """Return the problem and its place in the value, which the sentence calls `name`."""
        return f"{name}{''.join(self.steps[::-1][:_STEPS_SHOWN])} {self.args[0]}"

    def __str__(self) -> str:
        return self.describe("value")


class DeadLetterFileError(NPipelineError):
    """A dead-letter file or table cannot be written or read."""


class ReplayRefusedError(NPipelineError):
    """Replaying these dead letters could lose, repeat or spoil data, so nothing was run."""


class JobUnfinishedError(ReplayRefusedError, CheckpointError):
    """A replay was refused because the job in its context's checkpoint is unfinished."""


class RecordedError(NPipelineError):
    """The `error` of a dead letter that was read back. `str()` gives the stored message."""

    def __init__(self, type_name: str, module: str, message: str) -> None:
        super().__init__(message)
        self.type_name = type_name
        self.module = module

    def __repr__(self) -> str:
        return f"RecordedError({self.type_name!r}, {self.module!r}, {str(self)!r})"
