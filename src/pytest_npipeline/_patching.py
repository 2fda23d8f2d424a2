"""Applies patches for the length of a run. Overlapping runs share a patch, and the last removes it.

No patch knows which run made it. Each finds the calling run through a context variable.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from pytest_npipeline.adapters import INTERCEPTOR

_ABSENT = object()
_CAME_FROM_A_RUN = contextvars.ContextVar("npipeline_came_from_a_run", default=False)


@dataclass
class _SharedPatch:
    stack: ExitStack = field(default_factory=ExitStack)
    users: int = 0


_shared: dict[Hashable, _SharedPatch] = {}
_lock = threading.RLock()


@contextmanager
def shared_patch(
    key: Hashable, make: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Apply the patch that `make` returns, or share the one that is already applied under this key."""
    with _lock:
        if key not in _shared:
            patch = _SharedPatch()
            patch.stack.enter_context(make())
            _shared[key] = patch
        patch = _shared[key]
        patch.users += 1
    try:
        yield
    finally:
        with _lock:
            patch.users -= 1
            if not patch.users:
                _shared.pop(key).stack.close()


@contextmanager
def replaced(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a class, a module or an instance, bypassing its own `__setattr__`."""
    setter: Any = type if isinstance(owner, type) else object
    earlier = vars(owner).get(name, _ABSENT)
    setter.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            # If the job has set the attribute itself, its value stays.
            if earlier is _ABSENT:
                setter.__delattr__(owner, name)
            else:
                setter.__setattr__(owner, name, earlier)


class Setting:
    """Sets a context variable for a block.

    It is a class because `contextmanager` assigns to an error's `__traceback__`, which fails for an
    error that is a frozen dataclass.
    """

    def __init__(self, variable: contextvars.ContextVar[Any], value: object) -> None:
        self._variable = variable
        self._value = value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        # A coroutine that is closed by the garbage collector is in another context by then.
        with suppress(ValueError):
            self._variable.reset(self._token)


class _OutsideTheRun(Setting):
    def __enter__(self) -> None:
        self._came_from_a_run = Setting(_CAME_FROM_A_RUN, is_in_a_run())
        self._came_from_a_run.__enter__()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._came_from_a_run.__exit__()


def outside_the_run() -> Setting:
    """Return a context manager in which no call is intercepted."""
    return _OutsideTheRun(INTERCEPTOR, None)


def is_in_a_run() -> bool:
    """Return whether the caller is part of a run, even if it is inside a call or `outside_the_run`."""
    return INTERCEPTOR.get() is not None or _CAME_FROM_A_RUN.get()
