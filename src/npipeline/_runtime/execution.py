"""Takes one run from start to finish: it opens the nodes, moves the items, closes the nodes and reports.

Whatever goes wrong, every node that was entered is exited, and the run fails with the first error.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn

from npipeline._context.context import RUNNING, PipelineContext
from npipeline._errors import (
    CheckpointError,
    PipelineCancelledError,
    PipelineExecutionError,
    describe_error,
    hide_secrets,
)
from npipeline._graph.participant import DELIVERY, LOCK_CHECK
from npipeline._graph.reach import file_sink_of
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._graph.validation import replacing_sink_of
from npipeline._plugins import WORK
from npipeline._report import Fate, NodeExecutionStatus, Resumed, RunReport
from npipeline._runtime.acknowledgement import refuse_endless_waits
from npipeline._runtime.binding import Binding
from npipeline._runtime.core.activity import TASK_STATE
from npipeline._runtime.core.failure import STRAY_CANCELLATION, NodeFailure, cause_of, fatal
from npipeline._runtime.core.plan import NodePlan
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.nodes import closing, opening
from npipeline._runtime.nodes.drops import emptied_by_drops
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.resources import (
    RunParticipant,
    participants_of,
    register_stateful,
    resources_of,
)
from npipeline._runtime.nodes.run import TaskSet
from npipeline._runtime.nodes.scopes import settle
from npipeline._runtime.setup import dispatcher_for, new_run, set_budgets, set_results
from npipeline._storage.files import in_thread
from npipeline._storage.stores import Lease

if TYPE_CHECKING:
    from npipeline._checkpoints.job import OpenJob

_SET_BY_A_RUN: tuple[ContextVar[Any], ...] = (TASK_STATE, DELIVERY, LOCK_CHECK, WORK)


class CheckpointFailedError(PipelineExecutionError, CheckpointError):
    """A run that was under way could not take a checkpoint."""


class Execution:
    """One run of one graph. It is executed once, and its report stays readable afterwards."""

    def __init__(
        self,
        graph: PipelineGraph,
        context: PipelineContext,
        random: Random,
        job: OpenJob | None,
        lease: Lease | None,
    ) -> None:
        self._graph = graph
        self._job = job
        self._run = run = new_run(graph, context, random, job)
        set_results(run, graph, lease)
        self._binding = Binding(run, graph, dispatcher_for)
        self._nodes = self._binding.nodes
        self._root = self._binding.roots[0].plan
        self._parts = participants_of(self._nodes.values())
        self._checkpointer: Checkpointer | None = None
        if job is not None and context.checkpoint is not None:
            # This module is slow to import.
            from npipeline._runtime.checkpointing.checkpointer import Checkpointer

            self._checkpointer = Checkpointer(
                context.checkpoint, job, run, self._binding, self._parts
            )
        self._resources = list(resources_of(self._nodes.values()))
        self._started_at = run.clock.monotonic()
        self._ended_at: float | None = None
        self._error: BaseException | None = None
        self._interruptible: asyncio.Task[None] | None = None
        self._halted = self._has_flowed = False
        self._budgets = set_budgets(run, graph, self._resumed, self._nodes)
        for node in self._nodes.values():
            node.services.progress = self.report

    @property
    def _resumed(self) -> Resumed | None:
        return None if self._checkpointer is None else self._checkpointer.resumed

    def report(self) -> RunReport:
        run = self._run
        run.tally()
        now = run.clock.monotonic() if self._ended_at is None else self._ended_at
        return RunReport(
            pipeline_name=self._graph.name,
            run_id=run.context.run_identity.run_id,
            nodes={spec.id: self._nodes[spec.id].report() for spec in self._graph.walk()},
            duration=now - self._started_at,
            stopped=run.stopped_early,
            resumed=self._resumed,
            already_finished=self._job is not None and self._job.already_finished,
        )

    async def execute(self) -> RunReport:
        run, loop = self._run, asyncio.get_running_loop()

        def from_any_thread(action: Callable[[], None]) -> Callable[[], None]:
            def listener() -> None:
                run.pacer.interrupt()
                loop.call_soon_threadsafe(action)

            return listener

        run.plugins.call("npipeline_run_started", context=run.context, graph=self._graph)
        # The run has a task of its own, so that the caller's cancellation cannot interrupt the closing.
        supervisor = start_task(self._supervise, self._graph.name)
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
                        run.canceller.is_forced = True
                        supervisor.cancel()
                    cancelled = error
                    self._halt()
        run.end_threads()
        if not supervisor.cancelled():
            supervisor.result()
        self._ended_at = run.clock.monotonic()
        report = self.report()
        for node in self._nodes.values():  # the context outlives the run, and must not keep it
            node.services.progress = lambda: report
        run.forget_nodes()
        failure = cancelled or self._public_error(report)
        if failure is not None:
            hide_secrets(failure)  # a plugin may log its traceback
        run.plugins.call(
            "npipeline_run_finished", context=run.context, report=report, error=failure
        )
        if failure is not None:
            raise failure
        return report

    def _halt(self) -> None:
        self._halted = True
        self._run.canceller.stop_giving_grace()
        if self._interruptible is not None:
            self._run.cancel(self._interruptible)
            self._interruptible = None

    def _stop(self) -> None:
        for interrupt in tuple(self._run.on_stop):
            interrupt()

    async def _supervise(self) -> None:
        RUNNING.set(self._run.context)
        for variable in _SET_BY_A_RUN:
            variable.set(None)  # a node may have started this run inside another
        self._interruptible = asyncio.current_task()
        await self._do(self._root, self._open_and_flow)
        self._interruptible = None
        await self._close()

    async def _open_and_flow(self) -> None:
        run, checkpointer = self._run, self._checkpointer
        if self._halted:
            raise asyncio.CancelledError
        run.raise_if_cancelling()
        if self._job is not None and self._job.already_finished:
            logger = run.context.observability.logger
            name = run.context.checkpoint and run.context.checkpoint.job
            logger.warning("The job %r has finished before, so it was not run again", name)
            return
        only_publishes = checkpointer is not None and checkpointer.is_publishing
        if only_publishes:
            self._parts[:] = [part for part in self._parts if not part.is_source]
        for part in self._parts:
            await self._join_job(part)
        if self._job is not None and self._job.history.is_kept:
            await in_thread(self._job.history.begin)
        if checkpointer is not None:
            await checkpointer.restore()
        for node in self._nodes.values():
            await register_stateful(node)
        for each in self._resources:
            await each.enter()
        publishers = [part.node for part in self._parts if part.is_node]
        for node in publishers if only_publishes else reversed(self._binding.roots):
            await opening.start(node)
            run.raise_if_cancelling()
        if checkpointer is not None:
            await checkpointer.commit_again()
        if not only_publishes:
            await self._flow()
            for budget in () if run.stopped_early else self._budgets:
                budget.judge_whole_input()

    async def _flow(self) -> None:
        run, checkpointer = self._run, self._checkpointer

        async def flow() -> None:
            await self._binding.flow.run(run.context, _no_parent, _no_parent)
            self._has_flowed = True
            if checkpointer is not None:
                checkpointer.pauser.end()
            elif run.activity is not None:
                run.cancel(companion)

        def abandon_flow() -> None:
            assert run.activity is not None
            run.canceller.unprotected = run.activity.waiting_tasks
            run.cancel(flowing)

        if checkpointer is not None:
            await checkpointer.note_start()
        if run.activity is None:
            await flow()
            return
        tasks = TaskSet(run, is_tracked=False)
        flowing = tasks.spawn(self._root, flow)
        if checkpointer is None:
            work = functools.partial(refuse_endless_waits, run.activity, self._binding.settlements)
        else:
            work = functools.partial(checkpointer.pauser.keep_taking, abandon_flow)
        companion = tasks.spawn(self._root, work)
        await tasks.join()

    async def _join_job(self, part: RunParticipant) -> None:
        if part.is_source:
            source = part.node.plan
            plans = (node.plan for node in self._nodes.values() if node is not part.node)
            downstream = [
                plan.spec
                for plan in plans
                if plan.per_item == source.per_item and source.spec in plan.upstream()
            ]
            await self._ask(part, part.participant.note_place, source.spec, downstream)
        checkpointer = self._checkpointer
        job = checkpointer and checkpointer.job_for(part)
        state = checkpointer.state_for(part) if checkpointer and job else None
        try:
            await self._ask(part, part.participant.join_job, job, state)
        except NodeFailure as failure:
            if isinstance(failure.error, CheckpointError):
                self._error = failure.error  # the runner raises such a refusal unwrapped
            raise

    async def _ask(
        self, part: RunParticipant, method: Callable[..., object], *arguments: object
    ) -> None:
        node = part.node
        try:
            await node.invoke("checkpoint", method, *arguments, is_own=part.is_node)
        except Exception as error:
            raise fatal(node.plan, error, raised_by="node") from None

    async def _close(self) -> None:
        """Close ordinary nodes, then sinks that publish their output, then sources that acknowledge."""
        run, checkpointer = self._run, self._checkpointer
        nodes = list(closing.closing_order(self._binding.roots))
        publishers = {part.node for part in self._parts if part.is_node}
        publishers = {node for node in publishers if node.spec.kind is NodeKind.SINK}
        acknowledging = {node for node in nodes if node.spec.on_settled is not None}
        last_snapshot = None

        async def wind_up() -> None:
            nonlocal last_snapshot
            await self._prepare(sources=True)
            if checkpointer is None:
                await self._prepare(sources=False)
            else:
                last_snapshot = await checkpointer.capture_last()

        if self._error is None and self._has_flowed:
            await self._do(self._root, wind_up)
        await self._exit(
            [node for node in nodes if node not in publishers and node not in acknowledging]
        )
        if self._error is None and checkpointer is not None and last_snapshot is not None:
            prepare = functools.partial(self._prepare, sources=False)
            save = functools.partial(checkpointer.save_last, last_snapshot, prepare)
            await self._do(self._root, save)
        await self._exit([node for node in nodes if node in publishers])
        finished = self._error is None and not run.stopped_early
        for part in self._parts:
            if part.is_node and (sink := replacing_sink_of(part.node.spec)) is not None:
                end_run = functools.partial(self._ask, part, sink.end_run, finished)
                await self._do(part.node.plan, end_run)
        if self._error is None and run.saved_on_exit:
            await self._do(self._root, self._settle_saved)
        for plan, finalize in run.finalizers:
            await self._do(plan, finalize)
        await self._exit([node for node in nodes if node in acknowledging])
        for each in reversed(self._resources):
            if each.entered.is_entered:
                await self._do(each.node.plan, functools.partial(each.exit, self._cause))
        for settlement in self._binding.settlements:
            for origin in settlement.unfinished():
                publish = functools.partial(settlement.publish_unfinished, origin)
                await self._do(settlement.node.plan, publish)
        self._set_final_statuses()
        if run.plugins.implements("npipeline_node_finished"):
            report = self.report()
            for node in nodes:
                if node.lifecycle.started:
                    await self._do(
                        node.plan, functools.partial(self._announce_finished, node, report)
                    )

    def _keep_outputs_if_all_was_dropped(self) -> None:
        specs = [part.node.spec for part in self._parts if part.is_node]
        keepers = {s.id: file.keep_old_file for s in specs if (file := file_sink_of(s))}
        keepers |= {s.id: table.keep_old_rows for s in specs if (table := replacing_sink_of(s))}
        if not keepers or self._run.stopped_early:
            return
        counts = self.report().nodes if self._checkpointer is None else self._checkpointer.counts()
        for node_id in keepers.keys() & emptied_by_drops(self._graph, counts):
            keepers[node_id]()

    async def _prepare(self, *, sources: bool) -> None:
        if not sources:
            self._keep_outputs_if_all_was_dropped()
        for part in self._parts:
            if part.is_source == sources:
                await self._ask(part, part.participant.prepare)

    @property
    def _cause(self) -> BaseException | None:
        return None if self._error is None else cause_of(self._error)

    async def _exit(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.lifecycle.entered.is_entered:
                await self._do(node.plan, functools.partial(closing.close, node, self._cause))

    async def _settle_saved(self) -> None:
        for ticket in self._run.saved_on_exit:
            await settle(ticket, Fate.SAVED, self._run.context)

    async def _do(self, plan: NodePlan, action: Callable[[], Awaitable[None]]) -> None:
        """Run `action` even if the run has failed. Keep the run's first error, and log later ones."""
        had_failed = self._error is not None
        try:
            await action()
        except BaseException as raised:
            error = fatal(plan, raised) if isinstance(raised, Exception) else raised
            if isinstance(error, asyncio.CancelledError) and not (
                self._halted or self._run.token.cancelled
            ):
                error = NodeFailure(plan, error, STRAY_CANCELLATION, fatal=True)
            if self._error is None:
                self._error = error
            elif had_failed and isinstance(error, NodeFailure):
                self._nodes[error.plan.id].finish(NodeExecutionStatus.FAILED)
                message = "Node %r also failed: %s"
                plan.services.logger.error(message, error.plan.id, describe_error(error.error))

    def _set_final_statuses(self) -> None:
        if isinstance(self._error, NodeFailure) and not self._error.is_store_failure:
            for plan in (self._error.plan, *self._error.plan.ancestry()):
                self._nodes[plan.id].finish(NodeExecutionStatus.FAILED)
        rest = (
            NodeExecutionStatus.COMPLETED if self._error is None else NodeExecutionStatus.CANCELLED
        )
        for node in self._nodes.values():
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
        subject = "A checkpoint" if error.is_store_failure else f"Node {error.plan.id!r}"
        message = f"{subject} failed: {describe_error(error.error)}\n{error.note}".rstrip()
        is_checkpoint = error.is_store_failure or isinstance(error.error, CheckpointError)
        cls = CheckpointFailedError if is_checkpoint else PipelineExecutionError
        public = cls(message, error.plan.id, report, error.raised_by)
        public.__cause__ = error.error
        return public


def _no_parent(_: object) -> NoReturn:
    raise AssertionError("the runner refuses a sub-pipeline as the root")
