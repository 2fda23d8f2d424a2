"""Decides which features a run needs, such as tickets and executors, so that it pays for no others."""

from __future__ import annotations

from collections.abc import Mapping
from random import Random
from typing import TYPE_CHECKING, Any

from npipeline._context.context import PipelineContext
from npipeline._graph.once import lifetimes_of
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._report import Resumed
from npipeline._runtime.binding import Remote, settles_in_line
from npipeline._runtime.core.activity import JobState, RunActivity
from npipeline._runtime.core.plan import Level
from npipeline._runtime.core.results import Results
from npipeline._runtime.nodes.drops import Budget
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.run import Run
from npipeline._runtime.watermarks.tracker import Watermarks
from npipeline._storage.stores import Lease, results_of

if TYPE_CHECKING:
    from npipeline._checkpoints.job import OpenJob


def new_run(
    graph: PipelineGraph, context: PipelineContext, random: Random, job: OpenJob | None
) -> Run:
    """Return a `Run` that uses tickets, and tracks where its items are, only if something needs that."""
    services = context._services
    follows_paths = services.lineage_sink is not None or services.observer.implements(
        "npipeline_item_settled"
    )
    settling = [spec for spec in graph.walk() if spec.on_settled is not None or spec.max_in_flight]
    root = Level(graph)
    tracked = follows_paths or any(
        job is not None
        or services.observer.implements("npipeline_watch_node")
        or spec.id not in root.specs
        or not settles_in_line(root, spec)
        for spec in settling
    )
    job_state = None if job is None else _job_state_of(job)
    watermarks = Watermarks(graph, services.clock.monotonic, job_state)
    tracked = tracked or bool(watermarks.trackers)
    needs_activity = job is not None or (tracked and any(spec.max_in_flight for spec in settling))
    return Run(
        context,
        random,
        watermarks,
        tracked=tracked,
        follows_paths=follows_paths,
        activity=RunActivity() if needs_activity else None,
        job_state=job_state,
        only_for_watermarks=not (follows_paths or settling),
    )


def set_results(run: Run, graph: PipelineGraph, lease: Lease | None) -> None:
    """Connect the run to the results of `once=`. `lease` is that of its checkpoint's name."""
    services, lifetimes = run.context._services, lifetimes_of(graph)
    checkpoint = services.checkpoint or services.results_in
    if lifetimes and checkpoint is not None and lease is not None:
        run.results = Results(
            checkpoint.name or graph.name,
            results_of(lease),
            run.clock,
            run.new_threads("results") if checkpoint.store.blocks else None,
            # A replay has only part of the graph, so it cannot tell which results are old.
            {} if run.job_state is None else lifetimes,
        )


def _job_state_of(job: OpenJob) -> JobState:
    """Return the state that the drivers start from, including positions carried over from the last job."""
    states: dict[str, dict[str, Any]] = {
        node_id: {"position": value, "state": value} for node_id, value in job.carried.items()
    }
    if job.saved is None:
        return JobState(states, {}, job.carried_over)
    states |= {node_id: state for node_id, state in job.saved.states.items() if state}
    return JobState(states, job.saved.waiting, job.carried_over)


def dispatcher_for(node: Node) -> Remote:
    from npipeline._runtime.executors.dispatch import Dispatcher  # This module is slow to import.

    return Dispatcher(node)


def set_budgets(
    run: Run, root: PipelineGraph, resumed: Resumed | None, nodes: Mapping[str, Node]
) -> list[Budget]:
    counts, budgets = {} if resumed is None else resumed.nodes, []
    for graph in (root, *[spec.child for spec in root.walk() if spec.child]):
        if graph.error_budget is not None:
            sources = [spec.id for spec in root.nodes if spec.kind is NodeKind.SOURCE]
            read = sum(counts[name].received for name in sources if name in counts)
            ids = {spec.id for spec in graph.walk()}
            spent = {
                nodes[name].plan: node.skipped + node.dead_lettered
                for name, node in counts.items()
                if name in ids
            }
            budgets.append(Budget(run, graph.error_budget, ids, spent, read))
    return budgets
