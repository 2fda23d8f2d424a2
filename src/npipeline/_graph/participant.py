"""Defines how a connector takes part in checkpoints, and in the publishing at the end of a run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from npipeline._graph.specs import NodeSpec


class Job(NamedTuple):
    """The job that a checkpointed run belongs to."""

    name: str
    id: str
    """This id is unique to the job, and the same in each of its runs."""
    node_id: str
    resumed: bool
    carried_over: bool
    """Whether some source goes on from where an earlier job ended."""
    series: str = ""
    """This id is shared by all the jobs of this name in this store, until a reset."""
    number: int = 0
    """The job's number in its series. A store that is restored from a backup repeats numbers."""
    only_publishes: bool = False
    """Whether an earlier run has handled all the input, and may have called `commit(True)`."""


class Participant:
    """The base class of sources, sinks and dead-letter sinks that take part in checkpoints.

    Override what you need. A method that may return an awaitable may be async. In a run, the order
    is `join_job`, enter, any number of `snapshot` and `commit(False)`, `prepare`, a last `snapshot`
    and `commit`, `clean_up` if the job has finished, exit. Without a checkpoint only `join_job` and
    `prepare` are called. An error in any but `clean_up` fails the run, past every policy.
    """

    resumes = False
    """Whether this is a source that can go on from its `snapshot()`."""
    defers_writes = False
    """Whether this item sink must get only items that a checkpoint has saved. See `current_delivery`."""

    def checkpoint_obstacle(self) -> str | None:
        """Return why this cannot run under a checkpoint and what to do instead, or None if it can."""
        return None

    def checkpoint_target(self) -> str | None:
        """Return the path, query or URL. A job is not resumed if it changes. Only a digest is stored."""
        return None

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        """Tell a source its own spec and the nodes that its items can reach, before `join_job`.

        A composite that runs per item is one node.
        """

    def join_job(self, job: Job | None, state: Any) -> Awaitable[None] | None:
        """Get ready for a run, without changing anything outside. Raise `CheckpointError` to refuse it.

        `job` is None without a checkpoint, and for a source or item sink in a composite that runs
        per item. `state` is from `snapshot` or `carry_over`, or None. Each stream that a source
        opens in this run starts there.
        """
        return None

    def snapshot(self) -> Any:
        """Return the state to save, as plain data. A sink must first make what it has written durable.

        A sink is between two items. A source returns the place just after the last item that it
        yielded. It may be waiting in an async read, or have ended or raised.
        """
        return None

    def snapshot_covered(self, items: Sequence[Any]) -> Any:
        """Return the state to save for a source that has `on_settled`, and whose `resumes` is false.

        The checkpoint covers `items`, which are acknowledged only after it. With this state, a
        resumed run can acknowledge them, and keep its broker from giving them again.
        """
        return None

    def note_rest_check(self, is_at_rest: Callable[[], Awaitable[bool]]) -> None:
        """Give a source under a checkpoint a function that it may await while it reads.

        The function returns True if each item that the source has given is either finished, or
        waits in a node for more input or a checkpoint. None of those items can then have crashed
        the process.
        """

    def carry_over(self, state: Any) -> Any:
        """Return the state from which a source's next job starts, given its last. None starts it over."""
        return None

    def prepare(self) -> Awaitable[None] | None:
        """Write all that is still buffered, since no more items will come. Do not publish it yet."""
        return None

    def commit(self, finished: bool) -> Awaitable[None] | None:
        """Publish what the last snapshot covers, now that it is stored. With `finished`, publish all.

        A resumed run calls this again before any item moves, so it must be idempotent.
        """
        return None

    def clean_up(self) -> Awaitable[None] | None:
        """Remove what only a resume would need, now that the store records the job as finished.

        A crash may skip this, and an error in it is only logged.
        """
        return None


LOCK_CHECK: ContextVar[Callable[[], None] | None] = ContextVar("npipeline.lock", default=None)


def require_lock() -> None:
    """Raise `CheckpointError` if the calling run has lost the lock on its checkpoint. It blocks.

    A run can be paused just after this returns. So call it once the change is fixed, but before it
    takes effect: after a transaction's writes and before its commit, or after listing the files to
    delete. It does nothing without a checkpoint, or in a worker process.
    """
    if (check := LOCK_CHECK.get()) is not None:
        check()


class Delivery(NamedTuple):
    """Identifies the item that a sink with `defers_writes` is being given."""

    number: int
    """The item's number. It is the same if the item comes again, in any run of the job."""
    start: int
    """The index in the batch at which this part starts after a `split()`, and otherwise 0."""
    done_below: int
    """No item with a lower number will come again."""


DELIVERY: ContextVar[Delivery | None] = ContextVar("npipeline.delivery", default=None)


def current_delivery() -> Delivery | None:
    """Return the item's `Delivery` in a call of a sink with `defers_writes` under a checkpoint."""
    return DELIVERY.get()
