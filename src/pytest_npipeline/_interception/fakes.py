"""Patches a dependency for the length of a run. The object keeps its identity and its type.

Methods are patched on the class, which works for slots and frozen classes too, and leaves the instance's
own attributes alone. Other instances of the class are not affected.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias, cast
from unittest.mock import NonCallableMock

from pytest_npipeline._interception.call import NamedOperation
from pytest_npipeline._interception.dependencies import ALWAYS_RELIABLE, Dependency
from pytest_npipeline._interception.watcher import CallWatcher, Describe, watched
from pytest_npipeline._patching import replaced, shared_patch
from pytest_npipeline._support.objects import (
    attributes_of,
    holds_user_data,
    is_immutable,
    is_library_class,
)
from pytest_npipeline.adapters import Operation

Wrap: TypeAlias = Callable[[Any, Callable[..., Any]], Callable[..., Any]]
"""A function that takes an instance and its bound method, and returns the method's replacement."""

_SET_ITEM = "__setitem__"
# Copying or printing a subclass of `dict` calls these, and a fake that is not named may be copied.
_READING_A_CONTAINER = ("items", "keys", "values", "copy")


@contextmanager
def watching(dependency: Dependency, others: Iterable[Dependency]) -> Iterator[None]:
    """Patch a dependency. If one of the run's `others` is a part of it, that part keeps its own name."""
    subject, function = dependency.subject, dependency.function
    with ExitStack() as stack:
        if function is not None and isinstance(subject, type):
            stack.enter_context(_watching_class(subject, function))
        elif function is not None:
            stack.enter_context(_watching_attribute(subject, function, subject))
        elif isinstance(subject, NonCallableMock) or not dependency.is_named:
            # The parts of a fake that is not named are fakes of their own.
            stack.enter_context(watching_part(subject, subject, ""))
        else:
            _watch_object(subject, others, stack)
        yield


@contextmanager
def watching_part(part: Any, root: object, path: str) -> Iterator[None]:
    """Patch one object, whose calls count under a dotted `path` of `root`.

    `root` is a dependency, or its subject.
    """
    with ExitStack() as stack:
        if isinstance(part, NonCallableMock):
            patch = functools.partial(_watching_mock, part, root, path)
            stack.enter_context(shared_patch((id(part), "mock"), patch))
        else:
            inherited = (n for n in _READING_A_CONTAINER if _is_from_a_library(type(part), n))
            _watch_methods(part, root, path and f"{path}.", stack, left_out=set(inherited))
        yield


def _is_from_a_library(cls: type, name: str) -> bool:
    return all(is_library_class(base) for base in cls.__mro__ if name in vars(base))


def _watch_object(root: Any, others: Iterable[Dependency], stack: ExitStack) -> None:
    """Patch an object's methods or, if it has none but `close`, those of its attributes.

    This reaches calls such as `client.charges.create`. If an object has methods of its own, its
    attributes are more likely helpers, such as a clock, which must get no fault.
    """
    waiting, seen = deque([(root, "")]), {id(root), *(id(each.subject) for each in others)}
    while waiting:
        part, prefix = waiting.popleft()
        if _watch_methods(part, root, prefix, stack) - ALWAYS_RELIABLE:
            continue
        for name, value in attributes_of(part).items():
            is_part = holds_user_data(value) and not isinstance(value, NonCallableMock)
            if is_part and not name.startswith("_") and id(value) not in seen:
                seen.add(id(value))
                waiting.append((value, f"{prefix}{name}."))


def _watch_methods(
    part: Any, root: object, prefix: str, stack: ExitStack, left_out: Container[str] = ()
) -> set[str]:
    """Patch the public methods of one object, and return their names."""
    cls, own, patches = type(part), getattr(part, "__dict__", {}), {}
    for name, value in list(own.items()):
        is_foreign = inspect.ismodule(part) and inspect.getmodule(value) is not part
        if not name.startswith("_") and _is_function(value) and not is_foreign:
            patches[name] = _watching_attribute(part, name, root, prefix)
    for name in dir(cls):
        is_public = name in ("__call__", _SET_ITEM) or not (
            name.startswith("_") or name in left_out
        )
        if not is_public or name in own or not _is_method(inspect.getattr_static(cls, name)):
            continue
        if is_immutable(cls):
            patches[name] = _watching_attribute(part, name, root, prefix)
        else:
            method = prefix.removesuffix(".") if name == "__call__" else prefix + name
            reason = f"{prefix} of dependency {id(root)}"
            patches[name] = watching_method(part, name, reason, _wrap_named(root, method))
    for patch in patches.values():
        stack.enter_context(patch)
    return set(patches)


