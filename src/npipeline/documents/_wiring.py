"""Adds the nodes of a plan to a builder."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from npipeline import (
    CompositeNaming,
    NodeHandle,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    ResiliencePolicy,
)
from npipeline.documents._io import admit_document, isolate, release
from npipeline.documents._nodes import (
    Frame,
    GlobalsNode,
    MergeNode,
    NowNode,
    Skip,
    SkipAndNote,
    VariablesOf,
    WholeNode,
    item_node,
    substitute_node,
)
from npipeline.documents._plan import Appender, Collector, Each, Parallel, Plan, Step, Whole
from npipeline.documents._registry import Entry
from npipeline.documents._values import Document, Variables
from npipeline.extend import draft_of

Handle = NodeHandle[Any, Any]

_BATCH_SIZE = 256
_MOST_FUSED = 32  # each is a generator that reads the one before, and so takes a stack frame
_ANY_LENGTH = 2**62  # for flat maps whose outputs are a list already


def admission(path: str) -> Each:
    """The stage by which documents come in from users' code."""
    return Each("$admit", path, "map", admit_document, internal=True)


def delivery(path: str) -> Each:
    """The stage by which documents go out to users' code."""
    return Each("$deliver", path, "map", lambda document, _: release(document), internal=True)


def output_name(stages: list[Any]) -> str:
    """A name for the output node, with a digest of the stages.

    Coverage reports tell pipelines apart by their nodes' names, which different stages may share.
    """
    return f"$output.{hashlib.sha256(ascii(stages).encode()).hexdigest()[:8]}"


