"""MongoDB's rules for values: types, truth, equality and order.

`admit` is the only way in. Past it a value's type is exactly one of those in `_KINDS`, or it is a
datetime, and nothing changes it in place. `release` is the only way out.
"""

from __future__ import annotations

import datetime
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, Final, TypeAlias

from npipeline.documents._errors import Refusal, Unsupported, brief, it_is

Document: TypeAlias = dict[str, Any]
Variables: TypeAlias = Mapping[str, Any]
Expression: TypeAlias = Callable[[Document, Variables], Any]
Key: TypeAlias = tuple[Any, ...]

MAX_DEPTH = 100
MAX_ARRAY_LENGTH = 1_000_000
MAX_STRING_LENGTH = 16 * 1024 * 1024
MAX_VALUES = 10_000_000
MAX_NEW_VALUES = 5_000_000  # lower, since these all take memory before they can be counted
INT_LIMIT = 2**31
LONG_LIMIT = 2**63
TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
_CHARACTERS_PER_VALUE = 32  # about the memory of one number
# Only repeated doubling makes a value this large out of so few parts.
_DOUBLED_VALUES, _DOUBLED_RATIO = 500_000, 10_000
_FEW_VALUES = 10_000  # so many are quicker to work through than to count first

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MILLISECOND = datetime.timedelta(milliseconds=1)


class _Missing(enum.Enum):
    """An enum, so that it is still itself after a copy or a checkpoint."""

    MISSING = enum.auto()

    def __repr__(self) -> str:
        return "missing"


MISSING: Final[Any] = _Missing.MISSING
"""What an absent field evaluates to. It is never stored in a document or an array."""


class Long(int):
    """A 64-bit integer. A plain `int` always fits 32 bits."""

    __slots__ = ()


INTEGERS = frozenset({int, Long})
NUMBERS = frozenset({int, Long, float})
_KINDS: dict[type, str] = {
    _Missing: "missing",
    NoneType: "null",
    int: "int",
    Long: "long",
    float: "double",
    str: "string",
    dict: "object",
    list: "array",
    bool: "bool",
}
TYPE_CODES = {
    "double": 1,
    "string": 2,
    "object": 3,
    "array": 4,
    "binData": 5,
    "undefined": 6,
    "objectId": 7,
    "bool": 8,
    "date": 9,
    "null": 10,
    "regex": 11,
    "dbPointer": 12,
    "javascript": 13,
    "symbol": 14,
    "javascriptWithScope": 15,
    "int": 16,
    "timestamp": 17,
    "long": 18,
    "decimal": 19,
    "minKey": -1,
    "maxKey": 127,
}
TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}
_READY = frozenset({NoneType, bool, float, str, datetime.datetime})
_READY_OR_LONG = _READY | INTEGERS
_SIZED = frozenset({str, list, dict})

MISSING_KEY: Key = (0,)
NULL_KEY: Key = (1,)
NAN_KEY: Key = (2, 0)


def kind(value: Any) -> str:
    """The name that `$type` gives."""
    return _KINDS.get(type(value), "date")


def is_date(value: Any) -> bool:
    return type(value) not in _KINDS


def is_nullish(value: Any) -> bool:
    return value is None or value is MISSING


def or_null(value: Any) -> Any:
    return None if value is MISSING else value


def is_true(value: Any) -> bool:
    """False, null, missing and zero are false. `""`, `[]` and `{}` are true."""
    return value is True or not (value is None or value is MISSING or value == 0)


def key(value: Any, room: list[Any] | None = None) -> Key:
    """A hashable key that compares as MongoDB compares `value`. Its first item ranks the type."""
    cls = type(value)
    if cls is str:
        return (3, value)
    if cls in NUMBERS:
        return (2, 1, value) if value == value else NAN_KEY
    if cls is dict or cls is list:
        room = room or _room_for(value)
        room[0] -= len(value)
        if room[0] < 0:
            _count_whole(room)
        if cls is list:
            return (5, *[key(item, room) for item in value])
        # A field's type counts before its name.
        return (4, *[((own := key(item, room))[0], name, own) for name, item in value.items()])
    if cls is bool:
        return (6, value)
    if value is None:
        return NULL_KEY
    return MISSING_KEY if value is MISSING else (7, to_millis(value))


def distinct(values: list[Any]) -> dict[Key, Any]:
    """The first of each set of equal values, by key."""
    found: dict[Key, Any] = {}
    for value in values:
        found.setdefault(key(value), value)
    return found


