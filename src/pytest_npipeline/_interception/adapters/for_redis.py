"""Watches redis-py below its own retries, so that it reconnects and repeats as it really would."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import redis
import redis.asyncio
import redis.retry

from pytest_npipeline._interception.adapters.patching import Method, Patch, is_watched
from pytest_npipeline.adapters import CallPhase, Operation, intercept, intercept_async

_HOUSEKEEPING = ("UNWATCH", "DISCARD")
_WITH_SECRETS = ("AUTH", "HELLO", "ACL", "CONFIG", "MIGRATE")
_MESSAGES: dict[type, str] = {
    redis.ConnectionError: "Connection closed by server.",
    redis.TimeoutError: "Timeout reading from socket",
}


class _Command(Operation):
    """One command. A fault's `when=` gets its arguments, or a pipeline's commands, as `args`."""

    def __init__(self, name: str | bytes, arguments: Sequence[Any]) -> None:
        text = name.decode() if isinstance(name, bytes) else name
        super().__init__("redis", text.upper().replace(".", "_").replace(" ", "_"), arguments)

    def describe(self) -> str:
        """Return the first argument, which is the key in most commands. Values are left out."""
        if self.method in ("MULTI", "PIPELINE"):
            return ", ".join(dict.fromkeys(str(command[0]) for command in self.args))
        if not self.args or self.method.startswith(_WITH_SECRETS):
            return ""
        return reprlib.repr(self.args[0]) + (", ..." if self.args[1:] else "")

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [redis.ConnectionError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        refusals = [redis.BusyLoadingError, redis.ReadOnlyError] if phase == "before" else []
        return [redis.TimeoutError, *refusals]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        return error_type(_MESSAGES[error_type]) if error_type in _MESSAGES else None


class _Batch(_Command):
    def __init__(self, name: str, pipeline: Any, commands: Any, *_: Any) -> None:
        super().__init__(name, [arguments for arguments, _ in commands])
        self._pipeline = pipeline
        self._was_watching = pipeline.watching

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        # A pipeline learns from the reply that its WATCH has ended, and that reply is lost.
        self._pipeline.watching = self._was_watching


def _command(client: Any, name: str, *args: Any) -> _Command | None:
    return None if name in _HOUSEKEEPING else _Command(name, args[1:])


def _watch(describe: Method) -> Callable[[Method], Method]:
    def wrap(real: Method) -> Method:
        def send(self: Any, connection: Any, /, *args: Any, **options: Any) -> Any:
            if (command := describe(self, *args)) is None:
                return real(self, connection, *args, **options)
            return intercept(command, lambda: real(self, connection, *args, **options))

        return send

    return wrap


def _watch_async(describe: Method) -> Callable[[Method], Method]:
    def wrap(real: Method) -> Method:
        async def send(self: Any, connection: Any, /, *args: Any, **options: Any) -> Any:
            if (command := describe(self, *args)) is None:
                return await real(self, connection, *args, **options)
            return await intercept_async(command, lambda: real(self, connection, *args, **options))

        return send

    return wrap


def _skip_backoff(sleep: Method) -> Method:
    """Skip the `time.sleep` with which the sync client waits between its retries."""
    return lambda seconds: None if is_watched() else sleep(seconds)


def patches() -> Iterator[Patch]:
    for client, watch in [(redis.client, _watch), (redis.asyncio.client, _watch_async)]:
        yield client.Redis, "_send_command_parse_response", watch(_command)
        yield client.Pipeline, "_execute_transaction", watch(partial(_Batch, "MULTI"))
        yield client.Pipeline, "_execute_pipeline", watch(partial(_Batch, "PIPELINE"))
    yield redis.retry, "sleep", _skip_backoff


def is_transient(error: BaseException) -> bool:
    refused = redis.AuthenticationError | redis.exceptions.AuthorizationError
    passing = redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
    return isinstance(error, passing) and not isinstance(error, refused)
