"""The operator that runs each kind of node."""

from __future__ import annotations

from npipeline._graph.specs import NodeKind
from npipeline._operators.aggregate import Aggregate
from npipeline._operators.base import Operator
from npipeline._operators.batch import Batch
from npipeline._operators.join import Join

OPERATORS: dict[NodeKind, type[Operator]] = {
    NodeKind.AGGREGATE: Aggregate,
    NodeKind.BATCH: Batch,
    NodeKind.JOIN: Join,
}
