"""This is the engine's entry point, which builds a definition's graph and runs it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from random import Random
from typing import TYPE_CHECKING, TypeVar

from npipeline._clock import SYSTEM_CLOCK, Clock
from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError, PipelineValidationError, hide_secrets
from npipeline._graph.builder import PipelineBuilder
from npipeline._graph.code import definition_name
from npipeline._graph.expansion import Expansion, Resolver
from npipeline._graph.nodes import Definition
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._plugins import ExecutionObserver
from npipeline._report import RunReport
from npipeline._runtime.execution import Execution
from npipeline._storage.checkpoint import Checkpoint
from npipeline._storage.files import in_thread
from npipeline._storage.stores import Lease

if TYPE_CHECKING:
    from npipeline._checkpoints.job import OpenJob

T = TypeVar("T")

_SEEDS = (int, float, str, bytes, type(None))


class PipelineRunner:
    """Runs pipelines. It keeps nothing of a run, so one runner can serve many, even at once.

    `resolver(cls)` builds the definitions and nodes that are given as classes, and raises
    `LookupError` for one that it does not know. `random`, a `Random` or a seed for one, drives jitter.
    """

    def __init__(
        self,
        resolver: Resolver | None = None,
        fallback_to_parameterless: bool = False,
        plugins: Iterable[object] = (),
        clock: Clock | None = None,
        random: Random | float | str | bytes | None = None,
    ) -> None:
        if resolver is not None and not callable(resolver):
            raise ConfigurationError(
                "resolver= takes a function of the class. For a dict, pass its __getitem__."
            )
        if not isinstance(plugins, Iterable):
            raise ConfigurationError("plugins= takes a list: write plugins=[the_plugin].")
        if not (isinstance(random, _SEEDS) or hasattr(random, "uniform")):
            raise ConfigurationError(
                f"random= takes a Random, or a number or text to seed one, not {type(random).__name__}."
            )
        self._resolver = resolver
        self._fallback = fallback_to_parameterless
        self._observer = ExecutionObserver(plugins)
        self._clock = clock or SYSTEM_CLOCK
        self._random = Random(random) if isinstance(random, _SEEDS) else random

    def run(self, definition: Definition, context: PipelineContext | None = None) -> RunReport:
        """Run the pipeline on a new event loop, as `run_async` does, and return its report."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise ConfigurationError(
                "An event loop is running here. Use `await runner.run_async(...)`."
            )
        # A loop factory keeps asyncio from replacing this thread's current loop.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(self.run_async(definition, context))

    async def run_async(
        self, definition: Definition, context: PipelineContext | None = None
    ) -> RunReport:
        """Run the pipeline on the current event loop, and return its report.

        Raises `PipelineValidationError`, `PipelineExecutionError` or `PipelineCancelledError`. However the
        run ends, every node has been exited and every task of the engine has ended.
        """
        context = _checked(context)
        with _HidingSecrets(), self._serving(definition, context):
            graph = self._expand(definition, context)
            if any(node.kind is NodeKind.COMPOSITE_INPUT for node in graph.nodes):
                problem = (
                    "It is a sub-pipeline, which gets its items from a parent. Add it to one with "
                    "add_composite(), or test it alone with pipeline_harness."
                )
                raise PipelineValidationError(graph.name, [problem])
            checkpoint = context.checkpoint or context._services.results_in
            if checkpoint is None:
                return await Execution(graph, context, self._random, None, None).execute()
            held = ExitStack()
            try:
                job, lease = await _in_store(checkpoint, _lock, checkpoint, graph, context, held)
                execution = Execution(graph, context, self._random, job, lease)
                if job is None or not job.history.is_kept:
                    return await execution.execute()
                return await _recording_end(execution, job)
            finally:
                await _in_store(checkpoint, held.close)

    def build(
        self, definition: Definition, context: PipelineContext | None = None
    ) -> PipelineGraph:
        """Build and validate the pipeline's graph, as a run does, but open no node."""
        context = _checked(context)
        with _HidingSecrets(), self._serving(definition, context):
            return self._expand(definition, context)

    def _serving(
        self, definition: Definition, context: PipelineContext
    ) -> AbstractContextManager[None]:
        observer, tracer = self._observer, context.observability.tracer
        if tracer is not None:
            from npipeline.telemetry import TracingPlugin  # OpenTelemetry is optional

            if not any(isinstance(plugin, TracingPlugin) for plugin in observer.plugins):
                observer = ExecutionObserver([*observer.plugins, TracingPlugin(tracer)])
        return context._serving(definition_name(definition), self._clock, observer)

    def _expand(self, definition: Definition, context: PipelineContext) -> PipelineGraph:
        expansion = Expansion(
            PipelineBuilder, self._resolver, self._fallback, context._services.observer
        )
        return expansion.build(definition, context)


class _HidingSecrets:
    """Removes secrets from an error that leaves its block, because the caller may print a traceback."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            hide_secrets(error)


def _lock(
    checkpoint: Checkpoint, graph: PipelineGraph, context: PipelineContext, held: ExitStack
) -> tuple[OpenJob | None, Lease]:
    """Lock the checkpoint until `held` is closed. Open its job, unless the run needs only results."""
    if context.checkpoint is None:
        return None, held.enter_context(checkpoint.store.lock(checkpoint.name or graph.name))
    # A run with no checkpoint does not pay for this import.
    from npipeline._checkpoints.job import open_job

    job = open_job(checkpoint, graph, context)
    held.callback(job.close)
    return job, job.lease


async def _recording_end(execution: Execution, job: OpenJob) -> RunReport:
    try:
        report = await execution.execute()
    except BaseException as error:
        await in_thread(job.history.end, execution.report(), error)
        raise
    await in_thread(job.history.end, report, None)
    return report


async def _in_store(checkpoint: Checkpoint, function: Callable[..., T], *arguments: object) -> T:
    if checkpoint.store.blocks:
        return await in_thread(function, *arguments)
    return function(*arguments)


def _checked(context: PipelineContext | None) -> PipelineContext:
    if context is None:
        return PipelineContext()
    if not isinstance(context, PipelineContext):
        raise ConfigurationError(
            f"The context must be a PipelineContext, not {type(context).__name__}. "
            "For parameters, pass PipelineContext(parameters=...)."
        )
    return context
