"""One run from start to finish: open, flow, close, report."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from random import Random
from typing import NoReturn

from npipeline._context.context import RUNNING, PipelineContext
from npipeline._errors import PipelineCancelledError, PipelineExecutionError, describe_error
from npipeline._graph.code import as_resource, awaited
from npipeline._graph.nodes import StatefulNode
from npipeline._graph.specs import PipelineGraph
from npipeline._report import Fate, NodeExecutionStatus, RunReport
from npipeline._runtime.binding import bind
from npipeline._runtime.failure import NodeFailure, blame, cause_of
from npipeline._runtime.lifecycle import Holding, closing_order
from npipeline._runtime.node import Node
from npipeline._runtime.recovery import STRAY_CANCELLATION
from npipeline._runtime.run import Run
from npipeline._runtime.settlement import publish


class Execution:
    def __init__(self, graph: PipelineGraph, context: PipelineContext, random: Random) -> None:
        services = context._services
        tracked = (
            services.lineage_sink is not None
            or services.observer.implements("npipeline_item_settled")
            or any(node.on_settled is not None for node in graph.walk())
        )
        self._graph = graph
        self._run = Run(context, random, tracked=tracked)
        self._nodes, self._flow = bind(self._run, graph)
        self._letter_sinks: dict[int, tuple[Node, Holding]] = {}
        self._started_at = self._run.clock.monotonic()
        self._ended_at: float | None = None
        self._error: BaseException | None = None
        self._interruptible: asyncio.Task[None] | None = None
        self._halted = False
        for node in self._run.nodes.values():
            node.services.progress = self.report

    def report(self) -> RunReport:
        run = self._run
        for segment in run.segments:
            segment.tally()
        now = run.clock.monotonic() if self._ended_at is None else self._ended_at
        return RunReport(
            pipeline_name=self._graph.name,
            run_id=run.context.run_identity.run_id,
            nodes={spec.id: run.nodes[spec.id].report() for spec in self._graph.walk()},
            duration=now - self._started_at,
            stopped=run.stopped_early,
        )

    async def execute(self) -> RunReport:
        run, loop = self._run, asyncio.get_running_loop()

        def from_any_thread(action: Callable[[], None]) -> Callable[[], None]:
            def listener() -> None:
                run.interrupt()
                loop.call_soon_threadsafe(action)

            return listener

        run.plugins.call("npipeline_run_started", context=run.context, graph=self._graph)
        # In a task of its own, so that the caller's cancellation cannot cut the closing short.
        supervisor = asyncio.create_task(self._supervise(), name=f"npipeline {self._graph.name}")
        cancelled = None
        with (
            run.token.listening(from_any_thread(self._halt)),
            run.stop.listening(from_any_thread(self._stop)),
        ):
            while not supervisor.done():
                try:
                    await asyncio.wait([supervisor])
                except asyncio.CancelledError as error:
                    if cancelled is not None:
                        run.forced = True
                        supervisor.cancel()
                    cancelled = error
                    self._halt()
        if not supervisor.cancelled():
            supervisor.result()
        self._ended_at = run.clock.monotonic()
        report = self.report()
        failure = cancelled or self._public_error(report)
        run.plugins.call(
            "npipeline_run_finished", context=run.context, report=report, error=failure
        )
        if failure is not None:
            raise failure
        return report

    def _halt(self) -> None:
        self._halted = True
        if self._interruptible is not None:
            self._run.cancel(self._interruptible)
            self._run.interrupt()
            self._interruptible = None

    def _stop(self) -> None:
        for interrupt in tuple(self._run.on_stop):
            interrupt()

    async def _supervise(self) -> None:
        RUNNING.set(self._run.context)
        self._interruptible = asyncio.current_task()
        await self._step(self._nodes[0], self._open_and_flow)
        self._interruptible = None
        await self._close()

    async def _open_and_flow(self) -> None:
        if self._halted:
            raise asyncio.CancelledError
        self._run.raise_if_cancelling()
        for node in self._run.nodes.values():
            await self._prepare(node)
        for node in reversed(self._nodes):
            await node.life.start()
            self._run.raise_if_cancelling()
        await self._flow.run(self._run.context, _no_parent, _no_parent)

    async def _prepare(self, node: Node) -> None:
        code, registry = node.spec.code, node.services.stateful_registry
        sink = node.services.dead_letter_sink
        try:
            if (
                registry is not None
                and code is not None
                and isinstance(code.instance, StatefulNode)
            ):
                await awaited(registry.register(node.id, code.instance))
        except Exception as error:
            raise blame(
                node, error, "The stateful registry refused it, so the run did not start."
            ) from None
        if sink is not None and id(sink) not in self._letter_sinks:
            holding = Holding(as_resource(sink))
            self._letter_sinks[id(sink)] = node, holding
            try:
                await node.calling(holding.enter())
            except Exception as error:
                raise blame(node, error, "The dead-letter sink could not be opened.") from None

    async def _close(self) -> None:
        run = self._run
        nodes = list(closing_order(self._nodes))
        acknowledging = [node for node in nodes if node.spec.on_settled is not None]
        for node in nodes:
            if node not in acknowledging:
                await self._exit(node, node.life.close)
        if self._error is None and run.saved_on_exit:
            await self._step(nodes[0], self._settle_saved)
        for node, finalize in run.finalizers:
            await self._step(node, finalize)
        for node in acknowledging:
            await self._exit(node, node.life.close)
        for node, holding in self._letter_sinks.values():
            await self._exit(node, holding.exit)
        for origin in tuple(run.unsettled):
            source = run.nodes[origin.source_id]
            await self._step(source, functools.partial(publish, source, origin, Fate.UNFINISHED))
        self._set_final_statuses()
        if run.plugins.implements("npipeline_node_finished"):
            report = self.report()
            for node in nodes:
                if node.life.started:
                    await self._step(node, functools.partial(self._announce_finished, node, report))

    async def _settle_saved(self) -> None:
        for ticket in self._run.saved_on_exit:
            await ticket.release(Fate.SAVED)

    async def _exit(
        self, node: Node, exit_with: Callable[[BaseException | None], Awaitable[None]]
    ) -> None:
        await self._step(
            node,
            functools.partial(exit_with, None if self._error is None else cause_of(self._error)),
        )

    async def _step(self, node: Node, action: Callable[[], Awaitable[None]]) -> None:
        """Do one thing, whatever went wrong before. The first error is the run's."""
        try:
            await action()
        except BaseException as raised:
            error = blame(node, raised) if isinstance(raised, Exception) else raised
            if isinstance(error, asyncio.CancelledError) and not (
                self._halted or self._run.token.cancelled
            ):
                error = NodeFailure(node, error, STRAY_CANCELLATION, fatal=True)
            if self._error is None:
                self._error = error
            elif isinstance(error, NodeFailure):
                error.node.finish(NodeExecutionStatus.FAILED)
                node.services.logger.error(
                    "Node %r also failed", error.node.id, exc_info=error.error
                )

    def _set_final_statuses(self) -> None:
        if isinstance(self._error, NodeFailure):
            for node in (self._error.node, *self._error.node.ancestry()):
                node.finish(NodeExecutionStatus.FAILED)
        rest = (
            NodeExecutionStatus.COMPLETED if self._error is None else NodeExecutionStatus.CANCELLED
        )
        for node in self._run.nodes.values():
            node.finish(rest)

    async def _announce_finished(self, node: Node, report: RunReport) -> None:
        counts, context = report.nodes[node.id], self._run.context
        node.announce("npipeline_node_finished", node_id=node.id, report=counts, context=context)

    def _public_error(self, report: RunReport) -> BaseException | None:
        error = self._error
        if isinstance(error, asyncio.CancelledError):
            message = f"Pipeline {self._graph.name!r} was cancelled through its cancellation token."
            return PipelineCancelledError(message, report)
        if not isinstance(error, NodeFailure):
            return error
        message = f"Node {error.node.id!r} failed: {describe_error(error.error)}\n{error.note}"
        public = PipelineExecutionError(message.rstrip(), error.node.id, report)
        public.__cause__ = error.error
        return public


def _no_parent(_: object) -> NoReturn:
    raise AssertionError("the runner refuses a sub-pipeline as the root")
