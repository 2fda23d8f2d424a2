"""A `with` block that leaves the error which passes through it untouched."""

from __future__ import annotations

from collections.abc import Callable


class Block:
    """Calls `enter` on entering, and `leave` on leaving, however the block ends.

    `contextlib.contextmanager` assigns to the `__traceback__` of an error that passes through it.
    A frozen exception refuses that, and is then lost behind a `FrozenInstanceError`.
    """

    def __init__(self, enter: Callable[[], object], leave: Callable[[], object]) -> None:
        self._enter = enter
        self._leave = leave

    def __enter__(self) -> None:
        self._enter()

    def __exit__(self, *exception: object) -> None:
        self._leave()
