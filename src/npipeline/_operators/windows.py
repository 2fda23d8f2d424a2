"""Event-time arithmetic, in whole microseconds so that window bounds are exact."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from npipeline._graph.settings import Window

_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1_000_000)


class Watermark:
    """Assigns items to windows, and knows which windows are closed. A window is known by its start."""

    def __init__(self, window: Window) -> None:
        self._size = _microseconds(window.size)
        self._step = _microseconds(window.step)
        self._lateness = _microseconds(window.allowed_lateness)
        self._latest: int | None = None
        self._example: Any = None

    def position(self, timestamp: Any) -> int:
        """Raises for a timestamp that cannot be placed among the earlier ones."""
        if isinstance(timestamp, datetime):
            position = (timestamp - (_UTC_EPOCH if timestamp.tzinfo else _EPOCH)) // _MICROSECOND
        elif isinstance(timestamp, int | float) and not isinstance(timestamp, bool):
            position = _microseconds(timestamp)
        else:
            raise TypeError(f"timestamp= must give a datetime or seconds, not {timestamp!r}.")
        if self._example is None:
            self._example = timestamp
        elif _is_naive(timestamp) != _is_naive(self._example):
            raise TypeError(
                f"The timestamps {self._example!r} and {timestamp!r} cannot be compared: only one "
                "has a time zone. Give every datetime one."
            )
        return position

    def starts(self, position: int) -> range:
        """The windows that hold `position`, earliest first."""
        first = (position - self._size) // self._step + 1
        return range(first * self._step, position + 1, self._step)

    def advance(self, position: int) -> None:
        self._latest = position if self._latest is None else max(self._latest, position)

    def is_closed(self, start: int) -> bool:
        return self._latest is not None and start + self._size + self._lateness <= self._latest

    def bounds(self, start: int) -> tuple[Any, Any]:
        return self._moment(start), self._moment(start + self._size)

    def snapshot(self) -> list[Any]:
        return [self._latest, self._example]

    def restore(self, state: list[Any]) -> None:
        self._latest, self._example = state

    def _moment(self, position: int) -> Any:
        example = self._example
        if not isinstance(example, datetime):
            return position / 1_000_000 if position % 1_000_000 else position // 1_000_000
        if example.tzinfo is None:
            return _EPOCH + position * _MICROSECOND
        return (_UTC_EPOCH + position * _MICROSECOND).astimezone(example.tzinfo)


def _is_naive(timestamp: Any) -> bool:
    return isinstance(timestamp, datetime) and timestamp.tzinfo is None
