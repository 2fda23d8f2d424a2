"""The distinct operator passes the first item of each key and filters out the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._operators.base import Host, Operator, OperatorSettings, Port, Receipt
from npipeline._text import kind_of


class DistinctSettings(OperatorSettings):
    name = "distinct"
    holds_inputs = False
    acts_on_end = False
    replay_risk = "does not know the keys that the first run passed, so it could pass a duplicate."

    def __init__(self, key: Any) -> None:
        self.key = key

    def create(self, host: Host) -> Operator:
        return _Distinct(self, host)

    def callbacks(self) -> Iterator[tuple[str, Any, int]]:
        if self.key is not None:
            yield "key", self.key, 1

    def carry_over_risk(self, node_id: str) -> str:
        return f"feeds {node_id!r}, which would pass again the keys that earlier jobs passed."


class _Distinct(Operator):
    settings: DistinctSettings

    def __init__(self, settings: DistinctSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._seen: set[Hashable] = set()

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        return [_itself if self.settings.key is None else self.settings.key]

    def place(self, port: Port, answers: Sequence[Any]) -> Any:
        key = answers[0]
        try:
            hash(key)
        except TypeError:
            raise TypeError(
                f"The key of an item is {kind_of(key)} that cannot be hashed. Give key= a "
                "function that returns text, a number, or a tuple of those."
            ) from None
        if _has_nan(key):
            raise ValueError("The key of an item has NaN, which equals nothing. Use None instead.")
        return key

    def on_item(self, port: Port, item: Any, receipt: Receipt, place: Hashable) -> None:
        if place in self._seen:
            self.host.release(receipt, filtered=True)
            return
        if len(self._seen) >= self.host.max_state_items:
            raise StateLimitError(
                f"The distinct node remembers over {self.host.max_state_items:,} keys. Raise "
                "max_state_items=, or let a sink that upserts remove the duplicates."
            )
        self._seen.add(place)
        self.host.emit(item, receipt)

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        """Do nothing, since this operator holds no items."""

    def snapshot(self) -> list[Hashable]:
        return list(self._seen)

    def restore(self, state: list[Hashable]) -> None:
        self._seen = set(state)


def _itself(item: Any) -> Any:
    return item


def _has_nan(key: Hashable) -> bool:
    return any(map(_has_nan, key)) if isinstance(key, tuple | frozenset) else bool(key != key)
