"""Notices where a run reaches the outside in a way that no adapter watches, so that a sweep can say so.

Sockets and processes are patched, because an audit hook never sees `send` and cannot be removed. Drivers
that work in C have nothing to patch, so a profile function finds the calls to them. It is installed only
if such a driver is imported.
"""

from __future__ import annotations

import functools
import multiprocessing.process
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

from pytest_npipeline._current import has_plain_job
from pytest_npipeline._interception.stack import frames_of_task, is_users, module_of
from pytest_npipeline._patching import replaced, shared_patch
from pytest_npipeline._support.objects import is_in_package
from pytest_npipeline.adapters import INTERCEPTOR, Adapter

C_DRIVERS = (
    *("MySQLdb", "mariadb", "_mysql_connector", "pyodbc", "pymssql", "cx_Oracle", "oracledb"),
    *("ibm_db", "adbc_driver_manager", "pylibmc", "ldap", "grpc", "zmq", "pycurl", "curl_cffi"),
)
"""The libraries that open their sockets in C, and have no adapter."""

# The adapter sees only the clients that a run makes, which are of a subclass of these.
_KAFKA_WRITES = ("Producer.produce", "Consumer.commit")
# Whatever happens inside these does not count, even in a handler or module of the user's.
_NEVER_COUNTED = ("logging", "importlib._bootstrap", "_frozen_importlib", "opentelemetry")
# What these do by themselves does not count. Some of them run a program to learn about the machine.
_NOT_THE_JOBS_WORK = (
    *("npipeline.telemetry", "npipeline._runtime.executors", "prometheus_client"),
    *("platform", "uuid", "ctypes", "multiprocessing.resource_tracker"),
)
_WAKING_A_LOOP = ("_write_to_self", "socketpair", "_fallback_socketpair")


class UnseenUse(NamedTuple):
    """Something that a run used outside any watched call, with the caller and the user's line."""

    what: str
    advice: str
    caller: str
    line: tuple[str, int] | None


_NAME_IT = (
    "Name the client, or the function that uses it, with {option}, or write an adapter "
    "for its library."
)
_NAME_THE_PROCESS = (
    "Faults cannot reach into another process. Name the function that starts it with "
    "{option}, so that it fails as a whole."
)


class UnseenUses:
    """Collects the unseen uses of one run. `caller` returns the name of the part that is running."""

    def __init__(self, adapters: Iterable[Adapter], caller: Callable[[], str]) -> None:
        self.found: dict[UnseenUse, None] = {}
        self._caller = caller
        self._libraries = {
            name: (f"{name}, which opens its sockets in C", _NAME_IT)
            for name in C_DRIVERS
            if name in sys.modules
        }
        watched = []
        for adapter in adapters:
            if adapter.module in sys.modules and (problem := adapter.unsupported()) is not None:
                advice = f"Install a supported version. Or: {_NAME_IT}"
                self._libraries[adapter.module] = (f"{adapter.module} ({problem})", advice)
            elif adapter.dependency != "file":
                watched.append(adapter.module)
        self._excused = (*watched, *_NOT_THE_JOBS_WORK)
        self._library_of = functools.cache(self._find_library)

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Look for calls to the drivers in C, and to unsupported clients, in the present thread."""
        is_needed = self._libraries or "confluent_kafka" in sys.modules
        # Another profiler could not be put back, and an overlapping run's function serves this run too.
        if not is_needed or sys.getprofile() is not None:
            yield
            return
        sys.setprofile(_on_profile_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def note(self, what: str, advice: str, frame: FrameType) -> None:
        frames = list(frames_of_task(frame))
        users = next((n for n, each in enumerate(frames) if self._is_callers(each)), len(frames))
        modules = list(map(module_of, frames))
        if (
            any(is_in_package(module, _NEVER_COUNTED) for module in modules)
            or any(is_in_package(module, self._excused) for module in modules[:users])
            or frame.f_code.co_name in _WAKING_A_LOOP
            # The loop is going on with a transfer. Whoever began that was judged then.
            or all(is_in_package(module, ("asyncio", "ssl", "socket")) for module in modules)
        ):
            return
        line = next(((each.f_code.co_filename, each.f_lineno) for each in frames[users:]), None)
        option = "watch=" if has_plain_job() else "with_dependency()"
        use = UnseenUse(what, advice.format(option=option), self._caller(), line)
        # One use passes several patches, as when a subprocess forks.
        if not any(use[2:] == known[2:] for known in list(self.found)):
            self.found[use] = None

    def note_call(self, frame: FrameType, function: Any) -> None:
        """Look at the start of `frame` or, if `function` is given, at its call of that C function."""
        module = module_of(frame)
        if function is not None:
            module = function.__module__ or type(function.__self__).__module__
            if module == "cimpl" and function.__qualname__ in _KAFKA_WRITES:
                what = "a confluent_kafka client that was made before the run"
                self.note(what, f"Make the client during the run. Or: {_NAME_IT}", frame)
        # Only the call that enters the library is noted, and not each of those inside it.
        if (library := self._library_of(module)) is not None:
            caller = frame.f_back if function is None else frame
            if caller is not None and self._library_of(module_of(caller)) is None:
                self.note(*self._libraries[library], caller)

    def _find_library(self, module: str) -> str | None:
        return next((name for name in self._libraries if is_in_package(module, [name])), None)

    def _is_callers(self, frame: FrameType) -> bool:
        return is_users(frame) and not is_in_package(module_of(frame), self._excused)


def _uses_of_run() -> UnseenUses | None:
    """Return the collector of the calling code's run. Inside a watched call, return None."""
    return getattr(INTERCEPTOR.get(), "unseen", None)


