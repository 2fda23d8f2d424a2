"""The batch operator gathers items into lists. It emits its last list at a stop too."""

from __future__ import annotations

import math
from typing import Any

from npipeline._clock import Duration, to_seconds
from npipeline._errors import require_count
from npipeline._operators.base import Host, Operator, OperatorSettings, Port, Receipt


class BatchSettings(OperatorSettings):
    name = "batch"
    takes_max_state_items = False
    needs_all_input = False
    acts_on_end = False
    makes_batches = True

    def __init__(self, size: int, max_wait: Duration | None) -> None:
        require_count("size", size)
        self.size = size
        self.max_wait = None if max_wait is None else to_seconds(max_wait, "max_wait")
        self.emits_on_timer = max_wait is not None
        self.holds_inputs = max_wait is None

    def create(self, host: Host) -> Operator:
        return _BatchOperator(self, host)


class _BatchOperator(Operator):
    settings: BatchSettings

    def __init__(self, settings: BatchSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._items: list[Any] = []
        self._receipts: list[Receipt] = []

    def on_item(self, port: Port, item: Any, receipt: Receipt, place: None) -> None:
        items = self._items
        if not items and self.settings.max_wait is not None:
            self.deadline = self.host.now() + self.settings.max_wait
        items.append(item)
        if receipt is not None:
            self._receipts.append(receipt)
        if len(items) >= self.settings.size:
            self._flush()

    def on_timer(self) -> None:
        self._flush()

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        if is_last and self._items:
            self._flush()

    def snapshot(self) -> list[Any]:
        return self._items

    def restore(self, state: list[Any]) -> None:
        for index, item in enumerate(state):
            receipt = self.host.receipt_for_restored(index)
            self.on_item(self.host.ports[0], item, receipt, None)

    def _flush(self) -> None:
        items, receipts = self._items, self._receipts
        self._items, self._receipts, self.deadline = [], [], math.inf
        self.host.emit(items, self.host.receipt_for_batch(receipts))
        for receipt in receipts:
            self.host.release(receipt)
