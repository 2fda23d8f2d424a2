"""Converts documents as they enter and leave the stages, as Python objects or as JSON text.

Every value enters through an `admit` function. After that it has exactly one of the types that
`_values` defines, and nothing changes it in place. Every value leaves through `release`, which
copies it. In JSON, a date is written as `{"$date": ...}`.
"""

from __future__ import annotations

import datetime
import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from npipeline._text import brief
from npipeline.documents._errors import (
    DocumentDecodeError,
    DocumentDefinitionError,
    DocumentEvaluationError,
    Refusal,
)
from npipeline.documents._limits import MAX_DEPTH, TOO_DEEP, check_total_size, new_allowance
from npipeline.documents._values import (
    INTEGERS,
    LONG_LIMIT,
    Document,
    Long,
    from_millis,
    or_null,
    to_millis,
    widen,
)

_READY = frozenset({NoneType, bool, float, str, datetime.datetime})
_READY_OR_LONG = _READY | INTEGERS


def admit(value: Any) -> Any:
    """Return `value` in the types that stages work on. It is copied only if it needs converting."""
    return value if _is_ready({"": value}, MAX_DEPTH) else admit_copy(value)


def admit_document(document: Any, variables: object = None) -> Document:
    """Check and convert a document. The unused `variables` lets this serve as a stage's function."""
    if type(document) is dict and _is_ready(document, MAX_DEPTH - 1):
        return document
    if not isinstance(document, Mapping):
        raise Refusal(
            f"a document must be a dict, not {type(document).__name__}. Convert it to one first."
        )
    admitted: Document = admit_copy(document)
    return admitted


def _is_ready(document: Document, levels: int) -> bool:
    """Return True only if no value needs converting, and none is more than `levels` deep.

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
    if hasattr(type(value), "as_builtin"):  # An example is a SqlSource's JSON_NULL.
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
    """Return a deep copy in plain Python types, which shares no list or dict with anything else."""
    return _copy(value, MAX_DEPTH, new_allowance(value), _READY)


def isolate(document: Document, variables: object = None) -> Any:
    """Return a deep copy that keeps each `Long`, so that more stages can work on it."""
    return _copy(document, MAX_DEPTH, new_allowance(document), _READY_OR_LONG)


def _copy(value: Any, levels: int, allowance: list[Any], kept: frozenset[type]) -> Any:
    cls = type(value)
    if cls is not dict and cls is not list:
        return int(value) if cls is Long else or_null(value)
    allowance[0] -= len(value)
    if not levels:
        raise Refusal(TOO_DEEP)
    if allowance[0] < 0:
        check_total_size(allowance)
    levels -= 1
    if cls is list:
        return [v if type(v) in kept else _copy(v, levels, allowance, kept) for v in value]
    return {
        k: v if type(v) in kept else _copy(v, levels, allowance, kept) for k, v in value.items()
    }


def dumps(document: Any) -> str:
    """Return the document as one line of JSON, with no newline at its end. `loads` reads it back.

    A datetime is written as `{"$date": "2024-02-29T13:45:30.123Z"}`: in UTC, to the millisecond.

    Raises:
        DocumentEvaluationError: It holds a value that documents cannot, such as a `Decimal`.
    """
    try:
        return json.dumps(
            admit(document), ensure_ascii=False, default=lambda date: {"$date": iso_text(date)}
        )
    except Refusal as refusal:
        raise DocumentEvaluationError("dumps", refusal.reason, document) from None


def loads(text: str | bytes) -> Any:
    """Parse the one JSON value in `text`. Each `{"$date": ...}` becomes a datetime in UTC.

    Raises:
        DocumentDecodeError: It is not JSON, has a field twice, or holds what documents cannot,
            such as an integer past 64 bits. The message gives the place and quotes no value.
    """
    return _decode(text, "JSON", quotes=False)


def load_json(path: str | os.PathLike[str]) -> Any:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        reason = f"it cannot be read ({error.strerror}). Check the path."
        raise DocumentDecodeError(str(path), reason) from error
    return _decode(data, str(path), quotes=True)


def load_stages(path: str | os.PathLike[str]) -> list[Any]:
    """Read an array of stages from a JSON file. `DocumentPipeline` checks the stages themselves.

    Raises:
        DocumentDecodeError: The file cannot be read, or is not JSON.
        DocumentDefinitionError: It holds something other than an array.
    """
    stages = load_json(path)
    if not isinstance(stages, list):
        raise DocumentDefinitionError(
            str(path),
            f'it must hold an array of stages, such as [{{"$limit": 5}}], not {brief(stages)}.',
        )
    return stages


def admit_definition(value: Any, path: str) -> Any:
    """Return a private copy of stages or options, with each `{"$date": ...}` read as a date."""
    try:
        return _with_dates(admit_copy(value))
    except Refusal as refusal:
        raise DocumentDefinitionError(path, refusal.with_quote) from None


def iso_text(date: datetime.datetime) -> str:
    return from_millis(to_millis(date)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _decode(text: str | bytes, source: str, *, quotes: bool) -> Any:
    """Parse JSON. With `quotes`, an error shows the bad text, so pass it only for stages."""
    try:
        value = json.loads(text, object_pairs_hook=_object)
        admit(value)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        shown = f"; found {found!r}" if quotes else ""
        reason = (
            f"line {error.lineno}, column {error.colno}: {error.msg}"
            f"{shown if found else '; found the end of the text'}. Write plain JSON, with no "
            "comments or trailing commas."
        )
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not valid text. Save it as UTF-8."
    except ValueError:
        reason = "a number has too many digits. Write it as a string."
    except RecursionError:
        reason = TOO_DEEP
    except Refusal as refusal:
        reason = refusal.with_quote if quotes else refusal.reason
    else:
        return value
    raise DocumentDecodeError(source, reason)


def _object(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise Refusal(f"an object has the field {brief(name)} twice. Remove or rename one.")
    return _date_or_object(fields)


def _with_dates(value: Any) -> Any:
    if type(value) is dict:
        return _date_or_object({name: _with_dates(item) for name, item in value.items()})
    return [_with_dates(item) for item in value] if type(value) is list else value


def _date_or_object(fields: dict[str, Any]) -> Any:
    if len(fields) != 1 or "$date" not in fields:
        return fields
    written = fields["$date"]
    try:
        if type(written) is dict and written.keys() == {"$numberLong"}:
            return from_millis(int(str(written["$numberLong"])))
        if type(written) in INTEGERS:
            return from_millis(written)
        return from_millis(to_millis(datetime.datetime.fromisoformat(written)))
    except (TypeError, ValueError):
        raise Refusal(
            'a date cannot be read. Write it like "2024-02-29T13:45:30Z".',
            quote=f"A $date cannot be {brief(written)}.",
        ) from None
