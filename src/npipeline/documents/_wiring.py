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
    ChildVariables,
    GlobalsNode,
    MergeNode,
    NowNode,
    Skip,
    SkipAndNote,
    StatefulStageNode,
    VariablesOf,
    item_node,
    substitute_node,
)
from npipeline.documents._plan import (
    Appender,
    ChildStage,
    Collector,
    ItemStage,
    ParallelStage,
    Plan,
    StatefulStage,
)
from npipeline.documents._registry import RegisteredPipeline
from npipeline.documents._values import Document, Variables
from npipeline.extend import draft_of

Handle = NodeHandle[Any, Any]

_BATCH_SIZE = 256
_MAX_FUSED_STAGES = 32  # Each fused stage is a generator, and uses a stack frame.
_ANY_LENGTH = 2**62  # Our flat maps return lists, so they need no limit.


def input_stage(path: str) -> ItemStage:
    """Return the stage that checks and converts documents that come from the user's code."""
    return ItemStage("$admit", path, "map", admit_document, internal=True)


def output_stage(path: str) -> ItemStage:
    """Return the stage that copies documents before they go to the user's code."""
    return ItemStage("$deliver", path, "map", lambda document, _: release(document), internal=True)


def output_name(stages: list[Any]) -> str:
    """Return a name for the output node that includes a digest of the stages.

    Coverage reports tell pipelines apart by their nodes' names, which different stages may share.
    """
    return f"$output.{hashlib.sha256(ascii(stages).encode()).hexdigest()[:8]}"


