"""Replaces a library's methods for the length of a run, and leaves them as they were found."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from pytest_npipeline._patching import replaced
from pytest_npipeline.adapters import INTERCEPTOR

Method: TypeAlias = Callable[..., Any]
Patch: TypeAlias = tuple[Any, str, Callable[[Method], Method]]
"""A class or module, the name of something callable that it defines, and what wraps that."""


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """A function that this version of the library does not have is passed over."""
    with ExitStack() as stack:
        for owner, name, wrap in patches:
            if (real := vars(owner).get(name)) is not None:
                stand_in = wrap(real)
                if inspect.isfunction(stand_in):
                    functools.update_wrapper(stand_in, real)
                stack.enter_context(replaced(owner, name, stand_in))
        yield


def implementations(base: type, name: str) -> Iterator[type]:
    """The subclasses that are the first in their line to define a method.

    A class below one of them is likely to call it in a loop of retries, which a fault should meet.
    """
    found: dict[type, None] = {}
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        found |= dict.fromkeys([cls] if name in vars(cls) else implementations(cls, name))
    return iter(found)


def is_watched() -> bool:
    """Whether the caller is part of a run, and not already inside a call."""
    return INTERCEPTOR.get() is not None
