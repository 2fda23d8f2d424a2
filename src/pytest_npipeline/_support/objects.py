"""Looks inside a user's objects, and stops at what belongs to a library."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import io
import os
import queue
import site
import sys
import sysconfig
import types
from asyncio import Event, Queue
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from unittest.mock import NonCallableMock

import npipeline

_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
    )
)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_IMMUTABLE_TYPE_FLAG = 1 << 8
_CONTAINERS = (list, dict, set, deque, defaultdict, Counter, OrderedDict)
_PLAIN_HOLDERS = (types.SimpleNamespace, NonCallableMock, queue.Queue, Queue, Event)


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Return whether a file is generated, or is part of Python, an installed package or this plugin."""
    # An environment that is layered on another has packages outside its own folders.
    is_installed = f"{os.sep}site-packages{os.sep}" in path
    return is_installed or path.startswith((*_LIBRARY_FOLDERS, _OWN_FOLDER, "<"))


@functools.lru_cache(maxsize=1024)
def is_library_class(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    return is_library_file(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def is_in_package(module: str, packages: Iterable[str]) -> bool:
    """Return whether a module is one of these, or is inside one."""
    return any(module == each or module.startswith(f"{each}.") for each in packages)


def is_immutable(cls: type) -> bool:
    """Return whether the class's methods cannot be replaced, as with most classes written in C."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def has_no_equality(cls: Any) -> bool:
    """Return whether the class's instances are equal only to themselves."""
    return cls.__eq__ is object.__eq__


def is_client(value: object) -> bool:
    """Return whether this is a library's connection, pool or the like, which changes when it is used."""
    cls: type = type(value)
    return _is_client_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_client_class(cls: type) -> bool:
    can_be_closed = any(hasattr(cls, name) for name in ("close", "aclose", "dispose"))
    return can_be_closed and is_library_class(cls) and cls not in (io.StringIO, io.BytesIO)


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's instance attributes, including those in slots."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if "__slots__" in vars(base) and inspect.ismemberdescriptor(member):
                try:
                    found[name] = member.__get__(value)
                except AttributeError:  # The slot is empty.
                    continue
    return found


def class_data_of(value: object) -> dict[str, Any]:
    """Return the lists, dicts and sets that an object shares with other instances of a user's class."""
    return {
        name: member
        for name, member in _members_of_users_classes(value).items()
        if type(member) in _CONTAINERS and not name.endswith("_")
    }


def public_properties_of(value: object) -> dict[str, Any]:
    """Return the values of the properties of a user's class. A property that raises is left out."""
    found = {}
    for name, member in _members_of_users_classes(value).items():
        if isinstance(member, property) and not name.startswith("_"):
            with suppress(Exception):
                found[name] = getattr(value, name)
    return found


def _members_of_users_classes(value: object) -> dict[str, Any]:
    bases = [base for base in reversed(type(value).__mro__) if not is_library_class(base)]
    return {name: member for base in bases for name, member in vars(base).items()}


def holds_user_data(value: object) -> bool:
    """Return whether the object's attributes are a user's own data, and not a library's internals."""
    cls: type = type(value)  # `isinstance` would make a lazy proxy load its object.
    is_users = not is_library_class(cls) or issubclass(cls, _PLAIN_HOLDERS)
    return is_users and not issubclass(cls, type | types.ModuleType)


def reachable(root: object) -> Iterator[Any]:
    """Yield `root`, and each object that can be reached from it through attributes and containers."""
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or type(value) in (str, int, float, bool, bytes, types.NoneType):
            continue
        seen.add(id(value))
        yield value
        # `isinstance` would be wrong, because a mock with a spec claims to be of that class.
        cls = type(value)
        if issubclass(cls, dict):
            waiting += value.values()
        elif issubclass(cls, list | tuple | set | frozenset | deque):
            waiting += value
        if holds_user_data(value):
            waiting += [*attributes_of(value).values(), *class_data_of(value).values()]


_HIDDEN_FILES = (
    "<npipeline ",
    contextlib.__file__,
    *(
        os.path.dirname(path) + os.sep
        for path in (npipeline.__file__, os.path.dirname(__file__), asyncio.__file__)
    ),
)


def is_hidden_file(path: str) -> bool:
    """Return whether a file is the engine's, the plugin's or asyncio's, whose frames users do not need."""
    return path.startswith(_HIDDEN_FILES)


def listed(given: Any) -> tuple[Any, ...]:
    """Return the given errors or names as a tuple. A single one becomes a tuple of one."""
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
