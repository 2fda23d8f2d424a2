"""Opens the files that a job is given to read again for each rerun, as a new process would."""

from __future__ import annotations

import functools
import gc
import io
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import click

__tracebackhide__ = True


def with_input_files(call: functools.partial[Any], files: ExitStack) -> functools.partial[Any]:
    """Return a call like `call` that gets new input files from its second time on. `files` closes them.

    Rewinding would not do, because a run may close its file, or leave a wrapper that does so later.
    """
    openers = {id(each): _opener(each) for each in (*call.args, *call.keywords.values())}
    was_called = False

    class Call(functools.partial[Any]):
        def __call__(self, /, *_: Any, **__: Any) -> Any:
            nonlocal was_called
            new = {key: files.enter_context(f()) for key, f in openers.items() if f and was_called}
            was_called = True
            return self.func(
                *(new.get(id(each), each) for each in self.args),
                **{name: new.get(id(each), each) for name, each in self.keywords.items()},
            )

    return Call(call.func, *call.args, **call.keywords) if any(openers.values()) else call


def _opener(file: Any) -> Callable[[], Any] | None:
    """Return a function that opens a `click.File`, or a regular file that is only read, again."""
    if type(file).__module__ == "click.utils" and type(file).__name__.endswith("LazyFile"):
        arguments = (file.name, file.mode, file.encoding, file.errors)
        opener = functools.partial(click.open_file, *arguments, lazy=True, atomic=file.atomic)
        return None if file.name == "-" else opener
    if type(file) not in (io.TextIOWrapper, io.BufferedReader):
        return None
    with suppress(AttributeError, OSError, ValueError):  # It has no path, or no known position.
        if not file.writable() and isinstance(file.name, str) and os.path.isfile(file.name):
            options = _text_options(file) if type(file) is io.TextIOWrapper else {"mode": "rb"}
            return functools.partial(_open_at, os.path.abspath(file.name), file.tell(), options)
    return None


def _text_options(file: io.TextIOWrapper) -> dict[str, Any]:
    # No attribute gives the `newline` that a file was opened with, but the file refers to it.
    newlines = (each for each in gc.get_referents(file) if each in ("", "\n", "\r", "\r\n"))
    return {"encoding": file.encoding, "errors": file.errors, "newline": next(newlines, None)}


def _open_at(path: str, position: int, options: dict[str, Any]) -> Any:
    file = open(path, **options)  # noqa: SIM115
    file.seek(position)
    return file
