"""Pairs the items of two sides by key.

A side's items are kept only while the other side can still bring a match, and an item is found to
have none only against a side that really ended.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._graph.settings import JoinSettings
from npipeline._operators.base import Host, Operator, Port, Receipt


@dataclass(slots=True)
class _Row:
    item: Any
    receipt: Receipt
    matched: bool = False


@dataclass(slots=True)
class _Side:
    name: str
    rows: dict[Hashable, list[_Row]] = field(default_factory=dict)
    size: int = 0
    ended: bool = False


class Join(Operator):
    settings: JoinSettings

    def __init__(self, settings: JoinSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._left, self._right = _Side("left"), _Side("right")

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        return [self.settings.left_key if port.side == "left" else self.settings.right_key]

    def place(self, port: Port, answers: Sequence[Any]) -> Hashable:
        key: Hashable = answers[0]
        hash(key)  # an unhashable key is this item's error
        return key

    def on_item(self, port: Port, item: Any, receipt: Receipt, place: Hashable) -> None:
        own, other = self._sides(port)
        row = _Row(item, receipt)
        for match in other.rows.get(place, ()):
            self._emit(own, row, match)
            row.matched = match.matched = True
        if other.ended:
            self._retire(own, row)
            return
        self._keep(own, place, row)
        if own.size + other.size > self.host.max_state_items:
            raise StateLimitError(
                f"The join holds over {self.host.max_state_items:,} items, waiting for matches. "
                "Raise max_state_items=, or filter its inputs first."
            )

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        own, other = self._sides(port)
        if not cut_short:
            own.ended = True
            kept, other.rows, other.size = other.rows, {}, 0
            for rows in kept.values():
                for row in rows:
                    self._retire(other, row)
        if is_last and not self.host.saves_state:
            self.host.count_held_back(own.size + other.size)

    def snapshot(self) -> dict[str, Any]:
        return {
            side.name: [
                [key, row.item, row.matched] for key, rows in side.rows.items() for row in rows
            ]
            for side in (self._left, self._right)
        }

    def restore(self, state: dict[str, Any]) -> None:
        for side in (self._left, self._right):
            for index, (key, item, matched) in enumerate(state[side.name]):
                receipt = self.host.receipt_for(("restored", side.name, index), ())
                self._keep(side, key, _Row(item, receipt, matched))

    def _sides(self, port: Port) -> tuple[_Side, _Side]:
        return (self._left, self._right) if port.side == "left" else (self._right, self._left)

    def _keep(self, side: _Side, key: Hashable, row: _Row) -> None:
        side.rows.setdefault(key, []).append(row)
        side.size += 1

    def _retire(self, side: _Side, row: _Row) -> None:
        is_kept = self.settings.how in (side.name, "outer")
        if is_kept and not row.matched:
            self._emit(side, row, _Row(None, None))
        self.host.release(row.receipt, filtered=not (is_kept or row.matched))

    def _emit(self, side: _Side, row: _Row, match: _Row) -> None:
        host = self.host
        left, right = (row, match) if side is self._left else (match, row)
        # Copies, since a row can be in many pairs and a later node may change one.
        pair = host.copy(left.item, again=left.matched), host.copy(right.item, again=right.matched)
        host.emit(pair, host.receipt_for("pair", (left.receipt, right.receipt)))
