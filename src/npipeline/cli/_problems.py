"""Tells the user what went wrong, with the frames of their code and none of ours."""

from __future__ import annotations

import os
import select
import sys
import sysconfig
import traceback
from itertools import takewhile
from pathlib import Path

import click
import rich

import npipeline
from npipeline import NPipelineError, PipelineValidationError

_PACKAGE = os.path.dirname(npipeline.__file__) + os.sep
# What these call is a library's code, whose frames say no more than the message.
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
    frames = "".join(traceback.format_exception(error)) if verbose else _users_traceback(error)
    message, cause = f"{frames}Error: {message or error}", error.__cause__
    if isinstance(error, PipelineValidationError) and isinstance(cause, KeyError) and cause.args:
        message += f"\nA parameter is given as -p {cause.args[0]}=VALUE."
    return message


def _users_traceback(error: BaseException | None) -> str:
    while error is not None:
        summary = traceback.TracebackException.from_exception(error)
        _drop_plumbing(summary)
        if isinstance(error, SyntaxError) or summary.stack:
            return "".join(summary.format()) + "\n"
        error = error.__cause__ if isinstance(error, NPipelineError) else None
    return ""


def _drop_plumbing(summary: traceback.TracebackException) -> None:
    frames = takewhile(lambda frame: not frame.filename.startswith(_BUILT_IN_NODES), summary.stack)
    summary.stack[:] = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]
    for linked in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if linked is not None:
            _drop_plumbing(linked)


def is_closed_output(error: BaseException | None) -> bool:
    """Whether the error is that nobody reads standard output any more, unlike a broken socket."""
    while error is not None and not isinstance(error, BrokenPipeError):
        error = error.__cause__
    if error is None or sys.platform == "win32":
        return error is not None
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
