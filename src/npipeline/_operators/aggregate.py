"""Folds items by key over the whole stream, and picks the operator for each kind of window."""

from __future__ import annotations

from collections.abc import Awaitable, Hashable, Iterable, Sequence
from typing import Any

from npipeline._graph.settings import AggregateSettings, GroupResult
from npipeline._operators.base import Host, Operator, Port, Receipt
from npipeline._operators.folding import Folding, Group, set_value
from npipeline._operators.sessions import Sessions
from npipeline._operators.windows import FixedWindows


def aggregate_for(settings: AggregateSettings, host: Host) -> Operator:
    if settings.window is None:
        return WholeStream(settings, host)
    return (Sessions if settings.window.is_session else FixedWindows)(settings, host)


class WholeStream(Folding):
    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._by_key: dict[Hashable, Group] = {}

    def place(self, port: Port, answers: Sequence[Any]) -> Hashable:
        key: Hashable = answers[0]
        hash(key)  # an unhashable key is this item's error
        return key

    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: Hashable
    ) -> Awaitable[None] | None:
        host = self.host
        group = self._by_key.get(place) or self._add(place, self._initial())
        group.items += 1
        if receipt is not None:
            host.add_to_group(group.receipt, receipt)
            host.release(receipt)
        group.value = self._accumulate(group.value, item)
        return set_value(group, lambda: None) if host.is_awaitable(group.value) else None

    def snapshot(self) -> list[Any]:
        return [[key, group.value] for key, group in self._by_key.items()]

    def restore(self, state: list[Any]) -> None:
        for key, value in state:
            self._add(key, value)

    def _add(self, key: Hashable, value: Any) -> Group:
        self.size += 1
        group = self._by_key[key] = Group(value, self.host.receipt_for_group((0, key)))
        return group

    def _groups(self) -> Iterable[Group]:
        return self._by_key.values()

    def _emit_all(self, *, partial: bool) -> None:
        groups, self._by_key, self.size = self._by_key, {}, 0
        for key, group in groups.items():
            self.host.emit(GroupResult(key, group.value), group.receipt)
