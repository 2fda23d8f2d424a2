"""Reads the stack of a call: the user's lines that led to it, and the errors that they catch."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeAlias

from pytest_npipeline._current import current_test
from pytest_npipeline._support.objects import is_library_file

Lines: TypeAlias = tuple[tuple[str, int], ...]

_MOST_LINES = 4
_ENGINE_PACKAGES = ("npipeline", "pytest_npipeline")


def call_job(job: Callable[[], Any]) -> Any:
    """Call a plain job. The frames outside this one are the test's, and are left out of every stack."""
    __tracebackhide__ = True
    return job()


def frames_of_task(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, out to the start of the task, the thread or the plain job."""
    # SQLAlchemy runs an async call's sync half in a greenlet, whose stack ends short of the caller.
    greenlet = sys.modules["greenlet"].getcurrent() if "greenlet" in sys.modules else None
    while frame is not None and module_of(frame) != "asyncio.events":
        if frame.f_code is call_job.__code__:
            return
        yield frame
        frame = frame.f_back
        if frame is None and greenlet is not None and (greenlet := greenlet.parent) is not None:
            frame = greenlet.gr_frame


def module_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__") or ""
    return name


def is_users(frame: FrameType) -> bool:
    is_ours = module_of(frame).partition(".")[0] in _ENGINE_PACKAGES
    return not is_ours and is_users_file(frame.f_code.co_filename)


def is_users_file(path: str) -> bool:
    """Return whether a file is the user's. A plain job's package is, even if it is installed."""
    if not is_library_file(path):
        return True
    test = current_test()
    return path.startswith((test and test.job_path) or ())


def users_frames() -> list[FrameType]:
    """Return the user's frames on the stack, innermost first."""
    frames = list(frames_of_task(sys._getframe(1)))
    # The job may be a framework's entry point, whose lines must not crowd out the project's own.
    own = [
        each for each in frames if not is_library_file(each.f_code.co_filename) and is_users(each)
    ]
    return own or list(filter(is_users, frames))


def lines_of(frames: list[FrameType]) -> Lines:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames[:_MOST_LINES])


def errors_caught_in(frames: list[FrameType]) -> tuple[type[Exception], ...]:
    """Return the classes that `except` clauses and `suppress()` name around the frames' lines."""
    named = []
    for frame in frames:
        code = frame.f_code
        for manager, expressions in _handlers_around(code.co_filename, code, frame.f_lineno or 0):
            if manager is None or _value_of(manager, frame) is contextlib.suppress:
                named += [_value_of(each, frame) for each in expressions]
    return tuple(dict.fromkeys(_error_classes(named)))


def _error_classes(value: object) -> Iterator[type[Exception]]:
    if isinstance(value, tuple | list):
        yield from itertools.chain.from_iterable(map(_error_classes, value))
    elif isinstance(value, type) and issubclass(value, Exception):
        yield value


def _value_of(expression: ast.expr, frame: FrameType) -> Any:
    """Look up a name, a dotted name or a tuple of these, without running any of the user's code."""
    match expression:
        case ast.Name(id=name):
            scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
            return next((scope[name] for scope in scopes if name in scope), None)
        case ast.Attribute(value=value, attr=name):
            owner = _value_of(value, frame)
            if inspect.ismodule(owner):  # A package may load its names on first use.
                return getattr(owner, name, None)
            return inspect.getattr_static(owner, name, None)
        case ast.Tuple(elts=members):
            return tuple(_value_of(member, frame) for member in members)
        case ast.Starred(value=value):
            return _value_of(value, frame)
    return None


_Handler: TypeAlias = tuple[ast.expr | None, list[ast.expr]]
"""The function that a `with` calls and its arguments, or None and what `except` clauses name."""


# Equal code objects can come from different files, so the file is part of the key.
@functools.lru_cache(maxsize=1024)
def _handlers_around(file: str, code: CodeType, line: int) -> list[_Handler]:
    linecache.checkcache(file)
    handlers: list[_Handler] = []
    for node in _guarding_statements("".join(linecache.getlines(file))):
        # A statement around the function's own definition is not in force when the function runs.
        is_inside = node.lineno > code.co_firstlineno or code.co_name == "<module>"
        if not is_inside or not node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0):
            continue
        if isinstance(node, ast.Try | ast.TryStar):
            handlers.append((None, [each.type for each in node.handlers if each.type]))
        else:
            calls = (item.context_expr for item in node.items)
            handlers += [(call.func, call.args) for call in calls if isinstance(call, ast.Call)]
    return handlers


@functools.lru_cache(maxsize=64)
def _guarding_statements(source: str) -> list[ast.Try | ast.TryStar | ast.With]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar | ast.With)]
