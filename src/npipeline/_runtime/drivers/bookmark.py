"""A source's place in its stream, as a checkpoint saves it and a resumed run finds it.

The place is always just after the last item that was fed to the pipeline. It is one of:

- a `Position`, with the items of its page that were not yet fed;
- a count, with a digest of those items, for a source that is read again from its start;
- the source's own `snapshot()`, and a count of the items that were fed after it.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from npipeline._errors import CheckpointError
from npipeline._fingerprint import fingerprint
from npipeline._graph.code import NodeCode
from npipeline._graph.specs import NodeKind, NodeSpec
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.drivers.ledger import Ledger
from npipeline._runtime.drivers.pages import Pages
from npipeline._runtime.drivers.restoring import resumed_state
from npipeline._watching import NO_ITEM


class Bookmark:
    """Without a checkpoint it still has the `pages` and `ledger` that a restart needs."""

    def __init__(self, node: Node, meter: Meter, *, restarts: bool) -> None:
        self._node = node
        self._meter = meter
        spec, code = node.spec, node.plan.code
        self.kind = None if node.run.progress is None or node.plan.per_item else spec.resume_kind
        self._saved = saved = resumed_state(node)
        self._range = code.instance if type(code.instance) is range else None
        self.pages = Pages(node, saved) if code.takes_position else None
        self.replays = self.pages is None and spec.on_restart == "replay"
        # For a restart, a list gives the same objects again, which later nodes may have changed.
        checks = restarts and self.replays and not is_plain_sequence(spec)
        self.ledger = Ledger(node, checks=self._range is None if self.kind == "replay" else checks)
        self.ledger.resume(saved.get("skip", 0), saved.get("digest"))
        self.undelivered: Any = NO_ITEM
        """Read, but not fed: a watcher raised, or a checkpoint or a stop came in between."""
        self.is_stream_in_step = False
        """Whether the source has been opened, and is not about to start over."""
        self._counted_before = meter.total - self.ledger.delivered
        self._fed_at_snapshot = 0
        self._pinned: dict[str, Any] | None = None

    def note_opened(self) -> None:
        self.is_stream_in_step = True
        if self.replays:
            self.ledger.rewind()
            self.undelivered = NO_ITEM
        digest = self._saved.get("range") if self._range is not None else None
        if digest is not None and digest != self._range_digest(self._saved["skip"]):
            raise self.ledger.diverged()

    def cannot_be_saved(self) -> bool:
        """Whether an item must be fed first."""
        if self.kind == "position" and self.pages is not None:
            return self.pages.has_bad_item(self.undelivered)
        # Such a source may give its items in another order next time, so no count finds the place.
        may_reorder = self._node.plan.code.participant is not None and not self.replays
        return self.kind == "snapshot" and may_reorder and self.undelivered is not NO_ITEM

    def pin(self) -> None:
        """A stop leaves a read waiting. Its item will not be fed, so this is the last place."""
        if self.kind == "snapshot":
            with suppress(Exception):  # the checkpoint asks again, and reports the error
                self._pinned = self.state()

    def state(self) -> dict[str, Any]:
        if self._pinned is not None:
            return self._pinned
        if self.cannot_be_saved():
            raise CheckpointError("the stop came between the reading of an item and its delivery.")
        fed = self._meter.total - self._counted_before
        if self.pages is not None:
            return self.pages.state(self.undelivered)
        if self._range is not None:
            return {"skip": fed, "range": self._range_digest(fed)}
        if self.kind == "replay":
            return {"skip": self.ledger.delivered, "digest": self.ledger.digest}
        if self.is_stream_in_step and not self.ledger.is_behind and self.undelivered is NO_ITEM:
            self._saved, self._fed_at_snapshot = {"state": self._snapshot()}, fed
            return self._saved
        # The source is ahead of what was fed, or behind it. So count on from its last snapshot.
        return {**self._saved, "skip": fed - self._fed_at_snapshot}

    @property
    def is_final_at_its_end(self) -> bool:
        """Whether a resumed run must leave the source alone, once it has ended.

        A broker may have more to give by then. That can go to item nodes and file sinks, but not
        to a node that has acted on the end of its input: it waits for the next job.
        """
        if self.kind != "acknowledge":
            return self.kind is not None
        return any(map(_acts_on_the_end, self._node.plan.downstream()))

    def _snapshot(self) -> Any:
        state = self._node.plan.code.instance.snapshot()
        if inspect.iscoroutine(state):
            state.close()
            raise CheckpointError(
                "a source's snapshot() is called between two items, and cannot wait. Write it "
                "with def, not async def."
            )
        return self._node.run.context.copy(state)

    def _range_digest(self, length: int) -> int:
        assert self._range is not None
        first = self._range[:length]
        return fingerprint([len(first), *first[:2]], {}, lasting=True)


def carried_by(code: NodeCode, state: dict[str, Any]) -> Any:
    """What the next job would start a source from, given its state. None starts it over."""
    value = state.get("position" if code.takes_position else "state")
    if code.participant is not None:
        return code.participant.carry_over(value)
    return value if code.takes_position else None


def _acts_on_the_end(spec: NodeSpec) -> bool:
    is_participant = spec.code is not None and spec.code.participant is not None
    return spec.kind in (NodeKind.JOIN, NodeKind.AGGREGATE) or (
        spec.is_stream_node and not is_participant
    )
