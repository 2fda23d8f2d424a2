"""This engine plugin puts inputs and mocks into a pipeline before its nodes are built."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from types import CodeType
from typing import Any
from unittest.mock import NonCallableMock

from npipeline import (
    CompositeContextConfiguration,
    CompositeContextKeys,
    ConfigurationError,
    DeadLetter,
    InMemoryDeadLetterSink,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    PipelineGraph,
    SinkNode,
    SourceNode,
    TransformNode,
    UnknownNodeError,
)
from npipeline.extend import (
    Edge,
    NodeKind,
    NodeSpec,
    Participant,
    PipelineDraft,
    hookimpl,
    is_node_class,
    signature_of,
)
from npipeline.extend.dead_letters import check_storable
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.setup import (
    COLLECTOR_ID,
    FEEDER_ID,
    WRAPPER_ID,
    Setup,
    is_harness_node,
)

_WITHOUT_CODE = (NodeKind.ROUTE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)


class Mocks:
    """Rewrites a pipeline's draft with the harness's inputs and mocks.

    `transactional_sinks` collects the sinks, real or mocked, that keep only what a run has
    committed.
    """

    def __init__(self, setup: Setup, context: PipelineContext) -> None:
        self.mocked: set[str] = set()
        self.transactional_sinks: set[str] = set()
        self._setup = setup
        self._context = context
        self._inputs = dict(setup.inputs)
        self._resources: set[str] = set()
        self._composites: set[str] = set()

    @hookimpl
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        setup, is_root = self._setup, not draft.composite_id
        if is_root and _ids_of(draft, NodeKind.COMPOSITE_INPUT):
            self._wrap_in_parent(draft)
            return
        if is_root:
            self._choose_source(draft)
        real_sink = draft.dead_letter_sink
        is_replaced = isinstance(real_sink, _MockDeadLetterSink) or (
            real_sink is None and not is_root
        )
        if setup.mock_sinks and not is_replaced:
            draft.dead_letter_sink = _MockDeadLetterSink(real_sink)
        self._resources.update(draft.resources)
        for name in draft.resources.keys() & setup.mock_resources.keys():
            draft.resources[name] = nullcontext(setup.mock_resources[name])
        for node in list(draft.nodes.values()):
            if changes := self._replacement(draft, node):
                self.mocked.add(node.id)
                if node.kind is NodeKind.COMPOSITE and "kind" in changes:
                    self._composites.add(node.id)
            if node.executor is not None and (changes or not setup.real_executors):
                changes |= {"executor": None, "concurrency": None}
            if changes:
                draft.replace_node(node.id, **changes)

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        setup = self._setup
        for node in graph.walk():
            if node.code is not None and _publishes_at_the_end(node.code.instance):
                self.transactional_sinks.add(node.id)
        if setup.replay is not None:  # A replay leaves nodes out, so a mock's node may be absent.
            return
        known = [node.id for node in graph.walk() if not is_harness_node(node.id)]
        for node_id in (*self._inputs, *setup.mock_composites, *setup.mock_nodes):
            if node_id is not None and node_id not in known:
                raise self.unknown_node(node_id, known)
        for name in sorted(setup.mock_resources.keys() - self._resources):
            listing = ", ".join(map(repr, sorted(self._resources))) or "none"
            raise ConfigurationError(
                f"with_mock_resource({name!r}): no add_resource() has that name. The pipeline's "
                f"resources are: {listing}."
            )

    def unknown_node(self, node_id: str, known: list[str]) -> UnknownNodeError:
        error = UnknownNodeError.for_id(node_id, known)
        for mocked in self.mocked:
            if node_id.startswith(f"{mocked}::"):
                error.args = (f"{error} {mocked!r} is mocked, so its real nodes are not built.",)
        return error

    def refuse_undeclared_definition(self, decisions: Iterable[TimelineEvent]) -> None:
        """Raise `ConfigurationError` if the mock of a composite used its item as a builder."""
        for event in decisions:
            name = event.error.name or "" if isinstance(event.error, AttributeError) else ""
            if (
                event.node_id in self._composites
                and hasattr(PipelineBuilder, name)
                and name[0] != "_"
            ):
                raise ConfigurationError(
                    f"The mock of {event.node_id!r} was called with an item, and used it as a builder "
                    f"({name}). If it defines a sub-pipeline, annotate its first parameter: "
                    "def mock(builder: PipelineBuilder, context). Or pass a PipelineDefinition."
                ) from event.error

    def _replacement(self, draft: PipelineDraft, node: NodeSpec) -> dict[str, Any]:
        setup, context = self._setup, self._context
        if node.id in self._inputs:
            _require_kind(node, NodeKind.SOURCE, "with_input")
            return _mock_node(draft, node, context.copy(self._inputs[node.id]))
        if node.id in setup.mock_composites:
            _require_kind(node, NodeKind.COMPOSITE, "with_mock_composite")
            return _mock_node(draft, node, setup.mock_composites[node.id])
        if node.id in setup.mock_nodes:
            return _mock_node(draft, node, setup.mock_nodes[node.id])
        if not setup.mock_sinks or node.kind is not NodeKind.SINK:
            return {}
        defers = setup.checkpointing is not None and _trait(node.target, "defers_writes")
        if defers or _publishes_at_the_end(node.target):
            self.transactional_sinks.add(node.id)
        takes_stream = hasattr(_class_of(node.target), "consume")
        target = _StreamDrain() if takes_stream else _discard
        return {**_kept_traits(node), "target": target, "blocking": False}

    def _choose_source(self, draft: PipelineDraft) -> None:
        if CompositeContextKeys.INPUT_ITEM in self._setup.parameters:
            raise ConfigurationError(
                f"INPUT_ITEM feeds a sub-pipeline, and {draft.name} has no add_composite_input(). "
                "To replace a source, use with_input([item])."
            )
        if None in self._inputs and (sources := _ids_of(draft, NodeKind.SOURCE)):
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
        draft.dead_letter_sink = _MockDeadLetterSink(None)
        # The parent supplies the resources that the sub-pipeline expects.
        supplied = self._setup.mock_resources.items()
        draft.resources = {name: nullcontext(resource) for name, resource in supplied}
        self._resources.update(draft.resources)


class _MockDeadLetterSink(InMemoryDeadLetterSink):
    """Keeps dead letters in memory, and refuses any that the real sink could not store."""

    def __init__(self, real: Any) -> None:
        super().__init__(real.capacity if isinstance(real, InMemoryDeadLetterSink) else sys.maxsize)
        self._real = real

    def handle(self, dead_letter: DeadLetter, context: PipelineContext) -> None:
        check_storable(self._real, dead_letter)
        super().handle(dead_letter, context)


def _mock_node(draft: PipelineDraft, node: NodeSpec, replacement: Any) -> dict[str, Any]:
    """Return the changes that make `replacement` this node's code. The node keeps its options."""
    if node.kind in _WITHOUT_CODE:
        raise ConfigurationError(
            f"{node.id!r} is a {node.kind}, which has no code to mock. Mock a node beside it."
        )
    if node.kind is NodeKind.SOURCE:
        return _mock_source(node, replacement)
    if node.operator is not None or node.kind is NodeKind.STREAM_TRANSFORM:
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
    if (
        needs_adapting
        and callable(replacement)
        and not is_node_class(replacement)
        and not node.blocking
    ):
        replacement = _as_async(replacement)
    return {**_kept_traits(node), "target": replacement, "kind": kind}


