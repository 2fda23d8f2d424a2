"""Keeps alive a transaction that the test opened before the run, and will roll back after it.

In production the job would have transactions of its own. Here a savepoint of ours marks the job's
last commit. To commit is to move that savepoint, and to roll back is to return to it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from pytest_npipeline._interception.adapters.sql_commands import Command, Kind

_LAST_COMMIT = "npipeline_last_commit"

Send = Callable[[], Awaitable[Any]]


class Connection(Protocol):
    """The methods of `sql.WatchedConnection` that this module uses."""

    rollback_ends_savepoint: bool

    def job_autocommits(self) -> bool: ...

    async def send(self, text: str) -> Any: ...


class FixtureTransaction:
    """The test's open transaction, and the job's own transaction inside it.

    If `is_deliberate` is false, the driver opened it for a read, and the job may really commit it.
    """

    def __init__(self, connection: Connection, *, is_deliberate: bool) -> None:
        self.is_deliberate = is_deliberate
        self.is_over = False
        self._connection = connection
        self._savepoints: list[str] = []
        self._has_begun = False
        self._just_rolled_back: str | None = None
        self._has_mark = False
        self._is_mark_current = False

    @property
    def job_has_begun(self) -> bool:
        """Whether the job has opened a transaction with `BEGIN` or a savepoint."""
        return self._has_begun or bool(self._savepoints)

    def meaning_of(self, command: Command) -> Kind:
        """Return what the command would be if the test had no transaction around the job."""
        if self._has_begun or self._position(command.name):
            return command.kind
        if command.kind == "release" and command.name != self._just_rolled_back:
            return "commit"
        return "rollback" if command.kind == "rollback to" else command.kind

    async def mark_last_commit(self) -> None:
        """Move our savepoint to the job's last commit, if it is not there yet.

        Call this before each command. Moving it can wait until then, as the job may still have unread
        rows.
        """
        if self._is_mark_current:
            return
        if self._has_mark:
            await self._connection.send(f"RELEASE SAVEPOINT {_LAST_COMMIT}")
        await self._connection.send(f"SAVEPOINT {_LAST_COMMIT}")
        self._has_mark = self._is_mark_current = True

    async def apply(self, command: Command, send: Send, skip: Send) -> Any:
        """Carry out a command. `send` really sends it, and `skip` gives a reply without that."""
        kind, meaning, position = (
            command.kind,
            self.meaning_of(command),
            self._position(command.name),
        )
        self._just_rolled_back = command.name if kind == "rollback to" else None
        if kind == "statement":
            return await self._execute(send)
        if kind == "commit" and not self.is_deliberate:
            self.is_over = True
            return await send()
        if kind in ("setting", "savepoint") or position is not None:
            reply = await send()
            self._note_savepoint(command, position)
            self._is_mark_current = meaning != "commit"
            return reply
        # The rest would end the test's transaction, or a savepoint from before the run.
        if kind == "begin":
            self._has_begun = True
        elif meaning == "commit":
            await self._commit()
        elif meaning == "rollback":
            await self.lose_work(ends_transaction=True)
        return await skip()

    async def lose_work(self, *, ends_transaction: bool) -> None:
        """Roll back to the job's last commit."""
        if self._is_mark_current:
            await self._connection.send(f"ROLLBACK TO SAVEPOINT {_LAST_COMMIT}")
            for name in self._savepoints:  # the client will still roll back to these
                await self._connection.send(f"SAVEPOINT {name}")
        if ends_transaction:
            self._savepoints, self._has_begun = [], False

    async def _execute(self, send: Send) -> Any:
        if self.job_has_begun or not self._connection.job_autocommits():
            return await send()
        try:
            reply = await send()
        except Exception:
            # Without a rollback, PostgreSQL would refuse every later statement.
            await self.lose_work(ends_transaction=True)
            raise
        self._is_mark_current = False
        return reply

    async def _commit(self) -> None:
        self._savepoints, self._has_begun, self._is_mark_current = [], False, False
        try:
            await self.mark_last_commit()
        except Exception:
            # After a failed statement, PostgreSQL takes a commit for a rollback.
            self._is_mark_current = True
            await self.lose_work(ends_transaction=True)

    def _note_savepoint(self, command: Command, position: int | None) -> None:
        if command.kind == "savepoint":
            self._savepoints.append(command.name)
        elif position is not None:
            stays = command.kind == "rollback to" and not self._connection.rollback_ends_savepoint
            del self._savepoints[position + stays :]

    def _position(self, name: str) -> int | None:
        """Return the depth of the job's latest savepoint of this name, if it has one."""
        names = [each.strip('"`').lower() for each in self._savepoints]
        found = [n for n, each in enumerate(names) if each == name.strip('"`').lower()]
        return found[-1] if found else None
