"""Defines the reports of a run and its nodes, and the records of where an item came from and went."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, Protocol


class NodeExecutionStatus(StrEnum):
    """How a node's part in a run ended. The status is `PENDING` until the node has finished.

    `FAILED` marks the node whose error ended the run. `CANCELLED` marks a node that had not
    finished when the run ended.
    """

    PENDING = "pending"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class NodeReport:
    """One node's counts. A source receives what it reads, and a sink emits what it saves.

    Inside a composite that is retried, `skipped` and `dead_lettered` leave out failed attempts,
    whose drops are undone. The other counts include them.
    """

    status: NodeExecutionStatus
    received: int = 0
    emitted: int = 0
    filtered: int = 0
    skipped: int = 0
    dead_lettered: int = 0
    retries: int = 0
    restarts: int = 0
    circuit_opens: int = 0
    splits: int = 0
    held_back: int = 0
    """Items that a stop left unfinished in a join, an aggregate, an open window or a backoff."""
    reused: int = 0
    """Results that `once=` took from the store, in place of a call. No checkpoint saves this."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """What the earlier runs of a resumed job had done by their last checkpoint.

    `may_repeat` lists the nodes that are not `idempotent` and may have got some items a second
    time.
    """

    nodes: Mapping[str, NodeReport]
    may_repeat: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RunReport:
    """A run's outcome. `stopped` says that `request_stop()` ended a source before its end.

    Counts are this run's alone. `resumed` is set if it continued an unfinished job, and
    `already_finished` if its checkpoint's `job=` names a finished one, so that nothing ran.
    """

    pipeline_name: str
    run_id: str
    nodes: Mapping[str, NodeReport]
    duration: float
    stopped: bool = False
    resumed: Resumed | None = None
    already_finished: bool = False


class Fate(StrEnum):
    """What became of a source item. If its parts met several fates, the last listed here wins."""

    FILTERED = "filtered"
    SAVED = "saved"
    SKIPPED = "skipped"
    DEAD_LETTERED = "dead_lettered"
    UNFINISHED = "unfinished"


@dataclass(frozen=True, slots=True)
class LineageRecord:
    """The `index`-th item of a source, the nodes that it or its parts reached, and its fate."""

    source_id: str
    index: int
    item: Any
    path: tuple[str, ...]
    fate: Fate
    run_id: str


Phase = Literal["item", "open", "close"]


class Provenance(Protocol):
    """Where an item came from. It is known only in a run that tracks each item to its fate."""

    @property
    def key(self) -> Hashable:
        """A key for the item, which stays the same when a retry or replay makes it again."""

    def origins(self) -> frozenset[tuple[str, int]]:
        """Return the `(source id, index)` of each source item that went into this item."""
