"""Holds one node during one run: its plan, its counts, whether it is open, and what passes in and out."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from types import GeneratorType
from typing import Any, TypeAlias, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._context.members import ResilienceOptions
from npipeline._copying import IMMUTABLE_TYPES, copy_value, read_once_part
from npipeline._errors import NestingLimitError, ReadOnceError
from npipeline._graph.code import Resource
from npipeline._graph.specs import PipelineGraph
from npipeline._graph.validation import sorted_nodes
from npipeline._plugins import WORK, Attempt, Purpose, Work, combine_watchers
from npipeline._report import NodeExecutionStatus, NodeReport
from npipeline._resilience.decisions import Action
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.plan import Level, NodePlan
from npipeline._runtime.core.tasks import in_thread
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.nodes.run import Run
from npipeline._text import counted

COUNTS = [field.name for field in fields(NodeReport) if field.name != "status"]


@dataclass(slots=True)
class Counts:
    """The running counts behind a `NodeReport`. `Segment.tally` may set `received` and `emitted`."""

    received: int = 0
    emitted: int = 0
    filtered: int = 0
    skipped: int = 0
    dead_lettered: int = 0
    retries: int = 0
    restarts: int = 0
    circuit_opens: int = 0
    splits: int = 0
    held_back: int = 0
    reused: int = 0
    not_passed_on: int = 0
    """How many items an error kept from going on. `emitted` may be worked out from this."""


class Entered:
    """Wraps a sync or async context manager. It exits only if it was entered, and swallows no error."""

    def __init__(self, resource: Resource | None, thread: Executor | None = None) -> None:
        self.resource: Any = resource
        self.is_entered = False
        self._thread = thread

    async def enter(self) -> Any:
        if hasattr(type(self.resource), "__aenter__"):
            value = await self.resource.__aenter__()
            self.is_entered = True
            return value
        if self._thread is None or self.resource is None:
            return self._enter_now()
        return await in_thread(self._thread, self._enter_now)

    async def exit(self, error: BaseException | None) -> None:
        if not self.is_entered:
            return
        self.is_entered = False
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        if hasattr(type(self.resource), "__aenter__"):
            await self.resource.__aexit__(*details)
        elif self.resource is not None and self._thread is not None:
            await in_thread(self._thread, self.resource.__exit__, *details)
        elif self.resource is not None:
            self.resource.__exit__(*details)

    def _enter_now(self) -> Any:
        value = None if self.resource is None else self.resource.__enter__()
        # We set this here, as a cancellation may hide the result of a thread.
        self.is_entered = True
        return value


class Lifecycle:
    """Records whether a node is open. For a composite, this covers the nodes inside it too.

    A call uses this object as a context manager, so that a restart can wait for the calls under way.
    """

    def __init__(self, entered: Entered, *, holds_resources: bool, is_watched: bool) -> None:
        self.entered = entered
        self.holds_resources = holds_resources
        self.is_watched = is_watched
        self.started = False
        self.is_open = False
        self.generation = 0
        """How often the node has been restarted."""
        self.paused_until = -math.inf
        """The time at which a service that asked for a pause may be called again."""
        self.changing = asyncio.Lock()
        """This lock is held while the node opens or restarts."""
        self._users = 0
        self._unused = asyncio.Event()

    @property
    def matters(self) -> bool:
        """Whether opening or closing the node runs any code, or tells any watcher."""
        return self.holds_resources or self.is_watched

    def __enter__(self) -> None:
        self._users += 1

    def __exit__(self, *details: object) -> None:
        self._users -= 1
        if not self._users:
            self._unused.set()

    async def until_unused(self) -> None:
        while self._users:
            self._unused.clear()
            await self._unused.wait()


T = TypeVar("T")

Entry: TypeAlias = Any
"""An entry is what flows between nodes: a `Ticket` in a tracked run, and otherwise the item itself."""
Emit: TypeAlias = Callable[[Entry], Awaitable[None] | None]
"""A function that passes an entry on. If it returns an awaitable, await that before the next entry."""
Loop: TypeAlias = Callable[[Iterable[Entry], PipelineContext, Emit], Awaitable[None]]
"""A function that takes each entry through a line of nodes, and emits what comes out."""

_NEVER_AWAITABLE = IMMUTABLE_TYPES | {dict, list, tuple}


def is_awaitable(value: object) -> bool:
    """Whether `value` can be awaited. Only its real type counts, as a mock may claim another class."""
    cls = type(value)
    if cls in _NEVER_AWAITABLE:
        return False
    return inspect.isawaitable(value) if cls is GeneratorType else issubclass(cls, Awaitable)


class Node:
    """One node of a running graph. Only the contents of `counts` and `lifecycle` change during a run."""

    def __init__(self, plan: NodePlan, run: Run) -> None:
        self.plan = plan
        self.run = run
        self.id = plan.id
        self.spec = spec = plan.spec
        self.services = plan.services
        self.counts = Counts()
        self.job_state = None if plan.per_item else run.job_state
        """The state for checkpoints. It is None without a checkpoint, and in a per-item composite."""
        self._register()
        watchers = run.plugins.call("npipeline_watch_node", node=spec)
        self.is_watched = bool(watchers)
        self.watcher = combine_watchers(watchers)
        self.children = [] if spec.child is None else nodes_of(spec.child, run, plan)
        self.thread = self._own_thread()
        """The thread in which the node's sync code runs, or None for the event loop."""
        self.lifecycle: Lifecycle = Lifecycle(
            Entered(plan.code.resource if plan.runs_here else None, self.thread),
            holds_resources=plan.code.resource is not None,
            is_watched=self.is_watched,
        )
        self.may_wait: bool = spec.admits_each_call or bool(
            plan.actions & {Action.RETRY, Action.RESTART}
        )
        """Whether an item can wait for a backoff, a breaker or a rate limit, here or in a child."""
        for child in self.children:
            self.lifecycle.holds_resources |= child.lifecycle.holds_resources
            self.lifecycle.is_watched |= child.lifecycle.is_watched
            self.may_wait |= child.may_wait
        self.leaves_items_at_stop = (
            self.may_wait and run.job_state is None and plan.gets_items_again()
        )
        """Whether a stop ends its backoffs. With a checkpoint, that saves the waiting items instead."""
        self.keeps_items = run.copies_items and bool(
            plan.actions - {Action.SKIP} or (self.job_state and self.children and self.may_wait)
        )
        """Whether a policy or a checkpoint may need an item as it arrived."""
        self._notes_visits = run.follows_paths and plan.in_lineage

    def subtree(self) -> list[Node]:
        """Return this node, and those inside it at any depth."""
        return [self, *(inner for child in self.children for inner in child.subtree())]

    def unwrap(self, entry: Entry) -> tuple[Any, Ticket | None]:
        return (entry.item, entry) if self.run.tracked else (entry, None)

    def receive(self, entry: Entry) -> tuple[Any, Ticket | None]:
        """Count an input, tell the watchers, and return its item and its ticket."""
        self.counts.received += 1
        item, ticket = self.unwrap(entry)
        if ticket is not None and self._notes_visits:
            ticket.visit(self.id)
        if self.is_watched:
            try:
                self.watcher.received(item, ticket)
            except Exception as error:
                raise self.plugin_failure(error) from None
        return item, ticket

    def emit(self, item: Any, ticket: Ticket | None, tells_watchers: bool = True) -> Entry:
        """Count an output, tell the watchers, and return the entry to pass on."""
        self.counts.emitted += 1
        if tells_watchers and self.is_watched:
            self.tell_emitted(item, ticket)
        if ticket is None:
            return item
        ticket.item = item
        return ticket

    def tell_emitted(self, item: Any, ticket: Ticket | None) -> None:
        try:
            self.watcher.emitted(item, ticket)
        except Exception as error:
            raise self.plugin_failure(error) from None

    def announce(self, hook: str, **arguments: object) -> None:
        """Call a hook of the plugins. An error in one of them fails the run."""
        try:
            self.services.observer.call(hook, **arguments)
        except Exception as error:
            raise self.plugin_failure(error) from None

    def plugin_failure(self, error: Exception) -> NodeFailure:
        return fatal(self.plan, error, "A plugin raised this. Mend the plugin.", "plugin")

    def copy(self, item: Any, under_any_profile: bool = False) -> Any:
        """Return a copy of an item, or the item itself if the optimization profile makes no copies."""
        try:
            if self.run.copies_items or under_any_profile:
                return copy_value(item, self.run.shared)
            return item
        except NestingLimitError as error:
            raise fatal(self.plan, error) from None

    def keep(self, item: Any) -> Any:
        """Return a copy of the item if a retry or a checkpoint may need it, and otherwise the item."""
        return self.copy(item) if self.keeps_items else item

    def copy_for_another(self, item: Any, reader: str, *, at_once: bool = False) -> Any:
        """Copy an item for a second reader. With `at_once`, the first has not read it yet either.

        The run fails if the two would share an iterator or an open file, as each would get only part of it.
        """
        if type(item) in IMMUTABLE_TYPES:
            return item
        try:
            copied, part = read_once_part(
                item, self.run.shared, copies=self.run.copies_items, unread_too=at_once
            )
        except NestingLimitError as error:
            raise fatal(self.plan, error) from None
        if part is None:
            return copied
        relation = "is" if part is item else "holds"
        refusal = ReadOnceError(
            f"The item {relation} a {type(part).__name__}, which can be read only once, so "
            f"{reader} would miss some of its data. Read it into a list or bytes in an earlier "
            "node, or pass a path. If it is meant to be shared, mark it with context.share()."
        )
        raise fatal(self.plan, refusal)

    def note_held_back(self, items: int) -> None:
        """Count and log the inputs that a stop has left unfinished in this node."""
        self.counts.held_back += items
        if items:
            self.services.logger.warning(
                "Node %r holds back %s: the run was stopped before the end of its input, so "
                "their result would be incomplete. They were not acknowledged.",
                *(self.id, counted(items, "item")),
                extra={"node_id": self.id},
            )

    def pause_calls(self, seconds: float) -> None:
        """Start no call for `seconds`, in this node or in any that shares its rate limit."""
        clock, lifecycle = self.run.clock, self.lifecycle
        lifecycle.paused_until = max(lifecycle.paused_until, clock.monotonic() + seconds)
        if self.spec.rate_limit is not None:
            self.spec.rate_limit.hold_back(clock, seconds)

    def calling(
        self, call: Awaitable[T], purpose: Purpose, attempt: Attempt | None = None
    ) -> Awaitable[T]:
        """Wrap a call of user code that has not begun, so that watchers learn when and why it runs."""
        return self._watched(call, Work(self.id, purpose, attempt)) if self.is_watched else call

    def invoke(
        self, purpose: Purpose, function: Callable[..., Any], *arguments: Any, is_own: bool = True
    ) -> Awaitable[Any]:
        """Call sync or async user code, such as a hook. With `is_own`, sync code uses the node's thread."""
        is_in_thread = self.thread and is_own and not inspect.iscoroutinefunction(function)
        thread = self.thread if is_in_thread else None
        return self.calling(_invoke(thread, function, arguments), purpose)

    @property
    def must_stop_reading(self) -> bool:
        """Whether a stop was requested. A source in a per-item composite always reads to its end."""
        return self.run.stop.cancelled and not self.plan.per_item

    @property
    def status(self) -> NodeExecutionStatus:
        return self.services.environment._statuses[self.id]

    def finish(self, status: NodeExecutionStatus) -> None:
        if status is NodeExecutionStatus.FAILED or self.status is NodeExecutionStatus.PENDING:
            self.services.environment._statuses[self.id] = status

    def report(self) -> NodeReport:
        return NodeReport(self.status, **{name: getattr(self.counts, name) for name in COUNTS})

    async def _watched(self, call: Awaitable[T], work: Work) -> T:
        outer = WORK.get()
        WORK.set(work)
        self.watcher.call_began()
        try:
            return await call
        finally:
            self.watcher.call_ended()
            WORK.set(outer)

    def _own_thread(self) -> Executor | None:
        code = self.spec.code
        if code is None or code.is_async or self.spec.is_stream_node:
            return None
        if self.run.sync_thread is not None:
            return self.run.sync_thread
        return self.run.new_threads(self.id) if self.spec.blocking and self.plan.runs_here else None

    def _register(self) -> None:
        spec, environment = self.spec, self.services.environment
        environment._statuses[self.id] = NodeExecutionStatus.PENDING
        environment._options[self.id] = ResilienceOptions(
            spec.effective_policy,
            spec.circuit_breaker,
            spec.timeout,
            spec.rate_limit,
            spec.max_materialized_items,
        )
        if spec.code is not None:
            environment.register_node(self.id, spec.code.instance)


def nodes_of(graph: PipelineGraph, run: Run, parent: NodePlan | None = None) -> list[Node]:
    """Return the nodes of one pipeline, each after all the nodes that feed it."""
    level = Level(graph)
    return [Node(NodePlan(spec, level, parent), run) for spec in sorted_nodes(graph)]


async def _invoke(
    thread: Executor | None, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    result = (
        function(*arguments) if thread is None else await in_thread(thread, function, *arguments)
    )
    return await result if is_awaitable(result) else result
