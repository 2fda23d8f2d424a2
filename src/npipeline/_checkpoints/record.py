"""What a store keeps under one name, in version 1 of the format: see docs/checkpoint-format.md."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

import npipeline._durable.codec as codec
from npipeline._durable.stores import Store, newer_format
from npipeline._errors import CheckpointError

VERSION = 1

Phase = Literal["running", "publishing", "finished"]


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """The latest job of a name. Every field is JSON data, so users' values are still encoded."""

    id: str
    """32 hex digits: 16 for the series, 8 for the number, and 8 at random."""
    job: str | None
    phase: Phase = "running"
    started_at: str
    saved_at: str
    finished_jobs: list[str]
    """The `job=` of each earlier job that had one."""
    salt: str
    parameters: dict[str, str | None]
    """A digest of each, or None for one that does not count."""
    nodes: dict[str, dict[str, Any]]
    inherited: dict[str, Any]
    """By source id, the positions that this job took over from the one before."""
    carried: dict[str, Any] = field(default_factory=dict)
    """By source id, the positions that it leaves to the next."""
    states: dict[str, Any] = field(default_factory=dict)
    waiting: dict[str, list[Any]] = field(default_factory=dict)
    items: Any = field(default_factory=dict)
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def series(self) -> str:
        return self.id[:16]

    @property
    def number(self) -> int:
        return int(self.id[16:24], 16)

    def to_bytes(self) -> bytes:
        body = codec.to_json(vars(self))
        head = codec.to_json({"version": VERSION, "sha256": hashlib.sha256(body).hexdigest()})
        return b"\n".join([head, body])


def id_after(last: JobRecord | None) -> str:
    """The id of the job that follows `last`."""
    series, number = (secrets.token_hex(8), 0) if last is None else (last.series, last.number + 1)
    return f"{series}{number:08x}{secrets.token_hex(4)}"


def read_record(store: Store, name: str, data: bytes) -> JobRecord:
    """Raises `CheckpointError` for a record that is damaged, or has a newer format."""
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
    """The end of a sentence that gives the fix of last resort."""
    # A URL is known only without its password, so it could not be pasted.
    where = str(store) if os.path.isfile(str(store)) else "STORE"
    command = shlex.join(["npipeline", "checkpoint", "reset", where, name])
    return f"forget the job and start from the beginning with `{command}`"
