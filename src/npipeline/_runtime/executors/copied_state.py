"""Notices when a sink on a worker saves into its copy of the user's data, where that would be lost.

We follow the sink's attributes, closures, partial arguments and globals, and compare what they hold
with what they held when the worker loaded the sink. Libraries' objects, such as an HTTP session, are
left alone, since they change as they work. So is whatever the sink first makes on the worker.
"""

from __future__ import annotations

import functools
import io
import itertools
import numbers
import operator
import sys
from array import array
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from npipeline._context.context import MAPPINGS, PipelineContext
from npipeline._errors import ExecutorError
from npipeline._graph.specs import NodeSpec
from npipeline._runtime.executors.packing import can_pack

# These limits keep the check after each chunk to milliseconds. The nearest objects come first.
_MOST_OBJECTS = 2_000
_MOST_MEMBERS = 100
_SCALARS = (numbers.Number, str, bytes)
_COLLECTIONS = (list, tuple, set, deque)
_HOLDERS = (SimpleNamespace, UserList, UserDict)
_Path = tuple[str | int, ...]


class CopiedState:
    """Remembers the data that one sink could reach when a worker loaded it."""

    def __init__(self, sink: NodeSpec, context: PipelineContext, *, is_with_driver: bool) -> None:
        """`is_with_driver` says that the worker is a thread of the process that runs the pipeline."""
        assert sink.code is not None
        self._is_with_driver = is_with_driver
        # A context manager saves through what it opens, so its own numbers are only bookkeeping.
        self._scalars_count = not sink.has_lifecycle
        self._roots: list[tuple[str | int, Any]] = [(sink.id, sink.code.instance)]
        if sink.code.takes_context:
            self._roots += [
                (f"{name}[{key!r}]", value)
                for name in MAPPINGS
                for key, value in getattr(context, name).items()
                if id(value) in context._services.shared
            ]
        self._before = {
            path: contents
            for path, value in self._walk()
            if (contents := self._contents(value)) is not None
        }

    def require_unchanged(self) -> None:
        """Raise `ExecutorError` if the sink has changed any of the remembered data."""
        for path, value in self._walk():
            if path in self._before and self._differs(self._before[path], value):
                name = next(part for part in reversed(path) if isinstance(part, str))
                raise ExecutorError(
                    f"The sink changed {name!r}, which on a worker is a copy, so what it saved "
                    "there would be lost. Run this sink without executor=; for threads, use "
                    "concurrency=. If that is only a cache or a counter, create it in the sink's "
                    "__enter__, or use functools.cache."
                )

    def _differs(self, before: Any, value: Any) -> bool:
        now = self._contents(value)
        if type(before) is not list or type(now) is not list:
            return now is not before and now != before
        is_same = len(before) == len(now) and all(map(operator.is_, before, now))
        # A value that cannot be pickled holds something like a connection, which belongs to this worker.
        return not is_same and can_pack(value)

    def _contents(self, value: Any) -> Any:
        """Return a container's members as a list, another value to compare, or None to ignore `value`."""
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, list | set | deque):
            return list(value)
        if isinstance(value, bytearray | array):
            return bytes(value)
        if isinstance(value, io.StringIO | io.BytesIO):
            return None if value.closed else value.getvalue()
        return value if self._scalars_count and isinstance(value, _SCALARS) else None

    def _walk(self) -> Iterator[tuple[_Path, Any]]:
        queue = deque[tuple[_Path, Any]](((name,), value) for name, value in self._roots)
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            path, value = queue.popleft()
            yield path, value
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen.add(id(value))
                queue.extend(((*path, name), part) for name, part in self._parts(value))

    def _parts(self, value: Any) -> Iterable[tuple[str | int, Any]]:
        if isinstance(value, (dict, *_COLLECTIONS)):
            members = value.values() if isinstance(value, dict) else value
            first = enumerate(itertools.islice(members, _MOST_MEMBERS))
            return [(index, each) for index, each in first if not isinstance(each, _SCALARS)]
        if isinstance(value, functools.partial):
            return enumerate((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return enumerate((value.__self__, value.__func__))
        if isinstance(value, FunctionType):
            return self._variables(value)
        if isinstance(value, type):  # a thread gets the driver's own classes
            if self._is_with_driver or not _is_users(value.__module__):
                return ()
            return [*vars(value).items(), *enumerate(value.__bases__)]
        if isinstance(value, BuiltinMethodType | MethodWrapperType):  # An example is `rows.append`.
            return [(0, value.__self__)]
        if isinstance(value, _HOLDERS) or _is_users(type(value).__module__):
            return [*_attributes(value), (0, type(value))]
        return ()

    def _variables(self, function: FunctionType) -> Iterator[tuple[str | int, Any]]:
        module_name, code = function.__globals__.get("__name__", ""), function.__code__
        is_original = function.__globals__ is getattr(sys.modules.get(module_name), "__dict__", 0)
        if is_original and self._is_with_driver:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # the variable has no value yet
                continue
        if not _is_users(module_name):  # a library's decorator leads only to what it wraps
            return
        yield from enumerate((function.__defaults__, function.__kwdefaults__))
        names = _names(code)
        for name in sorted(names & function.__globals__.keys()):
            yield name, (value := function.__globals__[name])
            if type(value) is ModuleType and not self._is_with_driver and _is_users(value.__name__):
                yield from ((f"{name}.{n}", vars(value)[n]) for n in names & vars(value).keys())


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _attributes(value: object) -> Iterator[tuple[str, Any]]:
    """Yield the attributes in an object's `__dict__` and in its slots."""
    state: Any = object.__getstate__(value)
    for part in state if type(state) is tuple else (state,):
        yield from (part or {}).items()


@functools.cache
def _is_users(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names or package == "npipeline":
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
