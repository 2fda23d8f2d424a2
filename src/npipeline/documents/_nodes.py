"""The callables that the engine runs for the stages of a plan."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from npipeline import (
    Failure,
    PipelineContext,
    ResilienceDecision,
    ResiliencePolicyBuilder,
    describe_error,
)
from npipeline._context.context import ChildContext
from npipeline.documents._errors import DocumentEvaluationError, Refusal
from npipeline.documents._operators.logic import bind
from npipeline.documents._plan import Each, Outcome, Parallel, Reader, Step, Whole
from npipeline.documents._values import MISSING, TOO_DEEP, Document, Variables, key

VariablesOf: TypeAlias = Callable[[PipelineContext], Variables]
ItemNode: TypeAlias = Callable[[Any, PipelineContext], Any]
StreamNode: TypeAlias = Callable[[AsyncIterator[Any], PipelineContext], AsyncIterator[Any]]

_SKIP = ResiliencePolicyBuilder().on_any().skip().build()
_SKIPPED = "npipeline.documents.skipped"
_END: Any = object()


def located(error: Exception, path: str, document: object = None) -> DocumentEvaluationError:
    """The error to raise. A plugin's own exception is its cause."""
    if isinstance(error, Refusal):
        result = DocumentEvaluationError(error.path or path, error.reason, document)
    elif isinstance(error, RecursionError):
        result = DocumentEvaluationError(path, TOO_DEEP, document)
    else:
        result = DocumentEvaluationError(path, f"{describe_error(error)}.", document)
        result.__cause__ = error
    result.__suppress_context__ = True
    return result


def item_node(stage: Each, variables_of: VariablesOf) -> ItemNode:
    function = stage.function

    def apply(document: Any, context: PipelineContext) -> Any:
        variables = variables_of(context)
        try:
            return function(document, variables)
        except Exception as error:
            raise located(error, stage.path, document)  # noqa: B904 - it sets the cause

    return apply


def stream_node(before: Sequence[Each], stage: Whole, variables_of: VariablesOf) -> StreamNode:
    """The stages `before` it run inside it, as handing a document to a stream node is dear.

    A blocking stage gets its documents in lists, for the same reason.
    """

    async def read(entries: AsyncIterator[Any], context: PipelineContext) -> AsyncIterator[Any]:
        # A step's variables are set only once a document, or the end of them, has come.
        entry = await anext(entries, _END)
        variables = variables_of(context)
        reader = stage.start(variables)
        while entry is not _END:
            for document in feed(reader, entry if stage.blocks else [entry], variables):
                yield document
            entry = _END if reader.done else await anext(entries, _END)
        try:
            outputs = reader.finish()
        except Exception as error:
            raise located(error, stage.path)  # noqa: B904
        for document in outputs:
            yield document

    def feed(reader: Reader, documents: Iterable[Any], variables: Variables) -> Iterator[Document]:
        for each in before:
            documents = _apply(each, documents, variables)
        add = reader.add
        for document in documents:
            try:
                passes = add(document)
            except Exception as error:
                raise located(error, stage.path, document)  # noqa: B904
            if passes:
                yield document
                if reader.done:
                    return

    return read


def _apply(stage: Each, documents: Iterable[Any], variables: Variables) -> Iterator[Any]:
    function, maps, expands = stage.function, stage.shape == "map", stage.shape == "expand"
    for document in documents:
        try:
            result = function(document, variables)
        except Exception as error:
            raise located(error, stage.path, document)  # noqa: B904
        if maps:
            yield result
        elif expands:
            yield from result
        elif result:
            yield document


def merge_node(stage: Parallel) -> StreamNode:
    async def merge(entries: AsyncIterator[Any], context: PipelineContext) -> AsyncIterator[Any]:
        merger = stage.merger()
        try:
            async for branch, arrived in entries:
                for document in merger.add(branch, arrived):
                    yield document
            for document in merger.finish():
                yield document
        except Refusal as refusal:
            raise located(refusal, stage.path) from None

    return merge


class Frame:
    """The variables that one step adds. They live in the context in which the step runs."""

    def __init__(self, step: Step, outer: VariablesOf) -> None:
        self._step = step
        self._outer = outer
        self._key = f"npipeline.documents.variables:{id(self)}"

    def __call__(self, context: PipelineContext) -> Variables:
        variables: Variables | None = context.items.get(self._key)
        if variables is None:
            variables = context.items[self._key] = self._inherited(context)
        return variables

    def bind(self, document: Document, context: PipelineContext) -> Document:
        """A node. Where one run of the child serves many documents, they must all agree."""
        variables = self._evaluate(document, context)
        earlier = context.items.setdefault(self._key, variables)
        for name in () if earlier is variables else self._step.variables:
            if key(earlier[name]) != key(variables[name]):
                raise DocumentEvaluationError(
                    self._step.path,
                    f"$${name} differs between documents, but the child runs once for them all. "
                    'Remove "perDocument": false.',
                    document,
                )
        return document

    def _inherited(self, context: PipelineContext) -> Variables:
        # A whole-stream child's context is made before the first document, so too early for the
        # engine's inheritance to copy these.
        holder = context
        while isinstance(holder, ChildContext):
            holder = holder._parent
            if self._key in holder.items:
                variables: Variables = holder.items[self._key]
                return variables
        if not self._step.variables_read_fields:
            return self._evaluate({}, context)
        # No document came, so a variable that needs one is missing.
        outer = self._outer(context)
        own = dict.fromkeys(self._step.variables, MISSING)
        for name, expression in self._step.variables.items():
            with suppress(Refusal):
                own[name] = expression({}, outer)
        return {**outer, **own}

    def _evaluate(self, document: Document, context: PipelineContext) -> Variables:
        outer = self._outer(context)
        try:
            return bind(self._step.variables, document, outer)
        except Exception as error:
            raise located(error, self._step.path, document or None)  # noqa: B904


class Skip:
    """The engine's skip. As a bare rule, reports would place it in the module that imported this."""

    def decide(self, failure: Failure) -> ResilienceDecision:
        return _SKIP.decide(failure)


class SkipAndNote(Skip):
    """It also leaves the item where `outcome_node` finds it."""

    def decide(self, failure: Failure) -> ResilienceDecision:
        failure.context.items[_SKIPPED] = failure.item
        return super().decide(failure)


def outcome_node(outcome: Outcome) -> StreamNode:
    async def outputs(entries: AsyncIterator[Any], context: PipelineContext) -> AsyncIterator[Any]:
        given = [entry async for entry in entries]
        for entry in outcome(given, context.items.get(_SKIPPED)):
            yield entry

    return outputs
