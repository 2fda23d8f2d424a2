"""Comparing lists of items whose order does not count."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any


def in_order_of(expected: list[Any], actual: list[Any]) -> list[Any]:
    """`actual`, with what matches `expected` in its order, and the rest after."""
    with suppress(TypeError):  # unhashable
        if Counter(actual) == Counter(expected):
            return expected
    rest, matched = list(actual), []
    for item in expected:
        with suppress(ValueError):
            matched.append(rest.pop(rest.index(item)))
    return matched + rest
