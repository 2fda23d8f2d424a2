"""Replaces a library's methods for the length of a run, and leaves them as they were found."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

from pytest_npipeline._patching import replaced
from pytest_npipeline.adapters import INTERCEPTOR

Method: TypeAlias = Callable[..., Any]
Patch: TypeAlias = tuple[Any, str, Callable[[Method], Method]] | AbstractContextManager[object]
"""A class or module, the name of something callable that it defines, and what wraps that.

A context manager in its place is held for as long as the patches are.
"""

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply the patches. One whose function is missing is left out, and `missing` reports it."""
    with ExitStack() as stack:
        for patch in patches:
            if not isinstance(patch, tuple):
                stack.enter_context(patch)
                continue
            owner, name, wrap = patch
            if (real := vars(owner).get(name)) is None:
                continue
            stand_in = wrap(real)
            if inspect.isfunction(stand_in):
                functools.update_wrapper(stand_in, real)
            is_c_type = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
            replace = _replaced_in_c_type if is_c_type else replaced
            stack.enter_context(replace(owner, name, stand_in))
        yield


@contextmanager
def _replaced_in_c_type(owner: type, name: str, replacement: object) -> Iterator[None]:
    """Replace a method that a class written in C defines, which `setattr` refuses to do.

    Subclassing would miss every connection that exists already, so we write to the class's own
    dictionary. This works on CPython only.
    """
    real = vars(owner)[name]
    _set_in_c_type(owner, name, replacement)
    try:
        yield
    finally:
        _set_in_c_type(owner, name, real)


def _set_in_c_type(owner: type, name: str, value: object) -> None:
    [attributes] = gc.get_referents(vars(owner))  # the dictionary behind the read-only proxy
    earlier = attributes[name]
    attributes[name] = value
    # The interpreter caches methods without owning them, so `earlier` must live until it is told.
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    del earlier


def missing(patches: Iterable[Patch]) -> list[str]:
    """Return the names of the functions that the installed library does not have."""
    targets = (patch[:2] for patch in patches if isinstance(patch, tuple))
    return [f"{owner.__name__}.{name}" for owner, name in targets if name not in vars(owner)]


def implementations(base: type, name: str) -> Iterator[type]:
    """Return the subclasses of `base` that define a method, but not their own subclasses.

    A further subclass is likely to call the method in a loop of retries, which a fault should test.
    """
    found: dict[type, None] = {}
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        found |= dict.fromkeys([cls] if name in vars(cls) else implementations(cls, name))
    return iter(found)


def is_watched() -> bool:
    """Return whether the caller is part of a run, and not already inside a call."""
    return INTERCEPTOR.get() is not None
