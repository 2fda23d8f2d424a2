"""Gathers what the engine itself must save: its drivers' states, the items in flight, and the counts.

Nothing here awaits, so no source can move on in the middle of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from npipeline._report import Fate, NodeReport
from npipeline._runtime.binding import Binding
from npipeline._runtime.core.activity import LEAVING, JobState, Waiting
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.drivers.wiring import stored_forms, waiting_in
from npipeline._runtime.nodes.node import COUNTS, Node
from npipeline._runtime.nodes.run import Run

IN_A_CHECKPOINT = "It was taking part in a checkpoint, so no policy applies. Run again to resume."


def driver_states(job_state: JobState, nodes: Mapping[str, Node]) -> dict[str, dict[str, Any]]:
    """Return the states by node id. A node that has not run since the resume keeps its old state."""
    states = {node_id: state for node_id, state in job_state.resumed.items() if node_id in nodes}
    for node_id, saver in job_state.savers.items():
        try:
            states[node_id] = saver()
        except Exception as error:
            raise fatal(nodes[node_id].plan, error, IN_A_CHECKPOINT, "node") from None
    states = {node_id: dict(state) for node_id, state in states.items()}
    for node_id in job_state.ended:
        states.setdefault(node_id, {})["ended"] = True
    for node_id in job_state.returned_early:
        states.setdefault(node_id, {})["returned_early"] = True
    return states


def items_in_flight(run: Run, nodes: Mapping[str, Node]) -> dict[str, list[Any]]:
    """Return the items in their stored form, oldest first, by the id of the node at which they wait."""
    waiting: dict[str, list[Any]] = {}
    for each in _all_waiting(run, nodes):
        for node_id, stored in stored_forms(nodes[each.node_id], each):
            waiting.setdefault(node_id, []).append(stored)
    return waiting


def _all_waiting(run: Run, nodes: Mapping[str, Node]) -> Iterator[Waiting]:
    assert run.activity is not None
    task_states = [
        task_state for task_state in run.activity.task_states if not task_state.is_listed_by_pool
    ]
    held = [each for task_state in task_states for each in task_state.list_holdings()]
    yield from (each for each in held if each.tag != LEAVING)
    for node_id, inbox in run.inboxes.items():
        yield from waiting_in(nodes[node_id], inbox)
    yield from (each for each in held if each.tag == LEAVING)


def cover_source_items(run: Run, binding: Binding, *, is_last: bool) -> None:
    """Mark the source items that will settle once the checkpoint is saved."""
    assert run.job_state is not None
    for collector in run.job_state.collectors:
        collector.release_parents(Fate.SAVED)
    for settlement in binding.settlements:
        settlement.cover(is_last=is_last)


def counts_of_job(
    run: Run, nodes: Mapping[str, Node], earlier: Mapping[str, NodeReport]
) -> dict[str, NodeReport]:
    """Return this run's counts, added to those of the `earlier` runs."""
    run.tally()
    return {node.id: _added(node.report(), earlier.get(node.id)) for node in nodes.values()}


def _added(report: NodeReport, earlier: NodeReport | None) -> NodeReport:
    if earlier is None:
        return report
    return dataclasses.replace(
        report, **{name: getattr(report, name) + getattr(earlier, name) for name in COUNTS}
    )
