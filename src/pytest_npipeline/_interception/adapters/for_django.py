"""Makes Django's ORM behave inside a test's transaction as it does in production.

The adapter of the database's driver watches the SQL, and Django turns its errors into its own.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from django import db  # type: ignore[import-untyped]
from django.conf import settings  # type: ignore[import-untyped]
from django.core.exceptions import SynchronousOnlyOperation  # type: ignore[import-untyped]
from django.db import transaction  # type: ignore[import-untyped]
from django.db.backends.base.base import BaseDatabaseWrapper  # type: ignore[import-untyped]
from django.db.backends.utils import CursorWrapper  # type: ignore[import-untyped]
from django.utils.connection import BaseConnectionHandler  # type: ignore[import-untyped]

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._patching import is_in_a_run, replaced

_ON_THE_LOOP = (
    "Django's ORM cannot run on the event loop, where a pipeline calls its nodes. Add this node "
    "with blocking=True, so that it runs in a thread, or use Django's async methods."
)


class _SharedConnection:
    """A connection that is inside the test's `atomic()`, and that all the run's threads use.

    Django would give each thread a connection of its own, which could not see the test's rows, and
    would really commit. The threads take turns, for one statement or one `atomic()` block.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.turn = threading.RLock()
        self._depth = len(connection.atomic_blocks)

    @property
    def is_in_jobs_block(self) -> bool:
        return len(self.connection.atomic_blocks) > self._depth


_shared: dict[str, _SharedConnection] = {}


def _shared_for(alias: str | None) -> _SharedConnection | None:
    return _shared.get(alias or db.DEFAULT_DB_ALIAS) if is_in_a_run() else None


@contextmanager
def _sharing_connections() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_shared.clear)
        stack.callback(sql.django_locks.clear)
        for connection in db.connections.all(initialized_only=True) if settings.configured else ():
            if connection.in_atomic_block:
                _shared[connection.alias] = shared = _SharedConnection(connection)
                sql.django_locks[id(connection.connection)] = shared.turn
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
        yield


def _share(real: Method) -> Method:
    def get(self: Any, alias: str) -> Any:
        shared = _shared_for(alias) if self is db.connections else None
        return real(self, alias) if shared is None else shared.connection

    return get


def _keep_shared_connection_open(real: Method) -> Method:
    def close(self: Any) -> None:
        if (shared := _shared_for(self.alias)) is None or shared.connection is not self:
            real(self)

    return close


def _take_turns(real: Method) -> Method:
    def execute(self: Any, *args: Any, **kwargs: Any) -> Any:
        shared = _shared_for(self.db.alias)
        with nullcontext() if shared is None else shared.turn:
            return real(self, *args, **kwargs)

    return execute


def _watch_enter(real: Method) -> Method:
    def enter(self: Any) -> Any:
        if (shared := _shared_for(self.using)) is None:
            return real(self)
        with ExitStack() as stack:
            stack.enter_context(shared.turn)
            if not shared.is_in_jobs_block:
                # In production this block is a transaction, even if it asks for no savepoint.
                stack.callback(setattr, self, "savepoint", self.savepoint)
                self.savepoint = True
            real(self)
            shared.turn.acquire()  # `_watch_exit` releases this when the block ends.
        return None

    return enter


def _watch_exit(real: Method) -> Method:
    def leave(self: Any, *error: Any) -> Any:
        try:
            return real(self, *error)
        finally:
            if (shared := _shared_for(self.using)) is not None:
                shared.turn.release()

    return leave


def _mark_only_the_jobs_block(real: Method) -> Method:
    """Let a failed `save()` mark the `atomic()` block around it for rollback, unless that is the test's."""

    @contextmanager
    def mark(shared: _SharedConnection, using: str | None) -> Iterator[None]:
        with shared.turn, real(using) if shared.is_in_jobs_block else nullcontext():
            yield

    def mark_for_rollback_on_error(using: str | None = None) -> AbstractContextManager[None]:
        shared = _shared_for(using)
        return real(using) if shared is None else mark(shared, using)

    return mark_for_rollback_on_error


def _name_the_cure(self: BaseException, *args: object) -> None:
    Exception.__init__(self, *([_ON_THE_LOOP] if is_in_a_run() else args))


def patches() -> Iterator[Patch]:
    yield BaseDatabaseWrapper, "connect", sql.leave_unwatched
    yield BaseDatabaseWrapper, "close", _keep_shared_connection_open
    yield BaseConnectionHandler, "__getitem__", _share
    yield CursorWrapper, "_execute_with_wrappers", _take_turns
    yield transaction.Atomic, "__enter__", _watch_enter
    yield transaction.Atomic, "__exit__", _watch_exit
    yield transaction, "mark_for_rollback_on_error", _mark_only_the_jobs_block
    yield replaced(SynchronousOnlyOperation, "__init__", _name_the_cure)
    yield _sharing_connections()


def is_transient(error: BaseException) -> bool:
    """Return whether this is a connection error that Django raised by itself.

    If the error was raised from a driver's, the adapter of that driver judges it.
    """
    return isinstance(error, db.OperationalError | db.InterfaceError) and error.__cause__ is None
