"""The text of a failed assertion: it has to fit one screen."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import os
import reprlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import npipeline
from npipeline import NO_ITEM, NodeExecutionStatus, NodeReport, NodeSpec, describe_error
from pytest_npipeline._current import current_test
from pytest_npipeline._injection import chain
from pytest_npipeline._recording import TimelineEvent

_MOST_NODES = 12
_MOST_EVENTS = 10
_MOST_FRAMES = 3
_MOST_DIFF_LINES = 12
_COUNTS = (
    *("received", "emitted", "filtered", "skipped", "dead_lettered"),
    *("retries", "restarts", "splits", "circuit_opens"),
)
_HIDDEN_FILES = (
    "<npipeline ",
    contextlib.__file__,
    *(os.path.dirname(path) + os.sep for path in (npipeline.__file__, __file__, asyncio.__file__)),
)
_short = reprlib.Repr()
_short.maxother = _short.maxstring = 70
_short.maxdict = 6


def brief(value: object) -> str:
    return _short.repr(value)


def brief_error(error: BaseException) -> str:
    text = describe_error(error).partition("\n")[0]
    return text if len(text) <= 120 else f"{text[:117]}..."


def difference(actual: list[Any], expected: list[Any]) -> list[str]:
    """pytest's own comparison, when there is a pytest to ask."""
    test = current_test()
    if test is None:
        return [f"got      {brief(actual)}", f"expected {brief(expected)}"]
    config = test.item.config
    answers = config.hook.pytest_assertrepr_compare(
        config=config, op="==", left=actual, right=expected
    )
    lines = [line for line in next(iter(answers), []) if line.strip()]
    return lines if _is_verbose() else _cut(lines, _MOST_DIFF_LINES)


def node_table(nodes: Mapping[str, NodeReport]) -> list[str]:
    shown = dict(nodes)
    if len(shown) > _MOST_NODES and not _is_verbose():
        first = sorted(nodes, key=lambda node_id: not _is_troubled(nodes[node_id]))[:_MOST_NODES]
        shown = {node_id: report for node_id, report in nodes.items() if node_id in first}
    columns = [
        name
        for name in _COUNTS
        if name in _COUNTS[:2] or any(getattr(r, name) for r in shown.values())
    ]
    rows = [["node", "status", *columns]]
    rows += [
        [node_id, r.status, *(str(getattr(r, name)) for name in columns)]
        for node_id, r in shown.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(w) if n > 1 else cell.ljust(w)
            for n, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    hidden = len(nodes) - len(shown)
    return [*lines, f"... and {hidden} more nodes (-v shows all)"] if hidden else lines


def timeline(events: Sequence[TimelineEvent]) -> list[str]:
    """What went wrong and what was done about it. Attempts that worked first time are left out."""
    shown = [event for event in events if _is_news(event)]
    lines, last_item = [], None
    hidden = 0 if _is_verbose() else max(0, len(shown) - _MOST_EVENTS)
    if hidden:
        lines.append(f"... {hidden} earlier events (-v shows all)")
    for event in shown[hidden:]:
        if event.item is not NO_ITEM and (item := brief(event.item)) != last_item:
            lines.append(f"item {item}")
            last_item = item
        lines.append(f"{event.time:8.2f} s  {event.node_id}: {describe_event(event)}")
    return lines


def describe_event(event: TimelineEvent) -> str:
    if event.kind == "success":
        return f"attempt {event.attempt} succeeded"
    if event.kind == "fault":
        return (
            f"attempt {event.attempt} delayed by {event.delay:g} s"
            if event.delay
            else "fault injected"
        )
    if event.error is None:
        return event.kind.replace("_", " ")
    wait = f" in {event.delay:.3g} s" if event.delay else ""
    return f"attempt {event.attempt}, {brief_error(event.error)} -> {event.kind}{wait}"


def users_lines(error: BaseException, node: NodeSpec | None) -> Iterator[str]:
    """The user's frames of an error. An injected one has none, so the node's own line stands in."""
    for link in chain(error):
        frames = traceback.extract_tb(link.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_HIDDEN_FILES)]
        if not own:
            continue
        # The first frame is the node's, and the last is where it went wrong.
        for frame in (
            own if len(own) <= _MOST_FRAMES or _is_verbose() else [own[0], *own[1 - _MOST_FRAMES :]]
        ):
            yield f"{_relative(frame.filename)}:{frame.lineno}: in {frame.name}"
            yield f"    {frame.line}"
        yield brief_error(error)
        return
    # A node that was built from data, as a document's stage is, has no line of the user's.
    if node is not None and not node.location.file.startswith(_HIDDEN_FILES):
        yield f"{_relative(node.location.file)}:{node.location.line}: where {node.id!r} is added"
        yield f"    {linecache.getline(*node.location).strip()}"


def _is_news(event: TimelineEvent) -> bool:
    if event.kind == "success":
        return event.attempt != 1
    return event.kind != "fault" or bool(event.delay)  # an injected error shows in its decision


def _is_troubled(report: NodeReport) -> bool:
    return report.status is NodeExecutionStatus.FAILED or any(
        getattr(report, name) for name in _COUNTS[3:]
    )


def _is_verbose() -> bool:
    test = current_test()
    return test is not None and test.item.config.get_verbosity() > 0


def _cut(lines: list[str], most: int) -> list[str]:
    return (
        lines
        if len(lines) <= most
        else [*lines[:most], f"... {len(lines) - most} more lines (-v shows all)"]
    )


def _relative(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