class NodeChain:
    """Builds a chain of nodes by appending stages. The names of built-in nodes start with `$`.

    Item stages wait in `_pending`, so that they can run inside the next stateful node if one
    follows.
    """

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
        self._pending: list[ItemStage] = []

    def extend(self, plan: Plan) -> None:
        for stage in plan:
            if isinstance(stage, ItemStage):
                self._pending.append(stage)
            elif isinstance(stage, StatefulStage):
                before, self._pending = (
                    self._pending[-_MAX_FUSED_STAGES:],
                    self._pending[:-_MAX_FUSED_STAGES],
                )
                if stage.blocks:
                    self._add(self._builder.add_batch, _BATCH_SIZE, "$batch", internal=True)
                node = StatefulStageNode(before, stage, self._variables)
                internal = stage.internal and all(each.internal for each in before)
                self._add(self._builder.add_stream_transform, node, stage.name, internal=internal)
            elif isinstance(stage, ParallelStage):
                self._parallel(stage)
            elif isinstance(stage, ChildStage):
                self._step(stage)
            else:
                self.extend([output_stage(stage.path)])
                self._add(self._builder.add_composite, stage.definition, stage.name)
                self.extend([input_stage(stage.path)])

    def keep_now(self, variables: dict[str, Any]) -> None:
        """Add the node that saves `variables["NOW"]` in checkpoints."""
        self._add(self._builder.add_transform, NowNode(variables), "$now", internal=True)

    def end(self) -> Handle:
        """Add a node for each pending item stage, and return the last node of the chain."""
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
        """Return a unique node name. The second use of `stem` gives `stem#2`."""
        name = stem
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}#{self._names[stem]}"
        self._names[name] = 1
        return name

    def _add(self, add: Callable[..., Handle], node: object, stem: str, **options: Any) -> None:
        before = self.end()
        if add not in (self._builder.add_batch, self._builder.add_composite):
            options["idempotent"] = True  # A stage has no side effects.
        self._tail = add(node, self._name(stem), **options)
        self._builder.connect(before, self._tail)

    def _expand(self, node: object, stem: str, *, internal: bool) -> None:
        add = self._builder.add_flat_map
        self._add(add, node, stem, max_state_items=_ANY_LENGTH, internal=internal)

    def _branch(self, builder: PipelineBuilder, start: Handle) -> NodeChain:
        return NodeChain(builder, start, self._variables, self._limit, self._output, self._names)

    def _parallel(self, stage: ParallelStage) -> None:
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

    def _step(self, step: ChildStage) -> None:
        if not step.skips:
            if step.per_document:
                self._add_attempt(step, None)
            else:
                self._run(step)
            return
        if not step.per_document:
            # The engine skips items, so what succeeds or fails as a whole must be one item.
            def collect(variables: Variables) -> Collector:
                return Collector(self._limit, _as_one_item)

            self.extend([StatefulStage("$collect", step.path, collect, internal=True)])
        if (substitute := step.substitute) is None:
            self._add_attempt(step, Skip())
            return

        def attempt_or_substitute(chain: NodeChain) -> None:
            chain._add_attempt(step, SkipAndNote())
            node = substitute_node(substitute)
            chain._add(chain._builder.add_stream_transform, node, "$onError", internal=True)

        self._add_per_item_composite("$step", step, attempt_or_substitute, internal=True)

    def _add_attempt(self, step: ChildStage, policy: ResiliencePolicy | None) -> None:
        """Add the child as a per-item composite. Its item is one document, or a list of them all."""
        if step.registered and step.per_document and step.input is None:
            child = _Child(step, step.registered, self._variables, self._limit, per_document=True)
            self._call(child, step, policy)
            return

        def run(chain: NodeChain) -> None:
            if not step.per_document:
                chain._expand(list, "$each", internal=True)
            chain._run(step)

        self._add_per_item_composite(
            f"{step.name}.attempt" if step.registered else step.name, step, run, policy
        )

    def _call(
        self, child: _Child, step: ChildStage, policy: ResiliencePolicy | None = None
    ) -> None:
        """Add a registered child as a composite.

        A test may replace it with a mock, which can change its input and return anything. So the
        child gets a copy of each document, and its outputs are checked.
        """
        self.extend([ItemStage("$copy", step.path, "map", isolate, internal=True)])
        self._add(self._builder.add_composite, child, step.name, policy=policy)
        self.extend([input_stage(step.path)])

    def _add_per_item_composite(
        self,
        stem: str,
        step: ChildStage,
        fill: Callable[[NodeChain], None],
        policy: ResiliencePolicy | None = None,
        *,
        internal: bool = False,
    ) -> None:
        """Add a per-item composite, and call `fill` to add the nodes inside it.

        The composite's name is left out of their ids, so that a registered child has the same id
        whether or not it is wrapped.
        """
        prefix = CompositeNaming.join(*CompositeNaming.split(self.end().id)[:-1])
        place = step.path.rpartition(" > ")[2]
        builder = PipelineBuilder(f"{stem} at {place}", composite_id=prefix)
        chain = self._branch(builder, builder.add_composite_input(self._name("$input")))
        fill(chain)
        builder.connect(chain.end(), builder.add_composite_output(self._name(self._output)))
        self._add(
            self._builder.add_composite, draft_of(builder), stem, policy=policy, internal=internal
        )

    def _run(self, step: ChildStage, *, inline: bool = False) -> None:
        """Add the nodes that bind the child's variables, produce its input, and run its body."""
        outer = inner = self._variables
        if step.variables:
            inner = frame = ChildVariables(step, outer)
            if step.per_document or step.variables_read_fields:
                node = frame.bind if step.per_document else GlobalsNode(frame, step)
                self._add(self._builder.add_transform, node, "$globals")
        self.extend(_input_of(step))
        if step.registered and not inline:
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
    """Defines the sub-pipeline for one use of a registered pipeline."""

    def __init__(
        self,
        step: ChildStage,
        entry: RegisteredPipeline,
        variables: VariablesOf,
        limit: int,
        *,
        per_document: bool,
    ) -> None:
        self.pipeline_name = entry.label
        self._output = output_name(entry.stages)
        self._step = step
        self._variables = variables
        self._limit = limit
        self._per_document = per_document

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        start = builder.add_composite_input("$input", whole_stream=not self._per_document)
        chain = NodeChain(builder, start, self._variables, self._limit, self._output)
        if self._per_document:
            chain._run(self._step, inline=True)
        else:
            chain.extend(self._step.body)
        builder.connect(chain.end(), builder.add_composite_output(self._output))


def _input_of(step: ChildStage) -> Plan:
    source = step.input
    if source is None:
        return []
    if step.per_document or step.input_reads_fields:
        return [ItemStage("$childInput", step.path, "expand", source)]

    def once(variables: Variables) -> Appender:
        return Appender(lambda: source({}, variables), keep_input=False)

    return [StatefulStage("$childInput", step.path, once)]


def _as_one_item(documents: list[Document]) -> list[list[Document]]:
    return [documents]


def _tagger(number: int) -> Callable[[Any], tuple[int, Any]]:
    return lambda document: (number, document)
