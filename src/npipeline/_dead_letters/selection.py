"""Chooses the dead letters to replay, and refuses any that could give a node an item twice.

That can happen in four ways. Two runs may have left dead letters for equal items, as when a failed
run was started afresh. An earlier replay may have ended after it gave the item to a node. A
composite may have failed after a node inside it had finished with the item. Or a later job may have
written the item to the file that the replay adds to.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime

from npipeline._checkpoints.record import JobRecord
from npipeline._checkpoints.shapes import shapes_of
from npipeline._dead_letters.plan import is_allowed, is_inside
from npipeline._dead_letters.records import Record
from npipeline._dead_letters.rewrite import SOURCE_ID
from npipeline._dead_letters.sinks import LetterStore
from npipeline._errors import DeadLetterFileError, ReplayRefusedError, UnknownNodeError
from npipeline._graph.once import lifetimes_of
from npipeline._graph.reach import file_sink_of, flat_edges, reach
from npipeline._graph.specs import STARTS, Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._plugins import Attempt, NodeWatcher, hookimpl
from npipeline._report import Fate
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions
from npipeline._storage.classes import KnownClasses

SOURCE_LETTERS = (
    "hold input that could not be read, not items. Mend that input and run the pipeline on it."
)
"""This ends a sentence that says why the dead letters of a source are not replayed."""
_ONE_OUTPUT_AT_MOST = {
    *(NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.ROUTE, NodeKind.SINK),
    *(NodeKind.COMPOSITE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT),
}


@dataclass(slots=True)
class Selection:
    letter_ids: set[str] = field(default_factory=set)
    node_ids: set[str] = field(default_factory=set)
    already_replayed: int = 0
    not_selected: int = 0
    from_sources: int = 0


def select(
    store: LetterStore,
    graph: PipelineGraph,
    known: KnownClasses,
    *,
    pipeline: str,
    nodes: Collection[str],
    runs: Collection[str],
    allow: Collection[str],
    again: bool,
    interrupted: str | None,
    now: datetime,
    last_job: JobRecord | None,
) -> Selection:
    """Read every dead letter in `store`, and return those that the options ask for.

    `last_job` is the finished job in the context's checkpoint, if there is one.
    """
    kinds = {node.id: node.kind for node in graph.walk()}
    for node_id in nodes:
        if kinds[node_id] in STARTS:
            raise ReplayRefusedError(
                f"Node {node_id!r} is a source, whose dead letters {SOURCE_LETTERS}"
            )
    selection, pipelines = Selection(), Counter[str]()
    unseen_runs = set(runs)
    journal, duplicates = store._journal(), _DuplicateCheck(graph, runs)
    harmless = {
        node.id for node in graph.walk() if not (_has_lasting_effects(node) or file_sink_of(node))
    }
    composites = _CompositeCheck(graph, allow, now)
    rewritten = None if last_job is None else _RewrittenFileCheck(graph, allow, last_job)
    for record in store._records():
        node_id = record.letter.decision_node_id
        written_by = record.pipeline or pipeline  # `MemoryLetters` may name none.
        pipelines[written_by] += 1
        unseen_runs.discard(record.letter.run_id)
        is_wanted = (not nodes or node_id in nodes) and (not runs or record.letter.run_id in runs)
        begun_at = [node for node in journal.begun.get(record.id, ()) if node not in harmless]
        if record.id in journal.fates and not again:
            selection.already_replayed += 1
            if journal.fates[record.id] == Fate.SAVED and written_by == pipeline:
                duplicates.add(record, pending=False)
        elif written_by != pipeline or not is_wanted or (begun_at and interrupted == "skip"):
            selection.not_selected += 1
        elif node_id not in kinds:
            raise ReplayRefusedError(
                f"{record.place}: {UnknownNodeError.for_id(node_id, kinds)} If it was renamed, "
                "change its decision_node_id; or choose others with --node (nodes= in Python)."
            )
        elif kinds[node_id] in STARTS:
            selection.from_sources += 1
        elif record.id in selection.letter_ids:
            raise DeadLetterFileError(
                f"{record.place}: an earlier line has the same id. Remove the copy or, if it is "
                "another item, give it another id."
            )
        elif begun_at and not (again or interrupted == "repeat"):
            raise _interrupted_error(record, begun_at[-1], graph)
        else:
            record.item(known)
            composites.check(record)
            if rewritten is not None:
                rewritten.check(record)
            duplicates.add(record, pending=True)
            selection.letter_ids.add(record.id)
            selection.node_ids.add(node_id)
    if unseen_runs:
        raise ReplayRefusedError(
            f"{store._name} has no dead letter of the run {min(unseen_runs)!r}. "
            "`npipeline dead-letters show` lists its runs."
        )
    if pipelines and pipeline not in pipelines:
        raise ReplayRefusedError(
            f"{store._name} has dead letters of {' and '.join(map(repr, pipelines))}, and none "
            f"of {pipeline!r}. If the pipeline was renamed, give its old name with "
            "--written-by (written_by= in Python)."
        )
    return selection


class _RewrittenFileCheck:
    """Refuses a dead letter if a later job has read its input again, and replaced the file with it."""

    def __init__(self, graph: PipelineGraph, allow: Collection[str], last_job: JobRecord) -> None:
        self._job_id, self._started_at = last_job.id, datetime.fromisoformat(last_job.started_at)
        edges, shapes = list(flat_edges(graph)), shapes_of(graph, last_job.salt)
        backwards = [Edge(edge.target, edge.source) for edge in edges]
        acknowledging = [node.id for node in graph.walk() if node.on_settled is not None]
        given_only_new_items = reach([*last_job.carried, *acknowledging], edges)
        self._sink_after = {
            node_id: node.id
            for node in graph.walk()
            if (sink := file_sink_of(node)) and sink.can_append() and sink.file_to_replace()
            if node.id not in given_only_new_items and not is_allowed(node.id, allow)
            if last_job.nodes.get(node.id, {}).get("target") == shapes[node.id].get("target")
            for node_id in reach([node.id], backwards)
        }

    def check(self, record: Record) -> None:
        letter = record.letter
        sink = self._sink_after.get(letter.decision_node_id)
        if sink and record.job != self._job_id and letter.timestamp < self._started_at:
            raise ReplayRefusedError(
                f"Nothing was replayed. A dead letter ({record.place}) is older than the last job, "
                f"which has written the file of {sink!r} anew, so its row may be there already. "
                "Choose the last job's dead letters with --run (runs= in Python). If the file "
                f"lacks the row, pass --allow {sink} (allow=[{sink!r}] in Python)."
            )


class _CompositeCheck:
    """Refuses a composite's dead letter if a node inside may already have acted on the item.

    The replay runs the whole composite again. Only the nodes that are known to have effects count
    here, so a composite of ordinary transforms needs no option. Nor does a node with `once=`, for as
    long as it keeps the results from the time of the dead letter.
    """

    def __init__(self, graph: PipelineGraph, allow: Collection[str], now: datetime) -> None:
        self._nodes = {node.id: node for node in graph.walk()}
        self._lifetimes, self._now = lifetimes_of(graph), now.timestamp()
        self._edges = list(flat_edges(graph))
        self._with_effects = [
            node.id
            for node in graph.walk()
            if not node.idempotent and _has_lasting_effects(node) and not is_allowed(node.id, allow)
        ]
        self._checked: set[Hashable] = set()

    def check(self, record: Record) -> None:
        letter = record.letter
        case = letter.decision_node_id, letter.origin_node_id, letter.retry_count > 0
        age = self._now - letter.timestamp.timestamp()
        saved = frozenset(node_id for node_id, limit in self._lifetimes.items() if age < limit)
        if (case, saved) in self._checked:
            return
        self._checked.add((case, saved))
        reached = self._may_have_had_item(*case) - saved
        if risky := [node_id for node_id in self._with_effects if node_id in reached]:
            raise ReplayRefusedError(
                f"Nothing was replayed. A dead letter ({record.place}) would start again at "
                f"{letter.decision_node_id!r}, and these nodes, which are not idempotent, may "
                f"already have had its item: {', '.join(map(repr, risky))}. If that does no harm, "
                f"pass --allow {' --allow '.join(risky)} (allow={risky!r} in Python)."
            )

    def _may_have_had_item(self, start: str, origin: str, was_retried: bool) -> set[str]:
        """Return the nodes that may have finished with the item before `origin` raised."""
        backwards = [Edge(edge.target, edge.source) for edge in self._edges]
        path = reach([start], self._edges) & reach([origin], backwards)
        if origin != start and not is_inside(origin, start):
            # In an earlier replay, a composite around `start` made a new dead letter for it.
            return path - {origin}
        inside = {node_id for node_id in self._nodes if is_inside(node_id, start)}
        steps = sum(edge.target in path - {start} for edge in self._edges)
        is_one_line = origin in inside and steps == len(path) - 1
        if was_retried or not is_one_line or any(_may_repeat(self._nodes[n], start) for n in path):
            return inside
        # The origin was called once and failed, so nothing has passed through it.
        return inside & reach([start], [edge for edge in self._edges if edge.target != origin])


def _may_repeat(node: NodeSpec, composite_id: str) -> bool:
    """Return whether one attempt of the composite can call the nodes after `node` more than once."""
    actions = possible_actions(node.effective_policy)
    is_nested = node.child is not None and node.id != composite_id
    return (
        node.kind not in _ONE_OUTPUT_AT_MOST
        or Action.SPLIT in actions
        or (is_nested and not actions.isdisjoint((Action.RETRY, Action.RESTART)))
    )


def _has_lasting_effects(node: NodeSpec) -> bool:
    """Return whether a call may do something that outlasts a failed run and must not be repeated."""
    if node.child is not None and node.executor is not None:  # No watcher can see inside this node.
        return node.may_have_effects or any(map(_has_lasting_effects, node.child.walk()))
    if file_sink_of(node) is None:
        return node.may_have_effects
    # A file sink discards its draft, but has none for an open file, which has no target.
    participant = node.code.participant if node.code is not None else None
    return participant is not None and participant.checkpoint_target() is None


class _DuplicateCheck:
    """Refuses equal items from different runs, if a node on their way could be harmed by both."""

    def __init__(self, graph: PipelineGraph, named_runs: Collection[str]) -> None:
        # An error names the first node that could be harmed, so nodes declared not idempotent come first.
        by_certainty = sorted(graph.walk(), key=lambda node: node.idempotence_is_assumed)
        self._nodes = {node.id: node for node in by_certainty}
        self._edges = list(flat_edges(graph))
        self._named_runs = set(named_runs)
        batches = {n.id for n in graph.walk() if n.operator and n.operator.makes_batches}
        self._takes_batches = {edge.target for edge in self._edges if edge.source in batches}
        self._harmed: dict[str, list[str]] = {}
        # For each node and item, this maps a job or run to its `(run id, place, pending)`.
        self._seen: dict[tuple[str, Hashable], dict[str, tuple[str, str, bool]]] = {}

    def add(self, record: Record, *, pending: bool) -> None:
        """Check a dead letter.

        It is `pending` if it will be replayed. Otherwise an earlier replay has saved it.
        """
        letter = record.letter
        harmed = self._harmed_by_duplicates(letter.decision_node_id)
        if not harmed:
            return
        # Two runs may cut the same items into different batches.
        is_batch = letter.decision_node_id in self._takes_batches and type(letter.item) is list
        # A job with a checkpoint writes each dead letter once, however many runs it takes.
        writer = record.job or letter.run_id
        entry = (letter.run_id, record.place, pending)
        for identity in map(record.identity, letter.item if is_batch else [letter.item]):
            for node_id in harmed:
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
            fix = f"replay one run's dead letters: --run {run} (runs=[{run!r}] in Python)"
        else:
            done, waiting = (run, first_run) if first_pending else (first_run, run)
            fix = (
                f"it is done, as the dead letter of run {done} has been replayed: leave out run "
                f"{waiting} by naming the others with --run (runs= in Python)"
            )
        raise ReplayRefusedError(
            f"Nothing was replayed. Two runs left dead letters for equal items ({first_place}; "
            f"{place}), and node {node_id!r} would get both. If the later run read the same input again, "
            f"{fix}. If they are different items, name both runs: --run {first_run} --run {run}."
            + _if_harmless(self._nodes[node_id])
        )

    def _harmed_by_duplicates(self, start: str) -> list[str]:
        if start not in self._harmed:
            way = reach([start], self._edges)
            self._harmed[start] = [
                node.id
                for node in self._nodes.values()
                if (node.id in way or is_inside(start, node.id))
                and (node.may_have_effects or (node.id in way and _combines_items(node)))
            ]
        return self._harmed[start]


def _combines_items(node: NodeSpec) -> bool:
    return node.operator is not None and node.operator.combines_items


def _if_harmless(node: NodeSpec | None) -> str:
    if node is None or not node.idempotence_is_assumed or file_sink_of(node):
        return ""
    return f" If a second call of {node.id!r} is harmless, give that node idempotent=True."


def _interrupted_error(record: Record, node_id: str, graph: PipelineGraph) -> ReplayRefusedError:
    # The node may have been removed from the pipeline.
    node = next((node for node in graph.walk() if node.id == node_id), None)
    return ReplayRefusedError(
        f"Nothing was replayed. An earlier replay ended after it had given a dead letter "
        f"({record.place}) to node {node_id!r}, which does not say that it is idempotent, so that "
        "work may be done already. If it is not, or may be done twice, pass --interrupted repeat "
        "(interrupted='repeat' in Python). To replay only the other dead letters, pass "
        "--interrupted skip." + _if_harmless(node)
    )


class JournalPlugin:
    """Awaits `record_call(dead letter's index, node id)` before each call with effects.

    A file sink's rows take effect when it renames its draft, so they are recorded just before that.
    """

    def __init__(self, record_call: Callable[[int, str], Awaitable[None]]) -> None:
        self._record_call = record_call
        self._on_close = ExitStack()

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        if _has_lasting_effects(node):
            return _JournalWatcher(self._record_call)
        if (sink := file_sink_of(node)) is None:
            return None
        in_draft: set[int] = set()

        async def remember(index: int, node_id: str) -> None:
            in_draft.add(index)

        async def record_draft() -> None:
            for index in sorted(in_draft):
                await self._record_call(index, node.id)

        sink.join_replay(record_draft)
        self._on_close.callback(sink.join_replay, None)
        return _JournalWatcher(remember)

    def close(self) -> None:
        """Let the file sinks replace their files again, since an ordinary run may reuse them."""
        self._on_close.close()


class _JournalWatcher(NodeWatcher):
    def __init__(self, record_call: Callable[[int, str], Awaitable[None]]) -> None:
        self._record_call = record_call

    async def before(self, attempt: Attempt) -> None:
        provenance = attempt.provenance
        for source_id, index in sorted(provenance.origins()) if provenance is not None else ():
            if source_id == SOURCE_ID:
                await self._record_call(index, attempt.node_id)
