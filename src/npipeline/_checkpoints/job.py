"""Opens a job in its store, and encodes, saves and decodes its checkpoints for the runtime.

A job is the work of one or more runs under one name. It is finished once a snapshot in the phase
"finished" is saved; until then every run of that name resumes it.
"""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import npipeline._checkpoints.refusals as refusals
import npipeline._storage.codec as codec
from npipeline._checkpoints.history import RunRecorder
from npipeline._checkpoints.record import (
    JobPhase,
    JobRecord,
    UnfinishedJobError,
    counts_in,
    how_to_reset,
    id_after,
    read_record,
)
from npipeline._checkpoints.shapes import digest_parameters, shapes_of
from npipeline._context.context import PipelineContext
from npipeline._errors import CheckpointError, CodecError
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import PipelineGraph
from npipeline._report import NodeReport
from npipeline._storage.checkpoint import Checkpoint
from npipeline._storage.classes import KnownClasses
from npipeline._storage.stores import Lease


@dataclass
class Snapshot:
    """The decoded contents of a checkpoint: all that a later run needs to go on from it."""

    phase: JobPhase
    states: dict[str, Any]
    """Each node's state, by its id. A dead-letter sink's id ends in "<dead letters>"."""
    waiting: dict[str, list[Any]]
    """Items in flight, by the id of the node that they wait at."""
    carried: dict[str, Any]
    """The position of each source for the next job. It is empty while the phase is "running"."""
    items: dict[str, Any]
    """The data in `context.items`, without shared objects, functions and live resources."""
    counts: dict[str, NodeReport]
    """Each node's counts, summed over all the runs of the job."""


def open_job(checkpoint: Checkpoint, graph: PipelineGraph, context: PipelineContext) -> OpenJob:
    """Take the lock, and resume the unfinished job or start a new one. It blocks.

    A refusal is a `CheckpointError`, which leaves the store unlocked and as it was.
    """
    name = checkpoint.name or graph.name
    _refuse(f"Pipeline {graph.name!r} cannot have checkpoints", refusals.graph_problems(graph))
    with ExitStack() as held:
        lease = held.enter_context(checkpoint.store.lock(name))
        job = OpenJob(name, checkpoint, graph, context, lease)
        job._held = held.pop_all()
    return job


def can_store(value: object) -> bool:
    """Return whether a checkpoint could hold `value`."""
    try:
        codec.encode(value)
    except CodecError:
        return False
    return True


