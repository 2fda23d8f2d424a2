"""Turns a definition into a graph: runs it, lets plugins rewrite it, and builds each of its nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from npipeline._context.context import (
    INHERITING_PARAMETERS,
    ChildContext,
    PipelineContext,
    missing_parameter_hint,
)
from npipeline._context.members import Observer
from npipeline._errors import (
    ConfigurationError,
    NotResumableError,
    NPipelineError,
    PipelineValidationError,
    describe_error,
)
from npipeline._graph.classification import USER_CODE_KINDS, class_to_instantiate, with_code
from npipeline._graph.code import define_function, definition_name
from npipeline._graph.once import once_problems
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineDraft, PipelineGraph
from npipeline._graph.validation import checkpoint_problems, find_problems, replacing_problems

if TYPE_CHECKING:
    from npipeline._graph.builder import PipelineBuilder

Resolver: TypeAlias = Callable[[type[Any]], Any]

MAX_NESTING = 64


class Expansion:
    """Builds one graph, and collects the problems of the pipeline and its sub-pipelines in one error."""

    def __init__(
        self,
        new_builder: type[PipelineBuilder],
        resolver: Resolver | None = None,
        fallback_to_parameterless: bool = False,
        plugins: Observer | None = None,
    ) -> None:
        self._new_builder = new_builder
        self._resolver = resolver
        self._fallback = fallback_to_parameterless
        self._plugins = plugins or Observer()
        self._problems: list[str] = []
        self._cause: Exception | None = None
        self._root_name = ""
        self._refusal = PipelineValidationError

    def build(self, definition: Any, context: PipelineContext) -> PipelineGraph:
        self._root_name = _name_of(definition)
        graph = self._graph(definition, "", context, (), per_item=False)
        if graph is not None and not self._problems:
            self._problems += [*replacing_problems(graph), *once_problems(graph)]
        if graph is None or self._problems:
            raise self._refusal(self._root_name, self._problems) from self._cause
        return graph

    def _graph(
        self,
        definition: Any,
        composite_id: str,
        context: PipelineContext,
        ancestors: tuple[object, ...],
        per_item: bool,
    ) -> PipelineGraph | None:
        draft = self._define(definition, composite_id, context)
        if draft is None:
            return None
        services = context._services
        inherited_sink = services.dead_letter_sink if composite_id else None
        if draft.dead_letter_sink is None:
            draft.dead_letter_sink = services.dead_letter_sink
        if draft.policy is None:
            draft.policy = services.resilience_policy
        self._plugins.call("npipeline_rewrite", draft=draft)
        services.dead_letter_sink = draft.dead_letter_sink
        services.resilience_policy = draft.policy
        self._problems += draft.problems

        inputs = [node for node in draft.nodes.values() if node.kind is NodeKind.COMPOSITE_INPUT]
        per_item = per_item or any(not node.whole_stream for node in inputs)
        ancestors = (*ancestors, draft.definition)
        nodes = []
        for node in draft.nodes.values():
            policy = draft.policy if node.policy is None else node.policy
            node = replace(node, effective_policy=policy)
            if node.kind is NodeKind.COMPOSITE:
                node = self._with_child(node, context, ancestors, per_item)
            elif node.kind in USER_CODE_KINDS:
                node = self._with_code(node)
            nodes.append(node)
        graph = PipelineGraph(
            name=draft.name,
            nodes=tuple(nodes),
            edges=tuple(draft.edges),
            definition=draft.definition,
            _services=services,
            resources=dict(draft.resources),
            error_budget=draft.error_budget,
        )
        self._problems += find_problems(graph, composite_id, per_item)
        if services.checkpoint is not None and not per_item:
            for problem in checkpoint_problems(graph, inherited_sink):
                self._problems.append(problem)
                self._refusal = NotResumableError
        return graph

    def _define(
        self, definition: Any, composite_id: str, context: PipelineContext
    ) -> PipelineDraft | None:
        if isinstance(definition, PipelineDraft):
            return replace(
                definition,
                composite_id=composite_id,
                nodes=dict(definition.nodes),
                edges=list(definition.edges),
                resources=dict(definition.resources),
            )
        name = _name_of(definition)
        place = f"Composite {composite_id!r} ({name})" if composite_id else f"Pipeline {name!r}"
        builder = self._new_builder(name, composite_id=composite_id)
        try:
            instance = self._instantiate(definition) if isinstance(definition, type) else definition
            define_function(instance)(builder, context)
        except Exception as error:
            self._note(place, error, _missing_key_hint(error, context))
            return None
        draft = builder._draft()
        draft.definition = definition
        return draft

    def _with_child(
        self,
        node: NodeSpec,
        context: PipelineContext,
        ancestors: tuple[object, ...],
        per_item: bool,
    ) -> NodeSpec:
        name = _name_of(node.target)
        if any(node.target is ancestor for ancestor in ancestors):
            self._problems.append(
                f"Node {node.id!r}: the composite {name} contains itself. Remove the recursion."
            )
            return node
        if len(ancestors) > MAX_NESTING:
            # This raises at once, since a definition that copies itself could branch without end.
            problem = (
                f"Composites are nested over {MAX_NESTING} deep, down to {name}. "
                "If it contains itself, remove the recursion; otherwise flatten it."
            )
            raise PipelineValidationError(self._root_name, [problem])
        services = context._services.for_child(node.id, name, node.context_configuration)
        child = self._graph(
            node.target, node.id, ChildContext(context, services), ancestors, per_item
        )
        whole_stream = child is not None and any(
            inner.kind is NodeKind.COMPOSITE_INPUT and inner.whole_stream for inner in child.nodes
        )
        return replace(node, child=child, whole_stream=whole_stream)

    def _with_code(self, node: NodeSpec) -> NodeSpec:
        try:
            cls = class_to_instantiate(node.target)
            return with_code(node, node.target if cls is None else self._instantiate(cls))
        except Exception as error:
            self._note(f"Node {node.id!r}", error)
            return node

    def _instantiate(self, cls: type[Any]) -> Any:
        if self._resolver is not None:
            try:
                instance = self._resolver(cls)
                if instance is None:  # A resolver such as `dict.get` returns None.
                    raise LookupError(cls)
                return instance
            except LookupError as error:
                if not self._fallback:
                    raise ConfigurationError(
                        f"the resolver does not know {cls.__name__}. Register it, pass an "
                        "instance, or set fallback_to_parameterless=True."
                    ) from error
        try:
            return cls()
        except TypeError as error:
            raise ConfigurationError(
                f"{cls.__name__} cannot be built without arguments ({error}). Pass an instance, "
                "or give the runner a resolver= (in a test, use with_service())."
            ) from error

    def _note(self, place: str, error: Exception, hint: str = "") -> None:
        if isinstance(error, NPipelineError):
            self._problems.append(f"{place}: {error}")
        else:
            self._problems.append(f"{place}: building it raised {describe_error(error)}.{hint}")
        if self._cause is None and (type(error) is not ConfigurationError or error.__cause__):
            self._cause = error


def _name_of(definition: object) -> str:
    return definition.name if isinstance(definition, PipelineDraft) else definition_name(definition)


def _missing_key_hint(error: Exception, context: PipelineContext) -> str:
    if not isinstance(error, KeyError):
        return ""
    if hint := missing_parameter_hint(error, context):
        return hint
    inherits = "parameters" in context._services.inherited_mappings
    if isinstance(context, ChildContext) and not inherits:
        return f" If that is a parameter, give it a value. {INHERITING_PARAMETERS}"
    return " If that is a parameter, give it a value."
