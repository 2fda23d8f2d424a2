"""Formats the command's tables, trees and errors.

Users' text goes through `printable`, so that it cannot forge a line of output. A traceback shows
the frames of the user's code, and none of ours.
"""

from __future__ import annotations

import os
import select
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
import rich
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

import npipeline
from npipeline import (
    CheckpointError,
    Edge,
    NodeExecutionStatus,
    NodeReport,
    NPipelineError,
    PipelineExecutionError,
    PipelineGraph,
    PipelineValidationError,
    ReplayRefusedError,
    RunReport,
)
from npipeline._text import printable, without_secrets

COUNTS = [field.name for field in fields(NodeReport) if field.name != "status"]
_STYLES = {
    NodeExecutionStatus.PENDING: "cyan",
    NodeExecutionStatus.COMPLETED: "green",
    NodeExecutionStatus.FAILED: "red",
    NodeExecutionStatus.CANCELLED: "yellow",
}


def printable_lines(text: str) -> str:
    """Escape control characters as `printable` does, but keep newlines. They must be our own."""
    return "\n".join(map(printable, text.split("\n")))


def shortened(text: str, most: int = 200) -> str:
    """Return `text` as one line of at most about `most` characters, for a table."""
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
    """Return a table of each node's counts. Columns of zeros are left out, to fit a terminal."""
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
        label = Text.assemble((printable(node.id), "bold"), (f" ({node.kind_name})", "dim"))
        if node.id in following:
            label.append(printable(f" -> {', '.join(following[node.id])}"))
        branch = tree.add(label)
        if node.child is not None:
            _add_nodes(branch, node.child)


def _edge_label(edge: Edge) -> str:
    note = "when" if edge.predicate is not None else "otherwise" if edge.otherwise else edge.side
    return f"{edge.target} [{note}]" if note else edge.target


_MARGIN = "  | "
_MULTILINE_ERRORS = (PipelineExecutionError, CheckpointError, ReplayRefusedError)
_PACKAGE = os.path.dirname(npipeline.__file__) + os.sep
# Frames below these are those of a library that they call, and say no more than the message.
_BUILT_IN_NODES = (_PACKAGE + "connectors" + os.sep, _PACKAGE + "documents" + os.sep)
_LIBRARY_PATHS = (
    _PACKAGE,
    os.path.dirname(click.__file__) + os.sep,
    os.path.dirname(rich.__file__) + os.sep,
    "<npipeline",
    "<frozen ",
    *(
        str(Path(sysconfig.get_path("stdlib"), name))
        for name in ("asyncio", "concurrent", "contextlib.py", "importlib")
    ),
)


def explain(error: BaseException, *, verbose: bool = False, message: str = "") -> str:
    """Return the text to print for `error`. No line of it starts with a user's text.

    `verbose` shows every frame, and `message` replaces the error's own message.
    """
    summary = traceback.TracebackException.from_exception(error) if verbose else _users_part(error)
    lines = [] if summary is None else [*_traceback_lines(summary), ""]
    if not isinstance(error, PipelineValidationError):
        text = without_secrets(f"Error: {message or error}")
        parts = text.split("\n") if isinstance(error, _MULTILINE_ERRORS) else [text]
        lines.append(f"\n{_MARGIN}".join(map(printable, parts)))
        return "\n".join(lines)
    lines.append(f"Error: Pipeline {error.pipeline_name!r} is invalid:")
    lines += [printable(f"  - {problem}") for problem in error.problems]
    if isinstance(cause := error.__cause__, KeyError) and cause.args:
        lines.append(printable(f"A parameter is given as -p {cause.args[0]}=VALUE."))
    return "\n".join(lines)


def _users_part(error: BaseException | None) -> traceback.TracebackException | None:
    """Return the traceback of the first error, among `error` and its causes, with a user's frame."""
    while error is not None:
        summary = traceback.TracebackException.from_exception(error)
        _drop_library_frames(summary)
        if isinstance(error, SyntaxError) or summary.stack:
            return summary
        error = error.__cause__ if isinstance(error, NPipelineError) else None
    return None


def _traceback_lines(summary: traceback.TracebackException) -> Iterator[str]:
    for each in _with_linked(summary):
        if isinstance(notes := getattr(each, "__notes__", None), list):
            # A note may have many lines, such as a worker's frames. The margin marks them all.
            each.__notes__ = [_MARGIN + line for note in notes for line in str(note).split("\n")]
    for piece in summary.format():
        # Frames and headings start with a space or a newline, and the members of a group have a
        # margin. Any other piece is an error's type and message.
        text = without_secrets(piece.removesuffix("\n"))
        yield printable_lines(text) if piece[0].isspace() else printable(text)


def _with_linked(summary: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    yield summary
    for linked in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if linked is not None:
            yield from _with_linked(linked)


def _drop_library_frames(summary: traceback.TracebackException) -> None:
    for each in _with_linked(summary):
        frames = takewhile(lambda frame: not frame.filename.startswith(_BUILT_IN_NODES), each.stack)
        each.stack[:] = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]


def is_closed_output(error: BaseException | None) -> bool:
    """Return whether the error means that nobody reads standard output, and not a broken socket."""
    while error is not None and not isinstance(error, BrokenPipeError):
        error = error.__cause__
    if error is None or sys.platform == "win32":
        return error is not None
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
