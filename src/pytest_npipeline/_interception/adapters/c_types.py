"""Replaces a method of a class that is written in C, which `setattr` refuses to do.

Subclassing would miss every connection that exists already, so we write to the class's own
dictionary. This works on CPython only.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced_in_c_type(owner: type, name: str, replacement: object) -> Iterator[None]:
    """Replace a method that `owner` itself defines, for the length of the block."""
    real = vars(owner)[name]
    _set(owner, name, replacement)
    try:
        yield
    finally:
        _set(owner, name, real)


def _set(owner: type, name: str, value: object) -> None:
    [attributes] = gc.get_referents(vars(owner))  # the dictionary behind the read-only proxy
    earlier = attributes[name]
    attributes[name] = value
    # The interpreter caches methods without owning them, so `earlier` must live until it is told.
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    del earlier
