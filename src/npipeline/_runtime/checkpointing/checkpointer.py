"""Carries out the steps of taking a checkpoint, of finishing a job, and of resuming one.

All state is saved in one write. Sinks publish, and sources are acknowledged, only after that write. So
after a crash at any moment, the job goes back to a state that the outside world has not run ahead of.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from npipeline._checkpoints.job import OpenJob, Snapshot, can_store
from npipeline._copying import without_references
from npipeline._errors import describe_error
from npipeline._graph.code import defines_method
from npipeline._graph.participant import LOCK_CHECK, Job, Participant
from npipeline._graph.reach import sinks_that_would_repeat
from npipeline._graph.specs import NodeKind
from npipeline._report import Fate, NodeReport, Resumed
from npipeline._runtime.binding import Binding
from npipeline._runtime.checkpointing.pausing import Pauser
from npipeline._runtime.core.activity import LEAVING, JobState, Waiting
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.drivers.positions import carried_by
from npipeline._runtime.drivers.wiring import defers_writes, resumed_state, stored_forms, waiting_in
from npipeline._runtime.nodes.node import COUNTS, Node
from npipeline._runtime.nodes.resources import RunParticipant
from npipeline._runtime.nodes.run import Run
from npipeline._storage.checkpoint import Checkpoint
from npipeline._storage.files import in_thread

_IN_A_CHECKPOINT = "It was taking part in a checkpoint, so no policy applies. Run again to resume."


class Checkpointer:
    """Takes the checkpoints of one run of a job, one at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        job: OpenJob,
        run: Run,
        binding: Binding,
        parts: list[RunParticipant],
    ) -> None:
        assert run.job_state is not None
        self._store_blocks = checkpoint.store.blocks
        self._job = job
        self._run = run
        self._job_state = run.job_state
        self._binding = binding
        self._nodes = binding.nodes
        self._parts = parts
        self._root = binding.roots[0]
        self._stateful = [node for node in self._nodes.values() if _has_own_state(node)]
        self._flushing = [node for node in self._nodes.values() if _has_flush(node)]
        self._pinned: dict[str, Any] = {}
        """The states of the stream nodes whose calls a stop has ended."""
        self._once_acknowledged: object = None
        """The last checkpoint without its pending acknowledgements. It is saved once they are made."""
        self._has_finished = False
        self._job_state.pin = self._pin
        self.pauser = Pauser(checkpoint, run, self)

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
            for node in self._nodes.values()
            if not (node.spec.idempotent or self.is_publishing or _writes_once(node))
        )
        return Resumed(self._job.saved.counts, may_repeat)

    def job_for(self, part: RunParticipant) -> Job | None:
        node, job = part.node, self._job
        if part.is_node and node.plan.per_item and not node.spec.is_stream_node:
            return None
        is_sink = part.is_node and node.spec.kind is NodeKind.SINK
        carried_over = node.id in job.carried_into if is_sink else job.carried_over
        return Job(
            *(job.name, job.id, part.key, job.saved is not None, carried_over),
            series=job.series,
            number=job.number,
            only_publishes=self.is_publishing,
        )

    def state_for(self, part: RunParticipant) -> Any:
        name = "position" if part.is_node and part.node.plan.code.takes_position else "state"
        return self._run.context.copy(self._job_state.resumed.get(part.key, {}).get(name))

    async def restore(self) -> None:
        """Restore the saved state, or save a first checkpoint. This is called before any node opens."""
        LOCK_CHECK.set(self._job.require_lock)
        saved, resumed = self._job.saved, self.resumed
        if saved is None or resumed is None:
            # We save at once, so that even an early crash leaves a job to resume.
            states = dict(self._job_state.resumed)
            await self._save(Snapshot("running", states, {}, {}, self._items(), self.counts()))
            return
        _restore_items(self._run.context.items, saved.items)
        for node in () if self.is_publishing else self._stateful:
            if "state" in (state := resumed_state(node)):
                await self._step("restore", node, node.plan.code.instance.restore, state["state"])
        logger = self._root.services.logger
        if resumed.may_repeat:
            with_once = {node.id for node in self._nodes.values() if node.spec.once is not None}
            names = [
                f"{each!r} (only those with no saved result)" if each in with_once else repr(each)
                for each in resumed.may_repeat
            ]
            logger.warning(
                "Resuming the job %r. These nodes are not idempotent, and may see again the items "
                "since its last checkpoint: %s",
                *(self._job.name, ", ".join(names)),
            )
        else:
            logger.info("Resuming the job %r", self._job.name)

    async def commit_again(self) -> None:
        """Repeat the commits and acknowledgements that a crash may have cut off. The nodes are open."""
        saved = self._job.saved
        if saved is not None and self.is_publishing:
            await self._publish(saved)
        elif saved is not None:
            await self._commit(finished=False)
            for settlement in self._binding.settlements:
                state = self._job_state.resumed.get(settlement.node.id, {})
                if (owed := state.pop("unacknowledged", None)) is not None:
                    self._announce("acknowledge", settlement.node.id)
                    await self._require_lock()
                    await settlement.acknowledge_again(owed)

    async def note_start(self) -> None:
        """Remember the state of each node that a restart may rewind, before the first item moves."""
        for node in self._stateful:
            around = any(composite.may_restart for composite in node.plan.ancestry())
            if around or (node.spec.is_stream_node and node.plan.may_restart):
                self._job_state.at_start[node.id] = self._run.context.copy(
                    await self._snapshot(node)
                )

    def can_store_queues(self) -> bool:
        return can_store(_items_in_flight(self._run, self._nodes))

    async def take(self, *, is_last: bool) -> None:
        """Take a checkpoint. The caller makes sure that no item moves meanwhile."""
        snapshot = self._capture(is_last=is_last)
        await self._add_users_states(snapshot)
        await self._save_and_commit(snapshot)

    async def acknowledge(self) -> None:
        """Acknowledge the items that the last checkpoint saved. Items may move meanwhile."""
        for settlement in self._binding.settlements:
            if settlement.has_covered_items:
                self._announce("acknowledge", settlement.node.id)
                if settlement.on_settled is not None:
                    await self._require_lock()
                await settlement.settle_covered()
        encoded, self._once_acknowledged = self._once_acknowledged, None
        if encoded is not None:
            await self._write(encoded, "save")
        self._announce("done", "")

    async def capture_last(self) -> Snapshot:
        """Gather the final state, after the last item and while the nodes are still open."""
        snapshot = self._capture(is_last=True)
        if self._run.stopped_early or self._owes_acknowledgements:
            await self._add_users_states(snapshot)
            # We copy the states and the items, because a node may change them as it closes.
            snapshot.states, snapshot.items = self._run.context.copy(
                (snapshot.states, snapshot.items)
            )
        else:
            await self._flush()
        return snapshot

    async def save_last(self, snapshot: Snapshot, prepare: Callable[[], Awaitable[None]]) -> None:
        """Save the final state. The user's nodes have closed, so whatever they buffered is safe."""
        if self._run.stopped_early:
            await prepare()
            await self._save_and_commit(snapshot)
            await self.acknowledge()
            return
        if self._owes_acknowledgements:
            # Otherwise a broker would give these items to the next job, whose files replace this one's.
            await self._save_and_commit(snapshot)
            await self.acknowledge()
        await prepare()
        last = Snapshot("publishing", {}, {}, {}, self._items(), self.counts())
        self._add_carried(last, snapshot)
        await self._add_participants(last)
        await self._save(last)
        await self._publish(last)
        await self.acknowledge()

    @property
    def _owes_acknowledgements(self) -> bool:
        settlements = self._binding.settlements
        return any(each.on_settled is not None and each.has_covered_items for each in settlements)

    def _capture(self, *, is_last: bool) -> Snapshot:
        """Gather the engine's own state. Nothing here awaits, so no source can move on meanwhile."""
        states = _driver_states(self._job_state, self._nodes)
        waiting = _items_in_flight(self._run, self._nodes)
        # These source items will settle once the checkpoint is saved.
        for collector in self._job_state.collectors:
            collector.release_parents(Fate.SAVED)
        for settlement in self._binding.settlements:
            settlement.cover(is_last=is_last)
        return Snapshot("running", states, waiting, {}, self._items(), {})

    async def _add_users_states(self, snapshot: Snapshot) -> None:
        """Add the nodes' own snapshots. Sinks come last, after their flush. Drivers save the sources."""

        async def add(*, of_sinks: bool) -> None:
            for node in self._stateful:
                kind = node.spec.kind
                if kind is not NodeKind.SOURCE and (kind is NodeKind.SINK) == of_sinks:
                    is_pinned = node.id in self._pinned
                    state = self._pinned[node.id] if is_pinned else await self._snapshot(node)
                    snapshot.states.setdefault(node.id, {})["state"] = state

        await add(of_sinks=False)
        # The outermost come last.
        for commit_drops in reversed(self._job_state.before_saving.values()):
            await commit_drops()
        await self._flush()
        await add(of_sinks=True)

    async def _pin(self, node_id: str) -> None:
        """Record a stream node's state now, because a stop is about to end its call."""
        node = self._nodes[node_id]
        if node in self._flushing:
            self._flushing.remove(node)
            await self._step("flush", node, node.plan.code.instance.flush)
        if node in self._stateful:
            self._pinned[node_id] = await self._snapshot(node)

    async def _flush(self) -> None:
        for node in tuple(self._flushing):
            if node.lifecycle.is_open:
                await self._step("flush", node, node.plan.code.instance.flush)

    async def _snapshot(self, node: Node) -> Any:
        state = await self._step("snapshot", node, node.plan.code.instance.snapshot)
        # A stream node has its own task, in which a timer of its own may wake it before the save.
        return self._run.context.copy(state) if node.spec.is_stream_node else state

    async def _add_participants(self, snapshot: Snapshot) -> None:
        for part in self._parts:
            if not part.is_source and self.job_for(part) is not None:
                state = await self._step("snapshot", part, part.participant.snapshot)
                if state is not None:
                    snapshot.states.setdefault(part.key, {})["state"] = state

    async def _save_and_commit(self, snapshot: Snapshot) -> None:
        snapshot.counts = self.counts()
        await self._add_participants(snapshot)
        if owed := self._owed():
            self._once_acknowledged = self._encode(snapshot)
        for node_id, items in owed.items():
            snapshot.states.setdefault(node_id, {})["unacknowledged"] = items
        await self._save(snapshot)
        await self._commit(finished=False)
        for release in self._job_state.after_saving.values():
            release(self._job.state_per_waiting_byte)

    def _owed(self) -> dict[str, list[Any]]:
        """Return the acknowledgements due after this checkpoint, for items that will not be read again.

        A source's list is empty if its items cannot be stored. A resumed run can then only warn about them.
        """
        owed = {each.node.id: each.owed() for each in self._binding.settlements}
        return {key: items if can_store(items) else [] for key, items in owed.items() if items}

    async def _save(self, snapshot: Snapshot, step: str = "save") -> None:
        await self._write(self._encode(snapshot), step)

    def _encode(self, snapshot: Snapshot) -> object:
        snapshot.states = {key: state for key, state in snapshot.states.items() if state}
        try:
            return self._job.encode(snapshot)
        except Exception as error:
            raise self._store_failure(error) from None

    async def _write(self, encoded: object, step: str) -> None:
        self._announce(step, "")
        await self._call_store(self._job.save, encoded)

    async def _require_lock(self) -> None:
        """Check the job's lock. This process may have been paused while another took the job over."""
        if not self._has_finished:
            await self._call_store(self._job.require_lock)

    async def _call_store(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            if self._store_blocks:
                await self._root.calling(in_thread(function, *arguments), "checkpoint")
            else:
                await self._root.invoke("checkpoint", function, *arguments, is_own=False)
        except Exception as error:
            raise self._store_failure(error) from None

    def _store_failure(self, error: Exception) -> NodeFailure:
        failure = fatal(self._root.plan, error)
        failure.is_store_failure = True
        return failure

    async def _commit(self, *, finished: bool) -> None:
        for part in self._open_parts():
            self._announce("commit", part.key)
            if _overrides(part, "commit"):
                await self._require_lock()
            await self._invoke(part, part.participant.commit, finished)

    def _open_parts(self) -> Iterator[RunParticipant]:
        for part in self._parts:
            if (not part.is_node or part.node.lifecycle.is_open) and self.job_for(part) is not None:
                yield part

    async def _publish(self, snapshot: Snapshot) -> None:
        await self._commit(finished=True)
        await self._save(dataclasses.replace(snapshot, phase="finished"), "finish")
        self._has_finished = True
        for part in self._open_parts():
            if not _overrides(part, "clean_up"):
                continue
            try:
                await self._invoke(part, part.participant.clean_up)
            except NodeFailure as failure:  # failing here would make the user repeat a finished job
                self._root.services.logger.warning(
                    "The job has finished, but %r could not clean up: %s",
                    *(part.key, describe_error(failure.error)),
                )

    async def _step(
        self, step: str, owner: Node | RunParticipant, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        self._announce(step, owner.id if isinstance(owner, Node) else owner.key)
        return await self._invoke(owner, function, *arguments)

    async def _invoke(
        self, owner: Node | RunParticipant, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        node, key = (owner, owner.id) if isinstance(owner, Node) else (owner.node, owner.key)
        try:
            return await node.invoke("checkpoint", function, *arguments, is_own=key == node.id)
        except Exception as error:
            raise fatal(node.plan, error, _IN_A_CHECKPOINT, "node") from None

    def _announce(self, step: str, node_id: str) -> None:
        try:
            self._run.plugins.call("npipeline_checkpoint_step", step=step, node_id=node_id)
        except Exception as error:
            raise self._root.plugin_failure(error) from None

    def _add_carried(self, last: Snapshot, snapshot: Snapshot) -> None:
        """Record in `last` where the next job starts, and which sinks would then get items twice."""
        carried = {
            node.id: carried_by(node.plan.code, snapshot.states.get(node.id, {}))
            for node in self._nodes.values()
            if node.spec.kind is NodeKind.SOURCE and not node.plan.per_item
        }
        for node_id in sorted(self._job_state.returned_early):
            for source in self._nodes[node_id].plan.upstream():
                if carried.get(source.id) is not None:
                    carried[source.id] = self._job.carried.get(source.id)
                    if sinks := sinks_that_would_repeat(self._root.plan.level.graph, source.id):
                        last.states[source.id] = {"would_repeat_in": sinks}
                    self._root.services.logger.warning(
                        "Node %r returned before the end of its input, so the next job reads %r "
                        "from where this one began. To go on from here, end the source, or call "
                        "context.request_stop().",
                        *(node_id, source.id),
                    )
        last.carried = {node_id: value for node_id, value in carried.items() if value is not None}

    def _items(self) -> dict[str, Any]:
        return without_references(self._run.context.items, self._run.shared)

    def counts(self) -> dict[str, NodeReport]:
        """Return each node's counts over all the runs of the job."""
        earlier = {} if self._job.saved is None else self._job.saved.counts
        self._run.tally()
        return {
            node.id: _added(node.report(), earlier.get(node.id)) for node in self._nodes.values()
        }


def _restore_items(items: Any, saved: dict[str, Any]) -> None:
    """Restore `context.items`. Containers are filled in place, as a node may already refer to them."""
    for name, value in saved.items():
        present = items.get(name)
        if type(present) is type(value) and isinstance(present, list | deque):
            present.clear()
            present.extend(value)
        elif type(present) is type(value) and isinstance(present, dict | set):
            present.clear()
            present.update(value)
        else:
            items[name] = value


def _overrides(part: RunParticipant, method: str) -> bool:
    return getattr(type(part.participant), method) is not getattr(Participant, method)


def _has_own_state(node: Node) -> bool:
    return node.plan.code.keeps_state and not (node.plan.per_item or node.plan.on_worker)


def _has_flush(node: Node) -> bool:
    code = node.plan.code
    is_users_sink = node.spec.kind is NodeKind.SINK and code.participant is None
    return node.plan.runs_here and is_users_sink and defines_method(code.instance, "flush")


def _writes_once(node: Node) -> bool:
    is_participant = node.plan.code.participant is not None
    return defers_writes(node) or (is_participant and node.spec.is_stream_node)


def _driver_states(job_state: JobState, nodes: Mapping[str, Node]) -> dict[str, dict[str, Any]]:
    """Return the states by node id. A node that has not run since the resume keeps its old state."""
    states = {node_id: state for node_id, state in job_state.resumed.items() if node_id in nodes}
    for node_id, saver in job_state.savers.items():
        try:
            states[node_id] = saver()
        except Exception as error:
            raise fatal(nodes[node_id].plan, error, _IN_A_CHECKPOINT, "node") from None
    states = {node_id: dict(state) for node_id, state in states.items()}
    for node_id in job_state.ended:
        states.setdefault(node_id, {})["ended"] = True
    for node_id in job_state.returned_early:
        states.setdefault(node_id, {})["returned_early"] = True
    return states


def _items_in_flight(run: Run, nodes: Mapping[str, Node]) -> dict[str, list[Any]]:
    """Return the items in their stored form, oldest first, by the id of the node at which they wait."""
    waiting: dict[str, list[Any]] = {}
    for each in _all_waiting(run, nodes):
        for node_id, stored in stored_forms(nodes[each.node_id], each):
            waiting.setdefault(node_id, []).append(stored)
    return waiting


def _all_waiting(run: Run, nodes: Mapping[str, Node]) -> Iterator[Waiting]:
    assert run.activity is not None
    task_states = [
        task_state for task_state in run.activity.task_states if not task_state.is_listed_by_pool
    ]
    held = [each for task_state in task_states for each in task_state.list_holdings()]
    yield from (each for each in held if each.tag != LEAVING)
    for node_id, inbox in run.inboxes.items():
        yield from waiting_in(nodes[node_id], inbox)
    yield from (each for each in held if each.tag == LEAVING)


def _added(report: NodeReport, earlier: NodeReport | None) -> NodeReport:
    if earlier is None:
        return report
    return dataclasses.replace(
        report, **{name: getattr(report, name) + getattr(earlier, name) for name in COUNTS}
    )
