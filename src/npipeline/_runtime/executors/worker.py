"""Runs one chunk of items on a worker, with the same bound nodes as a local run.

The user's sync code stays in the thread that the executor gave us, and the event loop runs in another. So
that code may call `asyncio.run`, set an alarm or ask Dask for its worker, as in any other task.
"""

from __future__ import annotations

import asyncio
import functools
import multiprocessing
import os
import queue
import signal
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from npipeline._context.context import MAPPINGS, PipelineContext
from npipeline._copying import fingerprint
from npipeline._errors import ExecutorError, add_note, describe_error
from npipeline._graph.code import awaited
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._plugins import NO_ITEM
from npipeline._resilience.breaker import CircuitBreaker
from npipeline._runtime.binding import Binding
from npipeline._runtime.calls.step import Step
from npipeline._runtime.core import tickets
from npipeline._runtime.core.failure import NodeFailure, cause_of, fatal
from npipeline._runtime.core.tasks import error_of
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.executors.copied_state import CopiedState
from npipeline._runtime.executors.packing import (
    CHUNK_SECONDS,
    ChildResult,
    Chunk,
    ObjectTable,
    Raised,
    Reply,
    context_with,
    this_process,
)
from npipeline._runtime.nodes.closing import close, closing_order
from npipeline._runtime.nodes.drops import Drop
from npipeline._runtime.nodes.invocation import Invocation
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.opening import ensure_open
from npipeline._runtime.nodes.run import Run
from npipeline._runtime.nodes.scopes import scope_of
from npipeline._runtime.watermarks.tracker import Watermarks

# No worker hears that a run has ended, so it keeps only the nodes that it used last.
_MOST_KEPT = 16
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


@dataclass
class _Kept:
    """What a worker remembers of one node between its chunks."""

    table: ObjectTable = field(default_factory=ObjectTable)
    breakers: dict[str, CircuitBreaker] = field(default_factory=dict)
    sinks: dict[str, CopiedState] = field(default_factory=dict)


class _PerThread(threading.local):
    """Gives each thread of a worker its own copies of the nodes, so that none is called twice at once."""

    def __init__(self) -> None:
        self.kept: OrderedDict[str, _Kept] = OrderedDict()


_this_thread = _PerThread()


def run_chunk(chunk: Chunk) -> Reply | None:
    """Run a chunk and return the reply, or None to ask for the chunk again with its table."""
    if multiprocessing.parent_process() and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver gets the same Ctrl-C, and stops
    cache = _this_thread.kept
    kept = cache[chunk.node_key] = cache.pop(chunk.node_key, _Kept())
    while len(cache) > _MOST_KEPT:
        cache.popitem(last=False)
    if len(kept.table.objects) < chunk.table_size:
        if chunk.blobs is None:
            return None
        kept.table.load(chunk.blobs)
    if not chunk.items:
        return Reply()
    return run_beside(functools.partial(_serve, chunk, kept))


async def _serve(chunk: Chunk, kept: _Kept, home: Executor) -> Reply:
    table, reply = kept.table, Reply()
    graph: PipelineGraph = table.objects[chunk.node_number]
    services = graph._services
    services.shared.update((id(value), value) for value in table.objects)
    contexts = [context_with(services, table.unpack(state)) for state in chunk.contexts]
    watermarks = Watermarks(graph, services.clock.monotonic)
    run = Run(
        contexts[0],
        Random(),
        watermarks,
        tracked=chunk.tracked,
        follows_paths=chunk.tracked,
        sync_thread=home,
    )
    run.breakers = kept.breakers
    binding = Binding(run, graph)
    [node] = binding.roots
    before = _state_of(node, contexts)
    sinks = [inner for inner in node.subtree() if inner.spec.kind is NodeKind.SINK]
    is_with_driver = chunk.driver == this_process()
    for sink in sinks:
        if sink.id not in kept.sinks:
            kept.sinks[sink.id] = CopiedState(sink.spec, contexts[0], is_with_driver=is_with_driver)
    try:
        try:
            await _work_through(chunk, binding.steps[node.id], contexts, table, reply)
        finally:
            await _close(node)
        if _state_of(node, contexts) != before:
            raise ExecutorError(
                "It wrote to its context, which on a worker is a copy. Return the value with the item."
            )
        for sink in sinks:
            try:
                kept.sinks[sink.id].require_unchanged()
            except ExecutorError as error:
                raise fatal(sink.plan, error) from None
    except Exception as error:
        reply.fatal = table.pack(_raised(error))
    except asyncio.CancelledError:
        if not run.token.cancelled:
            raise
    run.tally()
    reply.counts = {inner.id: inner.report() for inner in node.subtree() if inner is not node}
    reply.stop_requested, reply.cancelled = run.stop.cancelled, run.token.cancelled
    return reply


