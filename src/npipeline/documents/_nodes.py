"""The nodes that the engine runs for the stages of a plan.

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
from npipeline.documents._plan import Each, Merger, Parallel, Reader, Step, Substitute, Whole
from npipeline.documents._values import MISSING, Document, Variables, key
from npipeline.extend import describe_error, parent_of, was_cut_short

VariablesOf: TypeAlias = Callable[[PipelineContext], Variables]
ItemNode: TypeAlias = Callable[[Any, PipelineContext], Any]
StreamNode: TypeAlias = Callable[[AsyncIterator[Any], PipelineContext], AsyncIterator[Any]]

_SKIP = ResiliencePolicyBuilder().on_any().skip().build()
_SKIPPED = "npipeline.documents.skipped"
_END: Any = object()


def located(error: Exception, path: str, document: object = None) -> DocumentEvaluationError:
    """The public error for `error`, with its place. Only a plugin's exception is kept as cause."""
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


class _StageWithState(StreamTransformNode[Any, Any]):
    """The part of a stream node that takes part in checkpoints.

    Inside a per-item composite several passes may run at once, each with a state of its own. No
    checkpoint is taken there, so to know the latest pass is enough.
    """

    def __init__(self, stage: Whole | Parallel) -> None:
        self._path = stage.path
        self._layout = f"{stage.name} {stage.layout}".rstrip()
        self._restored: Document = {}
        self._live: Reader | Merger | None = None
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

    def _begin(self, state: Reader | Merger) -> None:
        """Every pass starts from the restored state, so a restart of a composite does too."""
        if "state" in self._restored:
            try:
                state.restore(self._restored["state"])
            except Refusal as refusal:
                raise located(refusal, self._path) from None
        self._live, self._finished = state, False

    def _last_outputs(self, state: Reader | Merger) -> Iterator[Any]:
        try:
            outputs = state.finish()
        except Exception as error:
            raise located(error, self._path)  # noqa: B904
        yield from outputs
        self._live, self._finished = None, True


class WholeNode(_StageWithState):
    """Runs a `Whole` stage, and the `Each` stages `before` it.

    To hand an item to a stream node is slow. So those stages run in here, and a blocking stage gets
    its documents in lists.
    """

    def __init__(self, before: Sequence[Each], stage: Whole, variables_of: VariablesOf) -> None:
        super().__init__(stage)
        self._before = before
        self._stage = stage
        self._variables_of = variables_of

    async def transform_stream(
        self, entries: AsyncIterator[Any], context: PipelineContext
    ) -> AsyncIterator[Any]:
        if self._restored.get("finished"):
            return
        # A step's variables are set only once a document, or the end of them, has come.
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
        self, reader: Reader, documents: Iterable[Any], variables: Variables
    ) -> Iterator[Document]:
        for each in self._before:
            documents = _apply(each, documents, variables)
        add = reader.add
        for document in documents:
            try:
                passes = add(document)
            except Exception as error:
                raise located(error, self._path, document)  # noqa: B904
            if passes:
                yield document
                if reader.done:
                    return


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


class MergeNode(_StageWithState):
    """Makes one stream of the `(branch number, document)` pairs of a `Parallel` stage."""

    def __init__(self, stage: Parallel) -> None:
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
            raise located(refusal, self._path) from None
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


class Frame:
    """The variables that one step adds. They live in the context in which the step runs.

    Calling it gives all the variables that the step's stages see.
    """

    def __init__(self, step: Step, outer: VariablesOf) -> None:
        self._step = step
        self._outer = outer
        self._key = f"npipeline.documents.variables:{id(self)}"
        self.restored: Document | None = None
        """The step's own variables, if a document set them before the job was resumed."""

    def __call__(self, context: PipelineContext) -> Variables:
        variables: Variables | None = context.items.get(self._key)
        if variables is None:
            variables = context.items[self._key] = self._inherited(context)
        return variables

    def bind(self, document: Document, context: PipelineContext) -> Document:
        """Sets the variables from `document`, and passes it on.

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
        """Only the variables that this step adds."""
        return {name: self(context)[name] for name in self._step.variables}

    def _inherited(self, context: PipelineContext) -> Variables:
        # A whole-stream child's context is made before the first document, so too early for the
        # engine's inheritance to copy these.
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
            raise located(error, self._step.path, document or None)  # noqa: B904


class GlobalsNode(TransformNode[Any, Any]):
    """`Frame.bind` for a step that runs once over the stream, whose variables must be saved."""

    def __init__(self, frame: Frame, step: Step) -> None:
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
    """Like `Skip`, and leaves the skipped item in the context for `substitute_node`."""

    def decide(self, failure: Failure) -> ResilienceDecision:
        failure.context.items[_SKIPPED] = failure.item
        return super().decide(failure)


def substitute_node(substitute: Substitute) -> StreamNode:
    """Follows a step that skips, inside a per-item composite, which no stop cuts short."""

    async def outputs(entries: AsyncIterator[Any], context: PipelineContext) -> AsyncIterator[Any]:
        given = [entry async for entry in entries]
        for entry in substitute(given, context.items.get(_SKIPPED)):
            yield entry

    return outputs
