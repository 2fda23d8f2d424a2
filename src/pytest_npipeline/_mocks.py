"""The engine plugin that puts inputs and mocks into a pipeline before its nodes are built."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import NonCallableMock

from npipeline import (
    CompositeContextConfiguration,
    CompositeContextKeys,
    ConfigurationError,
    Edge,
    InMemoryDeadLetterSink,
    NodeKind,
    NodeSpec,
    PipelineContext,
    PipelineDefinition,
    PipelineDraft,
    PipelineGraph,
    SinkNode,
    SourceNode,
    UnknownNodeError,
    hookimpl,
)
from pytest_npipeline._per_run import PerRunPlugin
from pytest_npipeline._setup import Setup

# The parent that the harness puts around a sub-pipeline. The child keeps its own, short ids.
FEEDER_ID, WRAPPER_ID, COLLECTOR_ID = WRAPPER_IDS = ("<input>", "<sub-pipeline>", "<output>")

_STREAM_OPERATORS = (NodeKind.BATCH, NodeKind.JOIN, NodeKind.AGGREGATE)
_WITHOUT_CODE = (NodeKind.ROUTE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)


class Mocks(PerRunPlugin):
    def __init__(self, setup: Setup, context: PipelineContext, fault_ids: Sequence[str]) -> None:
        self.mocked: set[str] = set()
        self._setup = setup
        self._context = context
        self._inputs = dict(setup.inputs)
        self._fault_ids = fault_ids

    @hookimpl
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        setup, is_root = self._setup, not draft.composite_id
        if is_root and _ids_of(draft, NodeKind.COMPOSITE_INPUT):
            self._wrap_in_parent(draft)
            return
        if is_root:
            self._choose_source(draft)
        if setup.mock_sinks and (is_root or draft.dead_letter_sink is not None):
            draft.dead_letter_sink = InMemoryDeadLetterSink(sys.maxsize)
        for node in list(draft.nodes.values()):
            if node.id in self._inputs:
                _require_kind(node, NodeKind.SOURCE, "with_input")
                changes = _mock_node(draft, node, self._context.copy(self._inputs[node.id]))
            elif node.id in setup.mock_composites:
                _require_kind(node, NodeKind.COMPOSITE, "with_mock_composite")
                changes = _mock_node(draft, node, setup.mock_composites[node.id])
            elif node.id in setup.mock_nodes:
                changes = _mock_node(draft, node, setup.mock_nodes[node.id])
            elif setup.mock_sinks and node.kind is NodeKind.SINK:
                changes = {"target": _StreamDrain() if _is_stream_sink(node.target) else _discard}
            else:
                changes = {}
            if changes:
                self.mocked.add(node.id)
            if node.executor is not None and (changes or not setup.real_executors):
                changes |= {"executor": None, "concurrency": None}
            if changes:
                draft.replace_node(node.id, **changes)

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        known = [node.id for node in graph.walk() if node.id not in WRAPPER_IDS]
        setup = self._setup
        for node_id in (*self._inputs, *setup.mock_composites, *setup.mock_nodes, *self._fault_ids):
            if node_id is None or node_id in known:
                continue
            error = UnknownNodeError.for_id(node_id, known)
            for mocked in self.mocked:
                if node_id.startswith(f"{mocked}::"):
                    error.args = (
                        f"{error} {mocked!r} is mocked, so its real nodes are not built.",
                    )
            raise error

    def _choose_source(self, draft: PipelineDraft) -> None:
        if CompositeContextKeys.INPUT_ITEM in self._setup.parameters:
            raise ConfigurationError(
                f"INPUT_ITEM feeds a sub-pipeline, and {draft.name} has no add_composite_input(). "
                "To replace a source, use with_input([item])."
            )
        sources = _ids_of(draft, NodeKind.SOURCE)
        if None in self._inputs and sources:
            if len(sources) > 1:
                listing = ", ".join(map(repr, sources))
                raise ConfigurationError(
                    f"with_input() needs node=, as there are several sources: {listing}."
                )
            self._inputs[sources[0]] = self._inputs.pop(None)

    def _wrap_in_parent(self, draft: PipelineDraft) -> None:
        names: list[str | None] = [None, *_ids_of(draft, NodeKind.COMPOSITE_INPUT)]
        given = [self._inputs.pop(name) for name in names if name in self._inputs]
        if CompositeContextKeys.INPUT_ITEM in self._setup.parameters:
            given.append([self._setup.parameters[CompositeContextKeys.INPUT_ITEM]])
        if len(given) != 1:
            raise ConfigurationError(
                f"{draft.name} is a sub-pipeline, and was given {len(given)} inputs. Give it one: "
                "with_input(items), or with_parameter(CompositeContextKeys.INPUT_ITEM, item)."
            )
        child = dataclasses.replace(draft)
        parent = (
            NodeSpec(id=FEEDER_ID, kind=NodeKind.SOURCE, target=self._context.copy(given[0])),
            NodeSpec(
                id=WRAPPER_ID,
                kind=NodeKind.COMPOSITE,
                target=child,
                context_configuration=CompositeContextConfiguration.INHERIT_ALL,
            ),
            NodeSpec(id=COLLECTOR_ID, kind=NodeKind.SINK, target=_discard),
        )
        draft.nodes = {node.id: node for node in parent}
        draft.edges = [Edge(FEEDER_ID, WRAPPER_ID), Edge(WRAPPER_ID, COLLECTOR_ID)]
        draft.definition, draft.policy, draft.problems = None, None, []
        draft.dead_letter_sink = InMemoryDeadLetterSink(sys.maxsize)


def _mock_node(draft: PipelineDraft, node: NodeSpec, replacement: Any) -> dict[str, Any]:
    """The changes that make `replacement` this node's code. The node keeps its options."""
    if node.kind in _WITHOUT_CODE:
        raise ConfigurationError(
            f"{node.id!r} is a {node.kind}, which has no code to mock. Mock a node beside it."
        )
    if node.kind is NodeKind.SOURCE:
        on_restart = node.on_restart or (
            node.target.on_restart if _is_a(node.target, SourceNode) else None
        )
        return {
            "target": replacement,
            "on_restart": "replay" if isinstance(replacement, Sequence) else on_restart,
        }
    if node.kind in _STREAM_OPERATORS or node.kind is NodeKind.STREAM_TRANSFORM:
        draft.edges = [
            Edge(e.source, e.target) if e.target == node.id and e.side else e for e in draft.edges
        ]
        return {"target": replacement, "kind": NodeKind.STREAM_TRANSFORM}
    if node.kind is NodeKind.COMPOSITE and _is_definition(replacement):
        return {"target": replacement}
    kind = {NodeKind.COMPOSITE: NodeKind.TRANSFORM, NodeKind.UNBATCH: NodeKind.FLAT_MAP}.get(
        node.kind, node.kind
    )
    needs_adapting = isinstance(replacement, NonCallableMock) or node.timeout or node.concurrency
    if needs_adapting and callable(replacement) and not _is_node_class(replacement):
        replacement = _as_async(replacement)
    return {"target": replacement, "kind": kind}


