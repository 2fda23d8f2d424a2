"""Tables and trees. Users' text goes through `printable`, so that it forges no line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from npipeline import Edge, NodeExecutionStatus, NodeReport, PipelineGraph, RunReport
from npipeline.extend import printable

COUNTS = [field.name for field in fields(NodeReport) if field.name != "status"]
_STYLES = {
    NodeExecutionStatus.PENDING: "cyan",
    NodeExecutionStatus.COMPLETED: "green",
    NodeExecutionStatus.FAILED: "red",
    NodeExecutionStatus.CANCELLED: "yellow",
}


def printable_lines(text: str) -> str:
    """`printable` for text whose newlines are all the program's own."""
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int = 200) -> str:
    """One line of at most about `most` characters, for a table."""
    line = " ".join(text.split())
    return printable(line if len(line) <= most else line[:most] + "...")


def new_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a line that is not wrapped can be searched for
    return console


def print_out(renderable: RenderableType) -> None:
    console = new_console()
    with console.capture() as captured:
        console.print(renderable)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def table(columns: Iterable[str], numeric: Iterable[str]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        result.add_column(name, justify="right" if name in numeric else "left", overflow="fold")
    return result


def node_table(report: RunReport) -> Table:
    """Each node's counts. A column of nothing but zeros is left out, so that it fits a terminal."""
    counts = [
        name
        for name in COUNTS
        if name in ("received", "emitted") or any(getattr(n, name) for n in report.nodes.values())
    ]
    headings = [name.replace("_", " ") for name in counts]
    result = table(["node", "status", *headings], headings)
    for node_id, node in report.nodes.items():
        status = "running" if node.status is NodeExecutionStatus.PENDING else str(node.status)
        numbers = (f"{getattr(node, name):,}" for name in counts)
        result.add_row(printable(node_id), Text(status, _STYLES[node.status]), *numbers)
    return result


def counts_as_json(nodes: Mapping[str, NodeReport]) -> dict[str, dict[str, Any]]:
    return {node_id: asdict(node) for node_id, node in nodes.items()}


def graph_tree(graph: PipelineGraph) -> Tree:
    tree = Tree(printable(graph.name))
    _add_nodes(tree, graph)
    return tree


def _add_nodes(tree: Tree, graph: PipelineGraph) -> None:
    following = defaultdict(list)
    for edge in graph.edges:
        following[edge.source].append(_edge_label(edge))
    for node in graph.nodes:
        label = Text.assemble((printable(node.id), "bold"), (f" ({node.kind})", "dim"))
        if node.id in following:
            label.append(printable(f" -> {', '.join(following[node.id])}"))
        branch = tree.add(label)
        if node.child is not None:
            _add_nodes(branch, node.child)


def _edge_label(edge: Edge) -> str:
    note = "when" if edge.predicate is not None else "otherwise" if edge.otherwise else edge.side
    return f"{edge.target} [{note}]" if note else edge.target
