"""Builds the HTML report. It is built as a tree of elements, so users' text never becomes markup."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from npipeline._text import counted
from pytest_npipeline._reporting.coverage import (
    NOTHING_RAN,
    ONLY_AROUND,
    Path,
    Pipeline,
    Share,
    place,
    subject,
    total_share,
)

# Past this many nodes in one drawing, a sub-pipeline is drawn only in its own section.
_MOST_DRAWN_NODES = 300
_LEGEND = {"all": "every path taken", "some": "some taken", "none": "none taken"}


def page(
    summary: str,
    pipelines: Sequence[Pipeline],
    sweeps: Mapping[str, list[str]],
    failures: Sequence[dict[str, Any]],
    failed: int,
    folder: str,
) -> str:
    script = _assets("vendor/dagre.min.js.LEGAL.txt", "vendor/dagre.min.js", "graphs.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", "npipeline report"),
        _tag("style", _assets("page.css")),
    )
    body = _tag(
        "body",
        _tag("h1", "npipeline report"),
        _tag("p", summary, class_="quiet"),
        *_failures(failures, failed),
        *_sweeps(sweeps),
        *_coverage(pipelines, folder),
        _tag("script", script),
    )
    html = tostring(_tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{html}\n"


def _coverage(pipelines: Sequence[Pipeline], folder: str) -> Iterator[Element]:
    if not pipelines:
        yield _tag("p", NOTHING_RAN)
        return
    yield _tag("h2", "Recovery coverage", _badge(total_share(pipelines)))
    yield _tag("p", *(_tag("span", text, class_=f"badge {c}") for c, text in _LEGEND.items()))
    nested = {child for p in pipelines for each in p.children.values() for child in each}
    for pipeline in sorted(pipelines, key=lambda pipeline: pipeline in nested):
        missed = [path for path in pipeline.paths if not path.taken]
        rows = [_cells(subject(path), path.description, place(path, folder)) for path in missed]
        apart = [path for path in pipeline.paths if path.only_around]
        doubts = [_cells(subject(path), path.description, place(path, folder)) for path in apart]
        where = _tag("span", place(pipeline, folder), class_="quiet")
        yield _tag(
            "section",
            _tag("h3", pipeline.name, _badge(pipeline.share()), where),
            _tag("div", class_="graph", data_graph=json.dumps(_Drawing().of(pipeline, ()))),
            *_table(("Node", "Path not taken", "Defined at"), rows),
            *_table(("Node", ONLY_AROUND, "Defined at"), doubts),
        )


class _Drawing:
    """Turns one pipeline's graph, with its sub-pipelines nested, into the data that `graphs.js` reads."""

    def __init__(self) -> None:
        self._room = _MOST_DRAWN_NODES

    def of(self, pipeline: Pipeline, ancestors: tuple[Pipeline, ...]) -> dict[str, Any]:
        self._room -= len(pipeline.kinds)
        ancestors = (*ancestors, pipeline)
        paths: dict[str, list[Path]] = defaultdict(list)
        for path in pipeline.paths:
            paths[path.node].append(path)
        nodes = []
        for node, kind in pipeline.kinds.items():
            share, children = Share.of(paths[node]), pipeline.children.get(node, [])
            what = ", ".join(child.name for child in children) or kind.replace("_", " ") or "mocked"
            nodes.append(
                {
                    "id": node,
                    "detail": f"{what} · {share.taken}/{share.total}" if share.total else "",
                    "level": _level(share),
                    "paths": [f"{'✓' if p.taken else '✗'} {p.description}" for p in paths[node]],
                    "children": [
                        self.of(child, ancestors)
                        for child in children
                        # One factory can make both a pipeline and its child.
                        if child not in ancestors and len(child.kinds) <= self._room
                    ],
                }
            )
        return {"nodes": nodes, "edges": pipeline.edges}


def _failures(failures: Sequence[dict[str, Any]], failed: int) -> Iterator[Element]:
    if failed:
        yield _tag("h2", "Failed tests", _tag("span", str(failed), class_="badge none"))
    if failed > len(failures):
        yield _tag("p", f"The first {len(failures)} are shown.", class_="quiet")
    for failure in sorted(failures, key=lambda failure: failure["test"]):
        phase = "" if failure["when"] == "call" else f" (in {failure['when']})"
        headline, _, rest = failure["message"].partition("\n")
        message = _tag("details", _tag("summary", headline), _tag("pre", rest.strip("\n")))
        if not failure["timelines"] and not failure["findings"]:
            message.set("open", "")
        yield _tag(
            "section",
            _tag("h3", failure["test"] + phase),
            message if rest else _tag("p", headline),
            *map(_finding, failure["findings"]),
            *(part for run in failure["timelines"] for part in _timeline(run, failure["runs"])),
        )


