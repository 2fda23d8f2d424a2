"""One node during one run: its counts, its watchers, and what passes in and out."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from npipeline._context.context import Services
from npipeline._copying import copy_value
from npipeline._errors import NestingLimitError
from npipeline._graph.policy_checks import restart_obstacle
from npipeline._graph.specs import NodeSpec
from npipeline._report import NodeExecutionStatus, NodeReport
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions
from npipeline._runtime.failure import blame
from npipeline._runtime.run import Run
from npipeline._runtime.tickets import Ticket
from npipeline._watching import NodeWatcher

if TYPE_CHECKING:
    from npipeline._runtime.attempt import Call
    from npipeline._runtime.flow import Flow
    from npipeline._runtime.lifecycle import Lifecycle
    from npipeline._runtime.pacing import SliceMeter

Entry: TypeAlias = Any
"""What flows between nodes: a `Ticket` in a tracked run, otherwise the item itself."""
Emit: TypeAlias = Callable[[Entry], Awaitable[None] | None]
"""Takes an entry at once. If it returns an awaitable, the caller awaits that before the next."""

_PLUGIN_RAISED = "A plugin raised this. Mend the plugin."


class Node:
    # Set by `binding`.
    life: Lifecycle
    call: Call
    flow: Flow
    slices: SliceMeter | None = None
    """For a direct source that is a plain list, tuple or range, which is fed in slices."""
    direct = False
    """Whether a segment calls the user's function itself, and works out the counts afterwards."""

    def __init__(self, spec: NodeSpec, run: Run, services: Services, parent: Node | None) -> None:
        self.id = spec.id
        self.spec = spec
        self.run = run
        self.services = services
        self.parent = parent
        self.children: list[Node] = []
        self.per_item: bool = parent is not None and (
            parent.per_item or not parent.spec.whole_stream
        )
        self.in_lineage: bool = parent is None or (
            parent.in_lineage and services.configuration.inherit_lineage_sink
        )
        self.on_worker: bool = parent is not None and (
            parent.on_worker or parent.spec.executor is not None
        )
        """Inside a composite that has an executor: here it only collects the workers' counts."""
        self.slots = spec.concurrency or 1
        """How many of its items may be under way at once."""
        self.watchers: list[NodeWatcher] = run.plugins.call("npipeline_watch_node", node=spec)
        self.emit_tells_watchers = bool(self.watchers)
        """False where outputs are put in order first, and the watchers told then."""
        self.actions = possible_actions(spec.effective_policy)
        self.may_restart = Action.RESTART in self.actions and restart_obstacle(spec) is None
        self.keeps_items = run.copies_items and bool(self.actions - {Action.SKIP})
        self.received = self.emitted = self.filtered = self.skipped = self.dead_lettered = 0
        self.retries = self.restarts = self.circuit_opens = self.splits = 0
        self.withheld = 0
        """Items that a direct node did not pass on because of an error."""

    def subtree(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.subtree()

    def ancestry(self) -> Iterator[Node]:
        """The composites around this node, innermost first."""
        parent = self.parent
        while parent is not None:
            yield parent
            parent = parent.parent

    def unwrap(self, entry: Entry) -> tuple[Any, Ticket | None]:
        return (entry.item, entry) if self.run.tracked else (entry, None)

    def receive(self, entry: Entry) -> tuple[Any, Ticket | None]:
        """Count an arrival, and open it into its item and its ticket."""
        self.received += 1
        item, ticket = self.unwrap(entry)
        if ticket is not None and self.in_lineage:
            ticket.visit(self.id)
        try:
            for watcher in self.watchers:
                watcher.received(item, ticket)
        except Exception as error:
            raise blame(self, error, _PLUGIN_RAISED) from None
        return item, ticket

    def emit(self, item: Any, ticket: Ticket | None) -> Entry:
        """Count a departure, and make its entry."""
        self.emitted += 1
        if self.emit_tells_watchers:
            self.tell_emitted(item, ticket)
        if ticket is None:
            return item
        ticket.item = item
        return ticket

    def tell_emitted(self, item: Any, ticket: Ticket | None) -> None:
        try:
            for watcher in self.watchers:
                watcher.emitted(item, ticket)
        except Exception as error:
            raise blame(self, error, _PLUGIN_RAISED) from None

    def announce(self, hook: str, **arguments: object) -> None:
        """Tell the observer of an event. No policy may absorb a plugin's error."""
        try:
            self.services.observer.call(hook, **arguments)
        except Exception as error:
            raise blame(self, error, _PLUGIN_RAISED) from None

    def copy(self, item: Any, under_any_profile: bool = False) -> Any:
        """A copy of an item, unless the run's profile does without."""
        try:
            if self.run.copies_items or under_any_profile:
                return copy_value(item, self.run.shared)
            return item
        except NestingLimitError as error:
            raise blame(self, error) from None

    def keep(self, item: Any) -> Any:
        """The item as it is now, if the policy may need it after the node has changed it."""
        return self.copy(item) if self.keeps_items else item

    def call_began(self) -> None:
        for watcher in self.watchers:
            watcher.call_began()

    def call_ended(self) -> None:
        for watcher in self.watchers:
            watcher.call_ended()

    async def calling(self, call: Awaitable[Any]) -> Any:
        """Await user code, and let the watchers know for how long."""
        self.call_began()
        try:
            return await call
        finally:
            self.call_ended()

    @property
    def status(self) -> NodeExecutionStatus:
        return self.services.environment._statuses[self.id]

    def finish(self, status: NodeExecutionStatus) -> None:
        if status is NodeExecutionStatus.FAILED or self.status is NodeExecutionStatus.PENDING:
            self.services.environment._statuses[self.id] = status

    def report(self) -> NodeReport:
        return NodeReport(
            self.status,
            self.received,
            self.emitted,
            self.filtered,
            self.skipped,
            self.dead_lettered,
            self.retries,
            self.restarts,
            self.circuit_opens,
            self.splits,
        )
