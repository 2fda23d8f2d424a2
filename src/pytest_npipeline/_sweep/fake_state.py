"""Restores fakes and plain data to an earlier state, and compares what two runs left in fakes."""

from __future__ import annotations

import copy
import functools
import io
import itertools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from unittest.mock import NonCallableMock

from npipeline._text import brief
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._support.comparing import describe_difference, missing_and_extra, same
from pytest_npipeline._support.objects import (
    attributes_of,
    class_data_of,
    has_no_equality,
    holds_user_data,
    is_client,
    public_properties_of,
    reachable,
)

_PLAIN_CONTAINERS = (list, dict, set, deque, bytearray, defaultdict, Counter, OrderedDict)


class FakeSnapshot:
    """The saved state of the named fakes.

    It is restored in place, so a test's own references to a fake's lists and dicts stay valid. What
    belongs to a library, such as a client's pool of connections, is left alone.
    """

    def __init__(self, dependencies: Iterable[Dependency]) -> None:
        self._fakes = {each.name: each.subject for each in dependencies if each.function is None}
        values = reachable(list(self._fakes.values()))
        self._restorers = [restore for value in values for restore in _restorers_of(value)]

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def public_state(self) -> dict[str, Any]:
        """Return a copy of each fake's public attributes and properties as plain data.

        Mocks are left out.
        """
        return {
            name: _state_of(fake)
            for name, fake in self._fakes.items()
            if holds_user_data(fake) and not isinstance(fake, NonCallableMock)
        }


class DataSnapshot:
    """The saved state of data that a new process would make anew. It is restored in place."""

    def __init__(self, outside: Iterable[object] = ()) -> None:
        """Start with nothing saved. The objects in `outside` stand for services, and are never restored."""
        self._seen = {id(each): each for each in outside}
        self._restorers: list[Callable[[], object]] = []

    def add(self, root: object, *, with_objects: bool = False) -> None:
        """Save the lists, dicts and sets in `root` and, with `with_objects`, the user's objects too."""
        waiting: list[Any] = [root]
        while waiting:
            value = waiting.pop()
            is_object = (
                with_objects and holds_user_data(value) and not isinstance(value, NonCallableMock)
            )
            if id(value) in self._seen or not (is_object or is_plain_container(value)):
                continue
            self._seen[id(value)] = value
            self._restorers += _restorers_of(value)
            waiting += [*members_of(value), *(attributes_of(value).values() if is_object else ())]

    def add_attributes(self, owner: object) -> None:
        """Save which value each attribute of an object has, and the lists, dicts and sets among them."""
        self._restorers.append(_attribute_restorer(owner))
        self.add(list(attributes_of(owner).values()))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def is_plain_container(value: object) -> bool:
    cls: type = type(value)
    return issubclass(cls, tuple) or cls in _PLAIN_CONTAINERS


def members_of(value: Any) -> Iterable[Any]:
    """Return the values in a container, or nothing for any other object."""
    if issubclass(type(value), dict):
        return list(value.values())
    return list(value) if issubclass(type(value), list | tuple | set | deque) else ()


def state_differences(expected: Any, actual: Any, place: str = "") -> Iterator[tuple[str, str]]:
    """Yield each place where two results of `public_state` differ, and how. Order does not count."""
    if _same_in_any_order(expected, actual):
        return
    if isinstance(expected, dict) and isinstance(actual, dict):
        is_object = not place or isinstance(expected, _Attributes)
        for key in {**expected, **actual}:
            inner = f"{place}.{key}".lstrip(".") if is_object else f"{place}[{brief(key)}]"
            if key not in actual:
                yield place, f"{brief(key)} is missing"
            elif key not in expected:
                yield place, f"{brief(key)} should not be there"
            else:
                yield from state_differences(expected[key], actual[key], inner)
    elif isinstance(expected, list | set) and isinstance(actual, list | set):
        yield place, describe_difference(list(expected), list(actual), _same_in_any_order)
    else:
        yield place, f"there is {brief(actual)} instead of {brief(expected)}"


class _Attributes(dict[str, Any]):
    """The attributes of an object. The class tells them apart from the entries of a real dict."""


