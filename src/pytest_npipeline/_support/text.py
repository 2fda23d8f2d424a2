"""Turns users' values and errors into short text, without the secrets in URLs and headers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from npipeline._text import brief, without_secrets
from npipeline.extend import describe_error

_HIDDEN = "***"
_SECRET_KEYWORDS = re.compile("header|cookie|auth$|authorization|password|secret|token|api_?key")
_MOST_ERROR = 120


def brief_error(error: BaseException) -> str:
    text = without_secrets(describe_error(error))
    return text if len(text) <= _MOST_ERROR else f"{text[: _MOST_ERROR - 3]}..."


def brief_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str] = ()
) -> str:
    """Return a call's arguments as text. `names` are those of the positional ones, where known."""

    def shown(name: str, value: object) -> str:
        is_query = name in ("params", "query") and isinstance(value, Mapping)
        return _HIDDEN if is_query or _SECRET_KEYWORDS.search(name.lower()) else brief(value)

    parts = [shown(names[n] if n < len(names) else "", value) for n, value in enumerate(args)]
    return ", ".join([*parts, *(f"{name}={shown(name, value)}" for name, value in kwargs.items())])


def relative(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