async def _work_through(
    chunk: Chunk, step: Step, contexts: list[PipelineContext], table: ObjectTable, reply: Reply
) -> None:
    try:
        await ensure_open(Invocation(step.node, step.call, contexts[0], NO_ITEM))
    except Exception as error:
        refusal = table.pack(_raised(error)._replace(while_opening=True))
        reply.results = [(refusal, ())] * len(chunk.items)
        return
    started = time.perf_counter()
    for index, item in chunk.items:
        ticket = tickets.derive(None) if chunk.tracked else None
        outcome = await _outcome(step, contexts[index], item, ticket, table)
        reply.results.append((_packed(outcome, table), () if ticket is None else ticket.path))
        reply.seconds = time.perf_counter() - started
        if chunk.ends_at_error and type(outcome) is Raised:
            return
        # Items have become slow. Other workers can share the rest, and a cancelled run can end.
        if reply.seconds > 3 * CHUNK_SECONDS:
            return


async def _outcome(
    step: Step, context: PipelineContext, packed: Any, ticket: Ticket | None, table: ObjectTable
) -> Any:
    node = step.node
    try:
        result = await step.call(Invocation(node, step.call, context, table.unpack(packed), ticket))
    except Exception as error:
        if isinstance(error, NodeFailure) and error.fatal:
            raise
        return _raised(error)
    if node.spec.child is not None:
        child, entries = result
        scope = scope_of(child)
        for action in scope.deferred:
            if not isinstance(action, Drop):  # nothing else can be sent to the driver
                await awaited(action())
        result = ChildResult(
            entries if ticket is None else [entry.item for entry in entries],
            [(drop.node.id, drop.dead_letter) for drop in scope.deferred if isinstance(drop, Drop)],
            None if scope.ticket is None else scope.ticket.fate,
        )
    return None if node.spec.kind is NodeKind.SINK else result


def _packed(outcome: Any, table: ObjectTable) -> Any:
    try:
        return table.pack(outcome)
    except Exception as error:
        what = describe_error(outcome.error) if type(outcome) is Raised else "Its result"
        problem = describe_error(error)
        message = f"{what} cannot be sent from the worker ({problem}). Use plain data."
        return table.pack(Raised(ExecutorError(message)))


async def _close(node: Node) -> None:
    """Close the nodes after each chunk, so that what they saved is safe before its items settle."""
    closings: list[Callable[[], Awaitable[None]]] = [
        functools.partial(close, inner, None) for inner in closing_order([node])
    ]
    closings += [finalize for _, finalize in node.run.finalizers]
    errors = [await error_of(closing()) for closing in closings]
    node.run.end_threads()
    for error in errors:
        if error is not None:
            raise error


def _state_of(node: Node, contexts: list[PipelineContext]) -> int | None:
    if node.spec.code is None or not node.spec.code.takes_context:
        return None
    return fingerprint(
        [getattr(each, name) for each in contexts for name in MAPPINGS], node.run.shared
    )


def _raised(error: BaseException) -> Raised:
    raised = Raised(cause_of(error))
    if isinstance(error, NodeFailure):
        raised = Raised(
            error.error, error.plan.id, error.note, error.fatal, raised_by=error.raised_by
        )
    frames = traceback.extract_tb(raised.error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<npipeline"))]
    if own:
        add_note(raised.error, "On the worker:\n" + "".join(traceback.format_list(own)).rstrip())
    return raised


T = TypeVar("T")


class _Home(Executor):
    """An executor whose jobs run one at a time, in the thread that takes them from `jobs`."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        self.jobs.put(job)
        return future


def run_beside(main: Callable[[Executor], Coroutine[Any, Any, T]]) -> T:
    """Run `main(home)` on a loop in another thread, while this thread runs what is sent to `home`."""
    home = _Home()

    def run_loop() -> T:
        try:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(main(home))
        finally:
            home.jobs.put(None)

    with ThreadPoolExecutor(1, "npipeline worker") as other:
        result = other.submit(copy_context().run, run_loop)
        while (job := home.jobs.get()) is not None:
            job()
        return result.result()
