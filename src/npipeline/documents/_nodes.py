"""Defines the nodes that the engine runs for the stages of a plan.

A stream node puts out what it holds only if its input really ended, never after a stop. It saves
what it holds in a checkpoint instead.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from npipeline import (
    CheckpointError,
    Failure,
    PipelineContext,
    ResilienceDecision,
    ResiliencePolicyBuilder,
    StreamTransformNode,
    TransformNode,
)
from npipeline.documents._errors import DocumentEvaluationError, Refusal
from npipeline.documents._limits import TOO_DEEP
from npipeline.documents._operators.logic import bind
from npipeline.documents._plan import (
    ChildStage,
    ItemStage,
    Merger,
    ParallelStage,
    StageState,
    StatefulStage,
    Substitute,
)
from npipeline.documents._values import MISSING, Document, Variables, key
from npipeline.extend import describe_error, parent_of, was_cut_short

VariablesOf: TypeAlias = Callable[[PipelineContext], Variables]
ItemNode: TypeAlias = Callable[[Any, PipelineContext], Any]
StreamNode: TypeAlias = Callable[[AsyncIterator[Any], PipelineContext], AsyncIterator[Any]]

_SKIP = ResiliencePolicyBuilder().on_any().skip().build()
_SKIPPED = "npipeline.documents.skipped"
_END: Any = object()


def evaluation_error(
    error: Exception, path: str, document: object = None
) -> DocumentEvaluationError:
    """Return the public error for `error` at `path`. Only a plugin's exception is kept as its cause."""
    if isinstance(error, Refusal):
        result = DocumentEvaluationError(error.path or path, error.reason, document)
    elif isinstance(error, RecursionError):
        result = DocumentEvaluationError(path, TOO_DEEP, document)
    else:
        result = DocumentEvaluationError(path, f"{describe_error(error)}.", document)
        result.__cause__ = error
    result.__suppress_context__ = True
    return result


def item_node(stage: ItemStage, variables_of: VariablesOf) -> ItemNode:
    function = stage.function

    def apply(document: Any, context: PipelineContext) -> Any:
        variables = variables_of(context)
        try:
            return function(document, variables)
        except Exception as error:
            raise evaluation_error(error, stage.path, document)  # noqa: B904 - it sets the cause

    return apply


class _StageWithState(StreamTransformNode[Any, Any]):
    """The base of the stream nodes that save their state in checkpoints.

    Inside a per-item composite, several passes may run at once, each with its own state. No
    checkpoint is taken there, so it is enough to remember the latest pass.
    """

    def __init__(self, stage: StatefulStage | ParallelStage) -> None:
        self._path = stage.path
        self._layout = f"{stage.name} {stage.layout}".rstrip()
        self._restored: Document = {}
        self._live: StageState | Merger | None = None
        self._finished = False

    def snapshot(self) -> Document:
        if self._finished:
            return {"layout": self._layout, "finished": True}
        if self._live is None:
            return self._restored
        return {"layout": self._layout, "state": self._live.snapshot()}

    def restore(self, saved: Document) -> None:
        if saved and saved["layout"] != self._layout:
            raise CheckpointError(
                f"{self._path} is now '{self._layout}', but the unfinished job saved the state of "
                f"'{saved['layout']}'. Undo the change, or start again with npipeline checkpoint "
                "reset."
            )
        self._restored = saved

    def _begin(self, state: StageState | Merger) -> None:
        """Start a pass from the restored state. A composite that restarts begins there again."""
        if "state" in self._restored:
            try:
                state.restore(self._restored["state"])
            except Refusal as refusal:
                raise evaluation_error(refusal, self._path) from None
        self._live, self._finished = state, False

    def _last_outputs(self, state: StageState | Merger) -> Iterator[Any]:
        try:
            outputs = state.finish()
        except Exception as error:
            raise evaluation_error(error, self._path)  # noqa: B904
        yield from outputs
        self._live, self._finished = None, True


class StatefulStageNode(_StageWithState):
    """Runs a `StatefulStage`, and the item stages that come `before` it.

    Passing an item to a stream node is slow. So the item stages run inside this node, and a
    blocking stage receives its documents in batches.
    """

    def __init__(
        self, before: Sequence[ItemStage], stage: StatefulStage, variables_of: VariablesOf
    ) -> None:
        super().__init__(stage)
        self._before = before
        self._stage = stage
        self._variables_of = variables_of

    async def transform_stream(
        self, entries: AsyncIterator[Any], context: PipelineContext
    ) -> AsyncIterator[Any]:
        if self._restored.get("finished"):
            return
        # A step's variables are set only once a document has come, or the input has ended.
        entry = await anext(entries, _END)
        if entry is _END and was_cut_short(entries):
            return
        variables = self._variables_of(context)
        reader = self._stage.start(variables)
        self._begin(reader)
        while entry is not _END:
            for document in self._feed(reader, entry if self._stage.blocks else [entry], variables):
                yield document
            entry = _END if reader.done else await anext(entries, _END)
        if reader.done or not was_cut_short(entries):
            for document in self._last_outputs(reader):
                yield document

    def _feed(
        self, reader: StageState, documents: Iterable[Any], variables: Variables
    ) -> Iterator[Document]:
        for each in self._before:
            documents = _apply(each, documents, variables)
        add = reader.add
        for document in documents:
            try:
                passes = add(document)
            except Exception as error:
                raise evaluation_error(error, self._path, document)  # noqa: B904
            if passes:
                yield document
                if reader.done:
                    return


