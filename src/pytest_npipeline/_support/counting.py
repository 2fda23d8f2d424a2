"""A number with its noun. Imports nothing, since the idle plugin uses it."""

from __future__ import annotations


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
