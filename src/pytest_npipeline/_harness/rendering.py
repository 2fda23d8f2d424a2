"""Builds the text of a failed assertion, which has to fit on one screen."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npipeline import NodeExecutionStatus, NodeReport
from npipeline._text import brief, without_secrets
from npipeline.extend import NO_ITEM, NodeSpec
from pytest_npipeline._current import current_test
from pytest_npipeline._errors import chain
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._support.comparing import same
from pytest_npipeline._support.objects import is_hidden_file
from pytest_npipeline._support.text import brief_error, relative

_MOST_NODES = 12
_MOST_EVENTS = 10
_MOST_FRAMES = 3
_MOST_DIFF_LINES = 12
_COUNTS = (
    *("received", "emitted", "filtered", "skipped", "dead_lettered"),
    *("retries", "restarts", "splits", "circuit_opens", "reused"),
)


def difference(actual: list[Any], expected: list[Any]) -> list[str]:
    """Return pytest's own comparison of two lists, or a plain one outside a test."""
    test, plain = current_test(), [f"got      {brief(actual)}", f"expected {brief(expected)}"]
    if test is None:
        return plain
    config = test.item.config
    # pytest compares with ==, which fails on arrays and would point at a NaN.
    left = [
        wanted if same(got, wanted) else got for got, wanted in zip(actual, expected, strict=False)
    ]
    try:
        left += actual[len(left) :]
        bool(left == expected)
    except (TypeError, ValueError):
        return plain
    answers = config.hook.pytest_assertrepr_compare(
        config=config, op="==", left=left, right=expected
    )
    lines = [without_secrets(line) for line in next(iter(answers), plain) if line.strip()]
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
    """Return lines that show each failure and its handling. Successful first attempts are left out."""
    shown = [event for event in events if _is_notable(event)]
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
    return f"attempt {event.attempt}, {brief_error(event.error)} -> {describe_decision(event)}"


def describe_decision(event: TimelineEvent) -> str:
    return event.kind + (f" in {event.delay:.3g} s" if event.delay else "")


def users_lines(error: BaseException, node: NodeSpec | None) -> Iterator[str]:
    """Yield the user's frames of an error. For an injected error, yield the line that adds the node."""
    for link in chain(error):
        frames = traceback.extract_tb(link.__traceback__)
        own = [frame for frame in frames if not is_hidden_file(frame.filename)]
        if not own:
            continue
        # The first frame is the node's, and the last is where it went wrong.
        for frame in (
            own if len(own) <= _MOST_FRAMES or _is_verbose() else [own[0], *own[1 - _MOST_FRAMES :]]
        ):
            yield f"{relative(frame.filename)}:{frame.lineno}: in {frame.name}"
            yield f"    {frame.line}"
        yield brief_error(error)
        return
    # A node that was built from data, as a document's stage is, has no line of the user's.
    if node is not None and not is_hidden_file(node.location.file):
        yield f"{relative(node.location.file)}:{node.location.line}: where {node.id!r} is added"
        yield f"    {linecache.getline(*node.location).strip()}"


def _is_notable(event: TimelineEvent) -> bool:
    if event.kind == "success":
        return event.attempt != 1
    # An injected error is already shown with the decision about it.
    return event.kind != "fault" or bool(event.delay)


def _is_troubled(report: NodeReport) -> bool:
    return report.status is NodeExecutionStatus.FAILED or any(
        getattr(report, name) for name in _COUNTS[3:-1]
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
