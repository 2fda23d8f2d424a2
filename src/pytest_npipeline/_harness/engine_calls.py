"""The engine plugin that turns acknowledgements, dead-letter writes and checkpoints into calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from npipeline import DeadLetter
from npipeline.extend import NodeKind, NodeSpec, Participant, PipelineDraft, hookimpl
from pytest_npipeline._interception.call import (
    ACKNOWLEDGE,
    CHECKPOINT,
    DEAD_LETTERS,
    EngineOperation,
)
from pytest_npipeline._interception.fakes import watching_method
from pytest_npipeline._interception.live import LiveCall
from pytest_npipeline._interception.patches import adapters_in_use
from pytest_npipeline._interception.watcher import CallWatcher, watched
from pytest_npipeline._patching import shared_patch
from pytest_npipeline.adapters import Operation


class EngineCalls:
    """Its patches of client libraries and dead-letter sinks go on `patches`, which the run closes."""

    def __init__(self, watcher: CallWatcher, patches: ExitStack) -> None:
        self._watcher = watcher
        self._patches = patches
        self._saving: LiveCall | None = None
        self._taken: dict[str, int] = {}
        """How many completions each node had at its snapshot for the next checkpoint."""
        self._completed: dict[str, int] = {}
        """The same for every node, in the checkpoint that is being saved."""

    def patch_clients(self) -> None:
        for adapter in adapters_in_use():
            key = (adapter.module, adapter.dependency)
            self._patches.enter_context(shared_patch(key, adapter.patch))

    @hookimpl
    def npipeline_run_started(self) -> None:
        self.patch_clients()  # `define` may have imported one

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
        """The hook comes before each step, so the step after a save is where its reply is lost."""
        records = self._watcher.recording.nodes
        if self._saving is not None:
            saving, self._saving = self._saving, None
            for name, count in self._completed.items():
                records[name].checkpointed = count
            with saving:
                saving.note_reply(None)
                saving.strike_now("after")
        if step == "snapshot" and node_id in records:
            self._taken[node_id] = len(records[node_id].completions)
        operation = EngineOperation(CHECKPOINT, step, node_id=node_id, can_fail=step == "save")
        with ExitStack() as stack:
            live = stack.enter_context(self._watcher.begin(operation, can_wait=False))
            live.strike_now("before")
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
            item = watcher.recording.context.copy(args[0])
            return EngineOperation(node.id, ACKNOWLEDGE, args[:2], item=item, node_id=node.id)

        draft.replace_node(
            node.id,
            on_settled=watched(acknowledge, describe),
            given_options=node.given_options | {ACKNOWLEDGE},
        )


def _wrap_handle(sink: object, handle: Callable[..., Any]) -> Any:
    def describe(watcher: CallWatcher, args: Any, kwargs: Any) -> Operation | None:
        letter = args[0] if args else None
        if not isinstance(letter, DeadLetter):
            return None
        node_id = letter.decision_node_id
        return EngineOperation(DEAD_LETTERS, "handle", [letter], item=letter.item, node_id=node_id)

    return watched(handle, describe)
