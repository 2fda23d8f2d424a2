"""What travels between the driver and a worker. Users' values are in them already packed."""

from __future__ import annotations

import os
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npipeline._errors import Culprit
from npipeline._report import Fate, NodeReport
from npipeline._resilience.dead_letters import DeadLetter

# Long enough to hide what a task costs, short enough to share the work out evenly.
CHUNK_SECONDS = 0.1
_IMPORT_ID = uuid.uuid4().hex


def this_process() -> str:
    """Differs from process to process, also between machines and after a fork."""
    return f"{_IMPORT_ID} {os.getpid()}"


@dataclass(frozen=True)
class Chunk:
    """`items` are pairs of an index into `contexts` and an item. `blobs` is the table, if it is sent."""

    shipment: str
    serial: int
    """Dask takes equal arguments for the same task, and would run it once."""
    node_number: int
    table_size: int
    blobs: list[bytes] | None
    tracked: bool
    ends_at_error: bool
    contexts: list[Any]
    items: list[tuple[int, Any]]
    driver: str = field(default_factory=this_process)


class Raised(NamedTuple):
    """An error from `node_id`, which is None for one of the composite's own, such as its timeout."""

    error: BaseException
    node_id: str | None = None
    note: str = ""
    fatal: bool = False
    while_opening: bool = False
    raised_by: Culprit = "node"


class ChildResult(NamedTuple):
    """A child that succeeded on a worker. Its drops are committed on the driver."""

    outputs: list[Any]
    drops: list[tuple[str, DeadLetter | None]]
    fate: Fate | None


@dataclass
class Reply:
    """For each item: the node's result, a `ChildResult` or a `Raised`, and the nodes that it reached."""

    results: list[tuple[Any, tuple[str, ...]]] = field(default_factory=list)
    """Fewer than the items, if the worker left the rest untouched."""
    fatal: Any = None
    counts: dict[str, NodeReport] = field(default_factory=dict)
    seconds: float = 0.0
    """Without entering and exiting the node, which a smaller chunk would only do more often."""
    stop_requested: bool = False
    cancelled: bool = False
