"""Decides which nodes a replay runs, and refuses one that could lose or spoil data."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from npipeline._errors import ReplayRefusedError
from npipeline._graph.reach import file_sink_of, reach
from npipeline._graph.specs import STARTS, Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._graph.validation import replacing_sink_of
from npipeline._naming import CompositeNaming
from npipeline._operators.base import OperatorSettings


@dataclass(frozen=True, slots=True)
class ReplayLevel:
    """Which nodes of one pipeline or sub-pipeline a replay keeps, and where its items enter."""

    keep: frozenset[str]
    targets: tuple[str, ...]
    """These nodes get the items of dead letters."""
    composites: tuple[str, ...]
    """These composites have such nodes inside them."""
    gets_input: bool
    """Whether the sub-pipeline also gets ordinary input, from items that are replayed upstream."""


def is_inside(node_id: str, composite_id: str) -> bool:
    return node_id.startswith(composite_id + CompositeNaming.SEPARATOR)


def is_allowed(node_id: str, allow: Collection[str]) -> bool:
    """Return whether `allow=` names the node, or a composite around it."""
    return any(node_id == name or is_inside(node_id, name) for name in allow)


def plan(
    graph: PipelineGraph, targets: Collection[str], allow: Collection[str]
) -> dict[str, ReplayLevel]:
    """Return the pipelines to change, by their composites' ids. The root's id is "".

    `targets` are the nodes that get dead letters. Raises `ReplayRefusedError` if the replay is
    unsafe.
    """
    planner = _Planner(targets, allow)
    planner.visit(graph, "", gets_input=False, part_of_stream=False)
    if planner.problems:
        listing = "".join(f"\n  - {problem}" for problem in planner.problems)
        raise ReplayRefusedError(f"Nothing was replayed into {graph.name!r}:{listing}")
    return planner.levels


class _Planner:
    def __init__(self, targets: Collection[str], allow: Collection[str]) -> None:
        self._targets = targets
        self._allow = allow
        self.levels: dict[str, ReplayLevel] = {}
        self.problems: list[str] = []

    def visit(
        self, graph: PipelineGraph, level_id: str, *, gets_input: bool, part_of_stream: bool
    ) -> None:
        """Plan one pipeline or sub-pipeline, and then those inside it.

        `part_of_stream` says that it reads a whole stream, of which the replay gives it only a
        part.
        """
        targets = [node.id for node in graph.nodes if node.id in self._targets]
        composites = [
            composite
            for composite in graph.child_graphs
            if any(is_inside(target, composite) for target in self._targets)
        ]
        inputs = [
            node.id for node in graph.nodes if gets_input and node.kind is NodeKind.COMPOSITE_INPUT
        ]
        entries = {*targets, *composites, *(inputs if part_of_stream else ())}
        partial = reach(entries, graph.edges)
        keep = partial | reach(inputs, graph.edges) if entries else {n.id for n in graph.nodes}

        for node in graph.nodes:
            if node.kind is NodeKind.SOURCE and entries and gets_input and not part_of_stream:
                self.problems.append(
                    f"Dead letters go both into {level_id!r} and to nodes inside it, and only "
                    f"the first kind may read its source {node.id!r}. {_ONE_AT_A_TIME}"
                )
            if node.operator and node.operator.has_sides and node.id in partial:
                keep |= self._other_side(graph, node, entries, keep)
        if entries:
            self.levels[level_id] = ReplayLevel(
                frozenset(keep), tuple(targets), tuple(composites), gets_input
            )

        has_input = {*targets, *(edge.target for edge in graph.edges if edge.source in keep)}
        for node in graph.nodes:
            if node.id not in keep:
                continue
            if node.child is not None:
                is_part = node.whole_stream and node.id in partial
                self.visit(
                    node.child, node.id, gets_input=node.id in has_input, part_of_stream=is_part
                )
            elif node.kind is NodeKind.SINK:
                self._check_sink(node)
            elif node.id in partial and (operator := node.operator) is not None:
                if operator.needs_all_input and not operator.has_sides:  # Joins were checked above.
                    self._require_allowed(node, operator.replay_risk)
            elif node.id in partial and node.is_stream_node:
                self._require_allowed(node, OperatorSettings.replay_risk)

    def _check_sink(self, node: NodeSpec) -> None:
        """Refuse a sink that may replace the first run's output when the replay opens it."""
        if node.code is None or not (node.is_stream_node or node.has_lifecycle):
            return
        if replacing_sink_of(node) is not None:
            self.problems.append(
                f"Node {node.id!r} has replace=True, and would replace its table with only the "
                "replayed items. Run the job again instead, which brings those rows too."
            )
        elif (sink := file_sink_of(node)) is not None:
            if not sink.can_append() and (name := sink.file_to_replace()):
                self.problems.append(
                    f"Node {node.id!r} would replace {name} with only the replayed items. "
                    "Only a local CSV or JSON Lines file can be added to. "
                    "Give it a new path for the replay, for example through a parameter."
                )
        elif node.is_stream_node or not _is_built_in(node.code.instance):
            self._require_allowed(
                node, "is opened for each run, and may replace what the first run saved."
            )

    def _other_side(
        self, graph: PipelineGraph, join: NodeSpec, entries: set[str], keep: set[str]
    ) -> set[str]:
        """Return the nodes that must run again, so that a join can match the replayed items."""
        backwards = [Edge(edge.target, edge.source) for edge in graph.edges]
        sides = {
            str(edge.side): reach([edge.source], backwards)
            for edge in graph.edges
            if edge.target == join.id
        }
        if join.id in self._targets:
            self.problems.append(
                f"Node {join.id!r} is a join, and its dead letters do not say which side they "
                "came from. Check keys in a node before it. Replay the dead letters of other nodes "
                "with --node (nodes= in Python)."
            )
            return set()
        missing = [name for name, nodes in sides.items() if not nodes & entries]
        if not missing:
            if sides["left"] & entries != sides["right"] & entries:
                self.problems.append(
                    f"Dead letters go to both sides of the join {join.id!r}, and would miss their "
                    f"matches from the first run. {_ONE_AT_A_TIME}"
                )
            else:
                self._require_allowed(join, "would match the replayed items only with each other.")
            return set()
        side = missing[0]
        other = sides[side]
        repeats = (
            side in join.target.unmatched_sides
            or other & keep
            or any(e.source in other and e.target not in {*other, join.id} for e in graph.edges)
            or not all(_only_reads(node) for node in graph.nodes if node.id in other)
        )
        if repeats:
            self.problems.append(
                f"The join {join.id!r} needs its {side} side, which cannot run again without "
                "repeating items. Give read_dead_letters() as the source of a pipeline "
                "that is written for the purpose."
            )
            return set()
        risk = f"needs its {side} side, whose sources would be read again."
        unsure = [
            repr(node.id)
            for node in graph.walk()
            if node.may_have_effects and any(node.id == n or is_inside(node.id, n) for n in other)
        ]
        if unsure:
            risk += (
                " These nodes do not say idempotent=True, and would get the same items again: "
                f"{', '.join(unsure)}."
            )
        self._require_allowed(join, risk)
        return other

    def _require_allowed(self, node: NodeSpec, risk: str) -> None:
        if not is_allowed(node.id, self._allow):
            self.problems.append(
                f"Node {node.id!r} {risk} If that does no harm, pass --allow {node.id} "
                f"(allow=[{node.id!r}] in Python)."
            )


_ONE_AT_A_TIME = "Replay one node at a time, with --node (nodes= in Python)."


def _only_reads(node: NodeSpec) -> bool:
    if not node.idempotent:
        return False
    if node.child is not None:
        return all(each.idempotent and each.kind is not NodeKind.SINK for each in node.child.walk())
    return node.kind is NodeKind.SOURCE or node.kind not in STARTS


def _is_built_in(value: object) -> bool:
    return type(value).__module__.startswith("npipeline.")
