"""A number that stands for a value's contents, so that a replay is checked in constant memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from npipeline._copying import IMMUTABLE_TYPES, reduce_value, too_deep


def fingerprint(value: object, shared: Mapping[int, object]) -> int:
    """Equal for equal contents within one process. Live resources count by their type alone."""
    try:
        return _fingerprint(value, {}, shared)
    except RecursionError:
        raise too_deep(value) from None


def _fingerprint(value: Any, seen: dict[int, tuple[int, Any]], shared: Mapping[int, object]) -> int:
    cls = type(value)
    if cls is str or cls is bytes:
        return hash(value)
    if cls is int:
        return hash(hex(value))  # hash(-1) == hash(-2)
    if cls in IMMUTABLE_TYPES or issubclass(cls, type):
        # A function made anew by each replay is the same function, at another address.
        return hash((cls, repr(value).partition(" at 0x")[0]))
    key = id(value)
    if key in seen:
        return seen[key][0]
    if key in shared:
        return key
    seen[key] = (0, value)  # ends cycles
    contents: object
    if cls is dict:
        contents = frozenset(
            [
                (_fingerprint(name, seen, shared), _fingerprint(member, seen, shared))
                for name, member in value.items()
            ]
        )
    elif cls is set or cls is frozenset:
        contents = frozenset([_fingerprint(member, seen, shared) for member in value])
    else:
        contents = tuple([_fingerprint(member, seen, shared) for member in _members(value)])
    result = hash((cls.__qualname__, contents))
    seen[key] = (result, value)
    return result


def _members(value: Any) -> list[Any] | tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return [dict(value)]
    if isinstance(value, memoryview):
        return [value.tobytes()]
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return [getattr(value, field.name, None) for field in fields if field.compare]
    parts = reduce_value(value) or ()
    return [*parts[1:3], *(list(members) for members in parts[3:5] if members is not None)]
