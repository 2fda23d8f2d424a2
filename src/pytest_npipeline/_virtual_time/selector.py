"""The selector of a virtual loop, through which the loop decides how to wait."""

from __future__ import annotations

import selectors
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Events: TypeAlias = list[tuple[selectors.SelectorKey, int]]


class Selector(selectors.BaseSelector):
    """`select` calls `wait`, which may `poll`. Most runs have no socket, and get no real selector."""

    def __init__(self, wait: Callable[[float | None], Events]) -> None:
        self._wait = wait
        self._real: selectors.BaseSelector | None = None

    def select(self, timeout: float | None = None) -> Events:
        return self._wait(timeout)

    def poll(self, timeout: float) -> Events:
        """What is ready. It waits only once something has been registered."""
        return [] if self._real is None else self._real.select(timeout)

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        return self._opened().register(fileobj, events, data)

    def modify(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        return self._opened().modify(fileobj, events, data)

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        return self._opened().unregister(fileobj)

    def get_map(self) -> Mapping[Any, selectors.SelectorKey]:
        return {} if self._real is None else self._real.get_map()

    def close(self) -> None:
        if self._real is not None:
            self._real.close()

    def _opened(self) -> selectors.BaseSelector:
        if self._real is None:
            self._real = selectors.DefaultSelector()
        return self._real