def _state_of(fake: object) -> Any:
    """Return a fake's state. Only its own properties are read, as nested ones could go on for ever."""
    members = class_data_of(fake) | _public_attributes(fake) | public_properties_of(fake)
    parents = frozenset([id(fake)])
    state = _Attributes({k: _plain(v, parents) for k, v in members.items() if k[0] != "_"})
    if isinstance(fake, Mapping | list | deque | tuple | set):
        contents = set(fake) if isinstance(fake, set) else _plain(fake, frozenset())
        return _Attributes(state | {"(contents)": contents}) if state else contents
    return state


def _public_attributes(value: object) -> dict[str, Any]:
    return {k: v for k, v in attributes_of(value).items() if not k.startswith("_")}


def _plain(value: Any, parents: frozenset[int]) -> Any:
    if id(value) in parents:
        return "..."
    parents |= {id(value)}
    if isinstance(value, Mapping):
        return {key: _plain(member, parents) for key, member in value.items()}
    if isinstance(value, list | deque):
        return [_plain(member, parents) for member in value]
    if isinstance(value, tuple):
        return tuple(_plain(member, parents) for member in value)
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        return value.getvalue()
    if isinstance(value, str | bytes | int | float):  # This includes enums of these types.
        return value
    if holds_user_data(value) and not isinstance(value, NonCallableMock):
        if public := _public_attributes(value):
            return _Attributes({name: _plain(member, parents) for name, member in public.items()})
        # An enum's member is represented by its name.
        return getattr(value, "_name_", type(value).__name__)
    has_no_value = callable(value) or is_client(value) or has_no_equality(type(value))
    return type(value).__name__ if has_no_value else copy.copy(value)


def _same_in_any_order(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return same(first, second) or not any(missing_and_extra(first, second, _same_in_any_order))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            _same_in_any_order(member, second[key]) for key, member in first.items()
        )
    return same(first, second)


def _restorers_of(value: Any) -> Iterator[Callable[[], object]]:
    cls = type(value)
    if issubclass(cls, dict):
        yield functools.partial(_refill_dict, value, list(value.items()))
    elif issubclass(cls, list | deque | bytearray):
        yield functools.partial(_refill, value, value.extend, list(value))
    elif issubclass(cls, set):
        yield functools.partial(_refill, value, value.update, list(value))
    elif cls is random.Random:
        yield functools.partial(value.setstate, value.getstate())
    elif cls in (io.StringIO, io.BytesIO) and not value.closed:
        yield functools.partial(value.__setstate__, value.__getstate__())
    elif (sqlite3 := sys.modules.get("sqlite3")) and issubclass(cls, sqlite3.Connection):
        with suppress(sqlite3.Error):  # The connection may be closed, or belong to another thread.
            yield _database_restorer(value)
    if holds_user_data(value):
        yield _attribute_restorer(value)


def _refill(container: Any, fill: Callable[[Any], object], members: list[Any]) -> None:
    container.clear()
    fill(members)


def _refill_dict(mapping: dict[Any, Any], pairs: list[tuple[Any, Any]]) -> None:
    mapping.clear()
    for key, member in pairs:
        # `update()` would be wrong, because a Counter takes it to mean adding.
        mapping[key] = member


def _attribute_restorer(value: object) -> Callable[[], None]:
    earlier = attributes_of(value)
    # An `itertools.count` cannot be rewound, so we read its start and step, and later make a new one.
    counters = {k: (next(v), next(v)) for k, v in earlier.items() if type(v) is itertools.count}

    def restore() -> None:
        renewed = {k: itertools.count(start, then - start) for k, (start, then) in counters.items()}
        present = attributes_of(value)
        for name in present.keys() - earlier.keys():
            object.__delattr__(value, name)
        for name, member in (earlier | renewed).items():
            if name not in present or present[name] is not member:
                object.__setattr__(value, name, member)

    return restore


def _database_restorer(connection: Any) -> Callable[[], None]:
    import sqlite3  # At the top of the file, this import would make every run patch sqlite3.

    contents = connection.serialize() if _has_tables(connection) else b""

    def restore() -> None:
        connection.rollback()
        source = sqlite3.connect(":memory:")
        try:
            if contents:
                source.deserialize(contents)
            source.backup(connection)
        finally:
            source.close()

    return restore


def _has_tables(connection: Any) -> bool:
    """Return whether the database has any table. SQLite refuses to serialize an empty one."""
    return connection.execute("select 1 from sqlite_master").fetchone() is not None