def _sweeps(sweeps: Mapping[str, list[str]]) -> Iterator[Element]:
    rows = [_cells(test, lines[0], "; ".join(lines[1:])) for test, lines in sorted(sweeps.items())]
    if rows:
        yield _tag("h2", "Sweeps")
        yield _tag("section", *_table(("Test", "Result", "Notes"), rows))


def _finding(finding: dict[str, Any]) -> Element:
    rows = []
    for actor, action, outcome, is_fault in finding["steps"]:
        row = _cells(actor, action, outcome)
        row.set("class", "faulted" if is_fault else "" if outcome else "quiet")
        rows.append(row)
    has_no_trials = finding["kind"] == "blind" or not finding["runs"]
    trials = "" if has_no_trials else f", in {counted(finding['runs'], 'trial')}"
    kind = _tag("span", finding["kind"] + trials, class_="badge none")
    return _tag(
        "div",
        _tag("h4", kind, _tag("span", finding["summary"])),
        *_table(("Made by", "Call", "Outcome"), rows, "steps"),
        _tag("pre", finding["message"]),
        _tag("p", _tag("b", "Usual cure: "), _tag("span", finding["cure"])),
        _tag("p", "To run only this trial, paste this above the test:", class_="quiet"),
        _tag("pre", finding["faults"], class_="marker"),
        class_="finding",
    )


def _timeline(run: dict[str, Any], runs: int) -> Iterator[Element]:
    ending = "succeeded" if run["error"] is None else f"failed with {run['error']}"
    yield _tag(
        "h4", f"Run {run['number']} of {runs}: {run['pipeline']}, seed {run['seed']}, {ending}"
    )
    length = run["duration"]
    rows, last_item = [], None
    for row in run["rows"]:
        item = _tag("span", "as above", class_="quiet") if row["item"] == last_item else row["item"]
        last_item = row["item"] or last_item
        time = f"{row['start']:.2f} s"
        rows.append(_cells(time, _track(row, length), row["node"], row["text"], item))
    yield from _table(("Time", f"0 to {length:.2f} s", "Node", "Event", "Item"), rows, "timeline")
    title = counted(run["dead_letter_count"], "dead letter")
    if run["dead_letter_count"] > len(run["dead_letters"]):
        title += f" (the first {len(run['dead_letters'])})"
    yield from _table(
        (title, "Item", "Error"), [_cells(*dead_letter) for dead_letter in run["dead_letters"]]
    )


def _track(row: dict[str, Any], length: float) -> Element:
    """Return a mark at the event's time, as wide as the backoff, delay or breaker state that it began."""
    start, end = (100 * min(row[edge] / length, 1) if length else 0 for edge in ("start", "end"))
    style = f"left:{start:.2f}%;width:{end - start:.2f}%"
    return _tag("div", _tag("span", class_=row["kind"], style=style), class_="track")


def _badge(share: Share) -> Element:
    text = f"{share.percent} · {share.taken} of {counted(share.total, 'path')}"
    return _tag("span", text, class_=f"badge {_level(share)}")


def _level(share: Share) -> str:
    if not share.total:
        return "pathless"
    return "all" if share.taken == share.total else "some" if share.taken else "none"


def _table(headings: Sequence[str], rows: list[Element], class_: str = "") -> Iterator[Element]:
    if rows:
        heading = _tag("tr", *(_tag("th", text) for text in headings))
        yield _tag("table", heading, *rows, class_=class_)


def _cells(*contents: str | Element) -> Element:
    return _tag("tr", *(_tag("td", content) for content in contents))


def _tag(tag: str, /, *contents: str | Element, **attributes: str) -> Element:
    """Make an element, with its text before its children.

    In an attribute's name, a final `_` is dropped, and any other becomes `-`.
    """
    names = {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    element = Element(tag, names)
    element.text = "".join(content for content in contents if isinstance(content, str))
    element.extend([content for content in contents if not isinstance(content, str)])
    return element


def _assets(*names: str) -> str:
    folder = files("pytest_npipeline._reporting")
    return "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)
