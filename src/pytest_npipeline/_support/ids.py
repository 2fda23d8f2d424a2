"""The ids of the nodes that the harness adds, and how ids nest."""

from __future__ import annotations

from npipeline import CompositeNaming

# The parent that the harness puts around a sub-pipeline. The child keeps its own, short ids.
FEEDER_ID, WRAPPER_ID, COLLECTOR_ID = "<input>", "<sub-pipeline>", "<output>"
_GATE = " <gate>"


def gate_id(name: str) -> str:
    """The id of a filter that keeps some items out of a run."""
    return name + _GATE


def is_gate(node_id: str) -> bool:
    return node_id.endswith(_GATE)


def is_scaffolding(node_id: str) -> bool:
    """Whether the harness added this node, so that no result shows it."""
    return node_id in (FEEDER_ID, WRAPPER_ID, COLLECTOR_ID) or is_gate(node_id)


def is_within(node_id: str, composite_id: str) -> bool:
    """Whether the node is that node, or nested in it."""
    return node_id == composite_id or node_id.startswith(composite_id + CompositeNaming.SEPARATOR)
