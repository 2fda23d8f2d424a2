"""How an error travels from a node to the runner.

Users' errors may be frozen, so no code in the runtime assigns to their attributes, and none passes
them through `contextlib.contextmanager`, which does.
"""

from __future__ import annotations

from npipeline._errors import Culprit
from npipeline._runtime.core.plan import NodePlan

STRAY_CANCELLATION = (
    "The run was not cancelled, so the node awaited something that was. Catch that in the node, "
    "and raise an ordinary error."
)


class NodeFailure(Exception):
    """An error that its node's policy did not absorb.

    It passes through upstream nodes without touching their policies, and stops at an enclosing
    composite unless it is `fatal`. `note` tells the user why, and what to do.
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
        """Whether saving a checkpoint failed, so that `plan` is only a stand-in."""

    @property
    def ends_the_run(self) -> bool:
        """Whether no composite's policy is left that could absorb it."""
        return self.fatal or all(
            composite.spec.effective_policy is None for composite in self.plan.ancestry()
        )


class StopReading(BaseException):
    """Ends a loop over a stream after `request_stop()`."""


class CarriedError(Exception):
    """Takes a node's `StopIteration` through coroutines, which would replace it."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


def cause_of(error: BaseException) -> BaseException:
    """The exception that user code raised."""
    return error.error if isinstance(error, NodeFailure | CarriedError) else error


def fatal(
    plan: NodePlan, error: Exception, note: str = "", raised_by: Culprit = "engine"
) -> NodeFailure:
    """`error` as a failure of this node that no policy may absorb, unless it is a failure already."""
    if isinstance(error, NodeFailure):
        return error
    return NodeFailure(plan, error, note, fatal=True, raised_by=raised_by)


def set_context(error: BaseException, context: BaseException | None) -> None:
    """`error.__context__ = context`, on a frozen error too."""
    object.__setattr__(error, "__context__", context)
