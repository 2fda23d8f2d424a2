"""Takes a run's look-ups and saves to the table of results, so that concurrent calls share a commit.

One transaction is under way at a time. Whatever is asked for meanwhile goes into the next one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field

from npipeline._clock import Clock
from npipeline._runtime.core.tasks import wait_through_cancellation
from npipeline._storage.results import ResultTable, SavedResult

# Deleting reads the whole table, so a run that goes on for days does it only this often.
_DELETE_EVERY_SECONDS = 3600


@dataclass(slots=True)
class _Transaction:
    done: asyncio.Future[None]
    new: list[SavedResult] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    found: dict[bytes, SavedResult] = field(default_factory=dict)
    error: BaseException | None = None


class Results:
    """The results that one run reads and saves. It holds only those of the calls under way."""

    def __init__(
        self,
        name: str,
        table: ResultTable,
        clock: Clock,
        thread: Executor | None,
        lifetimes: Mapping[str, float],
    ) -> None:
        """A table that blocks needs a `thread`. Without `lifetimes`, no result is deleted."""
        self.name = name
        self._table, self._clock, self._thread, self._lifetimes = table, clock, thread, lifetimes
        self._loop = asyncio.get_running_loop()
        self._next: _Transaction | None = None
        self._is_busy = False
        self._delete_at = clock.monotonic()

    def now(self) -> float:
        return self._clock.now().timestamp()

    async def find(self, digest: bytes) -> SavedResult | None:
        transaction = self._join()
        transaction.digests.append(digest)
        await self._finish(transaction)
        return transaction.found.get(digest)

    async def save(self, result: SavedResult) -> None:
        """Return once the result is durable. A cancellation waits for that too."""
        transaction = self._join()
        transaction.new.append(result)
        await self._finish(transaction)

    def _join(self) -> _Transaction:
        if self._next is None:
            self._next = _Transaction(self._loop.create_future())
        return self._next

    async def _finish(self, transaction: _Transaction) -> None:
        if self._thread is None:
            self._next = None
            self._carry_out(transaction, self._time_to_delete())
        else:
            if not self._is_busy:
                self._is_busy = True
                self._loop.call_soon(self._begin_next)  # the other calls of this turn join it
            if cancelled := await wait_through_cancellation(transaction.done):
                raise cancelled
        if transaction.error is not None:
            raise transaction.error

    def _begin_next(self) -> None:
        transaction, self._next = self._next, None
        self._is_busy = transaction is not None
        if transaction is None:
            return

        def end(_: object) -> None:
            transaction.done.set_result(None)
            self._begin_next()

        arguments = transaction, self._time_to_delete()
        self._loop.run_in_executor(self._thread, self._carry_out, *arguments).add_done_callback(end)

    def _time_to_delete(self) -> float | None:
        """Return the present time if old results are due to be deleted, and otherwise None."""
        if not self._lifetimes or self._clock.monotonic() < self._delete_at:
            return None
        self._delete_at = self._clock.monotonic() + _DELETE_EVERY_SECONDS
        return self.now()

    def _carry_out(self, transaction: _Transaction, delete_at: float | None) -> None:
        try:
            transaction.found = self._table.save_and_find(transaction.new, transaction.digests)
            if delete_at is not None:
                self._table.delete_old(delete_at, self._lifetimes)
        except BaseException as error:
            transaction.error = error
