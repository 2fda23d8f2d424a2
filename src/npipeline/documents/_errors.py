"""Defines the errors of document pipelines, and helpers for their messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from npipeline import NPipelineError
from npipeline._text import brief


class DocumentError(NPipelineError):
    """The base of this package's errors. `path` is the JSON path, or the file, at fault."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = path


class DocumentDefinitionError(DocumentError, ValueError):
    """Stages, a registry or an option are malformed, or ask for what is not supported."""


class DocumentDecodeError(DocumentError, ValueError):
    """Text is not JSON that can be read as documents."""


class DocumentEvaluationError(DocumentError):
    """A stage failed while it ran. `document` is the one at fault, or None if no single one is.

    Errors are logged, so the message quotes no value of the document but an `_id` that is a 32-bit
    integer. Any other `_id` could be a card number or an address, as after a `$group`.
    """

    def __init__(self, path: str, reason: str, document: object = None) -> None:
        own_id = document.get("_id") if isinstance(document, dict) else None
        if type(own_id) is int and own_id.bit_length() < 32:
            reason += f" The document: {{'_id': {own_id}, ...}}"
        super().__init__(path, reason)
        self.document = document


class Refusal(Exception):
    """An internal error from code that knows the cause but not the document. A caller adds `path`.

    `reason` never quotes a value, which may come from a document. `quote` is a sentence that does,
    and is shown only if the value is written in the stages.
    """

    def __init__(self, reason: str, path: str = "", *, quote: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path
        self.quote = quote

    @property
    def with_quote(self) -> str:
        return f"{self.reason} {self.quote}".rstrip()


class Unsupported(Refusal):
    """Refuses something that MongoDB may accept, so an `onError` value must not hide it."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the most similar of the `known` names."""
    by_lower = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=0)
    return f"The nearest is {by_lower[matches[0]]}." if matches else "There are none."


def it_is(value: object) -> str:
    """Return a sentence that shows `value`, for the `quote` of a `Refusal`."""
    return f"It is {brief(value)}."
