"""Recognises the values that each run makes anew: UUIDs, and readings of the current time."""

from __future__ import annotations

import dataclasses
import datetime
import re
import uuid
from collections.abc import Mapping
from typing import Any

from pytest_npipeline._support.objects import attributes_of, has_no_equality, holds_user_data

_UUID = re.compile(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ]\d\d:\d\d(:\d\d([.,]\d+)?)?")
_PRINTED_TIME = re.compile(rf"{_ISO_TIME.pattern}|datetime\.date[^)]*\)|\b\d{{10,}}(\.\d+)?")
# This allows for any time zone, and for the day that a trial may wait.
_NEAR_SECONDS = 3 * 86_400
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_DEEPEST = 20
_TIME, _ID = "<time>", "<uuid>"


def without_fresh_text(text: str) -> str:
    """Return printed values without their UUIDs and times."""
    return _PRINTED_TIME.sub(_TIME, _UUID.sub(_ID, text))


def without_fresh_values(value: Any, now: float, *, ids: bool = True, depth: int = 0) -> Any:
    """Return plain data for comparing, without the times near `now` and, with `ids`, the UUIDs."""

    def inner(member: Any) -> Any:
        return without_fresh_values(member, now, ids=ids, depth=depth + 1)

    def is_near(seconds: float) -> bool:
        return abs(seconds - now) < _NEAR_SECONDS

    def masked(match: re.Match[str]) -> str:
        try:
            day = datetime.datetime.fromisoformat(f"{match[1]}T12:00Z")
        except ValueError:
            return match[0]
        return _TIME if is_near(day.timestamp()) else match[0]

    if isinstance(value, uuid.UUID):
        return _ID if ids else value
    if isinstance(value, str):
        return _ISO_TIME.sub(masked, _UUID.sub(_ID, value) if ids else value)
    if isinstance(value, datetime.datetime):
        return inner(value.isoformat())
    if isinstance(value, int | float):
        is_time = abs(value) < 1e30 and any(is_near(value / each) for each in _TICKS_PER_SECOND)
        return _TIME if is_time else value
    if depth > _DEEPEST:
        return value
    if isinstance(value, Mapping):
        return {key: inner(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [inner(member) for member in value]
    is_record = dataclasses.is_dataclass(value) or (
        holds_user_data(value) and not has_no_equality(type(value))
    )
    if is_record and not isinstance(value, type):
        return [type(value).__qualname__, inner(attributes_of(value))]
    return value