def _apply(stage: ItemStage, documents: Iterable[Any], variables: Variables) -> Iterator[Any]:
    function, maps, expands = stage.function, stage.shape == "map", stage.shape == "expand"
    for document in documents:
        try:
            result = function(document, variables)
        except Exception as error:
            raise evaluation_error(error, stage.path, document)  # noqa: B904
        if maps:
            yield result
        elif expands:
            yield from result
        elif result:
            yield document


class MergeNode(_StageWithState):
    """Makes one stream of the `(branch number, document)` pairs of a `ParallelStage` stage."""

    def __init__(self, stage: ParallelStage) -> None:
        super().__init__(stage)
        self._new_merger = stage.merger

    async def transform_stream(
        self, entries: AsyncIterator[Any], context: PipelineContext
    ) -> AsyncIterator[Any]:
        if self._restored.get("finished"):
            return
        merger = self._new_merger()
        self._begin(merger)
        try:
            async for branch, arrived in entries:
                for document in merger.add(branch, arrived):
                    yield document
        except Refusal as refusal:
            raise evaluation_error(refusal, self._path) from None
        if not was_cut_short(entries):
            for document in self._last_outputs(merger):
                yield document


class NowNode(TransformNode[Any, Any]):
    """Passes documents on. It is there to keep `$$NOW` the same when a job is resumed."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def transform(self, document: Any, context: PipelineContext) -> Any:
        return document

    def snapshot(self) -> Any:
        return self._variables["NOW"]

    def restore(self, now: Any) -> None:
        self._variables["NOW"] = now


class ChildVariables:
    """Stores the variables that one child stage adds, in the context in which it runs.

    Calling it returns all the variables that the child's stages can see.
    """

    def __init__(self, step: ChildStage, outer: VariablesOf) -> None:
        self._step = step
        self._outer = outer
        self._key = f"npipeline.documents.variables:{id(self)}"
        self.restored: Document | None = None
        """These are the child's own variables, if a document set them before the job was resumed."""

    def __call__(self, context: PipelineContext) -> Variables:
        variables: Variables | None = context.items.get(self._key)
        if variables is None:
            variables = context.items[self._key] = self._inherited(context)
        return variables

    def bind(self, document: Document, context: PipelineContext) -> Document:
        """Set the variables from `document`, and return the document.

        Where one run of the child serves many documents, they must all give the same values.
        """
        variables = self._evaluate(document, context)
        if self.restored is not None:
            self(context)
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

    def own(self, context: PipelineContext) -> Document:
        """Return only the variables that this child stage adds."""
        return {name: self(context)[name] for name in self._step.variables}

    def _inherited(self, context: PipelineContext) -> Variables:
        # A whole-stream child's context is made before the first document has set the variables. It
        # cannot inherit them, so we look in its ancestors.
        holder = parent_of(context)
        while holder is not None:
            if self._key in holder.items:
                variables: Variables = holder.items[self._key]
                return variables
            holder = parent_of(holder)
        if self.restored is not None:
            return {**self._outer(context), **self.restored}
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
            raise evaluation_error(error, self._step.path, document or None)  # noqa: B904


class GlobalsNode(TransformNode[Any, Any]):
    """Binds the variables of a child that runs once over the stream, and saves them in checkpoints."""

    def __init__(self, frame: ChildVariables, step: ChildStage) -> None:
        self._frame = frame
        self._step = step
        self._own: Document | None = None

    def transform(self, document: Any, context: PipelineContext) -> Any:
        self._frame.bind(document, context)
        if self._own is None:
            self._own = self._frame.own(context)
        return document

    def snapshot(self) -> Document | None:
        return self._own

    def restore(self, own: Document | None) -> None:
        if own is not None and own.keys() != self._step.variables.keys():
            raise CheckpointError(
                f"{self._step.path} has other globals than the unfinished job saved. Undo the "
                "change, or start again with npipeline checkpoint reset."
            )
        self._own = self._frame.restored = own


class Skip:
    """A policy that skips every error.

    It hides its rule from coverage reports, which would take the rule for one that the user wrote.
    """

    def decide(self, failure: Failure) -> ResilienceDecision:
        return _SKIP.decide(failure)


class SkipAndNote(Skip):
    """Skips every error, and leaves the skipped item in the context for `substitute_node`."""

    def decide(self, failure: Failure) -> ResilienceDecision:
        failure.context.items[_SKIPPED] = failure.item
        return super().decide(failure)


def substitute_node(substitute: Substitute) -> StreamNode:
    """Return the node that applies `substitute` to the outputs of a child that may have skipped.

    It runs inside a per-item composite, so a stop never cuts its input short.
    """

    async def outputs(entries: AsyncIterator[Any], context: PipelineContext) -> AsyncIterator[Any]:
        given = [entry async for entry in entries]
        for entry in substitute(given, context.items.get(_SKIPPED)):
            yield entry

    return outputs