def to_millis(date: datetime.datetime) -> int:
    """A datetime with no zone is in UTC."""
    if date.utcoffset() is None:
        date = date.replace(tzinfo=datetime.UTC)
    return (date - _EPOCH) // _MILLISECOND


def from_millis(millis: int) -> datetime.datetime:
    try:
        return _EPOCH + millis * _MILLISECOND
    except OverflowError:
        raise Unsupported("the date is outside the years 1 to 9999. Check its units.") from None


def to_double(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def widen(result: Any, *operands: Any) -> Any:
    """An exact result in the narrowest type that holds it and is as wide as every operand."""
    if type(result) is float:
        return result
    if -INT_LIMIT <= result < INT_LIMIT and Long not in map(type, operands):
        return int(result)
    return Long(result) if -LONG_LIMIT <= result < LONG_LIMIT else to_double(result)


def wrong_type(what: str, wanted: str, value: Any) -> Refusal:
    fix = "Give it a default with $ifNull" if is_nullish(value) else "Convert it"
    return Refusal(
        f"{what} must be {wanted}, but is {kind(value)}. {fix}, or leave such documents out."
    )


def require(value: Any, cls: type, what: str = "the argument") -> Any:
    if type(value) is not cls:
        raise wrong_type(what, f"of type {_KINDS[cls]}", value)
    return value


def require_number(value: Any, what: str = "the argument") -> Any:
    if type(value) not in NUMBERS:
        raise wrong_type(what, "a number", value)
    return value


def require_whole(value: Any, what: str, least: int | None = None, limit: int = INT_LIMIT) -> int:
    """`value` as an int: 2.0 will do, 2.5 and True will not."""
    least = -limit if least is None else least
    if type(value) not in NUMBERS or not least <= value < limit or value % 1:
        raise Refusal(
            f"{what} must be a whole number from {least:,} to {limit - 1:,}.", quote=it_is(value)
        )
    return int(value)


def require_length(length: int, limit: int = MAX_ARRAY_LENGTH) -> None:
    if length > limit:
        raise Unsupported(
            f"the result would be {length:,} long, and the limit is {limit:,}. Make it smaller."
        )


class _Scale:
    """Counts the values in arrays and objects, at all depths, and refuses more than `limit`.

    A part that is held many times counts each time, but is looked into once. So a value that is
    small in memory, and would be vast as a key or a copy, is refused at once.
    """

    def __init__(self, limit: int, path: str = "", *, counts_text: bool) -> None:
        self._limit = min(limit, MAX_VALUES)
        self._path = path
        self._counts_text = counts_text
        self._counts: dict[int, int] = {}  # by `id`, so what is counted must outlive the scale
        self.seen = 0
        """How many values it has looked at."""

    def count(self, value: list[Any] | Document, levels: int = 2 * MAX_DEPTH) -> int:
        if not levels:  # `release` applies the exact limit; this one keeps the stack short
            raise Refusal(TOO_DEEP, self._path)
        if (total := self._counts.get(id(value))) is not None:
            return total
        items, total = value.values() if isinstance(value, dict) else value, len(value)
        self.seen += total
        if total < 16 or not _SIZED.isdisjoint(map(type, items)):
            for item in items:
                cls = type(item)
                if cls is list or cls is dict:
                    total = self.allow(total + self.count(item, levels - 1))
                elif cls is str and self._counts_text:
                    total += len(item) // _CHARACTERS_PER_VALUE
        if total > 4:  # to remember a smaller one costs more than to count it again
            self._counts[id(value)] = self.allow(total)
        return total

    def allow(self, total: int) -> int:
        if total > self._limit:
            raise Unsupported(
                f"an array or object holds too many values; the limit is {self._limit:,}, at all "
                "depths together. Make it smaller.",
                self._path,
            )
        return total


def require_size(value: Any, path: str = "", *, counts_text: bool = False) -> Any:
    """`value`, unless it holds more than `MAX_VALUES` values, or is little but copies of itself."""
    if type(value) is list or type(value) is dict:
        scale = _Scale(MAX_VALUES, path, counts_text=counts_text)
        if scale.count(value) > max(_DOUBLED_VALUES, _DOUBLED_RATIO * scale.seen):
            raise Unsupported(
                "an array or object holds the same few values over and over; for such a one the "
                f"limit is {_DOUBLED_VALUES:,}, at all depths together. Make it smaller.",
                path,
            )
    return value


def bounded_list(values: Iterable[Any], path: str = "") -> list[Any]:
    """Refuses as soon as `values` are too large together, before the rest of them are made."""
    scale, kept, total = _Scale(MAX_NEW_VALUES, path, counts_text=True), [], 0
    for value in values:
        kept.append(value)
        cls = type(value)
        if cls is list or cls is dict:
            total += scale.count(value)
        elif cls is str:
            total += len(value) // _CHARACTERS_PER_VALUE
        total = scale.allow(total + 1)
    return kept


def _room_for(whole: Any) -> list[Any]:
    """For a walk through `whole`: how many values it may pass before `_count_whole` is due."""
    return [_FEW_VALUES if MAX_VALUES > _FEW_VALUES else MAX_VALUES, whole]


def _count_whole(room: list[Any]) -> None:
    require_size(room[1])
    room[0] = math.inf


def admit(value: Any) -> Any:
    """`value` in the types that stages work on: itself if it is so already, or else a copy."""
    return value if _is_ready({"": value}, MAX_DEPTH) else admit_copy(value)


def admit_document(document: Any, variables: object = None) -> Document:
    """`admit` for a whole document. It takes `variables` so that it can serve as a stage."""
    if type(document) is dict and _is_ready(document, MAX_DEPTH - 1):
        return document
    if not isinstance(document, Mapping):
        raise Refusal(
            f"a document must be a dict, not {type(document).__name__}. Convert it to one first."
        )
    admitted: Document = admit_copy(document)
    return admitted


def _is_ready(document: Document, levels: int) -> bool:
    """True only if no value needs converting, and none is more than `levels` deep.

    It may be False for a document that is fine, which then costs a needless copy.
    """
    for name in document:
        if type(name) is not str:
            return False
        value = document[name]
        cls = type(value)
        if cls is str or cls is float:
            continue
        if cls is int:
            if value.bit_length() > 31:
                return False
        elif cls is dict:
            if levels < 1 or not _is_ready(value, levels - 1):
                return False
        elif cls is list:
            if levels < 2:
                return False
            for item in value:
                if type(item) is dict:
                    if not _is_ready(item, levels - 2):
                        return False
                elif type(item) not in _READY and not _is_ready({"": item}, levels - 1):
                    return False
        elif cls not in _READY:
            return False
    return True


def admit_copy(value: Any, levels: int = MAX_DEPTH, place: str = "") -> Any:
    if type(value) in _READY or type(value) is Long or isinstance(value, datetime.datetime):
        return value
    if isinstance(value, int) and -LONG_LIMIT <= value < LONG_LIMIT:
        return widen(int(value))
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    where = f" at {place.lstrip('.')}" if place else ""
    if not isinstance(value, Mapping | list | tuple):
        raise Refusal(
            f"the {type(value).__name__}{where} is not a value that documents hold. Convert it to "
            "a str, float, 64-bit int, bool, None, datetime, list or dict."
        )
    if not levels:
        raise Refusal(TOO_DEEP)
    if not isinstance(value, Mapping):
        return [admit_copy(item, levels - 1, f"{place}[{n}]") for n, item in enumerate(value)]
    for name in value:
        if not isinstance(name, str):
            raise Refusal(f"the field name {brief(name)}{where} is not a str. Convert it to one.")
    return {
        str.__str__(name): admit_copy(item, levels - 1, f"{place}.{name}")
        for name, item in value.items()
    }


def release(value: Any) -> Any:
    """A copy in plain Python types, which shares nothing with inputs, stages or other outputs."""
    return _copy(value, MAX_DEPTH, _room_for(value), _READY)


def isolate(document: Document, variables: object = None) -> Any:
    """Like `release`, but a `Long` stays one, so that more stages can work on the copy."""
    return _copy(document, MAX_DEPTH, _room_for(document), _READY_OR_LONG)


def _copy(value: Any, levels: int, room: list[Any], kept: frozenset[type]) -> Any:
    cls = type(value)
    if cls is not dict and cls is not list:
        return int(value) if cls is Long else or_null(value)
    room[0] -= len(value)
    if not levels:
        raise Refusal(TOO_DEEP)
    if room[0] < 0:
        _count_whole(room)
    levels -= 1
    if cls is list:
        return [v if type(v) in kept else _copy(v, levels, room, kept) for v in value]
    return {k: v if type(v) in kept else _copy(v, levels, room, kept) for k, v in value.items()}
