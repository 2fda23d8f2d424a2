"""Describes a pipeline as data: nodes, edges, the draft that plugins may change, and the built graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from npipeline._context.context import Services
from npipeline._context.members import CompositeContextConfiguration
from npipeline._errors import UnknownNodeError
from npipeline._graph.code import NodeCode
from npipeline._graph.settings import ErrorBudget, OnRestart
from npipeline._naming import Location, caller_location
from npipeline._operators.base import OperatorSettings
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.decisions import DeadLetterSink, ResiliencePolicy
from npipeline._resilience.rate_limit import RateLimit

DEFAULT_MAX_MATERIALIZED_ITEMS = 10_000
DEFAULT_MAX_STATE_ITEMS = 1_000_000
DEFAULT_ONCE_FOR = 7 * 24 * 3600.0


class NodeKind(StrEnum):
    """Which of the builder's `add_` methods made a node."""

    SOURCE = "source"
    TRANSFORM = "transform"
    FILTER = "filter"
    FLAT_MAP = "flat_map"
    STREAM_TRANSFORM = "stream_transform"
    SINK = "sink"
    COMPOSITE = "composite"
    COMPOSITE_INPUT = "composite_input"
    COMPOSITE_OUTPUT = "composite_output"
    BATCH = "batch"
    UNBATCH = "unbatch"
    ROUTE = "route"
    JOIN = "join"
    AGGREGATE = "aggregate"
    OPERATOR = "operator"
    """This stands for any other operator. `NodeSpec.kind_name` says which."""


STARTS = frozenset({NodeKind.SOURCE, NodeKind.COMPOSITE_INPUT})
ENDS = frozenset({NodeKind.SINK, NodeKind.COMPOSITE_OUTPUT})


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NodeSpec:
    """The description of one node, as plugins see it. To change it, use `PipelineDraft.replace_node`.

    `target` is what the user passed, or the settings of an operator. Most other fields are the
    builder's options. Building the graph sets `effective_policy` (the node's own or the default),
    `code`, a composite's `child`, and the options for which the node's class has defaults.
    """

    id: str
    kind: NodeKind
    target: Any = None
    location: Location = field(default_factory=caller_location)
    policy: ResiliencePolicy | None = None
    circuit_breaker: CircuitBreakerOptions | None = None
    timeout: float | None = None
    concurrency: int | None = None
    ordered: bool = True
    rate_limit: RateLimit | None = None
    executor: Executor | None = None
    idempotent: bool = True
    blocking: bool = False
    stateless: bool = False
    order_by: Callable[..., object] | None = None
    once: Callable[..., object] | None = None
    once_for: float = DEFAULT_ONCE_FOR
    max_in_flight: int | None = None
    internal: bool = False
    """Whether a package added it as a helper, so that no user wrote it or knows its name."""
    named_by_order: bool = False
    """Whether its automatic name has a suffix, which changes when a node is added before it."""
    given_options: frozenset[str] = frozenset()
    """The names of the options that the user passed. They override the defaults of the node's class."""
    on_restart: OnRestart | None = None
    on_settled: Callable[..., object] | None = None
    max_materialized_items: int = DEFAULT_MAX_MATERIALIZED_ITEMS
    max_state_items: int = DEFAULT_MAX_STATE_ITEMS
    context_configuration: CompositeContextConfiguration = CompositeContextConfiguration.DEFAULT
    whole_stream: bool = False
    """Whether a composite input reads the whole stream. Building copies this to its composite."""

    # Building the graph sets the fields below.
    effective_policy: ResiliencePolicy | None = None
    code: NodeCode | None = None
    child: PipelineGraph | None = None
    idempotence_is_assumed: bool = False
    """Whether `idempotent` is true only by default: neither its options nor its class say so."""

    def __repr__(self) -> str:
        return f"NodeSpec(id={self.id!r}, kind={self.kind!r})"

    @property
    def operator(self) -> OperatorSettings | None:
        """The settings and traits of an operator, such as a batch. None for any other node."""
        return self.target if issubclass(type(self.target), OperatorSettings) else None

    @property
    def kind_name(self) -> str:
        """The word for this kind of node, such as "sink" or "batch", as users and stores see it."""
        return str(self.kind) if self.operator is None else self.operator.name

    @property
    def may_have_effects(self) -> bool:
        """Whether a call may do something, such as charge a card, that must be done only once."""
        return not self.idempotent or self.idempotence_is_assumed

    @property
    def is_item_node(self) -> bool:
        """Whether it is called once per item, so that it can retry, skip and dead-letter."""
        if self.kind in (NodeKind.SINK, NodeKind.COMPOSITE):
            return not self.is_stream_node
        return self.kind in (NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.FLAT_MAP)

    @property
    def is_stream_node(self) -> bool:
        """Whether it reads its whole input in one call, and so is finished once it has raised."""
        if self.kind not in (NodeKind.SINK, NodeKind.COMPOSITE):
            return self.kind is NodeKind.STREAM_TRANSFORM
        return self.whole_stream or (self.code is not None and self.code.takes_stream)

    @property
    def admits_each_call(self) -> bool:
        """Whether a circuit breaker or a rate limit decides when it may be called."""
        return (
            self.circuit_breaker is not None or self.rate_limit is not None or self.paces_requests
        )

    @property
    def paces_requests(self) -> bool:
        """Whether its rate limit applies to each request that its code makes, and not to each call."""
        cls = type(self.code and self.code.instance)
        return self.executor is None and getattr(cls, "paces_requests", False) is True

    @property
    def resume_kind(self) -> Literal["position", "snapshot", "replay", "acknowledge"] | None:
        """The way in which a source goes on after a checkpoint, or None if it cannot."""
        code = self.code
        if self.kind is not NodeKind.SOURCE or code is None:
            return None
        if code.takes_position:
            return "position"
        if code.keeps_state or (code.participant is not None and code.participant.resumes):
            return "snapshot"
        if self.on_restart == "replay" and not code.one_shot:
            return "replay"
        return None if self.on_settled is None else "acknowledge"

    @property
    def has_lifecycle(self) -> bool:
        """Whether the node is a context manager."""
        return self.code is not None and self.code.resource is not None


