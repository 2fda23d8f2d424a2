"""These exceptions carry an error from a node to the runner.

A user's error may be a frozen dataclass. So no code in the runtime assigns to its attributes, or passes it
through `contextlib.contextmanager`, which would do so.
"""

from __future__ import annotations

from npipeline._errors import Culprit
from npipeline._runtime.core.plan import NodePlan

STRAY_CANCELLATION = (
    "The run was not cancelled, so the node awaited something that was. Catch that in the node, "
    "and raise an ordinary error."
)


class NodeFailure(Exception):
    """An error that its node's policy did not handle.

    It passes through upstream nodes without asking their policies. The policy of an enclosing composite may
    handle it, unless it is `fatal`. `note` tells the user why the node failed, and what to do.
    """

    def __init__(
        self,
        plan: NodePlan,
        error: BaseException,
        note: str = "",
        *,
        fatal: bool = False,
        raised_by: Culprit = "node",
    ) -> None:
        super().__init__(plan.id)
        self.plan = plan
        self.error = error
        self.note = note
        self.fatal = fatal
        self.raised_by = raised_by
        self.is_store_failure = False
        """Whether a checkpoint could not be saved. No node is to blame then, whatever `plan` says."""

    @property
    def ends_the_run(self) -> bool:
        """Whether the run must fail, because no enclosing composite has a policy that could help."""
        return self.fatal or all(
            composite.spec.effective_policy is None for composite in self.plan.ancestry()
        )


class StopReading(BaseException):
    """This is raised to end a loop over a stream after `request_stop()`."""


class LeftAtStop(BaseException):
    """Raised when a stop ends an item's backoff. The item stays unacknowledged, and will come again.

    It ends whatever must wait for that item: a composite's attempt, and then the stage, or the item's
    turn at a concurrent node.
    """


class CarriedError(Exception):
    """Wraps a node's `StopIteration`, which a coroutine would turn into a `RuntimeError`."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


def cause_of(error: BaseException) -> BaseException:
    """Return the exception that the user's code raised, without the runtime's wrapper."""
    return error.error if isinstance(error, NodeFailure | CarriedError) else error


def fatal(
    plan: NodePlan, error: Exception, note: str = "", raised_by: Culprit = "engine"
) -> NodeFailure:
    """Wrap `error` as a failure that no policy may handle. A `NodeFailure` is returned as it is."""
    if isinstance(error, NodeFailure):
        return error
    return NodeFailure(plan, error, note, fatal=True, raised_by=raised_by)


def set_context(error: BaseException, context: BaseException | None) -> None:
    """Set `error.__context__`, even if the error is frozen."""
    object.__setattr__(error, "__context__", context)
