"""Defines the token that cancels a run from any thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from npipeline._errors import PipelineCancelledError


class Block:
    """A context manager that calls `enter` first, and `leave` however the block ends.

    We cannot use `contextlib.contextmanager`, which assigns to the `__traceback__` of an error that
    passes through it. A frozen exception refuses that, and a `FrozenInstanceError` then hides it.
    """

    def __init__(self, enter: Callable[[], object], leave: Callable[[], object]) -> None:
        self._enter = enter
        self._leave = leave

    def __enter__(self) -> None:
        self._enter()

    def __exit__(self, *exception: object) -> None:
        self._leave()


class CancellationToken:
    """Cancels every run whose context holds it, now or later. It cannot be reset.

    Items in flight are cancelled, nodes are exited, and the runner raises `PipelineCancelledError`.
    To let items in flight finish, use `context.request_stop()`.
    """

    def __init__(self) -> None:
        self._cancelled = False
        self._listeners: list[Callable[[], None]] = []
        # The lock is reentrant, because a signal handler may cancel while its thread holds the
        # lock.
        self._lock = threading.RLock()

    @property
    def cancelled(self) -> bool:
        """Whether `cancel()` has been called."""
        return self._cancelled

    def cancel(self) -> None:
        """Request cancellation. Any thread, and a signal handler, may call this."""
        with self._lock:
            if not self._cancelled:
                self._cancelled = True
                for listener in tuple(self._listeners):
                    listener()

    def raise_if_cancelled(self) -> None:
        """Raise `PipelineCancelledError` if the token is cancelled. Call it in a long loop."""
        if self._cancelled:
            raise PipelineCancelledError("The run's cancellation token was cancelled.")

    def listening(self, listener: Callable[[], None]) -> AbstractContextManager[None]:
        """Return a context manager, inside which `cancel()` calls `listener` in the cancelling thread.

        If the token is cancelled already, `listener` is called when the block is entered.
        """
        return Block(lambda: self._add(listener), lambda: self._remove(listener))

    def _add(self, listener: Callable[[], None]) -> None:
        with self._lock:
            self._listeners.append(listener)
            if self._cancelled:
                listener()

    def _remove(self, listener: Callable[[], None]) -> None:
        with self._lock:
            self._listeners.remove(listener)
