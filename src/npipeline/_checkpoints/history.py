"""Records how each run of a job went, and lists those runs. A failure to record one fails no run."""

from __future__ import annotations

import asyncio
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from npipeline._context.context import PipelineContext
from npipeline._errors import (
    CheckpointError,
    NPipelineError,
    PipelineCancelledError,
    PipelineExecutionError,
    describe_error,
)
from npipeline._report import RunReport
from npipeline._storage.checkpoint import store_of
from npipeline._storage.history import TABLE, RunSummary
from npipeline._storage.stores import BuiltInStore, Lease, RowLease
from npipeline._text import without_secrets

if TYPE_CHECKING:
    from npipeline._storage.checkpoint import StoreLike

_LONGEST_MESSAGE = 4000


def list_runs(store: StoreLike) -> list[RunSummary]:
    """Return the last 100 runs of each name in a SQLite or PostgreSQL store, oldest first.

    This takes no lock, and creates nothing. Raises `CheckpointError` if the store cannot be read.
    """
    opened = store_of(store)
    try:
        return opened.runs() if isinstance(opened, BuiltInStore) else []
    except (ValueError, TypeError):
        raise CheckpointError(
            f"The history of runs in {opened} is damaged. Drop the table {TABLE}; no job needs it."
        ) from None


class RunRecorder:
    """Adds one run to the history, if its store keeps one. `begin` and `end` block."""

    def __init__(self, lease: Lease, job: str | None, context: PipelineContext) -> None:
        self._table = lease.history if isinstance(lease, RowLease) else None
        self._job, self._context = job, context
        self._started_at = context.clock.now()
        self._has_begun = False

    @property
    def is_kept(self) -> bool:
        return self._table is not None

    def begin(self) -> None:
        """Add the run, as "running". This is called once nothing can refuse it any more."""
        if self._table is not None and not self._has_begun:
            self._has_begun = True
            try:
                self._table.begin(self._job, self._started_at)
            except CheckpointError as error:
                self._give_up(error)

    def end(self, report: RunReport, error: BaseException | None) -> None:
        """Record the run's outcome. A run that was refused, or had nothing to do, is left out."""
        is_refusal = isinstance(error, CheckpointError) and not isinstance(
            error, PipelineExecutionError
        )
        if report.already_finished or (is_refusal and not self._has_begun):
            return
        self.begin()
        if self._table is not None:
            nodes = {node_id: asdict(node) for node_id, node in report.nodes.items()}
            try:
                self._table.end(
                    self._context.clock.now(), _status(report, error), _as_json(error), nodes
                )
            except CheckpointError as failure:
                self._give_up(failure)

    def _give_up(self, error: CheckpointError) -> None:
        self._table = None
        self._context.observability.logger.warning(
            "This run cannot be recorded in the table %s, which only `npipeline runs` needs. The "
            "store said: %s",
            *(TABLE, error),
        )


def _status(report: RunReport, error: BaseException | None) -> str:
    if error is None:
        return "stopped" if report.stopped else "succeeded"
    cancellations = (PipelineCancelledError, asyncio.CancelledError, KeyboardInterrupt)
    return "cancelled" if isinstance(error, cancellations) else "failed"


def _as_json(error: BaseException | None) -> dict[str, Any] | None:
    if error is None:
        return None
    original = error.__cause__ if isinstance(error, PipelineExecutionError) else error
    message = str(error) if isinstance(error, NPipelineError) else describe_error(error)
    return {
        "type": type(original).__name__,
        "message": without_secrets(message)[:_LONGEST_MESSAGE],
        "node_id": getattr(error, "node_id", None) if original is not error else None,
    }
