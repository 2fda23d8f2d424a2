"""The errors of document pipelines."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable

from npipeline import NPipelineError

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 60, 90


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
    """A stage failed while it ran. `document` is None if no single one is at fault."""

    def __init__(self, path: str, reason: str, document: object = None) -> None:
        where = "" if document is None else f" The document: {_identify(document)}"
        super().__init__(path, reason + where)
        self.document = document


class Refusal(Exception):
    """Raised by code that knows the cause but not the document. The nearest caller adds `path`."""

    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path


class Unsupported(Refusal):
    """MongoDB may well have an answer, so an `onError` value must not stand in for it."""


def brief(value: object) -> str:
    try:
        return _BRIEF.repr(value)
    except ValueError:  # an int with too many digits to print
        return f"<{type(value).__name__}>"


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the most similar of the `known` names."""
    by_lower = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=0)
    return f"The nearest is {by_lower[matches[0]]}." if matches else "There are none."


def _identify(document: object) -> str:
    # Errors are logged, so the rest of a document stays out of them if its `_id` will do.
    if isinstance(document, dict) and "_id" in document:
        return f"{{'_id': {brief(document['_id'])}, ...}}"
    return brief(document)
