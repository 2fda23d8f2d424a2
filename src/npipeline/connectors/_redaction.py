"""Keeps a row's values out of messages, which end up in logs. The dead letter has the row."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_WORD = re.compile(r"\w+")
_LONG_NUMBER = re.compile(r"\d{5}")


def without_values(message: str, data: Any) -> str:
    """A message that other code wrote about `data`, with `...` for each word of a value in it.

    Long numbers go too, as the other code may have taken the spaces out of a card number.
    """
    words, seen, pending = set(), set(), [data]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            if id(value) not in seen:
                seen.add(id(value))
                pending += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, int) or value.bit_length() < 64:  # str() refuses a huge one
            words.update(_WORD.findall(str(value).casefold()))

    def shown(match: re.Match[str]) -> str:
        word = match[0]
        is_telling = len(word) > 2 or not (word.isalpha() and word.isascii())
        is_value = (is_telling and word.casefold() in words) or _LONG_NUMBER.search(word)
        return "..." if is_value else word

    return _WORD.sub(shown, message)
