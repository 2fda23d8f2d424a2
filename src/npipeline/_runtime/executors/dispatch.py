"""Sends a node's attempts to its executor in chunks.

Policies, ordering and counts stay in the process that runs the pipeline, which we call the driver.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import signal
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, InvalidStateError, ProcessPoolExecutor
from typing import Any, NamedTuple

from npipeline._context.context import MAPPINGS, ChildContext, PipelineContext
from npipeline._context.members import Scope
from npipeline._errors import ExecutorError, PipelineValidationError, describe_error
from npipeline._graph.specs import PipelineGraph
from npipeline._runtime.core import tickets
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.tasks import start_task, wait_through_cancellation
from npipeline._runtime.executors.packing import (
    CHUNK_SECONDS,
    ChildResult,
    Chunk,
    ObjectTable,
    Raised,
    Reply,
    can_pack,
    snapshot,
)
from npipeline._runtime.executors.worker import run_chunk
from npipeline._runtime.nodes.drops import Drop
from npipeline._runtime.nodes.invocation import Invocation, Subject
from npipeline._runtime.nodes.node import COUNTS, Node

_LARGEST_CHUNK = 256
_CHUNK_BYTES = 1 << 20
# Skips and dead letters are counted when they are committed, which happens in this process.
_COUNTS_FROM_WORKERS = set(COUNTS) - {"skipped", "dead_lettered", "held_back"}


class _PendingAttempt(NamedTuple):
    """One attempt that waits for its chunk. `item` is already packed."""

    context: PipelineContext
    item: Any
    result: asyncio.Future[Any]


class Dispatcher:
    """Takes the place of a node that has an executor. Entering it checks that a worker can load it."""

    def __init__(self, node: Node) -> None:
        assert node.spec.executor is not None
        self._node = node
        self._nodes = {inner.id: inner for inner in node.subtree()}
        self._executor = node.spec.executor
        workers = getattr(self._executor, "_max_workers", None) or os.cpu_count() or 1
        self._most_in_flight = node.spec.concurrency or 2 * workers
        self._table = ObjectTable(node.run.shared)
        self._node_key = uuid.uuid4().hex
        self._serials = itertools.count()
        self._waiting: deque[_PendingAttempt] = deque()
        # If a restart may be what fixes the node, a chunk ends at its first error. The next attempt is then
        # sent in a chunk of its own, so that it finds the node newly entered.
        self._restarts = any(inner.spec.has_lifecycle for inner in node.subtree()) and any(
            each.may_restart for each in (node.plan, *node.plan.ancestry())
        )
        self._waiting_alone: deque[_PendingAttempt] = deque()
        self._in_flight: set[asyncio.Task[None]] = set()
        self._dispatch_is_due = False
        self._broken: NodeFailure | None = None
        inner = node.services if node.spec.child is None else node.spec.child._services
        self._child_services = dataclasses.replace(inner, inherited_mappings=())
        self._set_chunk_size(1)
        self._node_number = self._pack_node()
        node.lifecycle.entered.resource = self

    def slots(self) -> int:
        return self._slots

    async def __aenter__(self) -> None:
        await self._exchange([], "A worker could not load it", sends_table=True)

    async def __aexit__(self, *error: object) -> None:
        self._waiting.clear()
        self._waiting_alone.clear()
        for task in self._in_flight:
            task.cancel()
        await asyncio.gather(*self._in_flight, return_exceptions=True)

    async def call(self, invocation: Invocation) -> Any:
        if self._broken is not None:
            raise self._broken
        invocation.subject = Subject.ITEM
        try:
            item = self._table.pack(invocation.item)
        except Exception as error:
            message = (
                f"The item cannot be sent to a worker ({describe_error(error)}). Send plain data."
            )
            raise ExecutorError(message) from error
        self._allow_for(item)
        pending = _PendingAttempt(
            invocation.context, item, asyncio.get_running_loop().create_future()
        )
        is_alone = self._restarts and invocation.number > 1
        (self._waiting_alone if is_alone else self._waiting).append(pending)
        self._dispatch_soon()
        packed, path = await pending.result
        if invocation.provenance is not None and self._node.plan.in_lineage:
            for node_id in path:
                invocation.provenance.visit(node_id)
        self._allow_for(packed)
        result = self._table.unpack(packed)
        if type(result) is Raised:
            if result.while_opening:  # the item is not to blame, so no policy may drop it
                invocation.subject = Subject.OPENING
            raise self._error_from(result)
        return self._child_from(result, invocation) if type(result) is ChildResult else result

    def _dispatch_soon(self) -> None:
        # We wait one turn of the event loop, so that the attempts of this turn travel together.
        if not self._dispatch_is_due and len(self._in_flight) < self._most_in_flight:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while (queue := self._waiting_alone or self._waiting) and (
            free := self._most_in_flight - len(self._in_flight)
        ):
            largest = self._chunk_size if queue is self._waiting else 1
            taken = (queue.popleft() for _ in range(min(largest, math.ceil(len(queue) / free))))
            if attempts := [pending for pending in taken if not pending.result.done()]:
                task = start_task(functools.partial(self._run, attempts), self._node.id)
                self._in_flight.add(task)
                task.add_done_callback(self._chunk_returned)

    def _chunk_returned(self, task: asyncio.Task[None]) -> None:
        self._in_flight.discard(task)
        self._dispatch_soon()

    async def _run(self, attempts: list[_PendingAttempt]) -> None:
        try:
            reply = await self._exchange(attempts, "Its executor failed", sends_table=False)
            self._take_in(reply)
        except Exception as error:
            self._broken = self._broken or fatal(self._node.plan, error)
            for pending in (*attempts, *self._waiting, *self._waiting_alone):
                if not pending.result.done():
                    pending.result.set_exception(self._broken)
            return
        for pending, result in zip(attempts, reply.results, strict=False):
            if not pending.result.done():
                pending.result.set_result(result)
        if not reply.cancelled:
            self._waiting.extendleft(reversed(attempts[len(reply.results) :]))

    async def _exchange(
        self, attempts: list[_PendingAttempt], trouble: str, *, sends_table: bool
    ) -> Reply:
        contexts = {id(pending.context): pending.context for pending in attempts}
        indexes = {key: index for index, key in enumerate(contexts)}
        states = [self._table.pack(snapshot(each, self._mappings())) for each in contexts.values()]
        items = [(indexes[id(pending.context)], pending.item) for pending in attempts]
        while True:
            blobs = list(self._table.blobs)
            chunk = Chunk(
                node_key=self._node_key,
                serial=next(self._serials),
                node_number=self._node_number,
                table_size=len(blobs),
                blobs=blobs if sends_table else None,
                tracked=self._node.run.tracked,
                ends_at_error=self._restarts,
                contexts=states,
                items=items,
            )
            try:
                reply = await self._submit(chunk)
            except Exception as error:
                problem = ExecutorError(
                    f"{trouble} ({describe_error(error).removesuffix('.')}). Check that the "
                    f"executor of {self._node.id!r} has not been shut down, and that its workers "
                    "can import the node's code and have enough memory."
                )
                problem.__cause__ = error
                raise fatal(self._node.plan, problem) from None
            if reply is not None:
                return reply
            sends_table = True

    async def _submit(self, chunk: Chunk) -> Reply | None:
        future = submit(self._executor, chunk)
        answer = asyncio.wrap_future(future)
        try:
            await asyncio.wait([answer])
        except asyncio.CancelledError:
            future.cancel()
            # A chunk that has started cannot be stopped.
            await wait_through_cancellation(answer, lambda: self._node.run.canceller.is_forced)
            if answer.done() and not answer.cancelled():
                answer.exception()
            raise
        if answer.cancelled():
            raise ExecutorError("the task was cancelled by the executor.")
        error = answer.exception()
        if error is not None and not isinstance(error, Exception):
            raise ExecutorError(f"the task ended with {describe_error(error)}.")
        return answer.result()

    def _take_in(self, reply: Reply) -> None:
        run = self._node.run
        for node_id, counts in reply.counts.items():
            inner = self._nodes[node_id].counts
            for name in _COUNTS_FROM_WORKERS:
                setattr(inner, name, getattr(inner, name) + getattr(counts, name))
        if reply.stop_requested:
            run.stop.cancel()
        if reply.cancelled:
            run.token.cancel()
        if reply.fatal is not None:
            raise self._error_from(self._table.unpack(reply.fatal)._replace(fatal=True))
        fitting = int(CHUNK_SECONDS * len(reply.results) / max(reply.seconds, 1e-6))
        self._set_chunk_size(max(1, min(fitting, 2 * self._chunk_size, _LARGEST_CHUNK)))

    def _allow_for(self, packed: Any) -> None:
        """Shrink the chunks when items or results are big, so that few of them are in memory at once."""
        if isinstance(packed, bytes | str) and len(packed) * self._chunk_size > _CHUNK_BYTES:
            self._set_chunk_size(max(1, _CHUNK_BYTES // len(packed)))

    def _set_chunk_size(self, size: int) -> None:
        if self._node.spec.admits_each_call or self._node.spec.once is not None:
            # An item that waited in a chunk could run past an open breaker or a rate limit, and
            # a result that waited in one would be lost in a kill.
            self._chunk_size, self._slots = 1, self._most_in_flight
            return
        self._chunk_size = size
        # We allow twice what is in flight, so that a full chunk is ready whenever one comes back.
        self._slots = 2 * size * self._most_in_flight

    def _error_from(self, raised: Raised) -> BaseException:
        if raised.node_id is None and not raised.fatal:
            return raised.error
        origin = self._nodes[raised.node_id or self._node.id].plan
        return NodeFailure(
            origin, raised.error, raised.note, fatal=raised.fatal, raised_by=raised.raised_by
        )

    def _child_from(
        self, outcome: ChildResult, invocation: Invocation
    ) -> tuple[ChildContext, list[Any]]:
        """Rebuild from a worker's result what `child_call` returns for a local composite."""
        ticket = invocation.provenance
        child = ChildContext(invocation.context, self._child_services)
        child._scope = Scope(
            [Drop(self._nodes[name], child, dead_letter) for name, dead_letter in outcome.drops]
        )
        if ticket is None:
            return child, outcome.outputs
        child._scope.ticket = tickets.ScopeTicket(ticket)
        child._scope.ticket.mark(outcome.fate)
        return child, [
            tickets.derive((ticket.key, index), item=item)
            for index, item in enumerate(outcome.outputs)
        ]

    def _mappings(self) -> tuple[str, ...]:
        spec = self._node.spec
        if spec.child is not None:
            return spec.child._services.inherited_mappings
        return MAPPINGS if spec.code is not None and spec.code.takes_context else ()

    def _pack_node(self) -> int:
        node = self._node
        # The node's options are applied here, except the timeout, which must not count the queueing.
        kept_here = (
            "executor",
            "policy",
            "effective_policy",
            "circuit_breaker",
            "rate_limit",
            "concurrency",
            "order_by",
            "once",
        )
        changes: dict[str, Any] = dict.fromkeys(kept_here)
        spec = dataclasses.replace(node.spec, **changes)
        services = dataclasses.replace(node.services, resilience_policy=None)
        graph = PipelineGraph(
            name=node.id, nodes=(spec,), edges=(), definition=None, _services=services
        )
        try:
            self._table.pack(
                snapshot(node.run.context, () if node.plan.parent else self._mappings())
            )
            return self._table.add(graph)
        except Exception as error:
            culprits = (name for name, part in self._parts(graph) if not can_pack(part))
            culprit = next(culprits, f"Node {node.id!r}")
            problem = (
                f"{culprit} cannot be sent to a worker ({describe_error(error)}). Make "
                "locks, files and connections in the node's __enter__, which runs on the worker."
            )
            name = node.run.context.run_identity.pipeline_name
            raise PipelineValidationError(name, [problem]) from None

    def _parts(self, graph: PipelineGraph) -> Iterator[tuple[str, object]]:
        """Yield what a worker would be sent, innermost first, so that an error names the part at fault."""
        node = self._node
        for name in self._mappings():
            for key, value in getattr(node.run.context, name).items():
                yield f"Node {node.id!r} would see {name}[{key!r}], which", value
        for spec in reversed(list(graph.walk())):
            yield f"Node {spec.id!r}", spec


class _Withdrawable(Future[Reply | None]):
    """Ignores an error that comes after it was cancelled.

    A broken pool fails all its futures. In Python 3.11 a cancelled one makes the pool's own thread
    die with a traceback, before it has ended the other workers.
    """

    def set_exception(self, exception: BaseException | None) -> None:
        with contextlib.suppress(InvalidStateError):
            super().set_exception(exception)


def submit(executor: Executor, chunk: Chunk) -> Future[Reply | None]:
    if not isinstance(executor, ProcessPoolExecutor):
        return executor.submit(run_chunk, chunk)
    future = _submit_without_sigint(executor, chunk)
    if type(future) is Future:
        future.__class__ = _Withdrawable
    return future


def _submit_without_sigint(pool: ProcessPoolExecutor, chunk: Chunk) -> Future[Reply | None]:
    """Submit a chunk with Ctrl-C blocked. A terminal signals the workers too, but only we may react.

    A process pool starts its workers in `submit`, and they inherit the signal mask.
    """
    if sys.platform == "win32":
        return pool.submit(run_chunk, chunk)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool.submit(run_chunk, chunk)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
