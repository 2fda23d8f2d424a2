"""One letter as one line, in version 1 of the format."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from npipeline._dead_letters import lines, values
from npipeline._dead_letters.classes import KnownClasses
from npipeline._dead_letters.errors import BadValue, DeadLetterFileError, RecordedError
from npipeline._resilience.dead_letters import DeadLetter

VERSION = 1


def to_line(letter: DeadLetter, pipeline: str) -> bytes:
    """Raises `BadValue`."""
    error = letter.error
    if not isinstance(error, RecordedError):
        error = RecordedError(type(error).__name__, type(error).__module__, str(error))
    line = lines.to_line(
        {
            "version": VERSION,
            "id": uuid.uuid4().hex,
            "timestamp": letter.timestamp.isoformat(),
            "pipeline": pipeline,
            "run_id": letter.run_id,
            "decision_node_id": letter.decision_node_id,
            "origin_node_id": letter.origin_node_id,
            "retry_count": letter.retry_count,
            "error": {"type": error.type_name, "module": error.module, "message": str(error)},
            "item": values.encode(letter.item),
        }
    )
    if len(line) > lines.MAX_LINE_BYTES:
        raise BadValue(
            f"takes over {lines.MAX_LINE_BYTES >> 20} MiB as JSON. Use smaller items or batches."
        )
    return line


@dataclass(frozen=True, slots=True)
class Record:
    """A line of a file. The item of its `letter` is still JSON."""

    place: str
    id: str
    pipeline: str
    letter: DeadLetter

    def item(self, known: KnownClasses) -> Any:
        try:
            return values.decode(self.letter.item, known)
        except BadValue as error:
            raise DeadLetterFileError(f"{self.place}: {error}") from None


def read(path: str, *, warn: bool = True) -> Iterator[Record]:
    for number, data in lines.read(path, warn=warn):
        yield _record(f"{path}, line {number}", data)


def _record(place: str, data: Any) -> Record:
    def field(holder: Any, name: str, cls: type = str) -> Any:
        if not isinstance(holder, dict) or name not in holder or not isinstance(holder[name], cls):
            raise DeadLetterFileError(
                f"{place}: it is not a dead letter, as it has no valid {name!r}. Check the path, "
                "or mend or remove the line."
            )
        return holder[name]

    if field(data, "version", int) != VERSION:
        raise DeadLetterFileError(
            f"{place}: it is in version {data['version']} of the format, and this npipeline reads "
            f"version {VERSION}. Upgrade npipeline."
        )
    error = field(data, "error", dict)
    try:
        timestamp = datetime.fromisoformat(field(data, "timestamp"))
    except ValueError:
        raise DeadLetterFileError(
            f"{place}: its timestamp {data['timestamp']!r} is not in ISO 8601. Write it as "
            "2026-01-31T09:30:00+00:00."
        ) from None
    letter = DeadLetter(
        item=field(data, "item", object),
        error=RecordedError(field(error, "type"), field(error, "module"), field(error, "message")),
        origin_node_id=field(data, "origin_node_id"),
        decision_node_id=field(data, "decision_node_id"),
        retry_count=field(data, "retry_count", int),
        run_id=field(data, "run_id"),
        timestamp=timestamp,
    )
    return Record(place, field(data, "id"), field(data, "pipeline"), letter)
