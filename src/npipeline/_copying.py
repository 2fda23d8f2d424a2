"""Copies users' values, and makes fingerprints of their contents.

A copy is deep, except that it keeps two kinds of object as references: live resources, such as
sockets and locks, and the objects that the user gave to `context.share()`. The docs call this the
copy rule. `copy.deepcopy` gives up on a whole value when one part cannot be copied, and is too slow
to run before every attempt. So this module walks the containers itself, and uses the same protocol
(`__deepcopy__`, `__reduce_ex__`) for everything else.
"""

from __future__ import annotations

import asyncio
import copyreg
import dataclasses
import datetime
import decimal
import enum
import inspect
import io
import os
import queue
import re
import threading
import types
import uuid
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any, TypeVar

from npipeline._errors import NestingLimitError

T = TypeVar("T")

IMMUTABLE_TYPES = frozenset(
    {
        *(types.NoneType, bool, int, float, complex, str, bytes, range, object, type),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, uuid.UUID, re.Pattern, weakref.ref, property),
        *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.EllipsisType),
    }
)
_CONTAINER_TYPES = frozenset({dict, list, set, frozenset, tuple, types.MappingProxyType})
# Some of these would copy without an error, but a copy no longer synchronises with anything.
_SYNCHRONISERS = (
    *(threading.Event, threading.Condition, threading.Semaphore, threading.Thread, queue.Queue),
    *(asyncio.Lock, asyncio.Event, asyncio.Condition, asyncio.Semaphore, asyncio.Queue),
    *(asyncio.Future, asyncio.AbstractEventLoop),
)
# These have a finaliser but own nothing, and a retry must not find them already read.
_BUFFERS = (io.BytesIO, io.StringIO)
# Pydantic's copiers hand the fields to `copy.deepcopy`, which would duplicate live resources.
_BYPASSED_COPIERS = ("pydantic.main", "pydantic.root_model")
# Under this key, which is no object's id, the memo lists each object that was met with its copy.
_MET = -1
_all_immutable = IMMUTABLE_TYPES.issuperset


def copy_value(value: T, shared: Mapping[int, object]) -> T:
    """Return a deep copy of `value`. The objects in `shared`, keyed by `id`, are not copied."""
    # The usual item is a flat record.
    if type(value) is dict and not (shared and id(value) in shared):
        flat: Any = value
        flat = flat.copy()
        try:
            "".join(flat)  # This is the quickest test that all the keys are text.
            if _all_immutable(map(type, flat.values())):
                return flat  # type: ignore[no-any-return]
        except TypeError:
            pass
    elif type(value) in IMMUTABLE_TYPES:
        return value
    try:
        copied: T = _copy(value, {}, shared)
    except RecursionError:
        raise too_deep(value) from None
    return copied


def read_once_part(
    value: T, shared: Mapping[int, object], *, copies: bool, unread_too: bool
) -> tuple[T, object | None]:
    """Return a copy of `value`, and any iterator or open file that the two would share.

    If `copies` is false, `value` itself is returned in place of a copy. An iterator or file that
    nobody has begun to read is reported only if `unread_too` is true.
    """
    if not copies and unread_too:  # This runs for each broadcast item, so it does not look inside.
        return value, value if _can_be_read_once(value) and id(value) not in shared else None
    flat: Any = value
    if type(flat) is dict and _all_immutable(map(type, flat.values())):
        return copy_value(value, shared) if copies else value, None
    met: list[tuple[Any, Any]] = []
    try:
        copied = _copy(value, {_MET: met}, shared)
    except RecursionError:
        raise too_deep(value) from None
    for original, its_copy in met:
        if its_copy is original or not copies:
            for part in _readers_in(original, shared):
                if unread_too or not _is_unread(part):
                    return value, part
    return copied if copies else value, None


def without_references(mapping: Mapping[str, Any], shared: Mapping[int, object]) -> dict[str, Any]:
    """Return the entries that are data, without shared objects, functions and live resources."""
    return {
        name: value
        for name, value in mapping.items()
        if not (callable(value) or isinstance(value, types.ModuleType))
        and (
            type(value) in IMMUTABLE_TYPES
            or isinstance(value, enum.Enum | os.PathLike)
            or (type(value) in (tuple, frozenset) and not value)
            or copy_value(value, shared) is not value
        )
    }


