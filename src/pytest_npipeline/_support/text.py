"""Turns users' values and errors into short text, without the secrets in URLs and headers."""

from __future__ import annotations

import inspect
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from npipeline._text import without_secrets
from npipeline.extend import describe_error

_HIDDEN = "***"
_SECRET_KEYWORDS = re.compile("header|cookie|auth$|authorization|password|secret|token|api_?key")
_MOST_ERROR = 120


class _Brief(reprlib.Repr):
    """A short repr. It redacts first, because a URL that is cut in the middle would not be recognised."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x), level)

    def repr_instance(self, x: Any, level: int) -> str:
        # The default repr shows an address, which differs from run to run.
        if inspect.getattr_static(type(x), "__repr__") is object.__repr__:
            return f"<{type(x).__name__}>"
        try:
            text = " ".join(without_secrets(repr(x)).split())
        except Exception:
            return f"<{type(x).__name__}>"
        half = self.maxother // 2 - 2
        return text if len(text) <= self.maxother else f"{text[:half]}...{text[-half:]}"


_short = _Brief()
_short.maxother = _short.maxstring = 70
_short.maxdict = 6


def brief(value: object) -> str:
    return _short.repr(value)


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
