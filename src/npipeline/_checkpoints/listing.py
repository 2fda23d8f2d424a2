"""Looking into a store, and forgetting a job, without running a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from npipeline._checkpoints.job import counts_in
from npipeline._checkpoints.record import JobRecord, Phase, read_record
from npipeline._durable.checkpoint import store_of
from npipeline._errors import CheckpointError
from npipeline._report import NodeReport

if TYPE_CHECKING:
    from npipeline._durable.checkpoint import StoreLike


@dataclass(frozen=True, slots=True)
class JobSummary:
    """The latest job under one name, as of its last checkpoint."""

    name: str
    id: str
    job: str | None
    """What `job=` called it."""
    phase: Phase
    """"running" and "publishing" are unfinished, whether or not a process is at work on it."""
    started_at: datetime
    saved_at: datetime
    positions: Mapping[str, Any]
    """By source id, as JSON: where a resume starts or, after a finished job, the next job."""
    counts: Mapping[str, NodeReport]
    """Over all its runs."""
    earlier_jobs: tuple[str, ...]
    """The names of the finished jobs before it that had one, oldest first."""


def list_jobs(store: StoreLike) -> list[JobSummary]:
    """The jobs in a store, in the order of their names. It takes no lock, and creates nothing.

    Raises `CheckpointError` if the store is missing, or it or one of its records cannot be read.
    """
    opened = store_of(store)
    records = sorted(opened.records().items())
    return [_summary(name, read_record(opened, name, data)) for name, data in records]


def reset_job(store: StoreLike, name: str) -> None:
    """Forget all about `name`, even if its record is damaged, so that its next run starts afresh.

    Outputs and drafts are left alone. Raises `CheckpointError` if the store has no such name, or a
    run is using it.
    """
    opened = store_of(store)
    names = sorted(opened.records())
    if name not in names:
        known = f"It has {', '.join(map(repr, names))}." if names else "It is empty."
        raise CheckpointError(f"There is no checkpoint {name!r} in {opened}. {known}")
    with opened.lock(name) as lease:
        lease.delete()


def _position(state: Mapping[str, Any]) -> Any:
    for key in ("position", "state"):
        if state.get(key) is not None:
            return state[key]
    return {"items_read": state["skip"]} if "skip" in state else None


def _summary(name: str, record: JobRecord) -> JobSummary:
    sources = [node_id for node_id, shape in record.nodes.items() if shape["kind"] == "source"]
    known = record.carried
    if record.phase == "running":
        known = {source: _position(record.states.get(source, {})) for source in sources}
    return JobSummary(
        name=name,
        id=record.id,
        job=record.job,
        phase=record.phase,
        started_at=datetime.fromisoformat(record.started_at),
        saved_at=datetime.fromisoformat(record.saved_at),
        positions={source: known[source] for source in sources if known.get(source) is not None},
        counts={node_id: counts_in(stored) for node_id, stored in record.counts.items()},
        earlier_jobs=tuple(record.finished_jobs),
    )