class OpenJob:
    """A job whose lock this run holds, until `close`. Nothing is stored before the first `save`."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        graph: PipelineGraph,
        context: PipelineContext,
        lease: Lease,
    ) -> None:
        self.name = name
        self._checkpoint, self._graph, self._context = checkpoint, graph, context
        self.lease, self._process = lease, os.getpid()
        self._sizes: dict[str, int] = {}
        self._held = ExitStack()
        self._known = KnownClasses((), getattr(graph.definition, "__module__", ""))
        last = None if lease.data is None else read_record(checkpoint.store, name, lease.data)
        lease.data = None  # The record can be as big as the state.

        self.already_finished = last is not None and checkpoint.job in _finished_jobs(last)
        """Whether `job=` names a finished job, so that nothing may run."""
        self.saved: Snapshot | None = None
        """The last checkpoint of the unfinished job that this run resumes."""
        if last is not None and self.already_finished:
            record = replace(last, inherited={})
        elif last is None or last.phase == "finished":
            record = self._next_after(last)
        elif checkpoint.job in (None, last.job):
            record = self._resumed(last)
            self.saved = self._snapshot_in(record)
        else:
            record = self._in_place_of(last)
        self.history = RunRecorder(lease, record.job, context)
        self._record = replace(record, states={}, waiting={}, items={})
        self.id, self.series, self.number = record.id, record.series, record.number
        self.carried = self._decoded(record.inherited, "position")
        """The position at which each source ended in the previous job, by the source's id."""
        self.carried_over = bool(self.carried)
        self.carried_into = frozenset(reach(self.carried, flat_edges(graph)))
        """The nodes that those sources feed. Other nodes get all their input again in each job."""

    def encode(self, snapshot: Snapshot) -> object:
        """Encode a snapshot for `save`, with no I/O. Later changes to the state do not affect it.

        Raises `CheckpointError`, with the node and the place, for a value that cannot be stored.
        """
        record = replace(
            self._record,
            phase=snapshot.phase,
            saved_at=self._now(),
            carried=_encoded(snapshot.carried, "position"),
            counts={node_id: _as_json(counts) for node_id, counts in snapshot.counts.items()},
        )
        if snapshot.phase == "finished":
            states = {key: s for key, s in snapshot.states.items() if "would_repeat_in" in s}
            return replace(record, inherited={}, states=states)
        try:
            items = codec.encode(dict(snapshot.items))
        except CodecError as error:
            raise CheckpointError(
                f"The checkpoint cannot be saved: {error.describe('context.items')} If it is a "
                "client or the like, mark it with context.share()."
            ) from None
        states = _encoded(snapshot.states, "state")
        waiting = _encoded(snapshot.waiting, "items", codec.items_to_json)
        return replace(record, states=states, waiting=waiting, items=items)

    def save(self, encoded: object) -> None:
        """Replace the last checkpoint, atomically and durably. It blocks.

        Any thread may call it, but only one at a time. Raises `CheckpointError` if the store fails
        or the lock has been lost.
        """
        assert isinstance(encoded, JobRecord)
        try:
            self.lease.save(encoded.to_bytes(self._sizes))
        except CheckpointError as error:
            if encoded.phase != "finished":
                raise
            # Perhaps only the reply was lost. A rerun would then do the whole job a second time.
            if not self._is_saved_as_finished():
                raise CheckpointError(
                    f"The job of {self._place} has published everything, and may have been saved "
                    "as finished. Look with `npipeline checkpoint show`, and run it again only if "
                    f"it is unfinished, or all its work is done twice. The store said: {error}"
                ) from None

    @property
    def state_per_waiting_byte(self) -> float:
        """The size of the state in the last saved checkpoint, over that of its items in flight."""
        sizes = self._sizes
        return (sizes["states"] + sizes["items"]) / sizes["waiting"]

    def _is_saved_as_finished(self) -> bool:
        store = self._checkpoint.store
        with suppress(CheckpointError, KeyError):
            last = read_record(store, self.name, store.records()[self.name])
            if last.id == self.id:
                return last.phase == "finished"
            return last.series == self.series and last.number > self.number
        return False

    def require_lock(self) -> None:
        """Raise `CheckpointError` if the lock has been lost. It blocks. Any thread may call it."""
        # A forked worker inherits this object, but not the lock.
        if os.getpid() == self._process and hasattr(self.lease, "check"):
            self.lease.check()

    def close(self) -> None:
        """Release the lock. It blocks, and can be called again."""
        self._held.close()

    def _resumed(self, last: JobRecord) -> JobRecord:
        checkpoint = self._checkpoint
        shapes = shapes_of(self._graph, last.salt)
        parameters = self._parameters(last.salt, last.parameters)
        problems = [
            *refusals.changed_parameters(last.parameters, parameters, checkpoint.ignore),
            *refusals.changed_nodes(last, self._graph, shapes),
        ]
        self._refuse(f"{self._unfinished(last)} cannot be resumed", problems)
        return replace(last, nodes=shapes)

    def _in_place_of(self, last: JobRecord) -> JobRecord:
        """Drop the unfinished job `last` for a new one, if that loses nothing. Otherwise refuse."""
        checkpoint = self._checkpoint
        if checkpoint.may_drop_job and refusals.does_all_again(last, self._graph):
            self._context.observability.logger.warning(
                "%s is dropped: every sink has replace=True, so the job %r does all its work again",
                *(self._unfinished(last), checkpoint.job),
            )
            return self._next_after(replace(last, states={}, carried={}))
        how = "with no job name" if last.job is None else f"as the job {last.job!r}"
        error = UnfinishedJobError(
            f"{self._unfinished(last)} cannot be resumed:\n  - This run asks for the job "
            f"{checkpoint.job!r}. Finish the other first: run it {how}."
            f"\nOr {how_to_reset(checkpoint.store, self.name)}."
        )
        error.job = last.job
        raise error

    def _unfinished(self, last: JobRecord) -> str:
        return f"The unfinished job{'' if last.job is None else f' {last.job!r}'} of {self._place}"

    def _next_after(self, last: JobRecord | None) -> JobRecord:
        salt = secrets.token_hex(16)
        if last is not None and (last.carried or last.states):
            shapes = shapes_of(self._graph, last.salt)
            problems = refusals.carry_over_problems(last, self._graph, shapes)
            self._refuse(f"A new job of {self._place} cannot go on from the last one", problems)
        return JobRecord(
            id=id_after(last),
            job=self._checkpoint.job,
            started_at=self._now(),
            saved_at=self._now(),
            finished_jobs=[] if last is None else _finished_jobs(last),
            salt=salt,
            parameters=self._parameters(salt, {}),
            nodes=shapes_of(self._graph, salt),
            inherited={} if last is None else last.carried,
        )

    def _snapshot_in(self, record: JobRecord) -> Snapshot:
        return Snapshot(
            phase=record.phase,
            states=self._decoded(record.states, "state"),
            waiting=self._decoded(record.waiting, "items"),
            carried=self._decoded(record.carried, "position"),
            items=self._decode(record.items, "context.items", ""),
            counts={node_id: counts_in(stored) for node_id, stored in record.counts.items()},
        )

    def _decoded(self, by_node: Mapping[str, Any], what: str) -> dict[str, Any]:
        return {
            node_id: self._decode(value, what, f"in node {node_id!r}, ")
            for node_id, value in by_node.items()
        }

    def _decode(self, value: Any, what: str, owner: str) -> Any:
        try:
            return codec.decode(value, self._known)
        except CodecError as error:
            raise CheckpointError(
                f"The checkpoint {self._place} cannot be read: {owner}{error.describe(what)} Or "
                f"{how_to_reset(self._checkpoint.store, self.name)}."
            ) from None

    def _parameters(self, salt: str, saved: Mapping[str, str | None]) -> dict[str, str | None]:
        context = self._context
        shared = context._services.shared
        return digest_parameters(context.parameters, shared, self._checkpoint.ignore, salt, saved)

    def _now(self) -> str:
        return self._context.clock.now().isoformat()

    @property
    def _place(self) -> str:
        return f"{self.name!r} in {self._checkpoint.store}"

    def _refuse(self, headline: str, problems: Iterable[str]) -> None:
        _refuse(headline, problems, f"\nOr {how_to_reset(self._checkpoint.store, self.name)}.")


def _refuse(headline: str, problems: Iterable[str], ending: str = "") -> None:
    if listing := "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems)):
        raise CheckpointError(f"{headline}:{listing}{ending}")


def _finished_jobs(record: JobRecord) -> list[str]:
    if record.phase == "finished" and record.job is not None:
        return [*record.finished_jobs, record.job]
    return record.finished_jobs


def _encoded(
    by_node: Mapping[str, Any], what: str, encode: Callable[[Any], Any] = codec.encode
) -> dict[str, Any]:
    encoded = {}
    for node_id, value in by_node.items():
        try:
            encoded[node_id] = encode(value)
        except CodecError as error:
            raise CheckpointError(
                f"The checkpoint cannot be saved: in node {node_id!r}, {error.describe(what)}"
            ) from None
    return encoded


def _as_json(counts: NodeReport) -> dict[str, Any]:
    # The format's version 1 has no `reused`, and its first readers refuse a count that is new.
    return {name: count for name, count in dataclasses.asdict(counts).items() if name != "reused"}
