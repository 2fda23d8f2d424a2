"""Recovery coverage as plain data, which can be sent between processes and merged in any order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

WHOLE_PIPELINE = ""
"""The node of a default policy's paths: they count once, at whichever node they are taken."""


class PathKey(NamedTuple):
    """`ordinal` tells apart the rules of one policy that were written on one line."""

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
    """Whether only faults around its node took it, though that node makes watched calls."""


class Share(NamedTuple):
    taken: int
    total: int

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Share:
        taken = [path.taken for path in paths]
        return cls(sum(taken), len(taken))

    @property
    def percent(self) -> str:
        """Rounded down, so that 100% means every path."""
        return f"{100 * self.taken // self.total}%" if self.total else "-"


@dataclass(eq=False)
class Pipeline:
    """All that the runs showed of one definition. Node ids are short, without their composite's."""

    name: str
    file: str
    line: int
    kinds: dict[str, str] = field(default_factory=dict)
    """By node; empty for a node that was always mocked."""
    edges: list[tuple[str, str, str]] = field(default_factory=list)
    children: dict[str, list[Pipeline]] = field(default_factory=lambda: defaultdict(list))
    paths: list[Path] = field(default_factory=list)

    def share(self) -> Share:
        """Over its own paths and those of its sub-pipelines, each sub-pipeline once."""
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
    """Tables of facts. Of two values for one key the greater stands: taken, known, labelled."""

    names: dict[tuple[str], tuple[str, str, int]] = field(default_factory=dict)
    """(pipeline) -> name, file, line"""
    kinds: dict[tuple[str, str], tuple[str]] = field(default_factory=dict)
    """(pipeline, node) -> kind"""
    edges: dict[tuple[str, str, str], tuple[str]] = field(default_factory=dict)
    """(pipeline, source, target) -> label"""
    children: dict[tuple[str, str, str], tuple[()]] = field(default_factory=dict)
    """(pipeline, composite, sub-pipeline)"""
    paths: dict[PathKey, tuple[bool, bool, str]] = field(default_factory=dict)
    """-> taken, taken other than by a fault around the node, description"""
    callers: dict[tuple[str, str], tuple[()]] = field(default_factory=dict)
    """(pipeline, node that makes watched calls)"""

    def to_json(self) -> dict[str, Any]:
        return {table.name: list(getattr(self, table.name).items()) for table in fields(self)}

    def merge_json(self, tables: dict[str, Any]) -> None:
        for name, rows in tables.items():
            for key, value in rows:
                learn(getattr(self, name), tuple(key), tuple(value))

    def pipelines(self) -> list[Pipeline]:
        """In the same order, whatever the order of the tests."""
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
