"""Finds the fakes that a job can reach and that the test has not named."""

from __future__ import annotations

import enum
import fnmatch
import functools
import itertools
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias
from unittest.mock import NonCallableMock

from pytest_npipeline._current import current_test
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.stack import frames_of_task, is_users, module_of
from pytest_npipeline._support.objects import (
    attributes_of,
    holds_user_data,
    is_client,
    is_in_package,
    is_library_class,
    is_library_file,
    reachable,
)
from pytest_npipeline.adapters import Adapter

_Named: TypeAlias = tuple[str, Any]
"""A value, and the name of the variable, key or attribute that holds it."""

_ATOMS = (str, int, float, bool, bytes, types.NoneType)
_VALUES = (enum.Enum, BaseException, str, int, float, tuple)
# A test's subclass of a class from one of these is a node, a record or a handler, and not a service.
_FRAMEWORKS = ("npipeline", "pytest_npipeline", "logging", "threading", "unittest", "pydantic")


class FakeRules:
    """Decides which objects are fakes, given a run's adapters and its named dependencies."""

    def __init__(self, adapters: Iterable[Adapter], named: Sequence[Dependency]) -> None:
        self._clients = {each.module for each in adapters if each.dependency != "file"}
        self._packages = {module.partition(".")[0] for module in self._clients}
        self._named = named
        self._subjects = {id(each.subject) for each in named if each.function is None}
        self._is_fake_class: Callable[[type], bool] = functools.cache(self._check_class)
        test = current_test()
        patterns = ["test_*.py"] if test is None else test.item.config.getini("python_files")
        self._test_files = ["conftest.py", *patterns, *([test.item.path.name] if test else [])]

    def is_tests_own(self, value: object) -> bool:
        """Return whether this is a mock, or an object of a class from a test module or a conftest."""
        return issubclass(type(value), NonCallableMock) or self._is_fake_class(type(value))

    def is_fake(self, value: object) -> bool:
        """Return whether this is a mock, or an object of a test's class that wraps nothing watched."""
        if issubclass(type(value), NonCallableMock):
            return not self._is_client(vars(value).get("_mock_wraps"))
        return self._is_fake_class(type(value)) and not any(
            self._is_client(part) or (part is not value and id(part) in self._subjects)
            for part in reachable(value)
        )

    def unnamed_fakes(self, roots: Iterable[_Named], ignored: Iterable[object]) -> list[Dependency]:
        """Return the fakes that can be reached from `roots`, or from the running test.

        The `ignored` objects are searched too, but are not fakes themselves.
        """
        named = reachable([each.target for each in self._named])
        test = current_test()
        instance = getattr(test and test.item, "instance", None)
        left_out = {id(each) for each in (*named, *ignored, instance)}
        taken = {each.name.casefold() for each in self._named}
        fakes = []
        for name, value in _walk([*_variables_of_test(), *roots]):
            if id(value) not in left_out and self.is_fake(value):
                is_mock = isinstance(value, NonCallableMock)
                name = name if is_mock and name.isidentifier() else type(value).__name__
                while name.casefold() in taken:
                    name += "_"
                fakes.append(Dependency.unnamed(value, name))
        return fakes

    def _check_class(self, cls: type) -> bool:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        name = os.path.basename(file)
        if is_library_file(file) or not any(fnmatch.fnmatch(name, p) for p in self._test_files):
            return False
        packages = (*_FRAMEWORKS, *self._packages)
        if issubclass(cls, (*_VALUES, type)) or any(
            is_in_package(base.__module__, packages) for base in cls.__mro__
        ):
            return False
        # A class whose methods call a client library, as in `requests.get(url)`, is a wrapper.
        methods = (
            member for _, member in _members_of_class(cls) if type(member) is types.FunctionType
        )
        return not any(
            self._is_client(value) or self._opens_client(value)
            for method in methods
            for _, value in _used_by(method)
        )

    def _is_client(self, value: object) -> bool:
        cls = type(value)
        if issubclass(cls, NonCallableMock) or cls.__name__.endswith("Response"):
            return False
        package = cls.__module__.partition(".")[0]
        # A client of any other installed library, such as an SDK, is likely to use a watched one.
        is_known = package in self._packages or package not in sys.stdlib_module_names
        return is_known and (is_client(value) or cls.__name__.endswith("sessionmaker"))

    def _opens_client(self, value: Any) -> bool:
        is_opener = type(value) in (types.FunctionType, types.BuiltinFunctionType) or (
            issubclass(type(value), type)
            and hasattr(value, "__enter__") | hasattr(value, "__aenter__")
            and not value.__name__.endswith("Response")
        )
        module = getattr(value, "__module__", None) if is_opener else None
        return is_in_package((module or "").lstrip("_"), self._clients)


