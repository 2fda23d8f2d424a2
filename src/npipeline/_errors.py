"""Every error that the engine raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from npipeline._report import RunReport

Culprit = Literal["node", "policy", "dead_letter_sink", "plugin", "engine"]


class NPipelineError(Exception):
    """The base of all of npipeline's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than their message, which the default would pass.
        return _restore_error, (type(self), self.args), self.__dict__


def _restore_error(cls: type[NPipelineError], args: tuple[Any, ...]) -> NPipelineError:
    return cls.__new__(cls, *args)


class ConfigurationError(NPipelineError, ValueError):
    """An option has a value that cannot work."""


class UnknownNodeError(NPipelineError, LookupError):
    """A node id or instance is not part of the pipeline."""

    @classmethod
    def for_id(cls, node_id: str, known: Iterable[str]) -> UnknownNodeError:
        """The error for a mistyped id, which suggests the nearest of the `known` ones."""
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
    """The graph cannot run. `problems` lists every reason."""

    def __init__(self, pipeline_name: str, problems: Iterable[str]) -> None:
        self.pipeline_name = pipeline_name
        self.problems = tuple(problems)
        listing = "".join(f"\n  - {problem}" for problem in self.problems)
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
    """A node was not called because its circuit breaker is open."""


class MaterializationLimitError(NPipelineError):
    """A stream node cannot restart because its input outgrew the replay buffer."""


class ReplayDivergedError(NPipelineError):
    """A restarted node did not reproduce what it had already delivered."""


class StateLimitError(NPipelineError):
    """A node holds more items than its `max_state_items`."""


class LateItemError(NPipelineError):
    """An item belongs to a window that has already been emitted."""


class EarlyItemError(NPipelineError):
    """An item's timestamp is further ahead of the clock than its node's `max_ahead`."""


class ErrorBudgetError(NPipelineError):
    """More items were skipped or dead-lettered than `set_error_budget()` allows."""


class CheckpointError(NPipelineError):
    """A job cannot be resumed, or its checkpoint cannot be saved."""


class ReadOnceError(NPipelineError):
    """An iterator or open file that has been read would have been handed on a second time."""


class UnmatchedRouteError(NPipelineError):
    """No branch of a route accepts an item."""


class DeadLetterSinkFullError(NPipelineError):
    """A dead-letter sink has no room for another letter."""


class ExecutorError(NPipelineError):
    """A node's executor failed, or something could not travel to or from its workers."""


class NestingLimitError(NPipelineError):
    """A value is nested too deeply to be copied or compared."""


def describe_error(error: BaseException) -> str:
    """`ValueError: the message`, or the type alone when there is no message."""
    try:
        message = str(error)
    except Exception:  # a broken __str__ must not keep the error from its policy
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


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