def _as_async(function: Callable[..., Any]) -> Callable[..., Any]:
    """Fit for `timeout=`, never sent to a thread, and no context manager, as a `MagicMock` is."""

    async def mock(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result

    with suppress(TypeError, ValueError):  # some built-ins have no signature
        mock.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return mock


def _is_definition(replacement: Any) -> bool:
    """`(builder, context)` and `(item, context)` differ only in the first parameter's name or type."""
    if _is_a(replacement, PipelineDefinition):
        return True
    try:
        parameters = list(inspect.signature(replacement).parameters.values())
    except (TypeError, ValueError):
        return False
    return len(parameters) >= 2 and (
        parameters[0].name in ("builder", "b") or "PipelineBuilder" in str(parameters[0].annotation)
    )


def _class_of(target: object) -> type:
    return target if isinstance(target, type) else type(target)


def _is_a(target: object, base: type) -> bool:
    return issubclass(_class_of(target), base)


def _is_node_class(target: object) -> bool:
    """Unlike `str`, which is used as a function."""
    return isinstance(target, type) and bool(
        {"__call__", "transform", "consume"} & set(dir(target))
    )


def _is_stream_sink(target: object) -> bool:
    return hasattr(_class_of(target), "consume")


def _ids_of(draft: PipelineDraft, kind: NodeKind) -> list[str]:
    return [node.id for node in draft.nodes.values() if node.kind is kind]


def _require_kind(node: NodeSpec, kind: NodeKind, method: str) -> None:
    if node.kind is not kind:
        raise ConfigurationError(
            f"{method}() takes a {kind}, and {node.id!r} is a {node.kind}. Use with_mock_node()."
        )


async def _discard(item: object) -> None:
    """The recording already holds what reaches a sink."""


class _StreamDrain(SinkNode[Any]):
    async def consume(self, items: AsyncIterator[Any], context: PipelineContext) -> None:
        async for _ in items:
            pass
