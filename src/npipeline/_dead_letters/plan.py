"""Decides which nodes a replay runs, and refuses one that could lose or spoil data."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from npipeline._errors import ReplayRefusedError
from npipeline._graph.reach import file_sink_of, reach
from npipeline._graph.specs import STARTS, Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._naming import CompositeNaming
from npipeline._operators.base import OperatorSettings


@dataclass(frozen=True, slots=True)
class Level:
    """How one pipeline or sub-pipeline is cut down."""

    keep: frozenset[str]
    targets: tuple[str, ...]
    """Its nodes that get letters."""
    carriers: tuple[str, ...]
    """Its composites that take letters to nodes inside them."""
    fed: bool
    """Whether its composite also gets ordinary items, which came of letters further up."""


def is_inside(node_id: str, composite_id: str) -> bool:
    return node_id.startswith(composite_id + CompositeNaming.SEPARATOR)


def is_allowed(node_id: str, allow: Collection[str]) -> bool:
    """Return whether `allow=` names the node, or a composite around it."""
    return any(node_id == name or is_inside(node_id, name) for name in allow)


def plan(
    graph: PipelineGraph, targets: Collection[str], allow: Collection[str]
) -> dict[str, Level]:
    """The levels to change, by their composites' ids. Raises `ReplayRefusedError`."""
    planner = _Planner(targets, allow)
    planner.visit(graph, "", fed=False, part_of_stream=False)
    if planner.problems:
        listing = "".join(f"\n  - {problem}" for problem in planner.problems)
        raise ReplayRefusedError(f"Nothing was replayed into {graph.name!r}:{listing}")
    return planner.levels


class _Planner:
    def __init__(self, targets: Collection[str], allow: Collection[str]) -> None:
        self._targets = targets
        self._allow = allow
        self.levels: dict[str, Level] = {}
        self.problems: list[str] = []

    def visit(
        self, graph: PipelineGraph, level_id: str, *, fed: bool, part_of_stream: bool
    ) -> None:
        """`part_of_stream` says that its input is only a part of what an ordinary run gives it."""
        targets = [node.id for node in graph.nodes if node.id in self._targets]
        carriers = [
            composite
            for composite in graph.child_graphs
            if any(is_inside(target, composite) for target in self._targets)
        ]
        inputs = [node.id for node in graph.nodes if fed and node.kind is NodeKind.COMPOSITE_INPUT]
        entries = {*targets, *carriers, *(inputs if part_of_stream else ())}
        partial = reach(entries, graph.edges)
        keep = partial | reach(inputs, graph.edges) if entries else {n.id for n in graph.nodes}

        for node in graph.nodes:
            if node.kind is NodeKind.SOURCE and entries and fed and not part_of_stream:
                self.problems.append(
                    f"Letters go both into {level_id!r} and to nodes inside it, and only the first "
                    f"kind may read its source {node.id!r}. {_ONE_AT_A_TIME}"
                )
            if node.operator and node.operator.has_sides and node.id in partial:
                keep |= self._other_side(graph, node, entries, keep)
        if entries:
            self.levels[level_id] = Level(frozenset(keep), tuple(targets), tuple(carriers), fed)

        has_input = {*targets, *(edge.target for edge in graph.edges if edge.source in keep)}
        for node in graph.nodes:
            if node.id not in keep:
                continue
            if node.child is not None:
                is_part = node.whole_stream and node.id in partial
                self.visit(node.child, node.id, fed=node.id in has_input, part_of_stream=is_part)
            elif node.kind is NodeKind.SINK:
                self._check_sink(node)
            elif node.id in partial and (operator := node.operator) is not None:
                if operator.needs_all_input and not operator.has_sides:  # a join is checked above
                    self._needs_consent(node, operator.replay_risk)
            elif node.id in partial and node.is_stream_node:
                self._needs_consent(node, OperatorSettings.replay_risk)

    def _check_sink(self, node: NodeSpec) -> None:
        """A sink that is opened for each run may start its output afresh."""
        if node.code is None or not (node.is_stream_node or node.has_lifecycle):
            return
        if (sink := file_sink_of(node)) is not None:
            if name := sink.file_to_replace():
                self.problems.append(
                    f"Node {node.id!r} would replace {name} with only the replayed items. "
                    "Give it a new path for the replay, for example through a parameter."
                )
        elif node.is_stream_node or not _is_ours(node.code.instance):
            self._needs_consent(
                node, "is opened for each run, and may replace what the first run saved."
            )

    def _other_side(
        self, graph: PipelineGraph, join: NodeSpec, entries: set[str], keep: set[str]
    ) -> set[str]:
        """The nodes that must run again to give a join something to match letters with."""
        backwards = [Edge(edge.target, edge.source) for edge in graph.edges]
        sides = {
            str(edge.side): reach([edge.source], backwards)
            for edge in graph.edges
            if edge.target == join.id
        }
        if join.id in self._targets:
            self.problems.append(
                f"Node {join.id!r} is a join, and its letters do not say which side they came "
                "from. Check keys in a node before it. Replay other nodes' letters with --node "
                "(nodes= in Python)."
            )
            return set()
        missing = [name for name, nodes in sides.items() if not nodes & entries]
        if not missing:
            if sides["left"] & entries != sides["right"] & entries:
                self.problems.append(
                    f"Letters go to both sides of the join {join.id!r}, and would miss their "
                    f"matches from the first run. {_ONE_AT_A_TIME}"
                )
            else:
                self._needs_consent(join, "would match the replayed items only with each other.")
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
                "repeating items. ReplayFeed read_dead_letters() to a pipeline written for the purpose."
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
        self._needs_consent(join, risk)
        return other

    def _needs_consent(self, node: NodeSpec, risk: str) -> None:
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


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("npipeline.")