@contextmanager
def watching_method(instance: object, name: str, reason: str, wrap: Wrap) -> Iterator[None]:
    """Make `instance.name` give `wrap(instance, method)`. Patches for several reasons add up."""
    cls: type = type(instance)

    @contextmanager
    def wrapping() -> Iterator[None]:
        wraps = vars(cls)[name].wraps
        wraps[id(instance)] = (*wraps.get(id(instance), ()), wrap)
        try:
            yield
        finally:
            wraps[id(instance)] = tuple(each for each in wraps[id(instance)] if each is not wrap)

    with (
        shared_patch((cls, name), lambda: replaced(cls, name, _Method(cls, name))),
        shared_patch((id(instance), name, reason), wrapping),
    ):
        yield


class _Method:
    """A descriptor that replaces a method in its class, and wraps it only for watched instances."""

    def __init__(self, cls: type, name: str) -> None:
        self.wraps: dict[int, tuple[Wrap, ...]] = {}
        self._real = inspect.getattr_static(cls, name)
        if isinstance(self._real, _Method):  # It is inherited from a class that is patched too.
            self._real = self._real._real

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        bind = getattr(type(self._real), "__get__", None)
        method = self._real if bind is None else bind(self._real, instance, owner)
        for wrap in self.wraps.get(id(instance), ()):
            method = wrap(instance, method)
        return method


def _wrap_named(root: object, method: str) -> Wrap:
    return lambda instance, bound: watched(bound, _describer(root, method, bound))


def _watching_attribute(part: Any, name: str, root: object, prefix: str = "") -> Any:
    def patch() -> Any:
        function, method = getattr(part, name), prefix + name
        if isinstance(function, NonCallableMock):
            # The mock stays in place, because the test may still configure it or assert on it.
            return _watching_calls_of_mock(function, root, method)
        return replaced(part, name, watched(function, _describer(root, method, function)))

    return shared_patch((id(part), name), patch)


def _watching_class(cls: type, name: str) -> Any:
    """Return a patch that watches a method on every instance of its class, for a dotted path."""

    def patch() -> Any:
        real = inspect.getattr_static(cls, name)
        function = getattr(real, "__func__", real)
        wrapper = watched(function, _describer(cls, name, function))
        is_bound_otherwise = isinstance(real, staticmethod | classmethod)
        return replaced(cls, name, type(real)(wrapper) if is_bound_otherwise else wrapper)

    return shared_patch((id(cls), name), patch)


@contextmanager
def _watching_mock(top: NonCallableMock, root: object, top_path: str) -> Iterator[None]:
    """Patch a mock and its children, which it makes on first use. Each mock has a class of its own."""
    seen: set[int] = set()

    def watch(mock: Any, path: str) -> None:
        if not isinstance(mock, NonCallableMock) or id(mock) in seen:
            return
        seen.add(id(mock))
        cls, prefix = type(mock), f"{path}." if path else ""
        find = cls.__getattr__

        def find_and_watch(self: Any, name: str) -> Any:
            child = find(self, name)
            if not name.startswith("_"):
                watch(child, prefix + name)
            return child

        stack.enter_context(replaced(cls, "__getattr__", find_and_watch))
        if callable(mock):
            stack.enter_context(_watching_calls_of_mock(mock, root, path))
        watch_setting_items(cls, prefix + _SET_ITEM)
        for name, value in list(vars(mock).items()):
            if name.startswith("_"):
                continue
            if mock is root and inspect.isfunction(value):
                stack.enter_context(_watching_attribute(root, name, root))
            watch(value, prefix + name)

    def watch_setting_items(cls: type, path: str) -> None:
        setter = vars(cls).get(_SET_ITEM)
        if isinstance(setter, NonCallableMock):
            stack.enter_context(_watching_calls_of_mock(setter, root, path))
        elif hasattr(setter, "create_mock"):
            # A `MagicMock` makes the mock for this method on first use, and puts that in the class.
            def first_use(self: Any, key: object, value: object) -> None:
                cast(Any, setter).create_mock()
                watch_setting_items(cls, path)
                self[key] = value

            stack.enter_context(replaced(cls, _SET_ITEM, first_use))

    with ExitStack() as stack:
        watch(top, top_path)
        yield


def _watching_calls_of_mock(mock: Any, subject: object, method: str) -> Any:
    cls = type(mock)
    call = functools.partial(cls.__call__, mock)
    is_async = hasattr(cls, "assert_awaited")
    wrapper = watched(call, _describer(subject, method, mock), is_async)

    def call_wrapper(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    return replaced(cls, "__call__", call_wrapper)


def _describer(subject: object, method: str, function: Callable[..., Any]) -> Describe:
    def describe(watcher: CallWatcher, args: Any, kwargs: Any) -> Operation | None:
        named = watcher.named(subject, method)
        return None if named is None else NamedOperation(named, method, function, args, kwargs)

    return describe


def _is_function(value: object) -> bool:
    is_callable_mock = isinstance(value, NonCallableMock) and callable(value)
    return is_callable_mock or inspect.isroutine(value) or isinstance(value, functools.partial)


def _is_method(member: object) -> bool:
    if isinstance(member, type | functools.cached_property):
        return False
    return callable(member) or isinstance(
        member, classmethod | functools.partialmethod | functools.singledispatchmethod | _Method
    )