class Line:
    """A chain of nodes that grows at its end. Built-in nodes' names start with `$`."""

    def __init__(
        self,
        builder: PipelineBuilder,
        start: Handle,
        variables: VariablesOf,
        limit: int,
        output: str,
        names: dict[str, int] | None = None,
    ) -> None:
        self._builder = builder
        self._tail = start
        self._variables = variables
        self._limit = limit
        self._output = output
        self._names = {"$input": 1, output: 1} if names is None else names
        self._pending: list[Each] = []

    def extend(self, plan: Plan) -> None:
        for stage in plan:
            if isinstance(stage, Each):
                self._pending.append(stage)
            elif isinstance(stage, Whole):
                before, self._pending = self._pending[-_MOST_FUSED:], self._pending[:-_MOST_FUSED]
                if stage.blocks:
                    self._add(self._builder.add_batch, _BATCH_SIZE, "$batch", internal=True)
                node = WholeNode(before, stage, self._variables)
                internal = stage.internal and all(each.internal for each in before)
                self._add(self._builder.add_stream_transform, node, stage.name, internal=internal)
            elif isinstance(stage, Parallel):
                self._parallel(stage)
            elif isinstance(stage, Step):
                self._step(stage)
            else:
                self.extend([delivery(stage.path)])
                self._add(self._builder.add_composite, stage.definition, stage.name)
                self.extend([admission(stage.path)])

    def keep_now(self, variables: dict[str, Any]) -> None:
        """Adds the node that saves `variables["NOW"]` in checkpoints."""
        self._add(self._builder.add_transform, NowNode(variables), "$now", internal=True)

    def end(self) -> Handle:
        """Adds the stages that were waiting to join a stream node, and returns the last node."""
        pending, self._pending = self._pending, []
        builder = self._builder
        for stage in pending:
            node = item_node(stage, self._variables)
            if stage.shape == "expand":
                self._expand(node, stage.name, internal=stage.internal)
            else:
                add = builder.add_filter if stage.shape == "filter" else builder.add_transform
                self._add(add, node, stage.name, internal=stage.internal)
        return self._tail

    def _name(self, stem: str) -> str:
        """The second use of a name is `name#2`."""
        name = stem
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}#{self._names[stem]}"
        self._names[name] = 1
        return name

    def _add(self, add: Callable[..., Handle], node: object, stem: str, **options: Any) -> None:
        before = self.end()
        if add not in (self._builder.add_batch, self._builder.add_composite):
            options["idempotent"] = True  # a stage only computes
        self._tail = add(node, self._name(stem), **options)
        self._builder.connect(before, self._tail)

    def _expand(self, node: object, stem: str, *, internal: bool) -> None:
        add = self._builder.add_flat_map
        self._add(add, node, stem, max_state_items=_ANY_LENGTH, internal=internal)

    def _branch(self, builder: PipelineBuilder, start: Handle) -> Line:
        return Line(builder, start, self._variables, self._limit, self._output, self._names)

    def _parallel(self, stage: Parallel) -> None:
        start, ends = self.end(), []
        for number, plan in enumerate(stage.branches):
            branch = self._branch(self._builder, start)
            branch.extend(plan)
            branch._add(self._builder.add_transform, _tagger(number), "$branch", internal=True)
            ends.append(branch.end())
        self._tail = self._builder.add_stream_transform(
            MergeNode(stage), self._name(stage.name), idempotent=True
        )
        for end in ends:
            self._builder.connect(end, self._tail)

    def _step(self, step: Step) -> None:
        if not step.skips:
            if step.per_document:
                self._attempt(step, None)
            else:
                self._run(step)
            return
        if not step.per_document:
            # The engine skips items, so what succeeds or fails as a whole must be one item.
            def collect(variables: Variables) -> Collector:
                return Collector(self._limit, _as_one_item)

            self.extend([Whole("$collect", step.path, collect, internal=True)])
        if (substitute := step.substitute) is None:
            self._attempt(step, Skip())
            return

        def attempt_or_substitute(line: Line) -> None:
            line._attempt(step, SkipAndNote())
            node = substitute_node(substitute)
            line._add(line._builder.add_stream_transform, node, "$onError", internal=True)

        self._enclose("$step", step, attempt_or_substitute, internal=True)

    def _attempt(self, step: Step, policy: ResiliencePolicy | None) -> None:
        """Adds the step as a per-item composite. Its item is a document, or a list of them all."""
        if step.registered and step.per_document and step.input is None:
            child = _Child(step, step.registered, self._variables, self._limit, per_document=True)
            self._call(child, step, policy)
            return

        def run(line: Line) -> None:
            if not step.per_document:
                line._expand(list, "$each", internal=True)
            line._run(step)

        self._enclose(f"{step.name}.attempt" if step.registered else step.name, step, run, policy)

    def _call(self, child: _Child, step: Step, policy: ResiliencePolicy | None = None) -> None:
        """Adds a registered child.

        A mock may stand in for it, which may change its input and return anything. So it gets a
        copy, and what comes back is checked.
        """
        self.extend([Each("$copy", step.path, "map", isolate, internal=True)])
        self._add(self._builder.add_composite, child, step.name, policy=policy)
        self.extend([admission(step.path)])

    def _enclose(
        self,
        stem: str,
        step: Step,
        fill: Callable[[Line], None],
        policy: ResiliencePolicy | None = None,
        *,
        internal: bool = False,
    ) -> None:
        """Adds a per-item composite, whose nodes `fill` adds.

        Its name is no part of their ids, so a registered child has the same id with or without it.
        """
        prefix = CompositeNaming.join(*CompositeNaming.split(self.end().id)[:-1])
        place = step.path.rpartition(" > ")[2]
        builder = PipelineBuilder(f"{stem} at {place}", composite_id=prefix)
        line = self._branch(builder, builder.add_composite_input(self._name("$input")))
        fill(line)
        builder.connect(line.end(), builder.add_composite_output(self._name(self._output)))
        self._add(
            self._builder.add_composite, draft_of(builder), stem, policy=policy, internal=internal
        )

    def _run(self, step: Step, *, in_line: bool = False) -> None:
        """Binds the variables, makes the input, and runs the body over it."""
        outer = inner = self._variables
        if step.variables:
            inner = frame = Frame(step, outer)
            if step.per_document or step.variables_read_fields:
                node = frame.bind if step.per_document else GlobalsNode(frame, step)
                self._add(self._builder.add_transform, node, "$globals")
        self.extend(_input_of(step))
        if step.registered and not in_line:
            self._call(_Child(step, step.registered, inner, self._limit, per_document=False), step)
        elif inner is outer:
            self.extend(step.body)
        else:
            self.end()
            self._variables = inner
            self.extend(step.body)
            self.end()
            self._variables = outer


class _Child(PipelineDefinition):
    """A registered pipeline, where one step uses it."""

    def __init__(
        self, step: Step, entry: Entry, variables: VariablesOf, limit: int, *, per_document: bool
    ) -> None:
        self.pipeline_name = entry.label
        self._output = output_name(entry.stages)
        self._step = step
        self._variables = variables
        self._limit = limit
        self._per_document = per_document

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        start = builder.add_composite_input("$input", whole_stream=not self._per_document)
        line = Line(builder, start, self._variables, self._limit, self._output)
        if self._per_document:
            line._run(self._step, in_line=True)
        else:
            line.extend(self._step.body)
        builder.connect(line.end(), builder.add_composite_output(self._output))


def _input_of(step: Step) -> Plan:
    source = step.input
    if source is None:
        return []
    if step.per_document or step.input_reads_fields:
        return [Each("$childInput", step.path, "expand", source)]

    def once(variables: Variables) -> Appender:
        return Appender(lambda: source({}, variables), keep_input=False)

    return [Whole("$childInput", step.path, once)]


def _as_one_item(documents: list[Document]) -> list[list[Document]]:
    return [documents]


def _tagger(number: int) -> Callable[[Any], tuple[int, Any]]:
    return lambda document: (number, document)
