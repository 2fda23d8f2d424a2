"""Defines the connectors' errors, and the helpers that build them."""

from __future__ import annotations

import importlib
import reprlib
from typing import Any

from npipeline import ConfigurationError, NPipelineError


class ConnectorError(NPipelineError):
    """The base of the connectors' errors."""


class RowError(ConnectorError, ValueError):
    """One row cannot be read or written. `line` and `column` are None where they don't apply."""

    def __init__(self, message: str, line: int | None = None, column: str | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


class FileFormatError(ConnectorError):
    """The file cannot be read any further, so there is no single row to skip."""


class RecordTooLargeError(FileFormatError):
    """A record is longer than `max_record_size`."""


class MissingFileError(ConnectorError, FileNotFoundError):
    """A file to read, or the folder of a file to write, does not exist."""


class MissingDependencyError(ConnectorError, ImportError):
    """An optional library is not installed."""


class Unfit(Exception):
    """Says what is wrong with a value. A caller that knows the location makes a `RowError` of it."""

    row: int | None = None
    """This is the row number, from 1, if the error is about a row that was buffered earlier."""

    def __init__(self, problem: str, column: str | None = None) -> None:
        self.problem = problem
        self.column = column

    def at(self, place: str, line: int | None = None) -> RowError:
        if line is not None:
            place += f", line {line}"
        if self.column is not None:
            place += f", column {brief(self.column)}"
        error = RowError(f"{place}: {self.problem}", line, self.column)
        error.__cause__ = self.__cause__
        return error


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 30
brief = _SHORT.repr


def kind_of(value: object) -> str:
    """Such as "a str", for a message that must not show the value itself."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def too_large(name: str, line: int, limit: int, hint: str = "") -> RecordTooLargeError:
    return RecordTooLargeError(
        f"{name}, line {line}: the record is longer than {limit:,} characters. {hint}"
        "If it really is that long, raise max_record_size=."
    )


def require_positive(option: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise ConfigurationError(f"{option} must be a whole number, 1 or more, not {value!r}.")
    return value


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which cannot be imported ({error}). Install the extra "
            f'npipeline[{extra}]: in a clone of npipeline, run pip install ".[{extra}]".'
        ) from error
