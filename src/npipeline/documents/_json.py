"""JSON text, with dates written as `{"$date": ...}`."""

from __future__ import annotations

import datetime
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from npipeline.documents._border import admit, admit_copy
from npipeline.documents._errors import (
    DocumentDecodeError,
    DocumentDefinitionError,
    DocumentEvaluationError,
    Refusal,
    brief,
)
from npipeline.documents._sizes import TOO_DEEP
from npipeline.documents._values import INTEGERS, from_millis, to_millis


def dumps(document: Any) -> str:
    """The document as one line of JSON, with no newline at its end. `loads` reads it back.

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
    """The one JSON value in `text`, in which each `{"$date": ...}` is a datetime in UTC.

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
    """The array of stages in a JSON file. `DocumentPipeline` checks the stages themselves.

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
    """A private copy of stages or options, with `{"$date": ...}` read as a date."""
    try:
        return _with_dates(admit_copy(value))
    except Refusal as refusal:
        raise DocumentDefinitionError(path, refusal.with_quote) from None


def iso_text(date: datetime.datetime) -> str:
    return from_millis(to_millis(date)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _decode(text: str | bytes, source: str, *, quotes: bool) -> Any:
    """With `quotes`, an error shows the text at fault. That is for stages, never for data."""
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
