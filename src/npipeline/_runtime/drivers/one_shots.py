"""Remembers the iterators that sources have read, so that none passes for a whole stream again."""

from __future__ import annotations

import io
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Iterator

from npipeline._errors import ReadOnceError
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.node import Node

_lock = threading.Lock()
_read: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_read_without_weak_reference: dict[int, object] = {}
_CANNOT_BE_REFILLED = frozenset({"builtins", "itertools", "_csv"})


def note_reading(node: Node, stream: object) -> bool:
    """Whether `stream` was read before, though it may since have been refilled, as a cursor can be.

    Raises for one that cannot have been.
    """
    if not isinstance(stream, Iterator | AsyncIterator) or node.spec.on_restart == "resume":
        return False
    with _lock:
        was_read = id(stream) in _read or id(stream) in _read_without_weak_reference
        try:
            _read[id(stream)] = stream
        except TypeError:
            _forget_unused()
            _read_without_weak_reference[id(stream)] = stream
    if not was_read:
        return False
    if isinstance(stream, io.IOBase):
        if not stream.closed and stream.seekable() and not stream.tell():
            return False
    elif type(stream).__module__ not in _CANNOT_BE_REFILLED:
        return node.plan.code.one_shot
    raise already_read(node, stream)


def already_read(node: Node, stream: object) -> NodeFailure:
    error = ReadOnceError(
        f"The source {node.id!r} is a {type(stream).__name__} that has been read before, so it "
        "would give only what is left. Pass a list, or a function that makes a new one each time; "
        'if it is meant to carry on, pass on_restart="resume".'
    )
    return fatal(node.plan, error)


def _forget_unused() -> None:
    probe = {0: object()}
    held_only_by_a_dict = sys.getrefcount(probe[0])
    kept = _read_without_weak_reference
    for key in [key for key in kept if sys.getrefcount(kept[key]) <= held_only_by_a_dict]:
        del kept[key]
