"""Holds recovery coverage as plain data, and prints it as a table.

A *path* is one way of handling a failure, such as a policy's rule. Coverage is the share of paths that
the tests have taken. The data can be sent between processes, and merged in any order.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any, NamedTuple

WHOLE_PIPELINE = ""
"""The paths of a default policy have this as their node. They count once, wherever they are taken."""


class PathKey(NamedTuple):
    """Identifies a path. `ordinal` tells apart the rules of one policy that were written on one line."""

    pipeline: str
    node: str
    file: str
    line: int
    ordinal: int
    kind: str


class Path(NamedTuple):
    node: str
    file: str
    line: int
    description: str
    taken: bool
    only_around: bool = False
    """Whether only faults around the node took this path, although the node makes watched calls."""


class Share(NamedTuple):
    taken: int
    total: int

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Share:
        taken = [path.taken for path in paths]
        return cls(sum(taken), len(taken))

    @property
    def percent(self) -> str:
        """The share as a percentage. It is rounded down, so that 100% means every path."""
        return f"{100 * self.taken // self.total}%" if self.total else "-"


@dataclass(eq=False)
class Pipeline:
    """What all the runs showed of one definition. Node ids do not include their composite's id."""

    name: str
    file: str
    line: int
    kinds: dict[str, str] = field(default_factory=dict)
    """The kind of each node. It is empty for a node that was always mocked."""
    edges: list[tuple[str, str, str]] = field(default_factory=list)
    children: dict[str, list[Pipeline]] = field(default_factory=lambda: defaultdict(list))
    paths: list[Path] = field(default_factory=list)

    def share(self) -> Share:
        """Return the share of paths taken here and in the sub-pipelines, each of which counts once."""
        family, pending = {self}, [self]
        while pending:
            found = {child for each in pending.pop().children.values() for child in each}
            pending += found - family
            family |= found
        return total_share(family)


def total_share(pipelines: Iterable[Pipeline]) -> Share:
    return Share.of(path for pipeline in pipelines for path in pipeline.paths)


@dataclass
class Coverage:
    """Tables of what the runs have shown.

    When two values for one key are merged, the greater is kept. So "taken" wins over "not taken",
    and a known kind or label wins over an empty one.
    """

    names: dict[tuple[str], tuple[str, str, int]] = field(default_factory=dict)
    """Maps a pipeline to its name, file and line."""
    kinds: dict[tuple[str, str], tuple[str]] = field(default_factory=dict)
    """Maps a pipeline and a node to the node's kind."""
    edges: dict[tuple[str, str, str], tuple[str]] = field(default_factory=dict)
    """Maps a pipeline, a source and a target to the edge's label."""
    children: dict[tuple[str, str, str], tuple[()]] = field(default_factory=dict)
    """Each key is a pipeline, one of its composites, and that composite's sub-pipeline."""
    paths: dict[PathKey, tuple[bool, bool, str]] = field(default_factory=dict)
    """Maps a path to whether it was taken, whether without a fault around the node, and its description."""
    callers: dict[tuple[str, str], tuple[()]] = field(default_factory=dict)
    """Each key is a pipeline, and one of its nodes that makes watched calls."""

    def to_json(self) -> dict[str, Any]:
        return {table.name: list(getattr(self, table.name).items()) for table in fields(self)}

    def merge_json(self, tables: dict[str, Any]) -> None:
        for name, rows in tables.items():
            for key, value in rows:
                learn(getattr(self, name), tuple(key), tuple(value))

    def pipelines(self) -> list[Pipeline]:
        """Return the pipelines, in an order that does not depend on the order of the tests."""
        found = {key: Pipeline(*value) for (key,), value in sorted(self.names.items())}
        for (key, node), (kind,) in sorted(self.kinds.items()):
            found[key].kinds[node] = kind
        for (key, source, target), (label,) in sorted(self.edges.items()):
            found[key].edges.append((source, target, label))
        for key, node, child in sorted(self.children):
            found[key].children[node].append(found[child])
        for (key, node, file, line, *_), (taken, within, description) in sorted(self.paths.items()):
            only_around = (
                taken and not within and (node == WHOLE_PIPELINE or (key, node) in self.callers)
            )
            found[key].paths.append(Path(node, file, line, description, taken, only_around))
        for pipeline in found.values():
            pipeline.paths.sort(key=lambda path: (path.file, path.line))
        return list(found.values())


def learn(table: dict[Any, Any], key: tuple[Any, ...], value: tuple[Any, ...]) -> None:
    table[key] = max(value, table.get(key, value))


NOTHING_RAN = "No test ran a pipeline through the harness, so there is no recovery coverage."
ONLY_AROUND = (
    "Taken only by faults around a node that makes calls, so a `try` may make it dead code"
)


def table(pipelines: Sequence[Pipeline], folder: str) -> Iterator[str]:
    """Yield each pipeline's share, and then the paths not taken. Files are shown relative to `folder`."""
    if not pipelines:
        yield NOTHING_RAN
        return
    shares = [(p.name, p.share(), place(p, folder)) for p in pipelines]
    shares.append(("TOTAL", total_share(pipelines), ""))
    width = max(len("Pipeline"), *(len(name) for name, _, _ in shares))
    yield f"{'Pipeline':{width}}  Paths  Taken  Cover  Defined at"
    for name, share, where in shares:
        row = f"{name:{width}}  {share.total:5}  {share.taken:5}  {share.percent:>5}  {where}"
        yield row.rstrip()
    for pipeline in pipelines:
        missed = [path for path in pipeline.paths if not path.taken]
        yield from _listing(f"Not taken in {pipeline.name}:", missed, folder)
        apart = [path for path in pipeline.paths if path.only_around]
        yield from _listing(f"{ONLY_AROUND}, in {pipeline.name}:", apart, folder)


def _listing(title: str, paths: Sequence[Path], folder: str) -> Iterator[str]:
    if paths:
        yield from ("", title)
    for path in paths:
        parts = (place(path, folder), subject(path), path.description)
        yield "  " + ": ".join(filter(None, parts))


def shortfall(pipelines: Sequence[Pipeline], least: float) -> str | None:
    """Return the reason why coverage is below `least` percent, or None if it is not."""
    share = total_share(pipelines)
    required = f"Recovery coverage of {least:g}% is required"
    if not share.total:
        return (
            f"{required}, but no pipeline path was seen. Select tests that use the harness, or "
            "pass --no-npipeline-cov."
        )
    if Fraction(100 * share.taken, share.total) < Fraction(str(least)):
        return (
            f"{required}, but the tests took {share.taken} of {share.total} paths "
            f"({share.percent}). Add tests for the paths not taken."
        )
    return None


def subject(path: Path) -> str:
    return "default policy" if path.node == WHOLE_PIPELINE else path.node


def place(defined: Path | Pipeline, folder: str) -> str:
    return f"{defined.file.removeprefix(folder + os.sep)}:{defined.line}" if defined.file else ""
