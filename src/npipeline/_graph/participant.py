"""How a connector takes part in checkpoints, and in the publishing at the end of a run."""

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
    """Unique to the job, and the same in each of its runs."""
    node_id: str
    resumed: bool
    carried_over: bool
    """Whether some source goes on from where an earlier job ended."""
    series: str = ""
    """The same in all the jobs of this name in this store, until a reset."""
    number: int = 0
    """Rises by one with each job of the series. An older copy of the store gives a number again."""
    only_publishes: bool = False
    """Whether an earlier run has handled all the input, and may have called `commit(True)`."""


class Participant:
    """The base of sources, sinks and dead-letter sinks that promise more than at least once.

    Override what you need. A method that may return an awaitable may be async. In a run, the order
    is `join_job`, enter, any number of `snapshot` and `commit(False)`, `prepare`, a last `snapshot`
    and `commit`, `clean_up` if the job has finished, exit. Without a checkpoint only `join_job` and
    `prepare` are called. An error in any but `clean_up` fails the run, past every policy.
    """

    resumes = False
    """For a source: whether it goes on from its `snapshot()`."""
    defers_writes = False
    """For an item sink: call it only with items that a checkpoint holds. See `current_delivery`."""

    def checkpoint_obstacle(self) -> str | None:
        """Why this cannot run under a checkpoint, and what to do instead. None if it can."""
        return None

    def checkpoint_target(self) -> str | None:
        """The path, query or URL. A job is not resumed once it differs. Only a digest is stored."""
        return None

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        """For a source, before `join_job`: its own spec, and the nodes that its items can reach.

        A composite that runs per item is one node.
        """

    def join_job(self, job: Job | None, state: Any) -> Awaitable[None] | None:
        """Get ready for a run, changing nothing outside. Raise `CheckpointError` to refuse it.

        `job` is None without a checkpoint, and for a source or item sink in a composite that runs
        per item. `state` is from `snapshot` or `carry_over`, or None. Each stream that a source
        opens in this run starts there.
        """
        return None

    def snapshot(self) -> Any:
        """The state to save, as plain data. A sink is between items, and makes its draft durable.

        A source gives the place just after the last item that it yielded. It may be waiting in an
        async read, or have ended or raised.
        """
        return None

    def snapshot_covered(self, items: Sequence[Any]) -> Any:
        """For a source that has `on_settled` and does not resume: return the state to save.

        The checkpoint covers `items`, which are acknowledged only after it. With this state, a
        resumed run can acknowledge them, and keep its broker from giving them again.
        """
        return None

    def note_rest_check(self, is_at_rest: Callable[[], Awaitable[bool]]) -> None:
        """For a source under a checkpoint: take a function that it may await while it reads.

        That returns whether each item given so far is finished, or lies in a node until more input
        or a checkpoint comes. Such an item has not ended the process.
        """

    def carry_over(self, state: Any) -> Any:
        """What a source's next job starts from, given its last state. None starts it over."""
        return None

    def prepare(self) -> Awaitable[None] | None:
        """No more items will come: write all that is held. Nothing has been published yet."""
        return None

    def commit(self, finished: bool) -> Awaitable[None] | None:
        """The store holds the last snapshot, so publish what it covers; with `finished`, all.

        A resumed run calls this again before any item moves, so it must be idempotent.
        """
        return None

    def clean_up(self) -> Awaitable[None] | None:
        """The store says that the job has finished, so remove what only a resume would need.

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
    """Which item a sink with `defers_writes` is being given."""

    number: int
    """The same whenever this item comes again, in this run or a later one of the job."""
    start: int
    """After a `split()`, where this part starts in the batch. Otherwise 0."""
    done_below: int
    """No item with a lower number will come again."""


DELIVERY: ContextVar[Delivery | None] = ContextVar("npipeline.delivery", default=None)


def current_delivery() -> Delivery | None:
    """In a call of a sink with `defers_writes`: the item's number. None without a checkpoint."""
    return DELIVERY.get()