def _on_profile_event(frame: FrameType, event: str, argument: Any) -> None:
    if event in ("call", "c_call") and (uses := _uses_of_run()) is not None:
        # Python 3.12 and 3.13 also give an argument with the "call" that throws into a generator.
        uses.note_call(frame, argument if event == "c_call" else None)


@contextmanager
def noticing(uses: UnseenUses) -> Iterator[None]:
    """Patch sockets and processes for one run."""
    with shared_patch("unseen", _patched), uses.in_this_thread():
        yield


_Describe: TypeAlias = Callable[..., str]


@contextmanager
def _patched() -> Iterator[None]:
    targets: list[tuple[Any, Iterable[str], _Describe, str]] = [
        (socket.socket, ("connect", "connect_ex"), _connection, _NAME_IT),
        (socket.socket, ("send", "sendall", "sendto", "sendmsg", "sendfile"), _socket, _NAME_IT),
        (subprocess.Popen, ["__init__"], _saying("a subprocess"), _NAME_THE_PROCESS),
        (os, ("system", "posix_spawn", "posix_spawnp"), _saying("a subprocess"), _NAME_THE_PROCESS),
        (os, ("fork", "forkpty"), _saying("a fork"), _NAME_THE_PROCESS),
        (multiprocessing.process.BaseProcess, ["start"], _saying("a process"), _NAME_THE_PROCESS),
    ]
    if "ssl" in sys.modules:
        targets.append((sys.modules["ssl"].SSLSocket, ("send", "write"), _socket, _NAME_IT))
    with ExitStack() as patches:
        for owner, names, describe, advice in targets:
            for name in filter(functools.partial(hasattr, owner), names):
                wrapper = _noting(getattr(owner, name), describe, advice)
                patches.enter_context(replaced(owner, name, wrapper))
        yield


def _noting(real: Callable[..., Any], describe: _Describe, advice: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (uses := _uses_of_run()) is not None:
            uses.note(describe(*args), advice, sys._getframe(1))
        return real(*args, **kwargs)

    return wrapper


def _saying(text: str) -> _Describe:
    return lambda *args: text


def _connection(sock: socket.socket, address: object = None) -> str:
    if isinstance(address, tuple):
        address = ":".join(map(str, address[:2]))
    return f"a socket to {address}" if address else "a socket"


def _socket(sock: socket.socket, *args: object) -> str:
    with suppress(OSError):  # It is not connected.
        return _connection(sock, sock.getpeername())
    return "a socket"