def _can_be_read_once(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return value.closed or value.readable()
    return isinstance(value, Iterator | AsyncIterator | Coroutine)


def _readers_in(value: object, shared: Mapping[int, object]) -> list[object]:
    """Return the iterators and open files that `value` is, or has as attributes.

    An object that also holds another kind of live resource is a client, and none are returned for
    it.
    """
    if _can_be_read_once(value):
        return [value]
    parts = reduce_value(value) or ()
    resources = _resources_in(parts[2], shared) if len(parts) > 2 else []
    return resources if all(map(_can_be_read_once, resources)) else []


def _is_unread(reader: Any) -> bool:
    if isinstance(reader, types.GeneratorType):
        return inspect.getgeneratorstate(reader) == inspect.GEN_CREATED
    try:
        return isinstance(reader, io.IOBase) and reader.seekable() and not reader.tell()
    except (OSError, ValueError):  # it is closed, or in the middle of a loop over its lines
        return False


def is_reference(value: object, shared: Mapping[int, object]) -> bool:
    """Return whether `value` needs no copy. The test is quick, so it may wrongly say False."""
    return type(value) in IMMUTABLE_TYPES or id(value) in shared or isinstance(value, os.PathLike)


def too_deep(value: object) -> NestingLimitError:
    return NestingLimitError(
        f"A {type(value).__name__} is nested deeper than Python's recursion limit allows. "
        "Flatten it, or mark it with context.share() so that it is not copied."
    )


def reduce_value(value: Any) -> tuple[Any, ...] | None:
    """Return the parts of `value` as `__reduce_ex__` gives them, or None for a live resource."""
    cls = type(value)
    if issubclass(cls, _SYNCHRONISERS):
        return None
    try:
        reducer = copyreg.dispatch_table.get(cls)
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        return None
    return () if isinstance(parts, str) else tuple(parts)


def _copy(value: Any, memo: dict[int, Any], shared: Mapping[int, object]) -> Any:
    cls = type(value)
    if cls in IMMUTABLE_TYPES:
        return value
    key = id(value)
    if key in memo:
        return memo[key]
    if key in shared:
        return value
    # Each container is snapshotted in one step, since another thread may be writing to it.
    if cls is dict:
        memo[key] = copied = value.copy()
        if not _all_immutable(map(type, copied)):
            pairs = list(copied.items())
            copied.clear()
            copied.update([(_copy(name, memo, shared), member) for name, member in pairs])
        if not _all_immutable(map(type, copied.values())):
            for name, member in copied.items():
                if type(member) not in IMMUTABLE_TYPES:
                    copied[name] = _copy(member, memo, shared)
    elif cls is list:
        memo[key] = copied = value.copy()
        if not _all_immutable(map(type, copied)):
            for index, member in enumerate(copied):
                copied[index] = _copy(member, memo, shared)
    elif cls is tuple or cls is set or cls is frozenset:
        members = _copy_temporary(list(value), memo, shared)
        copied = memo.setdefault(key, cls(members))
    elif cls is types.MappingProxyType:
        memo[key] = copied = cls(_copy_temporary(dict(value), memo, shared))
    elif issubclass(cls, type):
        return value
    else:
        memo[key] = copied = _copy_object(value, memo, shared)
        if _MET in memo:
            memo[_MET].append((value, copied))
    return copied


def _copy_temporary(value: Any, memo: dict[int, Any], shared: Mapping[int, object]) -> Any:
    # The memo is keyed by id, so whatever it has seen must outlive it.
    memo.setdefault(id(memo), []).append(value)
    return _copy(value, memo, shared)


def _copy_object(value: Any, memo: dict[int, Any], shared: Mapping[int, object]) -> Any:
    own_copier = getattr(type(value), "__deepcopy__", None)
    if own_copier is not None and getattr(own_copier, "__module__", "") not in _BYPASSED_COPIERS:
        remembered = len(memo)
        try:
            memo.update(shared)
            return own_copier(value, memo)
        except RecursionError:
            raise
        except Exception:
            # Something inside is a live resource. Forget the half-made copies and go part by part.
            while len(memo) > remembered:
                memo.popitem()
    # Collecting the copy of an object with a finaliser would release what the original uses.
    has_finaliser = hasattr(type(value), "__del__") and not issubclass(type(value), _BUFFERS)
    parts = None if has_finaliser else reduce_value(value)
    if not parts or (len(parts) > 2 and _resources_in(parts[2], shared)):
        return value
    memo.setdefault(id(memo), []).append(parts)
    try:
        return _rebuild(id(value), memo, shared, *parts)
    except RecursionError:
        raise
    except Exception:
        return value


def _resources_in(state: Any, shared: Mapping[int, object]) -> list[object]:
    """Return the attributes in an object's `state` that are live resources, such as sockets."""
    found = []
    for attributes in state if type(state) is tuple else (state,):
        if type(attributes) is not dict:
            continue
        for member in list(attributes.values()):
            cls = type(member)
            if cls in IMMUTABLE_TYPES or cls in _CONTAINER_TYPES or id(member) in shared:
                continue
            if issubclass(cls, type) or hasattr(cls, "__deepcopy__"):
                continue
            if reduce_value(member) is None:
                found.append(member)
    return found


def _rebuild(
    key: int,
    memo: dict[int, Any],
    shared: Mapping[int, object],
    constructor: Any,
    arguments: tuple[Any, ...],
    state: Any = None,
    members: Iterable[Any] | None = None,
    pairs: Iterable[tuple[Any, Any]] | None = None,
) -> Any:
    memo[key] = copied = constructor(*[_copy(argument, memo, shared) for argument in arguments])
    if state is not None:
        state = _copy(state, memo, shared)
        if hasattr(type(copied), "__setstate__"):
            copied.__setstate__(state)
        else:
            attributes, slots = state if type(state) is tuple else (state, {})
            if attributes:
                copied.__dict__.update(attributes)
            for name, member in slots.items():
                object.__setattr__(copied, name, member)
    if members is not None:
        for member in _copy_temporary(list(members), memo, shared):
            copied.append(member)
    if pairs is not None:
        for name, member in _copy_temporary(list(pairs), memo, shared):
            copied[name] = member
    return copied


# A longer text is replaced by its digest, so that a part that occurs many times stays short.
# Checkpoints store fingerprints, so the way in which they are made must never change.
_LONGEST_TEXT = 1024


def fingerprint(value: object, shared: Mapping[int, object], *, lasting: bool = False) -> int:
    """Return a number that is the same for equal contents, in any process.

    Only the type of a live resource counts. An object in `shared` counts by its identity or, if
    `lasting` is true, by its type. A value that is nested too deeply raises `NestingLimitError`.
    """
    known = {
        key: (type(each).__name__ if lasting else str(key), each) for key, each in shared.items()
    }
    try:
        return _number(_as_text(value, known))
    except RecursionError:
        raise too_deep(value) from None


def chain(earlier: int, following: int) -> int:
    """Return a sequence's fingerprint, from those of its earlier members and its next member."""
    return (earlier * 0x100000001B3 + following + 1) % (2**63 - 25)


def _number(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=7).digest())


