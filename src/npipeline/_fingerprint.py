"""A number that stands for a value's contents, so that a replay is checked in constant memory.

Checkpoints store these numbers, so the way in which they are made is part of the stored format.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from npipeline._copying import IMMUTABLE_TYPES, reduce_value, too_deep

# A longer text is replaced by its digest, so that a part that occurs many times is spelled once.
_LONGEST_TEXT = 1024


def fingerprint(value: object, shared: Mapping[int, object], *, lasting: bool = False) -> int:
    """Equal for equal contents, in any process. Live resources count by their type alone.

    The objects in `shared` count by their identity or, with `lasting`, also by their type. Raises
    `NestingLimitError` for a value that is nested too deeply.
    """
    known = {
        key: (type(each).__name__ if lasting else str(key), each) for key, each in shared.items()
    }
    try:
        return _number(_spelling(value, known))
    except RecursionError:
        raise too_deep(value) from None


def chain(earlier: int, following: int) -> int:
    """The fingerprint of a sequence, from that of its beginning and that of its next member."""
    return (earlier * 0x100000001B3 + following + 1) % (2**63 - 25)


def _number(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=7).digest())


def _spelling(value: Any, known: dict[int, tuple[str, Any]]) -> str:
    cls = type(value)
    if cls is str or cls is bytes:
        return ascii(value)
    if cls is int:
        return hex(value)  # a very long one has no decimal form
    if cls in IMMUTABLE_TYPES or issubclass(cls, type):
        # A function made anew by each replay is the same function, at another address.
        return repr(value).partition(" at 0x")[0]
    if hasattr(cls, "as_builtin"):  # a connector's value, which was the built-in one in 0.2.0
        return _spelling(value.as_builtin(), known)
    key = id(value)
    if key in known:
        return known[key][0]
    known[key] = ("...", value)  # ends cycles
    if cls is dict:
        parts = sorted([f"{_spelling(k, known)}:{_spelling(v, known)}" for k, v in value.items()])
    elif cls is set or cls is frozenset:
        parts = sorted([_spelling(member, known) for member in value])
    else:
        parts = [_spelling(member, known) for member in _members(value)]
    text = f"{cls.__qualname__}({','.join(parts)})"
    known[key] = (f"#{_number(text)}" if len(text) > _LONGEST_TEXT else text, value)
    return known[key][0]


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
