"""Tells a source, the lineage sink and plugins what became of each source item.

An item *settles* when its fate is known, and the source is then acknowledged through `on_settled`. Each
item is reported once: when its ticket completes, when a checkpoint *covers* it by saving all that came of
it, or as unfinished at the end of the run. Under a checkpoint, only covered items are acknowledged.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._errors import StateLimitError
from npipeline._graph.code import NodeCode, adapt, defines_method
from npipeline._graph.nodes import FailedItem
from npipeline._graph.specs import STARTS
from npipeline._report import Fate, LineageRecord
from npipeline._runtime.core import tickets
from npipeline._runtime.core.activity import RunActivity, resting
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.tickets import Origin, Ticket
from npipeline._runtime.nodes.invocation import Invocation, Subject
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.opening import start
from npipeline._runtime.nodes.recovery import follow_policy
from npipeline._runtime.nodes.scopes import scope_ticket

# A fast source would otherwise hold hundreds of megabytes of tickets between two checkpoints.
_MOST_BETWEEN_CHECKPOINTS = 50_000


class Settlement:
    """Follows the items of one source, from when they are read until their fates are reported."""

    def __init__(self, node: Node) -> None:
        self.node = node
        spec = node.spec
        self.on_settled = None if spec.on_settled is None else adapt(spec.on_settled, 2)
        self._participant = participant = node.plan.code.participant
        own = getattr(participant, "on_settled", None)
        self._is_users = spec.on_settled is not None and inspect.unwrap(spec.on_settled) != own
        self._callbacks: list[NodeCode] = [] if self.on_settled is None else [self.on_settled]
        if (
            own is not None and self._is_users
        ):  # It comes last, so an error in the user's callback prevents it.
            self._callbacks.append(adapt(own, 2))
        self.steady = asyncio.Event()
        """This event is clear from an error in the source until it reopens, or its reading ends."""
        self.before_restart: Callable[[], None] | None = None
        self.is_waiting_for_room = False
        self._unsettled: dict[Origin, None] = {}
        self._covered: deque[tuple[Origin, Fate]] = deque()
        self._has_room = asyncio.Event()
        self._limit: float = spec.max_in_flight or math.inf
        if node.job_state is not None:
            self._limit = min(self._limit, spec.max_state_items, _MOST_BETWEEN_CHECKPOINTS)
            if participant is not None:
                participant.note_rest_check(self._is_at_rest)
                if spec.resume_kind == "acknowledge":
                    node.job_state.savers[node.id] = self._state_of_participant

    @property
    def is_full(self) -> bool:
        return len(self._unsettled) + len(self._covered) >= self._limit

    @property
    def has_covered_items(self) -> bool:
        return bool(self._covered)

    async def room(self) -> None:
        """Wait until an item has settled, or a stop is requested."""
        run = self.node.run
        run.on_stop.add(self._has_room.set)
        self.is_waiting_for_room = True
        try:
            while self.is_full and not run.stop.cancelled:
                if run.job_state is not None and not self._covered:
                    run.job_state.requested.set()
                self._has_room.clear()
                await resting(self._has_room.wait())
        finally:
            self.is_waiting_for_room = False
            run.on_stop.discard(self._has_room.set)

    def issue(self, item: Any, index: int, context: PipelineContext) -> Ticket:
        node, scope = self.node, scope_ticket(context)
        if scope is not None:
            return tickets.derive((node.id, scope.key, index), [scope], item)
        if not node.run.settles:
            return tickets.derive((node.id, index), item=item)
        if len(self._unsettled) >= node.spec.max_state_items:
            error = StateLimitError(
                f"Over {node.spec.max_state_items:,} of its items wait to settle. A file sink, a "
                "stream node, a join or an aggregate holds its inputs until it is done with them: "
                "run with a checkpoint, use item nodes, batches or windows, or raise "
                "max_state_items= on the source."
            )
            raise fatal(node.plan, error)
        origin = Origin(item, node.id, index, self._completed)
        if type(item) is FailedItem:
            origin.source_item = item.item
        self._unsettled[origin] = None
        return origin

    def cover(self, *, is_last: bool) -> None:
        """Mark the items read so far as covered. One that is still inside a node counts as saved there.

        If only lineage is listening, such an item can wait for its real fate, unless that would stall the
        source.
        """
        unfinished = {origin: None for origin in self._unsettled if not origin.is_complete}
        if is_last or self.on_settled is not None or len(unfinished) > self._limit / 2:
            unfinished = {}
        for origin in self._unsettled:
            if origin not in unfinished:
                default = Fate.FILTERED if origin.is_complete else Fate.SAVED
                fate = origin.fate or default
                self._covered.append((origin, default if fate is Fate.FILTERED else fate))
        self._unsettled = unfinished

    def _state_of_participant(self) -> dict[str, Any]:
        assert self._participant is not None
        origins = (*(origin for origin, _ in self._covered), *self._unsettled)
        state = self._participant.snapshot_covered([origin.source_item for origin in origins])
        return {} if state is None else {"state": state}

    async def _is_at_rest(self) -> bool:
        activity = self.node.run.activity
        assert activity is not None
        await activity.until_still()
        # The source's own read is one timed wait. A second may be the timer of a batch that is due.
        may_send_batch = activity.timed_rests > 1 and any(
            spec.operator and spec.operator.emits_on_timer for spec in self.node.plan.downstream()
        )
        is_in_step = any(task_state.in_mid_step for task_state in activity.task_states)
        return not (may_send_batch or activity.parked or activity.is_gate_closed or is_in_step)

    def owed(self) -> list[list[Any]]:
        """Return `[item, fate]` for each covered item that a resumed run would not be given again."""
        if not self._is_users:
            return []
        is_asked_again = self.node.spec.resume_kind == "acknowledge"
        if is_asked_again and (self._participant is None or not self._state_of_participant()):
            return []
        return [[origin.source_item, fate.value] for origin, fate in self._covered]

    async def acknowledge_again(self, owed: list[list[Any]]) -> None:
        """Acknowledge what `owed` returned in a run that died. This is called before any item is read."""
        if not owed:
            self.node.services.logger.warning(
                "The last run ended while it acknowledged items of %r, which a checkpoint cannot "
                "store. They were processed, but on_settled may never hear of some.",
                self.node.id,
            )
        self.steady.set()
        # A participant goes on from its own state, and knows nothing of an earlier run's items.
        callbacks, self._callbacks = self._callbacks, self._callbacks[:1]
        for item, fate in owed if self._is_users else ():
            await self.acknowledge(item, Fate(fate))
        self._callbacks = callbacks

    async def settle_covered(self) -> None:
        while self._covered:
            origin, fate = self._covered[0]
            await self.acknowledge(origin.source_item, fate)
            self._covered.popleft()
            await self._publish(origin, fate)
        self._has_room.set()

    def unfinished(self) -> list[Origin]:
        """Return the items that will never be acknowledged, and forget them."""
        origins = [*(origin for origin, _ in self._covered), *self._unsettled]
        self._covered.clear()
        self._unsettled.clear()
        return origins

    async def publish_unfinished(self, origin: Origin) -> None:
        await self._publish(origin, Fate.UNFINISHED)

    async def acknowledge(self, item: Any, fate: Fate) -> None:
        """Call `on_settled`, under the source's policy."""
        if self.on_settled is not None:
            try:
                await self._acknowledge_once(item, fate)
            except BaseException as error:
                await self.after_error(error, item, fate)

    def direct_call(self) -> Callable[[Any, Fate], object] | None:
        """Return `on_settled`, for a generated loop that acknowledges each item before the next read."""
        code, context = self.on_settled, self.node.run.context
        if code is None:
            return None
        if self.node.thread is not None or len(self._callbacks) > 1:
            return self._acknowledge_once
        call = functools.partial(code.call, context) if code.takes_context else code.function
        finishing_first = self.node.run.canceller.finishing_first
        has_other_tasks = sum(spec.kind in STARTS for spec in self.node.plan.level.graph.nodes) > 1
        if code.is_async and has_other_tasks:  # A failure of other nodes could interrupt the call.
            return lambda item, fate: finishing_first(call(item, fate))
        return call

    async def after_error(self, error: BaseException, item: Any, fate: Fate) -> None:
        """Handle an error in `on_settled`: retry it or restart the source, as the policy says."""
        node = self.node

        async def again(invocation: Invocation) -> None:
            await self._acknowledge_once(item, fate, invocation)

        invocation = Invocation(node, again, node.run.context, item)
        invocation.subject = Subject.ACKNOWLEDGEMENT
        invocation.generation = node.lifecycle.generation
        invocation.before_restart = self.before_restart
        try:
            await follow_policy(invocation, error)
        except NodeFailure as failure:
            if not failure.fatal:
                failure.fatal, failure.note = True, f"Its on_settled raised this. {failure.note}"
            raise

    async def _acknowledge_once(
        self, item: Any, fate: Fate, invocation: Invocation | None = None
    ) -> None:
        node = self.node
        while not self.steady.is_set():
            await self.steady.wait()
        if not node.lifecycle.is_open:  # a restart has closed it, and no read has opened it since
            await start(node)
        if invocation is not None:
            invocation.generation = node.lifecycle.generation
        with node.lifecycle:
            for code in self._callbacks:
                extra = (node.run.context,) if code.takes_context else ()
                if code.is_async:
                    call = node.calling(code.function(item, fate, *extra), "acknowledge")
                    await node.run.canceller.finishing_first(call)
                else:
                    await node.invoke("acknowledge", code.function, item, fate, *extra)

    async def _completed(self, origin: Origin) -> None:
        waits_for_checkpoint = self.node.run.job_state is not None and self.on_settled is not None
        if origin in self._unsettled and not waits_for_checkpoint:
            fate = origin.fate or Fate.FILTERED
            await self.acknowledge(origin.source_item, fate)
            del self._unsettled[origin]
            if self.is_waiting_for_room:
                self._has_room.set()
            await self._publish(origin, fate)

    async def _publish(self, origin: Origin, fate: Fate) -> None:
        node, run = self.node, self.node.run
        if not run.follows_paths:
            return
        sink: Any = node.services.lineage_sink
        run_id = run.context.run_identity.run_id
        record = LineageRecord(node.id, origin.index, origin.source_item, origin.path, fate, run_id)
        try:
            if sink is not None and defines_method(sink, "handle"):
                await node.invoke("lineage", sink.handle, record, run.context, is_own=False)
            elif sink is not None:
                await node.invoke("lineage", sink, record, is_own=False)
            run.plugins.call("npipeline_item_settled", record=record)
        except Exception as error:
            note = "The lineage sink, or a plugin, raised this."
            raise fatal(node.plan, error, note, "plugin") from None


async def refuse_endless_waits(activity: RunActivity, settlements: list[Settlement]) -> None:
    """Fail the run if a source waits for its items to settle, while they all wait for more input."""
    while True:
        await activity.moved.wait()
        await activity.until_still()
        activity.moved.clear()
        for settlement in () if activity.timed_rests else settlements:
            if settlement.is_waiting_for_room:
                error = StateLimitError(
                    f"Its max_in_flight of {settlement.node.spec.max_in_flight:,} items all wait "
                    "for more input: in a larger batch, a window, a join or a stream node. Give "
                    "the batch a max_wait=, raise max_in_flight=, or run with a checkpoint."
                )
                raise fatal(settlement.node.plan, error)
