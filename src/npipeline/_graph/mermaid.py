"""A graph as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npipeline._graph.specs import PipelineGraph

_SHAPES = {"source": "([{}])", "sink": "[({})]", "route": "{{{}}}", "join": "[[{}]]"}
_SYNTAX = re.compile(
    r"""[^\w .,()/-]
    | (?<![^\W_])_ | _(?![^\W_])  # labels are Markdown: emphasis,
    | ^[-\ ] | (?<=\d)[.)](?=\ )  # and lists
    | (?<=direction)\             # a statement, even inside quotes
    """,
    re.VERBOSE,
)


def to_mermaid(graph: PipelineGraph) -> str:
    # Users' names appear only inside labels, so that none can be read as syntax.
    keys = {node.id: f"n{number}" for number, node in enumerate(graph.walk())}
    return "\n".join(["flowchart LR", *_lines(graph, keys, "    ")]) + "\n"


def _lines(graph: PipelineGraph, keys: dict[str, str], indent: str) -> Iterator[str]:
    for node in graph.nodes:
        label = _quote(node.id)
        if node.child is None:
            yield f"{indent}{keys[node.id]}{_SHAPES.get(node.kind, '[{}]').format(label)}"
        else:
            yield f"{indent}subgraph {keys[node.id]}[{label}]"
            yield from _lines(node.child, keys, indent + "    ")
            yield f"{indent}end"
    for edge in graph.edges:
        text: str | None = "otherwise" if edge.otherwise else edge.side
        if edge.predicate is not None:
            text = getattr(edge.predicate, "__name__", "when").replace("<lambda>", "when")
        arrow = f"-->|{_quote(text)}|" if text else "-->"
        yield f"{indent}{keys[edge.source]} {arrow} {keys[edge.target]}"


def _quote(text: str) -> str:
    escaped = _SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)
    return '"' + escaped.replace("#58;#58;", "::") + '"'
