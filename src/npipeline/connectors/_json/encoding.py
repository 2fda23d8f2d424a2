"""Turns one value into JSON, the same way for a file, a request and a message."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeAlias

from npipeline._text import without_values
from npipeline.connectors._errors import Unfit, kind_of
from npipeline.connectors._rows import jsonable, own_json

Dumps: TypeAlias = Callable[[Any], str | bytes]

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=jsonable).encode


def to_json(
    value: Any, dumps: Dumps | None = None, fix: str = "Convert the value in a transform."
) -> bytes:
    """`value` in UTF-8, by the user's `dumps` if there is one. Raises `Unfit`, ending in `fix`."""
    try:
        if dumps is not None:
            text = dumps(value)
        else:
            text = (type(value) is not dict and own_json(value)) or _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        problem = without_values(str(error), value)
        raise Unfit(f"{kind_of(value)} cannot be written as JSON ({problem}). {fix}") from (
            error if dumps else None
        )
    # For a lone surrogate, Python's escape is also JSON's.
    return text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text
