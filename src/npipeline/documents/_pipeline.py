"""Runs stages, either as a sub-pipeline (`DocumentPipeline`) or directly (`aggregate`)."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from npipeline import (
    ConfigurationError,
    Duration,
    NodeHandle,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    PipelineExecutionError,
    PipelineRunner,
)
from npipeline._text import brief
from npipeline.documents._catalog import catalog
from npipeline.documents._errors import DocumentDefinitionError, DocumentError, Refusal
from npipeline.documents._io import admit_copy, admit_definition, admit_document
from npipeline.documents._limits import TOO_DEEP
from npipeline.documents._plan import ItemStage
from npipeline.documents._registry import PipelineRegistry
from npipeline.documents._scope import Compilation, CompileScope
from npipeline.documents._stages.nested import global_names
from npipeline.documents._values import LONG_LIMIT, Document, from_millis, require_whole, to_millis
from npipeline.documents._wiring import NodeChain, input_stage, output_name, output_stage
from npipeline.extend import to_seconds

Stages = Sequence[Mapping[str, Any]]
Collections = Mapping[str, Iterable[Mapping[str, Any]]]
Documents = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]

_SLICE = 64
_A_YEAR = 365 * 86_400  # This caps the time limit at a value that `regex` accepts.
_UNSLICE = ItemStage("$each", "input", "expand", lambda documents, _: documents, internal=True)


class Options(TypedDict, total=False):
    """The keyword options of `DocumentPipeline`."""

    plugins: Iterable[object]
    max_state_items: int
    time_limit: Duration
    name: str


class DocumentPipeline(PipelineDefinition):
    """Runs MongoDB aggregation stages as a whole-stream sub-pipeline. Pass it to `add_composite`.

    The stages are copied, checked and compiled here, once. Documents keep their order unless a stage
    says otherwise. Inputs are never changed, and an output shares nothing with an input or another
    output. A stage that fails on a document fails the run, with a `DocumentEvaluationError` as the
    cause.

    After a stop, a stage that needs all its input, such as `$group`, puts nothing out. Under a
    checkpoint it saves what it holds, and goes on from there.

    Args:
        stages: A list such as `[{"$match": {"paid": True}}]`.
        registry: The named pipelines that `$subPipeline` may call.
        globals: Values, never expressions, that every stage sees as `$$name`.
        collections: Lists of documents by name, for `$lookup` and `$unionWith`. They are copied.
        plugins: Objects that implement `DocumentHooks`.
        max_state_items: The most documents, groups and values that one stage may hold.
        time_limit: The most processor time that a `$map`, `$filter`, `$reduce` or regular
            expression, with all that is inside it, may spend on one document.
        name: The pipeline's name in reports.

    Raises:
        DocumentDefinitionError: A stage or an option is malformed or not supported.
    """

    def __init__(
        self,
        stages: Stages,
        registry: PipelineRegistry | None = None,
        globals: Mapping[str, Any] | None = None,
        collections: Collections | None = None,
        *,
        plugins: Iterable[object] = (),
        max_state_items: int = 1_000_000,
        time_limit: Duration = 1,
        name: str = "DocumentPipeline",
    ) -> None:
        if not isinstance(registry, PipelineRegistry | None):
            raise DocumentDefinitionError(
                "registry", f"{brief(registry)} is no registry. Pass PipelineRegistry.load(it)."
            )
        compilation = Compilation(
            *catalog(plugins),
            registry or PipelineRegistry(),
            _collections(collections),
            max_state_items=0,
            time_limit=_time_limit(time_limit),
        )
        with CompileScope(compilation, "max_state_items", frozenset()).checking():
            compilation.max_state_items = require_whole(max_state_items, "it", 1, LONG_LIMIT - 1)
        self.pipeline_name = name
        self._limit = compilation.max_state_items
        self._globals = global_names(
            admit_definition(globals or {}, "globals"),
            CompileScope(compilation, "globals", frozenset()),
        )
        scope = CompileScope(compilation, "stages", frozenset({"NOW", *self._globals}))
        admitted = admit_definition(stages, "stages")
        try:
            plan = scope.plan(admitted)
        except RecursionError:
            raise scope.error(TOO_DEEP) from None
        self._plan = [input_stage("input"), *plan, output_stage("output")]
        self._output = output_name(admitted)
        self._reads_now = "NOW" in compilation.variable_reads

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        """Add the stages' nodes, and fix `$$NOW` at the context's clock. The engine calls this."""
        start = builder.add_composite_input("$input", whole_stream=True)
        builder.connect(
            self._wire(builder, start, context), builder.add_composite_output(self._output)
        )

    def _wire(
        self,
        builder: PipelineBuilder,
        start: NodeHandle[Any, Any],
        context: PipelineContext,
        *first: ItemStage,
    ) -> NodeHandle[Any, Any]:
        variables = {**self._globals, "NOW": from_millis(to_millis(context.clock.now()))}
        chain = NodeChain(builder, start, lambda context: variables, self._limit, self._output)
        if self._reads_now:
            chain.keep_now(variables)
        chain.extend([*first, *self._plan])
        return chain.end()


def _time_limit(given: Duration) -> float:
    try:
        seconds = to_seconds(given, "it")
    except ConfigurationError as error:
        raise DocumentDefinitionError("time_limit", str(error)) from None
    if not seconds:
        raise DocumentDefinitionError("time_limit", "it must be above zero.")
    return min(seconds, _A_YEAR)


def _collections(given: Any) -> dict[str, list[Document]]:
    if not isinstance(given, Mapping | None):
        raise DocumentDefinitionError("collections", "this must be a dict of lists of documents.")
    collections: dict[str, list[Document]] = {}
    for name, documents in (given or {}).items():
        if isinstance(documents, Mapping) or not isinstance(documents, Iterable):
            raise DocumentDefinitionError(
                f"collections.{name}", "this must be a list of documents."
            )
        admitted = collections[name] = []
        try:
            for document in documents:
                admitted.append(admit_copy(admit_document(document)))
        except Refusal as refusal:
            place = f"collections.{name}[{len(admitted)}]"
            raise DocumentDefinitionError(place, refusal.reason) from None
    return collections


def aggregate(
    documents: Documents,
    stages: Stages,
    registry: PipelineRegistry | None = None,
    globals: Mapping[str, Any] | None = None,
    collections: Collections | None = None,
    **options: Unpack[Options],
) -> list[Document]:
    """Run `stages` over `documents`, and return all that they put out, in order.

    `documents` is any sync or async iterable of mappings. The other arguments are those of
    `DocumentPipeline`. It blocks until the end; on a running event loop, use `aggregate_async`.

    Raises:
        DocumentDefinitionError: A stage or an option is malformed. No document has been read.
        DocumentEvaluationError: A stage failed on a document.
        PipelineExecutionError: Reading `documents` raised an error, which is the cause.
    """
    job = _AggregatePipeline(
        documents, DocumentPipeline(stages, registry, globals, collections, **options)
    )
    try:
        PipelineRunner().run(job)
    except PipelineExecutionError as error:
        failure = error
    else:
        return job.outputs
    raise _unwrapped(failure)


async def aggregate_async(
    documents: Documents,
    stages: Stages,
    registry: PipelineRegistry | None = None,
    globals: Mapping[str, Any] | None = None,
    collections: Collections | None = None,
    **options: Unpack[Options],
) -> list[Document]:
    """Do what `aggregate` does, on the running event loop.

    The stages run on the loop itself. Cancelling the call cancels the run, between documents.
    """
    job = _AggregatePipeline(
        documents, DocumentPipeline(stages, registry, globals, collections, **options)
    )
    try:
        await PipelineRunner().run_async(job)
    except PipelineExecutionError as error:
        failure = error
    else:
        return job.outputs
    raise _unwrapped(failure)


def _unwrapped(failure: PipelineExecutionError) -> Exception:
    """Return the stage's own error, because the engine's error names nodes that the caller never
    saw.

    Raise it outside the `except` block. Inside it, each error would be in the other's chain, and a
    library that follows chains, such as Dask, would loop for ever.
    """
    return failure.__cause__ if isinstance(failure.__cause__, DocumentError) else failure


class _AggregatePipeline(PipelineDefinition):
    pipeline_name = "aggregate"

    def __init__(self, documents: Documents, pipeline: DocumentPipeline) -> None:
        if isinstance(documents, Mapping | str) or not isinstance(
            documents, Iterable | AsyncIterable
        ):
            raise DocumentDefinitionError(
                "documents", f"this must be an iterable of documents, not {brief(documents)}."
            )
        self._documents = documents
        self._pipeline = pipeline
        self.outputs: list[Document] = []

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        # The stages' nodes are added directly, which is faster than as a composite.
        documents: Any = self._documents
        first = []
        if type(documents) is list:  # We send slices, as the engine has a cost for each item.
            documents = [documents[n : n + _SLICE] for n in range(0, len(documents), _SLICE)]
            first.append(_UNSLICE)
        source = builder.add_source(documents, "$input")
        end = self._pipeline._wire(builder, source, context, *first)
        builder.connect(end, builder.add_sink(self.outputs.append, "$output"))