def _variables_of_test() -> Iterator[_Named]:
    """Yield the running test's fixtures, and what the user's functions on the stack can see."""
    frames = frames_of_task(sys._getframe())
    in_test = itertools.takewhile(
        lambda each: not is_in_package(module_of(each), ["_pytest"]), frames
    )
    for frame in reversed(list(filter(is_users, in_test))):
        if frame.f_code.co_name != "<module>":
            yield from list(frame.f_locals.items())
        yield from _globals_used(frame.f_code, frame.f_globals)
    if (test := current_test()) is not None:
        yield from (getattr(test.item, "funcargs", None) or {}).items()


def _walk(roots: Iterable[_Named]) -> Iterator[_Named]:
    """Yield each object once, the nearest first, so that it gets the name that the test uses."""
    waiting, seen = deque(roots), {}
    while waiting:
        name, value = waiting.popleft()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), NonCallableMock) and vars(value).get("_mock_parent") is not None:
            waiting.append(("", value._mock_parent))  # A mock is watched with all its children.
        else:
            yield name, value
        waiting += _parts_of(value)


def _parts_of(value: Any) -> Iterator[_Named]:
    # `isinstance` would be wrong, because a mock with a spec claims to be of that class.
    cls = type(value)
    if issubclass(cls, NonCallableMock):
        attributes = [*vars(value).items(), *value._mock_children.items()]
        yield from (each for each in attributes if not each[0].startswith(("_", "method_calls")))
        return
    if issubclass(cls, dict):
        pairs = list(dict.items(value))
        yield from ((key if type(key) is str else "", member) for key, member in pairs)
    elif issubclass(cls, list | tuple | set | frozenset | deque):
        yield from (("", member) for member in list(value))
    elif cls is types.FunctionType:
        yield from _used_by(value)
    elif cls is types.MethodType:
        yield from (("", value.__self__), ("", value.__func__))
    elif cls is functools.partial:
        yield from (("", value.func), ("", value.args), ("", value.keywords))
    elif issubclass(cls, type):
        yield from _members_of_class(value)
        return
    if holds_user_data(value) and not is_in_package(cls.__module__, ["pytest_npipeline"]):
        yield from attributes_of(value).items()
        yield "", cls
    elif is_in_package(
        cls.__module__, ["npipeline"]
    ):  # A built-in node may hold a user's function.
        yield from attributes_of(value).items()


def _members_of_class(cls: type) -> Iterator[_Named]:
    for base in cls.__mro__:
        if not is_library_class(base) and not is_in_package(base.__module__, _FRAMEWORKS):
            for name, member in list(vars(base).items()):
                if type(member) in (staticmethod, classmethod):
                    member = member.__func__
                yield name, member.fget if type(member) is property else member


def _used_by(function: types.FunctionType) -> Iterator[_Named]:
    """Yield a function's closure, defaults and attributes and, if it is the user's, its globals."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    yield from (("", function.__defaults__), ("", function.__kwdefaults__))
    # `create_autospec` makes a function that has its mock as an attribute.
    yield from ((function.__name__, value) for value in vars(function).values())
    is_ours = is_in_package(function.__module__ or "", _FRAMEWORKS)
    if not is_ours and not is_library_file(code.co_filename):
        yield from _globals_used(code, function.__globals__)


def _globals_used(code: types.CodeType, scope: dict[str, Any]) -> Iterator[_Named]:
    """Yield the globals that the code names, and the attributes that it names of such modules."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if type(constant) is types.CodeType]
    names = dict.fromkeys(name for each in codes for name in each.co_names)
    scopes = [scope]
    for namespace in scopes:
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            if not issubclass(type(value), types.ModuleType):
                yield name, value
            elif all(vars(value) is not known for known in scopes):
                scopes.append(vars(value))
