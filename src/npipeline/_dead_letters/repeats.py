"""Keeps a replay from saving an item twice.

Two things could do that: equal letters from different runs, as when a failed run was started
afresh, and a letter that an earlier replay had handed to a node when it was cut short.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Hashable

from npipeline._dead_letters.plan import is_inside
from npipeline._dead_letters.records import Record
from npipeline._dead_letters.rewrite import SOURCE_ID
from npipeline._errors import ReplayRefusedError
from npipeline._graph.reach import file_sink_of, flat_edges, reach
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._plugins import Attempt, NodeWatcher, hookimpl


def leaves_effects(node: NodeSpec) -> bool:
    """Whether a call, in a run that then fails, may do something that must not be done again."""
    if node.child is not None and node.executor is not None:  # no watcher sees inside it
        return node.may_have_effects or any(map(leaves_effects, node.child.walk()))
    if file_sink_of(node) is None:
        return node.may_have_effects
    # A file sink discards its draft, but has none for an open file, which has no target.
    participant = node.code.participant if node.code is not None else None
    return participant is not None and participant.checkpoint_target() is None


class EqualLetters:
    """Finds letters of different runs that would bring equal items to a node that minds."""

    def __init__(self, graph: PipelineGraph, named_runs: Collection[str]) -> None:
        # An error names the first node that minds, so those that are known to mind come first.
        by_certainty = sorted(graph.walk(), key=lambda node: node.idempotence_is_assumed)
        self._nodes = {node.id: node for node in by_certainty}
        self._edges = list(flat_edges(graph))
        self._named_runs = set(named_runs)
        batches = {n.id for n in graph.walk() if n.operator and n.operator.makes_batches}
        self._takes_batches = {edge.target for edge in self._edges if edge.source in batches}
        self._minding: dict[str, list[str]] = {}
        # By the node that minds and the item: each run that has it, and whether it is still to come.
        self._seen: dict[tuple[str, Hashable], dict[str, tuple[str, str, bool]]] = {}

    def add(self, record: Record, *, pending: bool) -> None:
        """Note a letter that is to be replayed, or else one that a replay has saved."""
        letter = record.letter
        minding = self._nodes_that_mind(letter.decision_node_id)
        if not minding:
            return
        # Two runs may cut the same items into different batches.
        is_batch = letter.decision_node_id in self._takes_batches and type(letter.item) is list
        # A job with a checkpoint writes each letter once, however many runs it takes.
        writer = record.job or letter.run_id
        entry = (letter.run_id, record.place, pending)
        for identity in map(record.identity, letter.item if is_batch else [letter.item]):
            for node_id in minding:
                others = self._seen.setdefault((node_id, identity), {})
                for other_writer, other in others.items():
                    if other_writer != writer:
                        self._compare(node_id, other, entry)
                if pending or writer not in others:
                    others[writer] = entry

    def _compare(
        self, node_id: str, earlier: tuple[str, str, bool], later: tuple[str, str, bool]
    ) -> None:
        (first_run, first_place, first_pending), (run, place, pending) = earlier, later
        if not (first_pending or pending) or {first_run, run} <= self._named_runs:
            return
        if first_pending and pending:
            fix = f"replay one run's letters: --run {run} (runs=[{run!r}] in Python)"
        else:
            done, waiting = (run, first_run) if first_pending else (first_run, run)
            fix = (
                f"it is done, as the letter of run {done} has been replayed: leave out run "
                f"{waiting} by naming the others with --run (runs= in Python)"
            )
        raise ReplayRefusedError(
            f"Nothing was replayed. Two runs left letters for equal items ({first_place}; {place}), "
            f"and node {node_id!r} would get both. If the later run read the same input again, "
            f"{fix}. If they are different items, name both runs: --run {first_run} --run {run}."
            + _if_harmless(self._nodes[node_id])
        )

    def _nodes_that_mind(self, start: str) -> list[str]:
        if start not in self._minding:
            way = reach([start], self._edges)
            self._minding[start] = [
                node.id
                for node in self._nodes.values()
                if (node.id in way or is_inside(start, node.id))
                and (node.may_have_effects or (node.id in way and _combines_items(node)))
            ]
        return self._minding[start]


def _combines_items(node: NodeSpec) -> bool:
    return node.operator is not None and node.operator.combines_items


def _if_harmless(node: NodeSpec | None) -> str:
    if node is None or not node.idempotence_is_assumed:
        return ""
    return f" If a second call of {node.id!r} is harmless, give that node idempotent=True."


def interrupted_error(record: Record, node_id: str, graph: PipelineGraph) -> ReplayRefusedError:
    node = next((node for node in graph.walk() if node.id == node_id), None)  # it may be gone
    return ReplayRefusedError(
        f"Nothing was replayed. An earlier replay ended after it had given a letter "
        f"({record.place}) to node {node_id!r}, which does not say that it is idempotent, so that "
        "work may be done already. If it is not, or may be done twice, pass --interrupted repeat "
        "(interrupted='repeat' in Python). To replay only the other letters, pass --interrupted skip."
        + _if_harmless(node)
    )


class NoteCalls:
    """A plugin that awaits `note(index of the letter, node id)` before each call with effects."""

    def __init__(self, note: Callable[[int, str], Awaitable[None]]) -> None:
        self._note = note

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return _Noting(self._note) if leaves_effects(node) else None


class _Noting(NodeWatcher):
    def __init__(self, note: Callable[[int, str], Awaitable[None]]) -> None:
        self._note = note

    async def before(self, attempt: Attempt) -> None:
        provenance = attempt.provenance
        for source_id, index in sorted(provenance.origins()) if provenance is not None else ():
            if source_id == SOURCE_ID:
                await self._note(index, attempt.node_id)