@dataclass(frozen=True, slots=True)
class Edge:
    """A connection from the node `source` to the node `target`, by their full ids.

    `predicate` and `otherwise` are set on edges out of a route, and `side` on those into a join.
    """

    source: str
    target: str
    predicate: Callable[..., object] | None = field(default=None, repr=False)
    otherwise: bool = field(default=False, repr=False)
    side: Literal["left", "right"] | None = field(default=None, repr=False)


@dataclass(eq=False, kw_only=True)
class PipelineDraft:
    """A defined pipeline whose nodes are not built yet. Ids are full ids.

    A draft can be the `target` of a composite: it is then used as it is, ids included.
    """

    name: str
    definition: Any = None
    composite_id: str = ""
    """The id of the composite that holds this pipeline. It is empty for the root pipeline."""
    nodes: dict[str, NodeSpec] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    policy: ResiliencePolicy | None = None
    dead_letter_sink: DeadLetterSink | None = None
    resources: dict[str, Any] = field(default_factory=dict)
    """The context managers of `add_resource()`, by name."""
    error_budget: ErrorBudget | None = None
    problems: list[str] = field(default_factory=list)

    def replace_node(self, node_id: str, **changes: Any) -> None:
        """Change fields of a node's spec, and keep the rest. Raises `UnknownNodeError`."""
        if node_id not in self.nodes:
            raise UnknownNodeError.for_id(node_id, self.nodes)
        self.nodes[node_id] = replace(self.nodes[node_id], **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class PipelineGraph:
    """A valid pipeline. `nodes` are in the order in which they were added."""

    name: str
    nodes: tuple[NodeSpec, ...]
    edges: tuple[Edge, ...]
    definition: Any = field(repr=False)
    _services: Services = field(repr=False)
    resources: Mapping[str, Any] = field(default_factory=dict, repr=False)
    error_budget: ErrorBudget | None = field(default=None, repr=False)

    @property
    def child_graphs(self) -> Mapping[str, PipelineGraph]:
        """The sub-pipeline of each composite, by the composite's id."""
        return {node.id: node.child for node in self.nodes if node.child is not None}

    def walk(self) -> Iterator[NodeSpec]:
        """Yield every node at every depth, with each composite before the nodes inside it."""
        for node in self.nodes:
            yield node
            if node.child is not None:
                yield from node.child.walk()

    def to_mermaid(self) -> str:
        """Return a Mermaid flowchart, with each composite as a subgraph."""
        # Users' names appear only inside labels, so that none can be read as syntax.
        keys = {node.id: f"n{number}" for number, node in enumerate(self.walk())}
        return "\n".join(["flowchart LR", *_mermaid_lines(self, keys, "    ")]) + "\n"


_MERMAID_SHAPES = {"source": "([{}])", "sink": "[({})]", "route": "{{{}}}"}
_MERMAID_SYNTAX = re.compile(
    r"""[^\w .,()/-]
    | (?<![^\W_])_ | _(?![^\W_])  # A label is Markdown, where this is emphasis.
    | ^[-\ ] | (?<=\d)[.)](?=\ )  # This would start a list.
    | (?<=direction)\             # This is a statement, even inside quotes.
    """,
    re.VERBOSE,
)


def _mermaid_lines(graph: PipelineGraph, keys: dict[str, str], indent: str) -> Iterator[str]:
    for node in graph.nodes:
        label = _quote(node.id)
        if node.child is None:
            has_sides = node.operator is not None and node.operator.has_sides
            shape = "[[{}]]" if has_sides else _MERMAID_SHAPES.get(node.kind, "[{}]")
            yield f"{indent}{keys[node.id]}{shape.format(label)}"
        else:
            yield f"{indent}subgraph {keys[node.id]}[{label}]"
            yield from _mermaid_lines(node.child, keys, indent + "    ")
            yield f"{indent}end"
    for edge in graph.edges:
        text: str | None = "otherwise" if edge.otherwise else edge.side
        if edge.predicate is not None:
            text = getattr(edge.predicate, "__name__", "when").replace("<lambda>", "when")
        arrow = f"-->|{_quote(text)}|" if text else "-->"
        yield f"{indent}{keys[edge.source]} {arrow} {keys[edge.target]}"


def _quote(text: str) -> str:
    escaped = _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)
    return '"' + escaped.replace("#58;#58;", "::") + '"'
