"""Defines subclasses of `datetime`, `time` and `timedelta` that keep nanoseconds, without pandas.

Their attributes have the same names as those of pandas' `Timestamp` and `Timedelta`. Comparing,
copying and printing keep the nanoseconds, but arithmetic drops them. Checkpoints and dead letters
store these classes by module and name, so they must not be moved or renamed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any, Self


def nanoseconds_of(value: Any) -> int:
    """Return the nanoseconds that `value` has beyond its microseconds, from 0 to 999."""
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(self: Any, other: Any) -> bool:
        base = self._base
        if not isinstance(other, base):
            return NotImplemented  # type: ignore[no-any-return]
        if base.__eq__(self, other):
            return compare(nanoseconds_of(self), nanoseconds_of(other))
        return getattr(base, f"__{compare.__name__}__")(self, other)  # type: ignore[no-any-return]

    return method


class _Exact:
    _base: Any
    _fields: tuple[str, ...]

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __hash__(self) -> int:
        return self._base.__hash__(self)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: object) -> Any:
        fields = {name: getattr(self, name) for name in self._fields}
        return functools.partial(type(self), **fields), ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"


class _OfTheDay(_Exact):
    nanosecond = 0

    def __new__(cls, *arguments: Any, nanosecond: int = 0, **keywords: Any) -> Self:
        value: Self = cls._base.__new__(cls, *arguments, **keywords)
        value.nanosecond = nanosecond
        return value

    @classmethod
    def of(cls, plain: Any, nanosecond: int) -> Self:
        fields = {name: getattr(plain, name) for name in cls._fields[:-1]}
        return cls(**fields, nanosecond=nanosecond)

    def replace(self, *arguments: Any, **keywords: Any) -> Self:
        """Return a changed copy. It keeps the nanoseconds, unless `microsecond` is replaced."""
        kept = 0 if "microsecond" in keywords else self.nanosecond
        return self.of(self._base.replace(self, *arguments, **keywords), kept)

    def _with_nine_digits(self, text: str) -> str:
        end = text.index(".") + 7
        return f"{text[:end]}{self.nanosecond:03}{text[end:]}"


_TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo", "fold", "nanosecond")


class NanoDatetime(_OfTheDay, datetime):
    """A `datetime` with a `nanosecond`."""

    _base, _fields = datetime, ("year", "month", "day", *_TIME_FIELDS)

    def astimezone(self, tz: Any = None) -> Self:
        return self.of(datetime.astimezone(self, tz), self.nanosecond)

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        if timespec != "auto" or not self.nanosecond:
            return datetime.isoformat(self, sep, timespec)
        return self._with_nine_digits(datetime.isoformat(self, sep, "microseconds"))


class NanoTime(_OfTheDay, time):
    """A `time` with a `nanosecond`."""

    _base, _fields = time, _TIME_FIELDS

    def isoformat(self, timespec: str = "auto") -> str:
        if timespec != "auto" or not self.nanosecond:
            return time.isoformat(self, timespec)
        return self._with_nine_digits(time.isoformat(self, "microseconds"))


class NanoTimedelta(_Exact, timedelta):
    """A `timedelta` with `nanoseconds`, which are never negative, like its microseconds."""

    _base, _fields = timedelta, ("days", "seconds", "microseconds", "nanoseconds")
    nanoseconds = 0

    def __new__(cls, *arguments: Any, nanoseconds: int = 0, **keywords: Any) -> Self:
        value = timedelta.__new__(cls, *arguments, **keywords)
        value.nanoseconds = nanoseconds
        return value

    def __bool__(self) -> bool:
        return bool(self.days or self.seconds or self.microseconds or self.nanoseconds)

    def isoformat(self) -> str:
        """Return the duration in ISO 8601, such as `-P1DT2.000000003S`."""
        total = self // timedelta(microseconds=1) * 1000 + self.nanoseconds
        seconds, fraction = divmod(abs(total), 10**9)
        days, seconds = divmod(seconds, 86_400)
        return f"{'-' * (total < 0)}P{days}DT{seconds}.{fraction:09}S"

    __str__ = isoformat
