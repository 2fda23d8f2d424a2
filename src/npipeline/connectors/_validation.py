"""Words what pydantic, or a row type's own checks, found wrong with a row. No value is shown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from npipeline._text import without_values
from npipeline.connectors._errors import Unfit

_MAY_QUOTE_THE_VALUE = ("value_error", "assertion_error", "union_tag_invalid", "uuid_parsing")


def refusal(error: Exception, data: Any, type_name: str, schema: Mapping[str, Any]) -> Unfit:
    """Why `data` is no row. Its cause is the error of the class's own code, if there is one.

    A `ValidationError` is never the cause, as a traceback would print the values in it.
    """
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        reason = f"{type(error).__name__}: {without_values(str(error), data)}"
        unfit = Unfit(f"{type_name} refused the row ({reason}). Correct the row.")
        unfit.__cause__ = error
        return unfit
    first = error.errors()[0]
    reason, is_custom = first["msg"], "url" not in first
    if is_custom or first["type"] in _MAY_QUOTE_THE_VALUE:
        reason = without_values(reason, data)
    problem = f"the value does not fit ({reason})"
    unfit = Unfit(
        f"{'a value is missing' if first['type'] == 'missing' else problem}. "
        f"Correct the row, or change {type_name}.",
        _column(first["loc"], first["type"], schema),
    )
    cause = first.get("ctx", {}).get("error")
    unfit.__cause__ = cause if isinstance(cause, Exception) else None
    return unfit


def _column(path: tuple[int | str, ...], kind: str, schema: Mapping[str, Any]) -> str | None:
    """The path to the value, with `*` for a key of a dict field, which may itself be data."""
    if len(path) > 1 and any(part.get("type") == "dict" for part in schema_parts(schema)):
        declared = {name for part in schema_parts(schema) for name in _strings(part)}
        declared.update(map(str, path[-1:] if kind == "missing" else ()))
        path = (
            path[0],
            *(key if isinstance(key, int) or key in declared else "*" for key in path[1:]),
        )
    return ".".join(map(str, path)) or None


def _strings(part: Mapping[str, Any]) -> list[str]:
    return [text for text in (*part, *part.values()) if isinstance(text, str)]


def schema_parts(schema: Any) -> Iterator[Mapping[str, Any]]:
    """Every dict in a pydantic core schema."""
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, dict):
                yield part
            pending += part.values() if isinstance(part, dict) else part
