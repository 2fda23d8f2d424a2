"""Copies values between the user's code and the stages.

`admit` is the only way in. Past it a value has exactly one of the types that `_values` knows, and
nothing changes it in place. `release` is the only way out.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from types import NoneType
from typing import Any

from npipeline.documents._errors import Refusal, brief
from npipeline.documents._sizes import MAX_DEPTH, TOO_DEEP, count_whole, room_for
from npipeline.documents._values import INTEGERS, LONG_LIMIT, Document, Long, or_null, widen

_READY = frozenset({NoneType, bool, float, str, datetime.datetime})
_READY_OR_LONG = _READY | INTEGERS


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
    if hasattr(type(value), "as_builtin"):  # such as a SqlSource's JSON_NULL
        return admit_copy(value.as_builtin(), levels, place)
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
    return _copy(value, MAX_DEPTH, room_for(value), _READY)


def isolate(document: Document, variables: object = None) -> Any:
    """Like `release`, but a `Long` stays one, so that more stages can work on the copy."""
    return _copy(document, MAX_DEPTH, room_for(document), _READY_OR_LONG)


def _copy(value: Any, levels: int, room: list[Any], kept: frozenset[type]) -> Any:
    cls = type(value)
    if cls is not dict and cls is not list:
        return int(value) if cls is Long else or_null(value)
    room[0] -= len(value)
    if not levels:
        raise Refusal(TOO_DEEP)
    if room[0] < 0:
        count_whole(room)
    levels -= 1
    if cls is list:
        return [v if type(v) in kept else _copy(v, levels, room, kept) for v in value]
    return {k: v if type(v) in kept else _copy(v, levels, room, kept) for k, v in value.items()}
