"""The two ways to run stages: as a sub-pipeline, and over a list."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, Unpack

from npipeline import (
    NodeHandle,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    PipelineExecutionError,
    PipelineRunner,
)
from npipeline.documents._catalog import catalog
from npipeline.documents._errors import DocumentDefinitionError, DocumentError, Refusal, brief
from npipeline.documents._json import admit_definition
from npipeline.documents._plan import Each
from npipeline.documents._registry import PipelineRegistry
from npipeline.documents._scope import Compilation, Scope
from npipeline.documents._stages.sub_pipeline import global_names
from npipeline.documents._values import (
    LONG_LIMIT,
    TOO_DEEP,
    Document,
    admit_copy,
    admit_document,
    from_millis,
    require_whole,
    to_millis,
)
from npipeline.documents._wiring import Line, admission, delivery, output_name

Stages = Sequence[Mapping[str, Any]]
Collections = Mapping[str, Iterable[Mapping[str, Any]]]
Documents = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]

_SLICE = 64
_UNSLICE = Each("$each", "input", "expand", lambda documents, variables: documents)


class Options(TypedDict, total=False):
    plugins: Iterable[object]
    max_state_items: int
    name: str


class DocumentPipeline(PipelineDefinition):
    """MongoDB aggregation stages as a whole-stream sub-pipeline.

    The stages are checked and compiled here, once. `globals` are values, seen as `$$name`.
    `collections` are what `$lookup` and `$unionWith` read. No blocking stage holds more than
    `max_state_items` documents and values.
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
        name: str = "DocumentPipeline",
    ) -> None:
        if not isinstance(registry, PipelineRegistry | None):
            raise DocumentDefinitionError(
                "registry", f"{brief(registry)} is no registry. Pass PipelineRegistry.load(it)."
            )
        compilation = Compilation(
            *catalog(plugins), registry or PipelineRegistry(), _collections(collections), 0
        )
        with Scope(compilation, "max_state_items", frozenset()).checking():
            compilation.max_state_items = require_whole(max_state_items, "it", 1, LONG_LIMIT - 1)
        self.pipeline_name = name
        self._limit = compilation.max_state_items
        self._globals = global_names(
            admit_definition(globals or {}, "globals"), Scope(compilation, "globals", frozenset())
        )
        scope = Scope(compilation, "stages", frozenset({"NOW", *self._globals}))
        admitted = admit_definition(stages, "stages")
        try:
            plan = scope.plan(admitted)
        except RecursionError:
            raise scope.error(TOO_DEEP) from None
        self._plan = [admission("input"), *plan, delivery("output")]
        self._output = output_name(admitted)

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        start = builder.add_composite_input("$input", whole_stream=True)
        builder.connect(
            self._wire(builder, start, context), builder.add_composite_output(self._output)
        )

    def _wire(
        self,
        builder: PipelineBuilder,
        start: NodeHandle[Any, Any],
        context: PipelineContext,
        *first: Each,
    ) -> NodeHandle[Any, Any]:
        variables = {**self._globals, "NOW": from_millis(to_millis(context.clock.now()))}
        line = Line(builder, start, lambda context: variables, self._limit, self._output)
        line.extend([*first, *self._plan])
        return line.end()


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
    """The documents that the stages put out. It takes the options of `DocumentPipeline`."""
    job = _Job(documents, DocumentPipeline(stages, registry, globals, collections, **options))
    with _own_errors():
        PipelineRunner().run(job)
    return job.outputs


async def aggregate_async(
    documents: Documents,
    stages: Stages,
    registry: PipelineRegistry | None = None,
    globals: Mapping[str, Any] | None = None,
    collections: Collections | None = None,
    **options: Unpack[Options],
) -> list[Document]:
    """`aggregate`, on the running event loop."""
    job = _Job(documents, DocumentPipeline(stages, registry, globals, collections, **options))
    with _own_errors():
        await PipelineRunner().run_async(job)
    return job.outputs


@contextmanager
def _own_errors() -> Iterator[None]:
    """A caller of `aggregate` has named no nodes, so a stage's error needs no wrapper."""
    try:
        yield
    except PipelineExecutionError as error:
        if isinstance(own := error.__cause__, DocumentError):
            raise own from own.__cause__
        raise


class _Job(PipelineDefinition):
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
        # Wired as the composite would wire it, but with one channel fewer.
        documents: Any = self._documents
        first = []
        if type(documents) is list:  # in slices, as the engine's cost is by the item
            documents = [documents[n : n + _SLICE] for n in range(0, len(documents), _SLICE)]
            first.append(_UNSLICE)
        source = builder.add_source(documents, "$input")
        end = self._pipeline._wire(builder, source, context, *first)
        builder.connect(end, builder.add_sink(self.outputs.append, "$output"))
