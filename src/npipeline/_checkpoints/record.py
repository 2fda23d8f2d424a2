"""Defines the record that a store keeps under each name, and the functions that list and delete records.

docs/reference/checkpoint-format.md describes the format, which is at version 1.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import npipeline._storage.codec as codec
from npipeline._errors import CheckpointError
from npipeline._report import NodeExecutionStatus, NodeReport
from npipeline._storage.checkpoint import store_of
from npipeline._storage.stores import Store, newer_format

if TYPE_CHECKING:
    from npipeline._storage.checkpoint import StoreLike

VERSION = 1

JobPhase = Literal["running", "publishing", "finished"]


class UnfinishedJobError(CheckpointError):
    """A run asked for one job while another is unfinished. `job` is that other job's name, if any."""

    job: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """The latest job of a name. Every field is JSON data, so users' values are still encoded."""

    id: str
    """32 hex digits: 16 that all jobs of the name share, 8 that count them, and 8 at random."""
    job: str | None
    phase: JobPhase = "running"
    started_at: str
    saved_at: str
    finished_jobs: list[str]
    """The `job=` of each earlier job that had one."""
    salt: str
    parameters: dict[str, str | None]
    """A digest of each parameter, or None for one that a resume does not compare."""
    nodes: dict[str, dict[str, Any]]
    inherited: dict[str, Any]
    """The positions that this job took over from the previous job, by source id."""
    carried: dict[str, Any] = field(default_factory=dict)
    """The positions that this job leaves to the next job, by source id."""
    states: dict[str, Any] = field(default_factory=dict)
    waiting: dict[str, Any] = field(default_factory=dict)
    """The list of items in flight at each node. A list may also be given as its JSON bytes."""
    items: Any = field(default_factory=dict)
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def series(self) -> str:
        return self.id[:16]

    @property
    def number(self) -> int:
        return int(self.id[16:24], 16)

    def to_bytes(self, sizes: dict[str, int] | None = None) -> bytes:
        """Return the record as it is stored, and put each field's length in bytes into `sizes`."""
        # The items in flight may take many megabytes, so the pieces are joined only once.
        parts = {
            name: _object_pieces({node: [_as_json(items)] for node, items in value.items()})
            if name == "waiting"
            else [codec.to_json(value)]
            for name, value in vars(self).items()
        }
        if sizes is not None:
            sizes.update((name, sum(map(len, part))) for name, part in parts.items())
        body, checksum = _object_pieces(parts), hashlib.sha256()
        for piece in body:
            checksum.update(piece)
        head = codec.to_json({"version": VERSION, "sha256": checksum.hexdigest()})
        return b"".join([head, b"\n", *body])


def _as_json(value: Any) -> bytes:
    return value if type(value) is bytes else codec.to_json(value)


def _object_pieces(members: Mapping[str, list[bytes]]) -> list[bytes]:
    """Return the pieces of a JSON object, given those of each member."""
    pieces = []
    for name, member in members.items():
        pieces += [b",", codec.to_json(name), b":", *member]
    return [b"{", *pieces[1:], b"}"]


def id_after(last: JobRecord | None) -> str:
    """Return the id of the job that follows `last`."""
    series, number = (secrets.token_hex(8), 0) if last is None else (last.series, last.number + 1)
    return f"{series}{number:08x}{secrets.token_hex(4)}"


def read_record(store: Store, name: str, data: bytes) -> JobRecord:
    """Parse a record. Raises `CheckpointError` if it is damaged, or has a newer format."""
    place = f"The checkpoint {name!r} in {store}"
    first_line, _, body = data.partition(b"\n")
    try:
        head = json.loads(first_line)
        if head["version"] > VERSION:
            raise newer_format(place, head["version"], VERSION)
        if head == {"version": VERSION, "sha256": hashlib.sha256(body).hexdigest()}:
            return JobRecord(**json.loads(body))
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise CheckpointError(
        f"{place} is damaged. Put back a copy of the store, or {how_to_reset(store, name)}."
    )


def how_to_reset(store: Store, name: str) -> str:
    """Return the end of an error's sentence, which tells the user how to start the job over."""
    # A URL is known only without its password, so it could not be pasted.
    where = str(store) if os.path.isfile(str(store)) else "STORE"
    command = shlex.join(["npipeline", "checkpoint", "reset", where, name])
    return f"forget the job and start from the beginning with `{command}`"


@dataclass(frozen=True, slots=True)
class JobSummary:
    """The latest job under one name, as of its last checkpoint."""

    name: str
    id: str
    job: str | None
    """The name that `job=` gave the job."""
    phase: JobPhase
    """The job is unfinished in "running" and "publishing", even if no process works on it."""
    started_at: datetime
    saved_at: datetime
    positions: Mapping[str, Any]
    """Where each source resumes, as JSON. For a finished job, where it starts the next job."""
    counts: Mapping[str, NodeReport]
    """Each node's counts, summed over all the runs of the job."""
    earlier_jobs: tuple[str, ...]
    """The `job=` names of the earlier finished jobs, oldest first."""


def list_jobs(store: StoreLike) -> list[JobSummary]:
    """Return the jobs in a store, sorted by name. This takes no lock, and creates nothing.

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


def counts_in(stored: Mapping[str, Any]) -> NodeReport:
    """Return the `NodeReport` for the counts that a record holds."""
    return NodeReport(**{**stored, "status": NodeExecutionStatus(stored["status"])})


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
