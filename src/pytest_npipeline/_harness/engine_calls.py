"""Connects the engine to the interception of calls.

It says which node is calling. It also presents acknowledgements, dead-letter writes and checkpoint
steps as calls, so that they can get faults.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from npipeline import DeadLetter
from npipeline.extend import (
    NO_ITEM,
    NodeKind,
    NodeSpec,
    Participant,
    PipelineDraft,
    Work,
    current_work,
    hookimpl,
)
from pytest_npipeline._harness.recording import Recording
from pytest_npipeline._harness.setup import ACKNOWLEDGE, CHECKPOINT, DEAD_LETTERS, DEFINE
from pytest_npipeline._interception.call import FrameworkOperation
from pytest_npipeline._interception.fakes import watching_method
from pytest_npipeline._interception.live import LiveCall
from pytest_npipeline._interception.patches import intercepting
from pytest_npipeline._interception.watcher import Caller, Callers, CallWatcher, watched
from pytest_npipeline._patching import Setting
from pytest_npipeline.adapters import Operation

_THREAD_WORK: ContextVar[Work | None] = ContextVar("npipeline_thread_work", default=None)


class NodeCallers(Callers):
    """Tells the call watcher which node is calling, and for which item."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def identify(self) -> Caller:
        node_id, purpose, attempt = _work_of_caller() or Work("", "open", None)
        if self._recording.graph is None:
            return Caller(DEFINE, "open")
        record = self._recording.nodes.get(node_id)
        if attempt is None or record is None or purpose not in ("item", "read"):
            return Caller(node_id, purpose)
        key, provenance = attempt.key, attempt.provenance
        index = None if key is None else record.index_of(key)
        origins = frozenset() if provenance is None else provenance.origins()
        return Caller(node_id, purpose, record.arrived.get(key, NO_ITEM), index, key, origins)

    def carry_to_thread(self) -> Setting:
        return Setting(_THREAD_WORK, _work_of_caller())

    def copy(self, arguments: Any) -> Any:
        return self._recording.copy(arguments)


def _work_of_caller() -> Work | None:
    """Return `current_work()`, also in a thread that a node started without copying its context."""
    return current_work() or _THREAD_WORK.get()


class EngineCalls:
    """An engine plugin that intercepts a run's calls. Closing `patches` removes all that it patched."""

    def __init__(self, watcher: CallWatcher, recording: Recording, patches: ExitStack) -> None:
        self._recording = recording
        patches.enter_context(intercepting(watcher))
        self._watcher = watcher
        self._patches = patches
        self._saving: LiveCall | None = None
        self._taken: dict[str, int] = {}
        """The number of completions that each node had at its snapshot for the next checkpoint."""
        self._completed: dict[str, int] = {}
        """The number of completions of each node that the checkpoint now being saved covers."""

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        sink = draft.dead_letter_sink
        if hasattr(type(sink), "handle"):
            self._patches.enter_context(watching_method(sink, "handle", DEAD_LETTERS, _wrap_handle))
        for node in list(draft.nodes.values()):
            if node.kind is NodeKind.SOURCE and not node.internal:
                self._watch_acknowledgements(draft, node)

    @hookimpl
    def npipeline_checkpoint_step(self, step: str, node_id: str) -> None:
        """Treat each step of a checkpoint as a call.

        The engine calls this hook before each step. So a save ends, and can lose its reply, when
        the next step begins.
        """
        records = self._recording.nodes
        if self._saving is not None:
            saving, self._saving = self._saving, None
            for name, count in self._completed.items():
                records[name].checkpointed = count
            with saving:
                saving.note_reply(None)
                saving.inject_now("after")
        if step == "snapshot" and node_id in records:
            self._taken[node_id] = len(records[node_id].completions)
        operation = FrameworkOperation(CHECKPOINT, step, node_id=node_id, can_fail=step == "save")
        with ExitStack() as stack:
            live = stack.enter_context(self._watcher.begin(operation, can_wait=False))
            live.inject_now("before")
            if step == "save":
                counts = {name: len(record.completions) for name, record in records.items()}
                self._saving, self._completed, self._taken = live, counts | self._taken, {}
                stack.pop_all()

    def _watch_acknowledgements(self, draft: PipelineDraft, node: NodeSpec) -> None:
        acknowledge = node.on_settled
        if acknowledge is None and issubclass(type(node.target), Participant):
            acknowledge = getattr(node.target, ACKNOWLEDGE, None)
        if acknowledge is None:
            return

        def describe(watcher: CallWatcher, args: Any, kwargs: Any) -> Operation:
            item = watcher.callers.copy(args[0])
            return FrameworkOperation(node.id, ACKNOWLEDGE, args[:2], item=item, node_id=node.id)

        draft.replace_node(
            node.id,
            on_settled=watched(acknowledge, describe),
            given_options=node.given_options | {ACKNOWLEDGE},
        )


def _wrap_handle(sink: object, handle: Callable[..., Any]) -> Any:
    def describe(watcher: CallWatcher, args: Any, kwargs: Any) -> Operation | None:
        dead_letter = args[0] if args else None
        if not isinstance(dead_letter, DeadLetter):
            return None
        node_id = dead_letter.decision_node_id
        return FrameworkOperation(
            DEAD_LETTERS, "handle", [dead_letter], item=dead_letter.item, node_id=node_id
        )

    return watched(handle, describe)
