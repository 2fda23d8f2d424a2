"""Lists every stage and operator by name, both built-in ones and those that plugins add."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pluggy

from npipeline import PipelineDefinition, hookimpl
from npipeline._text import brief
from npipeline.documents._accumulators import ACCUMULATORS
from npipeline.documents._errors import DocumentDefinitionError, Refusal
from npipeline.documents._io import admit, admit_copy, admit_document, release
from npipeline.documents._limits import StateBudget
from npipeline.documents._operators import (
    arithmetic,
    containers,
    conversion,
    dates,
    logic,
    strings,
)
from npipeline.documents._operators.registration import arity, call
from npipeline.documents._plan import ItemStage, Plan, PluginStage
from npipeline.documents._query import QUERY_OPERATORS
from npipeline.documents._scope import CompileOperator, CompileScope, CompileStage
from npipeline.documents._stages import blocking, nested, streaming
from npipeline.documents._values import Document, Expression, Variables
from npipeline.extend import describe_error

_hookspec = pluggy.HookspecMarker(hookimpl.project_name)

_OPERATORS = {
    name: operator
    for module in (arithmetic, containers, conversion, dates, logic, strings)
    for name, operator in module.OPERATORS.items()
}
_STAGES: dict[str, CompileStage] = {
    "$addFields": streaming.compile_set,
    "$bucket": blocking.compile_bucket,
    "$count": blocking.compile_count,
    "$facet": nested.compile_facet,
    "$group": blocking.compile_group,
    "$limit": streaming.compile_limit,
    "$lookup": nested.compile_lookup,
    "$match": streaming.compile_match,
    "$project": streaming.compile_project,
    "$replaceRoot": streaming.compile_replace_root,
    "$replaceWith": streaming.compile_replace_with,
    "$set": streaming.compile_set,
    "$skip": streaming.compile_skip,
    "$sort": blocking.compile_sort,
    "$sortByCount": blocking.compile_sort_by_count,
    "$subPipeline": nested.compile_sub_pipeline,
    "$unionWith": nested.compile_union_with,
    "$unset": streaming.compile_unset,
    "$unwind": streaming.compile_unwind,
}


def supported() -> dict[str, list[str]]:
    """Return every built-in name, such as `"$group"`, in sorted lists.

    The keys are `"stages"`, `"query operators"`, `"operators"` and `"accumulators"`. A pipeline
    that uses any other name, unless a plugin adds it, is refused when it is made.
    """
    return {
        "stages": sorted(_STAGES),
        "query operators": sorted(QUERY_OPERATORS),
        "operators": sorted(_OPERATORS),
        "accumulators": sorted(ACCUMULATORS),
    }


class DocumentHooks:
    """The hooks by which a plugin adds operators and stages.

    A plugin is an object that implements either or both with `@npipeline.hookimpl`, and is passed
    in `plugins=`. Each hook is called once, when a `DocumentPipeline` is made. A name that is built
    in, or that another plugin adds, is a `DocumentDefinitionError`. What a plugin's function raises
    on a document becomes the cause of a `DocumentEvaluationError`.
    """

    @_hookspec
    def npipeline_document_operators(self) -> Mapping[str, Callable[..., Any]] | None:
        """Return sync functions by `$name`.

        Each gets copies of its evaluated arguments, with None for a missing one, and returns a
        value that documents can hold.
        """

    @_hookspec
    def npipeline_document_stages(self) -> Mapping[str, Callable[..., Any]] | None:
        """Return factories by `$name`. Each use of the stage calls one, once, with its argument.

        A factory returns a function from a copy of a document to an iterable of documents, or a
        `PipelineDefinition` that is a sub-pipeline.
        """


def catalog(
    plugins: Iterable[object],
) -> tuple[dict[str, CompileStage], dict[str, CompileOperator]]:
    hook = _register(plugins).hook
    return (
        _extended(_STAGES, hook.npipeline_document_stages(), _custom_stage),
        _extended(_OPERATORS, hook.npipeline_document_operators(), _custom_operator),
    )


def _register(plugins: Iterable[object]) -> pluggy.PluginManager:
    if not isinstance(plugins, Iterable):
        raise DocumentDefinitionError("plugins", f"this must be a list. Pass [{brief(plugins)}].")
    manager = pluggy.PluginManager(hookimpl.project_name)
    manager.add_hookspecs(DocumentHooks)
    for plugin in plugins:
        try:
            if isinstance(plugin, type):
                raise ValueError(f"pass an instance, {plugin.__name__}()")
            manager.register(plugin)
            manager.check_pending()
            if not manager.get_hookcallers(plugin):
                raise ValueError("no method is marked with @npipeline.hookimpl")
        except (pluggy.PluginValidationError, ValueError) as error:
            raise DocumentDefinitionError(
                "plugins",
                f"{brief(plugin)} cannot be registered: {error}. The hooks are "
                "npipeline_document_stages and npipeline_document_operators.",
            ) from None
    return manager


def _extended(
    built_in: dict[str, Any], additions: list[Any], adapt: Callable[[str, Any], Any]
) -> dict[str, Any]:
    table = dict(built_in)
    for functions in additions:
        if not isinstance(functions, Mapping):
            raise DocumentDefinitionError("plugins", "a hook must return a dict of functions.")
        for name, function in functions.items():
            if not str(name).startswith("$") or name in table or not callable(function):
                raise DocumentDefinitionError(
                    "plugins",
                    f"{name!r} cannot be added. Give a function, and a name that starts with $ "
                    "and is not in use.",
                )
            table[name] = adapt(name, function)
    return table


def _custom_operator(name: str, function: Callable[..., Any]) -> CompileOperator:
    try:
        least, most = arity(function)
    except ValueError:  # some built-in functions have no signature
        least, most = 0, None

    def apply(*values: Any) -> Any:
        return admit(function(*map(release, values)))

    return lambda spec, scope: call(apply, scope.arguments(spec, least, most), scope)


def _custom_stage(name: str, factory: Callable[[Any], Any]) -> CompileStage:
    def compile_stage(spec: Any, scope: CompileScope) -> Plan:
        try:
            stage = factory(release(spec))
        except Exception as error:
            raise scope.error(f"its plugin refused it: {describe_error(error)}") from error
        if isinstance(stage, PipelineDefinition):
            return [PluginStage(name, scope.path, stage)]
        if not callable(stage):
            raise scope.error("its plugin must return a function, or a PipelineDefinition.")
        return [ItemStage(name, scope.path, "expand", _expansion(stage, scope))]

    return compile_stage


def _expansion(stage: Callable[[Document], Any], scope: CompileScope) -> Expression:
    def expand(document: Document, variables: Variables) -> list[Document]:
        outputs = stage(release(document))
        if isinstance(outputs, Mapping) or not isinstance(outputs, Iterable):
            raise Refusal("its plugin must give an iterable of documents. Return a list, or yield.")
        budget, admitted = StateBudget(scope.compilation.max_state_items), []
        for output in outputs:
            admitted.append(admit_copy(admit_document(output)))
            budget.take(admitted[-1])
        return admitted

    return expand
