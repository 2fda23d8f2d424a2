"""Tells the user what went wrong, with the frames of their code and none of ours."""

from __future__ import annotations

import os
import select
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import click
import rich

import npipeline
from npipeline import (
    CheckpointError,
    NPipelineError,
    PipelineExecutionError,
    PipelineValidationError,
    ReplayRefusedError,
)
from npipeline._text import printable, without_secrets
from npipeline.cli._display import printable_lines

_MARGIN = "  | "
_OF_SEVERAL_LINES = (PipelineExecutionError, CheckpointError, ReplayRefusedError)
_PACKAGE = os.path.dirname(npipeline.__file__) + os.sep
# Frames below these are those of a library that they call, and say no more than the message.
_BUILT_IN_NODES = (_PACKAGE + "connectors" + os.sep, _PACKAGE + "documents" + os.sep)
_PLUMBING = (
    _PACKAGE,
    os.path.dirname(click.__file__) + os.sep,
    os.path.dirname(rich.__file__) + os.sep,
    "<npipeline",
    "<frozen ",
    *(
        str(Path(sysconfig.get_path("stdlib"), name))
        for name in ("asyncio", "concurrent", "contextlib.py", "importlib")
    ),
)


def explain(error: BaseException, *, verbose: bool = False, message: str = "") -> str:
    """The text to print for `error`, in which users' text starts no line.

    `verbose` shows every frame. `message` stands in for the error's own.
    """
    summary = traceback.TracebackException.from_exception(error) if verbose else _users_part(error)
    lines = [] if summary is None else [*_traceback_lines(summary), ""]
    if not isinstance(error, PipelineValidationError):
        text = without_secrets(f"Error: {message or error}")
        parts = text.split("\n") if isinstance(error, _OF_SEVERAL_LINES) else [text]
        lines.append(f"\n{_MARGIN}".join(map(printable, parts)))
        return "\n".join(lines)
    lines.append(f"Error: Pipeline {error.pipeline_name!r} is invalid:")
    lines += [printable(f"  - {problem}") for problem in error.problems]
    if isinstance(cause := error.__cause__, KeyError) and cause.args:
        lines.append(printable(f"A parameter is given as -p {cause.args[0]}=VALUE."))
    return "\n".join(lines)


def _users_part(error: BaseException | None) -> traceback.TracebackException | None:
    """The traceback of the first error, among `error` and its causes, that has a user's frame."""
    while error is not None:
        summary = traceback.TracebackException.from_exception(error)
        _drop_plumbing(summary)
        if isinstance(error, SyntaxError) or summary.stack:
            return summary
        error = error.__cause__ if isinstance(error, NPipelineError) else None
    return None


def _traceback_lines(summary: traceback.TracebackException) -> Iterator[str]:
    for each in _with_linked(summary):
        if isinstance(notes := getattr(each, "__notes__", None), list):
            # A note may have many lines, such as a worker's frames. The margin marks them all.
            each.__notes__ = [_MARGIN + line for note in notes for line in str(note).split("\n")]
    for piece in summary.format():
        # Frames and headings start with a space or a newline, and the members of a group have a
        # margin. Any other piece is an error's type and message.
        text = without_secrets(piece.removesuffix("\n"))
        yield printable_lines(text) if piece[0].isspace() else printable(text)


def _with_linked(summary: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    yield summary
    for linked in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if linked is not None:
            yield from _with_linked(linked)


def _drop_plumbing(summary: traceback.TracebackException) -> None:
    for each in _with_linked(summary):
        frames = takewhile(lambda frame: not frame.filename.startswith(_BUILT_IN_NODES), each.stack)
        each.stack[:] = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]


def is_closed_output(error: BaseException | None) -> bool:
    """Whether the error means that nobody reads standard output. A broken socket does not count."""
    while error is not None and not isinstance(error, BrokenPipeError):
        error = error.__cause__
    if error is None or sys.platform == "win32":
        return error is not None
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
