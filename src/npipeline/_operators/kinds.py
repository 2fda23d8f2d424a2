"""The operator that runs each kind of node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npipeline._graph.specs import NodeKind
from npipeline._operators.aggregate import aggregate_for
from npipeline._operators.base import Host, Operator
from npipeline._operators.batch import Batch
from npipeline._operators.join import join_for

OPERATORS: dict[NodeKind, Callable[[Any, Host], Operator]] = {
    NodeKind.AGGREGATE: aggregate_for,
    NodeKind.BATCH: Batch,
    NodeKind.JOIN: join_for,
}
