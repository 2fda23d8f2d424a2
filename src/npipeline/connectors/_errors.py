"""Defines the connectors' errors, and the helpers that build them."""

from __future__ import annotations

import importlib
from typing import Any

from npipeline import ConfigurationError, NPipelineError
from npipeline._text import brief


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


class InvalidValue(Exception):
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


def too_large(name: str, line: int, limit: int, hint: str = "") -> RecordTooLargeError:
    return RecordTooLargeError(
        f"{name}, line {line}: the record is longer than {limit:,} characters. {hint}"
        "If it really is that long, raise max_record_size=."
    )


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which cannot be imported ({error}). Install the extra "
            f'npipeline[{extra}]: in a clone of npipeline, run pip install ".[{extra}]".'
        ) from error


def require_name(option: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"{option} must be text that is not empty, not {brief(name)}.")
    return name
