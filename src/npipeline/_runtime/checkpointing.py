"""Takes checkpoints, and resumes from one.

For a checkpoint the sources pause, and items move on until each is finished, lies in a node's
state, or waits behind a backoff. All of that is then saved in one write, while nothing moves. Only
after that write do sinks publish and sources hear of their items, so a crash at any moment goes
back to a state that the outside world has not run ahead of.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeVar

from npipeline._checkpoints.job import OpenJob, Snapshot
from npipeline._copying import without_references
from npipeline._durable.checkpoint import Checkpoint
from npipeline._durable.threads import in_thread
from npipeline._graph.code import defines_method
from npipeline._graph.participant import Job, Participant
from npipeline._graph.specs import NodeKind
from npipeline._report import NodeReport, Resumed
from npipeline._runtime.binding import Binding
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.progress import Progress
from npipeline._runtime.core.run import Run
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.core.traffic import LEAVING, Traffic, Waiting, resting
from npipeline._runtime.drivers import restoring
from npipeline._runtime.participants import Part

T = TypeVar("T")
_Phase = Literal["running", "publishing", "finished"]
_ANY_STRIDE = 1 << 30


class Checkpointer:
    def __init__(
        self, checkpoint: Checkpoint, job: OpenJob, run: Run, binding: Binding, parts: list[Part]
    ) -> None:
        assert run.progress is not None
        assert run.traffic is not None
        self._checkpoint = checkpoint
        self._job = job
        self._run = run
        self._progress: Progress = run.progress
        self._traffic: Traffic = run.traffic
        self._binding = binding
        self._parts = parts
        self._root = binding.roots[0]
        nodes = binding.nodes.values()
        self._stateful = [
            node
            for node in nodes
            if node.plan.code.keeps_state and not (node.plan.per_item or node.plan.on_worker)
        ]
        self._flushing = [node for node in nodes if _has_flush(node)]
        self._pinned: dict[str, Any] = {}
        self._progress.pin = self._pin
        self._items_since = 0
        self._sources_may_go = asyncio.Event()
        self._sources_may_go.set()
        self._is_over = False
        run.pacer.source_hooks.append(self._hold_source)

    @property
    def is_publishing(self) -> bool:
        """Whether the job only has its sinks' drafts left to publish."""
        return self._job.saved is not None and self._job.saved.phase == "publishing"

    @functools.cached_property
    def resumed(self) -> Resumed | None:
        if self._job.saved is None:
            return None
        may_repeat = tuple(
            node.id
            for node in self._binding.nodes.values()
            if not (node.spec.idempotent or self.is_publishing or _writes_once(node))
        )
        return Resumed(self._job.saved.counts, may_repeat)

    def job_for(self, part: Part) -> Job | None:
        node, job = part.node, self._job
        if part.key == node.id and node.plan.per_item and not node.spec.is_stream_node:
            return None
        is_sink = part.key == node.id and node.spec.kind is NodeKind.SINK
        carried_over = node.id in job.carried_into if is_sink else job.carried_over
        return Job(job.name, job.id, part.key, job.saved is not None, carried_over)

    def state_for(self, part: Part) -> Any:
        state = self._progress.resumed.get(part.key, {})
        name = (
            "position"
            if part.key == part.node.id and part.node.plan.code.takes_position
            else "state"
        )
        return self._run.context.copy(state.get(name))

    async def restore(self) -> None:
        """Before any node opens."""
        run, saved = self._run, self._job.saved
        if saved is None:
            # So that even a crash before the first checkpoint leaves a job to resume.
            states = dict(self._progress.resumed)
            await self._save(Snapshot("running", states, {}, {}, self._items(), self._counts()))
            return
        run.context.items.update(saved.items)
        for node in () if self.is_publishing else self._stateful:
            if "state" in (state := restoring.resumed_state(node)):
                await self._step("restore", node, node.plan.code.instance.restore, state["state"])
        assert self.resumed is not None
        logger = self._root.services.logger
        if self.resumed.may_repeat:
            logger.warning(
                "Resuming the job %r. These nodes are not idempotent, and may see again the items "
                "since its last checkpoint: %s",
                *(self._job.name, ", ".join(map(repr, self.resumed.may_repeat))),
            )
        else:
            logger.info("Resuming the job %r", self._job.name)

    async def commit_again(self) -> None:
        """After the nodes have opened: complete what the last checkpoint had begun to publish."""
        saved = self._job.saved
        if saved is not None and self.is_publishing:
            await self._publish(saved)
        elif saved is not None:
            await self._commit(finished=False)

    async def keep_taking(self, abandon_flow: Callable[[], None]) -> None:
        """Take checkpoints until `end` is called. An idle run takes none.

        A stop does not wait out a backoff: once a checkpoint holds what waits, the flow is abandoned.
        """
        traffic, requested = self._traffic, self._progress.requested
        self._run.on_stop.add(requested.set)
        while not self._is_over:
            if not requested.is_set():
                await _first_of(traffic.moved.wait, requested.wait)
            if not requested.is_set() and not self._run.stop.cancelled:
                interval = functools.partial(self._run.clock.sleep, self._checkpoint.every)
                await _first_of(interval, requested.wait)
            if not self._is_over:
                await self._pause_and_take(abandon_flow)

    def end(self) -> None:
        self._is_over = True
        self._progress.requested.set()

    async def take_at_stop(self) -> None:
        await self._take(self._capture("running"))
        await self._acknowledge()

    async def capture_at_end(self) -> Snapshot:
        """While the nodes are still open."""
        await self._flush()
        return self._capture("publishing")

    async def finish(self, snapshot: Snapshot) -> None:
        """Once the users' nodes have closed."""
        states = snapshot.states
        for node in self._binding.nodes.values():
            is_source = node.spec.kind is NodeKind.SOURCE and not node.plan.per_item
            if (
                is_source
                and (carried := self._carried_by(node, states.get(node.id, {}))) is not None
            ):
                snapshot.carried[node.id] = carried
        snapshot.states, snapshot.waiting, snapshot.items = {}, {}, {}
        await self._add_participants(snapshot)
        await self._save(snapshot)
        await self._publish(snapshot)
        await self._acknowledge()

    async def _hold_source(self, items: int) -> int:
        self._items_since += items
        every = self._checkpoint.every_items
        if every is not None and self._items_since >= every:
            self._sources_may_go.clear()
            self._progress.requested.set()
        if not self._sources_may_go.is_set():
            await resting(self._sources_may_go.wait(), is_timed=True)
        self._traffic.moved.set()
        return _ANY_STRIDE if every is None else every - self._items_since

    async def _pause_and_take(self, abandon_flow: Callable[[], None]) -> None:
        traffic = self._traffic
        self._sources_may_go.clear()
        self._run.pacer.interrupt()
        try:
            await self._until_at_rest()
            self._progress.requested.clear()
            traffic.moved.clear()
            self._items_since = 0
            if self._is_over or any(check() for check in self._progress.objections.values()):
                return
            traffic.freeze()
            is_last = self._run.stop.cancelled and traffic.parked > 0
            await self._take(self._capture("running"))
            if is_last:
                traffic.is_abandoned = self._is_over = self._run.stopped_early = True
                abandon_flow()
        finally:
            traffic.thaw()
            self._sources_may_go.set()
        await self._acknowledge()

    async def _until_at_rest(self) -> None:
        while True:
            await self._traffic.until_still()
            hands = [hand for hand in self._traffic.hands if hand.in_mid_step]
            if not hands:
                return
            for hand in hands:
                hand.hurry()

    def _capture(self, phase: _Phase) -> Snapshot:
        """What the engine holds, in one step, so that no source can move meanwhile."""
        progress, nodes = self._progress, self._binding.nodes
        states = {node_id: state for node_id, state in progress.resumed.items() if node_id in nodes}
        for node_id, saver in progress.savers.items():
            try:
                states[node_id] = saver()
            except Exception as error:
                raise fatal(nodes[node_id].plan, error, _IN_A_CHECKPOINT, "node") from None
        states = {node_id: dict(state) for node_id, state in states.items()}
        for node_id in progress.ended:
            states.setdefault(node_id, {})["ended"] = True
        waiting: dict[str, list[Any]] = {}
        for each in self._items_in_flight():
            for node_id, stored in restoring.stored_forms(nodes[each.node_id], each):
                waiting.setdefault(node_id, []).append(stored)
        for settlement in self._binding.settlements:
            settlement.cover()
        for collector in self._run.collectors:
            collector.disown_all_but(())
        return Snapshot(phase, states, waiting, {}, self._items(), self._counts())

    def _items_in_flight(self) -> Iterator[Waiting]:
        """For each node, oldest first."""
        hands = [hand for hand in self._traffic.hands if not hand.is_listed_by_pool]
        held = [each for hand in hands for each in hand.list_holdings()]
        yield from (each for each in held if each.tag != LEAVING)
        for node_id, inbox in self._run.inboxes.items():
            yield from restoring.waiting_in(self._binding.nodes[node_id], inbox)
        yield from (each for each in held if each.tag == LEAVING)

    async def _take(self, snapshot: Snapshot) -> None:
        for commit_drops in reversed(self._progress.before_saving.values()):  # the outermost last
            await commit_drops()
        snapshot.counts = self._counts()
        await self._flush()
        for node in self._stateful:
            if node.spec.kind is not NodeKind.SOURCE:
                state = (
                    self._pinned[node.id] if node.id in self._pinned else await self._snapshot(node)
                )
                snapshot.states.setdefault(node.id, {})["state"] = state
        await self._add_participants(snapshot)
        await self._save(snapshot)
        await self._commit(finished=False)
        for release in self._progress.after_saving.values():
            release()

    async def _pin(self, node_id: str) -> None:
        """A stop has reached a stream node, whose call is about to be ended: this is its state."""
        node = self._binding.nodes[node_id]
        if node in self._flushing:
            self._flushing.remove(node)
            await self._step("flush", node, node.plan.code.instance.flush)
        if node in self._stateful:
            self._pinned[node_id] = self._run.context.copy(await self._snapshot(node))

    async def _flush(self) -> None:
        for node in tuple(self._flushing):
            if node.life.is_open:
                await self._step("flush", node, node.plan.code.instance.flush)

    def _snapshot(self, node: Node) -> Awaitable[Any]:
        return self._step("snapshot", node, node.plan.code.instance.snapshot)

    async def _add_participants(self, snapshot: Snapshot) -> None:
        for part in self._parts:
            if not part.is_source and self.job_for(part) is not None:
                state = await self._step("snapshot", part, part.participant.snapshot)
                if state is not None:
                    snapshot.states.setdefault(part.key, {})["state"] = state

    async def _save(self, snapshot: Snapshot, step: str = "save") -> None:
        snapshot.states = {key: state for key, state in snapshot.states.items() if state}
        self._announce(step, "")
        try:
            encoded = self._job.encode(snapshot)
            if self._checkpoint.store.blocks:
                await self._root.calling(in_thread(self._job.save, encoded), "checkpoint")
            else:
                await self._root.invoke("checkpoint", self._job.save, encoded, is_own=False)
        except Exception as error:
            failure = fatal(self._root.plan, error)
            failure.is_the_stores = True
            raise failure from None

    async def _commit(self, *, finished: bool) -> None:
        for part in self._parts:
            is_open = part.key != part.node.id or part.node.life.is_open
            if is_open and self.job_for(part) is not None:
                await self._step("commit", part, part.participant.commit, finished)

    async def _publish(self, snapshot: Snapshot) -> None:
        await self._commit(finished=True)
        await self._save(dataclasses.replace(snapshot, phase="finished", states={}), "finish")

    async def _acknowledge(self) -> None:
        for settlement in self._binding.settlements:
            if settlement.has_covered_items:
                self._announce("acknowledge", settlement.node.id)
                await settlement.settle_covered()
        self._announce("done", "")

    async def _step(
        self, step: str, owner: Node | Part, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        node, key = (owner, owner.id) if isinstance(owner, Node) else (owner.node, owner.key)
        self._announce(step, key)
        try:
            return await node.invoke("checkpoint", function, *arguments, is_own=key == node.id)
        except Exception as error:
            raise fatal(node.plan, error, _IN_A_CHECKPOINT, "node") from None

    def _announce(self, step: str, node_id: str) -> None:
        try:
            self._run.plugins.call("npipeline_checkpoint_step", step=step, node_id=node_id)
        except Exception as error:
            raise self._root.plugin_failure(error) from None

    def _carried_by(self, source: Node, state: dict[str, Any]) -> Any:
        code = source.plan.code
        value = state.get("position" if code.takes_position else "state")
        if code.participant is not None:
            return code.participant.carry_over(value)
        return value if code.takes_position else None

    def _items(self) -> dict[str, Any]:
        return without_references(self._run.context.items, self._run.shared)

    def _counts(self) -> dict[str, NodeReport]:
        self._run.tally()
        earlier = {} if self._job.saved is None else self._job.saved.counts
        return {
            node.id: _added(node.report(), earlier.get(node.id))
            for node in self._binding.nodes.values()
        }


_IN_A_CHECKPOINT = "It was taking part in a checkpoint, so no policy applies. Run again to resume."


def _has_flush(node: Node) -> bool:
    code = node.plan.code
    is_here = not node.plan.on_worker and node.spec.executor is None
    is_users_sink = node.spec.kind is NodeKind.SINK and code.participant is None
    return is_here and is_users_sink and defines_method(code.instance, "flush")


def _writes_once(node: Node) -> bool:
    participant: Participant | None = node.plan.code.participant
    return restoring.defers_writes(node) or (participant is not None and node.spec.is_stream_node)


def _added(report: NodeReport, earlier: NodeReport | None) -> NodeReport:
    if earlier is None:
        return report
    names = [field.name for field in dataclasses.fields(report) if field.name != "status"]
    return dataclasses.replace(
        report, **{name: getattr(report, name) + getattr(earlier, name) for name in names}
    )


async def _first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    tasks = [start_task(wait, "checkpoint") for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
