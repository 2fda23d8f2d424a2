"""Implements MongoDB's rules for values: types, truth, equality, order and dotted paths.

A value's type is exactly one of those in `_KINDS`, or it is a datetime. Checkpoints store `Long`
and `_Missing` by module and name, so those must not be moved or renamed.
"""

from __future__ import annotations

import datetime
import enum
import math
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, Final, TypeAlias

from npipeline.documents._errors import Refusal, Unsupported, it_is
from npipeline.documents._limits import check_total_size, new_allowance

Document: TypeAlias = dict[str, Any]
Variables: TypeAlias = Mapping[str, Any]
Expression: TypeAlias = Callable[[Document, Variables], Any]
Key: TypeAlias = tuple[Any, ...]

INT_LIMIT = 2**31
LONG_LIMIT = 2**63
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MILLISECOND = datetime.timedelta(milliseconds=1)


class _Missing(enum.Enum):
    """The type of `MISSING`. It is an enum so that it keeps its identity in a copy or a checkpoint."""

    MISSING = enum.auto()

    def __repr__(self) -> str:
        return "missing"


MISSING: Final[Any] = _Missing.MISSING
"""An absent field evaluates to this. It is never stored in a document or an array."""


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

MISSING_KEY: Key = (0,)
NULL_KEY: Key = (1,)
NAN_KEY: Key = (2, 0)


def kind(value: Any) -> str:
    """Return the name that `$type` gives to the type of `value`."""
    return _KINDS.get(type(value), "date")


def is_date(value: Any) -> bool:
    return type(value) not in _KINDS


def is_nullish(value: Any) -> bool:
    return value is None or value is MISSING


def or_null(value: Any) -> Any:
    return None if value is MISSING else value


def is_true(value: Any) -> bool:
    """Apply MongoDB's truth rule: only false, null, missing and zero are false."""
    return value is True or not (value is None or value is MISSING or value == 0)


def key(value: Any, allowance: list[Any] | None = None) -> Key:
    """Return a hashable key that compares as MongoDB compares `value`. Item 0 ranks the type."""
    cls = type(value)
    if cls is str:
        return (3, value)
    if cls in NUMBERS:
        return (2, 1, value) if value == value else NAN_KEY
    if cls is dict or cls is list:
        allowance = allowance or new_allowance(value)
        allowance[0] -= len(value)
        if allowance[0] < 0:
            check_total_size(allowance)
        if cls is list:
            return (5, *[key(item, allowance) for item in value])
        # A field's type counts before its name.
        return (4, *[((own := key(item, allowance))[0], name, own) for name, item in value.items()])
    if cls is bool:
        return (6, value)
    if value is None:
        return NULL_KEY
    return MISSING_KEY if value is MISSING else (7, to_millis(value))


def distinct(values: list[Any]) -> dict[Key, Any]:
    """Return the first of each set of equal values, indexed by its `key`."""
    found: dict[Key, Any] = {}
    for value in values:
        found.setdefault(key(value), value)
    return found


def to_millis(date: datetime.datetime) -> int:
    """Return the milliseconds since 1970. A datetime with no time zone is taken as UTC."""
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
    """Return `result` as an int, a `Long` or a float: the first that fits it and every operand."""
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
    """Return `value` as an int if it is in range. 2.0 is accepted, but 2.5 and True are not."""
    least = -limit if least is None else least
    if type(value) not in NUMBERS or not least <= value < limit or value % 1:
        raise Refusal(
            f"{what} must be a whole number from {least:,} to {limit - 1:,}.", quote=it_is(value)
        )
    return int(value)


Path: TypeAlias = tuple[str, ...]


def follow(value: Any, path: Path) -> Any:
    """Evaluate a path as the expression `"$a.b"` does. At an array, map the rest over its objects."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is list:
            rest = path[depth:]
            found = [follow(item, rest) for item in value if type(item) is dict]
            return [item for item in found if item is not MISSING]
        else:
            return MISSING
    return value


def candidates(value: Any, path: Path, *, expand: bool = True) -> list[Any]:
    """Return every value that a query tests for `path`. `expand` adds a final array's elements."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is list:
            return _array_candidates(value, path[depth:], expand)
        else:
            return [MISSING]
    return [*value, value] if expand and type(value) is list else [value]


def _array_candidates(array: list[Any], path: Path, expand: bool) -> list[Any]:
    found = []
    for item in array:
        if type(item) is dict:
            found += candidates(item, path, expand=expand)
    item = element_at(array, path[0])
    if item is not MISSING and len(path) == 1:
        found.append(item)
    elif type(item) in (dict, list):
        found += candidates(item, path[1:], expand=expand)
    return found


def is_position(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10 and name == str(int(name))


def element_at(array: list[Any], name: str) -> Any:
    return array[int(name)] if is_position(name) and int(name) < len(array) else MISSING


def nested(value: Any, path: Path) -> Any:
    """Follow a path through objects only, as `$unwind` does. An array on the way gives `MISSING`."""
    for name in path:
        if type(value) is not dict:
            return MISSING
        value = value.get(name, MISSING)
    return value


def with_field(document: Any, path: Path, value: Any) -> Document:
    """Return a copy with `value` at `path`. `MISSING` removes the field.

    Anything on the way that is not an object is replaced by one.
    """
    name = path[0]
    changed: Document = document.copy() if type(document) is dict else {}
    if len(path) > 1:
        changed[name] = with_field(changed.get(name), path[1:], value)
    elif value is MISSING:
        changed.pop(name, None)
    else:
        changed[name] = value
    return changed
