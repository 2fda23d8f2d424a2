"""A run's timeline as plain data of bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from npipeline.extend import NO_ITEM
from pytest_npipeline._support.ids import is_scaffolding
from pytest_npipeline._support.text import brief, brief_error
from pytest_npipeline._watching.rendering import describe_event

if TYPE_CHECKING:
    from pytest_npipeline._watching.finished import FinishedRun
    from pytest_npipeline._watching.recording import TimelineEvent

_MOST_ROWS = 100
_MOST_LETTERS = 20


def timeline_of(run: FinishedRun, number: int) -> dict[str, Any]:
    events = [event for event in run.recording.timeline if not is_scaffolding(event.node_id)]
    ends = _breaker_state_ends(events, run.ending.duration)
    groups = list(_grouped(events))
    rows = [_row(group, ends) for group in groups[: _MOST_ROWS // 2]]
    later = groups[_MOST_ROWS // 2 :]
    if left_out := later[: -_MOST_ROWS // 2]:
        text = f"{sum(map(len, left_out))} events left out"
        rows.append(_span(left_out[0][0].time, left_out[-1][-1].time, "gap", text))
    rows += [_row(group, ends) for group in later[len(left_out) :]]
    letters = run.recording.dead_letters
    return {
        "number": number,
        "pipeline": run.graph.name,
        "seed": run.seed,
        "duration": run.ending.duration,
        "error": None if run.error is None else _safely(brief_error, run.error),
        "rows": rows,
        "letter_count": len(letters),
        "letters": [
            (letter.origin_node_id, _safely(brief, letter.item), _safely(brief_error, letter.error))
            for letter in letters[:_MOST_LETTERS]
        ],
    }


def _grouped(events: Sequence[TimelineEvent]) -> Iterator[list[TimelineEvent]]:
    """Each event alone, but attempts in a row that worked first time together."""
    for is_plain, group in itertools.groupby(events, _is_plain):
        together = list(group)
        yield from [together] if is_plain else ([event] for event in together)


def _is_plain(event: TimelineEvent) -> bool:
    return event.kind == "success" and event.attempt == 1


def _breaker_state_ends(events: Sequence[TimelineEvent], duration: float) -> dict[int, float]:
    """When each open or half-open state ended, by the `id` of the event that began it."""
    ends: dict[int, float] = {}
    next_change: dict[str, float] = {}
    for event in reversed(events):
        if event.kind.startswith("circuit_"):
            if event.kind != "circuit_closed":
                ends[id(event)] = next_change.get(event.node_id, duration)
            next_change[event.node_id] = event.time
    return ends


def _row(group: list[TimelineEvent], ends: dict[int, float]) -> dict[str, Any]:
    event = group[0]
    if len(group) > 1:
        text = f"{len(group)} attempts succeeded first time"
        return _span(event.time, group[-1].time, event.kind, text)
    text = _safely(describe_event, event)
    item = "" if event.item is NO_ITEM else _safely(brief, event.item)
    end = ends.get(id(event), event.time + event.delay)
    return _span(event.time, end, event.kind, text, event.node_id, item)


def _span(
    start: float, end: float, kind: str, text: str, node: str = "", item: str = ""
) -> dict[str, Any]:
    return {"start": start, "end": end, "kind": kind, "text": text, "node": node, "item": item}


def _safely(describe: Callable[[Any], str], value: object) -> str:
    """A user's broken `__str__`, called inside a pytest hook, would end the whole session."""
    try:
        return describe(value)
    except Exception as error:
        return f"<printing it raised {type(error).__name__}>"
