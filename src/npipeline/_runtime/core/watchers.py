"""Combines the watchers that plugins gave for a node, so that the engine has only one to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._plugins import Attempt, NodeWatcher
from npipeline._report import Provenance


def as_one(watchers: Sequence[NodeWatcher]) -> NodeWatcher:
    """Return one watcher that calls all of `watchers`. If there are none, it does nothing."""
    if len(watchers) > 1:
        return _Several(watchers)
    return watchers[0] if watchers else NodeWatcher()


class _Several(NodeWatcher):
    """Calls each watcher in order. They nest around an attempt, so `after` goes in reverse order."""

    def __init__(self, watchers: Sequence[NodeWatcher]) -> None:
        self._watchers = watchers
        self.sample_every = min(each.sample_every for each in watchers)
        self.sees_empty_phases = any(each.sees_empty_phases for each in watchers)

    def received(self, item: Any, provenance: Provenance | None) -> None:
        for watcher in self._watchers:
            watcher.received(item, provenance)

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        for watcher in self._watchers:
            watcher.emitted(item, provenance)

    async def before(self, attempt: Attempt) -> None:
        for position, watcher in enumerate(self._watchers):
            try:
                await watcher.before(attempt)
            except BaseException as error:
                await _tell_after(self._watchers[:position], attempt, error)
                raise

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        await _tell_after(self._watchers, attempt, error)

    def call_began(self) -> None:
        for watcher in self._watchers:
            watcher.call_began()

    def call_ended(self) -> None:
        for watcher in self._watchers:
            watcher.call_ended()

    def child_started(self, context: PipelineContext) -> None:
        for watcher in self._watchers:
            watcher.child_started(context)


async def _tell_after(
    watchers: Sequence[NodeWatcher], attempt: Attempt, error: BaseException | None
) -> None:
    raised = None
    for watcher in reversed(watchers):
        try:
            await watcher.after(attempt, error)
        except BaseException as own_error:
            error = raised = own_error
    if raised is not None:
        raise raised