def _as_text(value: Any, known: dict[int, tuple[str, Any]]) -> str:
    cls = type(value)
    if cls is str or cls is bytes:
        return ascii(value)
    if cls is int:
        return hex(value)  # A very long integer has no decimal form.
    if cls in IMMUTABLE_TYPES or issubclass(cls, type):
        # A function made anew by each replay is the same function, at another address.
        return repr(value).partition(" at 0x")[0]
    # Release 0.2.0 gave the built-in type in place of this connector's type.
    if hasattr(cls, "as_builtin"):
        return _as_text(value.as_builtin(), known)
    key = id(value)
    if key in known:
        return known[key][0]
    known[key] = ("...", value)  # A value that contains itself finds this.
    if cls is dict:
        parts = sorted([f"{_as_text(k, known)}:{_as_text(v, known)}" for k, v in value.items()])
    elif cls is set or cls is frozenset:
        parts = sorted([_as_text(member, known) for member in value])
    else:
        parts = [_as_text(member, known) for member in _members(value)]
    text = f"{cls.__qualname__}({','.join(parts)})"
    known[key] = (f"#{_number(text)}" if len(text) > _LONGEST_TEXT else text, value)
    return known[key][0]


def _members(value: Any) -> list[Any] | tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return [dict(value)]
    if isinstance(value, memoryview):
        return [value.tobytes()]
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return [getattr(value, field.name, None) for field in fields if field.compare]
    parts = reduce_value(value) or ()
    return [*parts[1:3], *(list(members) for members in parts[3:5] if members is not None)]