def _mock_source(node: NodeSpec, replacement: Any) -> dict[str, Any]:
    real = node.target
    on_restart = node.on_restart or (real.on_restart if _is_a(real, SourceNode) else None)
    changes = {"target": replacement, "on_restart": on_restart}
    if isinstance(replacement, Sequence):  # Reading a sequence never waits.
        changes |= {"on_restart": "replay", "timeout": None, "blocking": False}
    # The real source was not opened, and its broker never gave these items.
    if getattr(node.on_settled, "__self__", None) is real:
        changes["on_settled"] = None
    return changes


def _kept_traits(node: NodeSpec) -> dict[str, Any]:
    """Return the `idempotent` option that the node's class declares, so that its mock keeps it."""
    trait = _trait(node.target, "idempotent")
    if trait is None or "idempotent" in node.given_options:
        return {}
    return {"idempotent": trait, "given_options": node.given_options | {"idempotent"}}


def _trait(target: object, name: str) -> bool | None:
    is_node = issubclass(_class_of(target), Participant | SinkNode | TransformNode)
    value = getattr(target, name, None) if is_node else None
    return value if isinstance(value, bool) else None


def _as_async(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a mock in a plain async function.

    The wrapper works with `timeout=` and is never sent to a thread. It also hides that a
    `MagicMock` is a context manager, which the engine would enter.
    """

    async def mock(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result

    with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        mock.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return mock


def _class_of(target: object) -> type:
    return target if isinstance(target, type) else type(target)


def _is_a(target: object, base: type) -> bool:
    return issubclass(_class_of(target), base)


def _publishes_at_the_end(target: object) -> bool:
    """Return whether this is a built-in file sink, by the same test that a replay uses."""
    return hasattr(_class_of(target), "file_to_replace") or bool(_trait(target, "replaces"))


def _ids_of(draft: PipelineDraft, kind: NodeKind) -> list[str]:
    return [node.id for node in draft.nodes.values() if node.kind is kind]


def _require_kind(node: NodeSpec, kind: NodeKind, method: str) -> None:
    if node.kind is not kind:
        raise ConfigurationError(
            f"{method}() takes a {kind}, and {node.id!r} is a {node.kind_name}. Use with_mock_node()."
        )


async def _discard(item: object) -> None:
    """Do nothing, because the recording already holds each item that reaches a sink."""


class _StreamDrain(SinkNode[Any]):
    stateless = True

    async def consume(self, items: AsyncIterator[Any], context: PipelineContext) -> None:
        async for _ in items:
            pass


def _is_definition(replacement: Any) -> bool:
    """Return whether it defines a sub-pipeline, and so must not be called with each item.

    A function does if its own body calls `add_composite_input`, as every sub-pipeline must, or if
    its first parameter is annotated `PipelineBuilder`.
    """
    if _is_a(replacement, PipelineDefinition):
        return True
    code = getattr(replacement, "__code__", None)
    if type(code) is CodeType and "add_composite_input" in code.co_names:
        return True
    signature = signature_of(replacement) if callable(replacement) else None
    first = list(signature.parameters.values())[:1] if signature else []
    return any("PipelineBuilder" in str(each.annotation) for each in first)
