"""Watches the regular files that a job writes through Python.

`open` still makes the file objects. Only `write` is replaced, on the raw file below the buffers.
So a call is a buffer that reaches the operating system, and a crash loses what is still buffered.
"""

from __future__ import annotations

import builtins
import errno
import inspect
import io
import os
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from pytest_npipeline._errors import InjectedFault
from pytest_npipeline._interception.adapters.patching import Method, Patch, is_watched
from pytest_npipeline._interception.injection import Injector
from pytest_npipeline._interception.stack import frames_of_task, is_users, module_of
from pytest_npipeline._interception.watcher import CallWatcher
from pytest_npipeline._patching import Setting, outside_the_run, replaced
from pytest_npipeline.adapters import CallPhase, Failure, Operation, intercept

# These modules keep a name of their own for `open`.
_OTHER_NAMES = {"tarfile": "bltn_open", "bz2": "_builtin_open", "aiofiles.threadpool": "sync_open"}
# With these, `shutil` has the operating system copy a file, and does not call `write`.
_FAST_COPIES = ("_USE_CP_SENDFILE", "_USE_CP_COPY_FILE_RANGE", "_HAS_FCOPYFILE")
_UNWATCHED_WRITERS = ("logging", "importlib", "_frozen_importlib", "loguru")
_ENGINE_WRITERS = tuple(
    f"npipeline.{name}." for name in ("connectors", "_storage", "_dead_letters", "_checkpoints")
)

_OPENING: ContextVar[Injector | None] = ContextVar("npipeline_opening", default=None)
"""This is set inside a `file.open`, whose opener may be the one that makes a temporary file."""
_temporary: list[tuple[Injector, str]] = []
"""The files and folders that `tempfile` has made for the runs that are under way."""


class _FileCall(Operation):
    """A call on files. A fault's `when=` gets their paths as `args`."""

    def __init__(self, method: str, *paths: Any) -> None:
        texts = [path if isinstance(path, int) else os.fsdecode(path) for path in paths]
        super().__init__("file", method, texts)

    def describe(self) -> str:
        # The folder of a test is different in each trial.
        return ", ".join(os.path.basename(path) for path in self.args if isinstance(path, str))

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        # A full disk does not stop a removal, and for a write it is a failure of its own.
        return [OSError] if phase == "before" and self.method in ("open", "replace") else []

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        usual = errno.EIO if self.method == "remove" else errno.ENOSPC
        codes: dict[type, int] = {
            InjectedFault: usual,
            OSError: usual,
            PermissionError: errno.EACCES,
        }
        if (code := codes.get(error_type)) is None:
            return None
        return OSError(code, os.strerror(code), *(() if self.method == "write" else self.args[:1]))


class _OpenFile:
    """Takes over the writes of a file that the job has opened."""

    def __init__(self, file: Any, raw: io.FileIO, injector: Injector) -> None:
        self.raw = raw
        self.disk_error: OSError | None = None
        self._file = weakref.ref(file)
        self._injector = injector
        vars(raw).update(write=self._write, truncate=self._truncate)

    def abandon(self) -> None:
        """Do what the end of the process does: flush the buffers, unless it has crashed."""
        with suppress(OSError, ValueError):
            if self._injector.crash is not None:
                self.raw.close()
            elif (file := self._file()) is not None:
                file.flush()

    def _write(self, data: Any) -> Any:
        if self._injector.crash is not None:
            # This may be a finalizer, so the data is dropped and nothing is raised.
            return memoryview(data).nbytes
        if not is_watched():
            return self._write_now(data)
        return intercept(_Write(self, data), lambda: self._write_now(data))

    def _write_now(self, data: Any) -> Any:
        if self.disk_error is not None:
            raise OSError(*self.disk_error.args) from self.disk_error
        return io.FileIO.write(self.raw, data)

    def _truncate(self, size: int | None = None) -> int:
        return 0 if self._injector.crash is not None else io.FileIO.truncate(self.raw, size)


class _Open(_FileCall):
    opened: _OpenFile | None = None

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None:
            reply.close()

    def abandon(self) -> None:
        if self.opened is not None:
            self.opened.abandon()


class _Write(_FileCall):
    def __init__(self, file: _OpenFile, data: Any) -> None:
        super().__init__("write", file.raw.name)
        self._file = file
        self._data = data

    def describe_reply(self, reply: Any) -> str:
        self._data = b""  # The record of the call must not keep the data in memory.
        return "ok"

    def failures(self) -> Sequence[Failure]:
        return ["full_disk"]

    def fail(self, failure: Failure, reply: Any) -> Any:
        data = bytes(self._data)
        if self._file.disk_error is None:
            io.FileIO.write(self._file.raw, data[: len(data) // 2])
        self._file.disk_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise self._file.disk_error


def _injector_of_job() -> Injector | None:
    """Return the run's injector if the job is calling, and not logging, an import or the engine."""
    if (watcher := CallWatcher.current()) is None:
        return None
    has_users_frame = False
    for frame in frames_of_task(sys._getframe(1)):
        module = f"{module_of(frame)}."
        if module.partition(".")[0] in _UNWATCHED_WRITERS:
            return None
        if module.startswith(_ENGINE_WRITERS) and not has_users_frame:
            return None
        if module.startswith(("npipeline.", "_pytest.python.")):
            break
        has_users_frame = has_users_frame or is_users(frame)
    return watcher.injector


def _may_be_regular(file: Any, has_opener: bool) -> bool:
    if isinstance(file, int):
        return file > 2 and stat.S_ISREG(os.fstat(file).st_mode)
    path = os.fsdecode(file)
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    # `tempfile` passes a folder, and an opener that makes a file in it.
    return os.path.isfile(path) or not os.path.exists(path) or (has_opener and os.path.isdir(path))


def _watch_open(real: Method) -> Method:
    def open_file(file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
        injector = _injector_of_job() if set(str(mode)) & set("wax+") else None
        if injector is None or not _may_be_regular(file, options.get("opener") is not None):
            return real(file, mode, *args, **options)
        call = _Open("open", file)

        def proceed() -> Any:
            opened = real(file, mode, *args, **options)
            buffer: Any = getattr(opened, "buffer", opened)
            call.opened = _OpenFile(opened, getattr(buffer, "raw", buffer), injector)
            return opened

        with Setting(_OPENING, injector):
            return intercept(call, proceed)

    return open_file


def _watch_paths(method: str, real: Method) -> Method:
    count = 2 if method == "replace" else 1

    def change(*args: Any, **options: Any) -> Any:
        if _injector_of_job() is None:
            return real(*args, **options)
        paths = [*args, *(options[name] for name in ("src", "dst", "path") if name in options)]
        return intercept(_FileCall(method, *paths[:count]), lambda: real(*args, **options))

    return change


def _note_temporary(real: Method) -> Method:
    def make(*args: Any, **options: Any) -> Any:
        injector = _OPENING.get() or _injector_of_job()
        made = real(*args, **options)
        if injector is not None:
            _temporary.append((injector, made[1] if isinstance(made, tuple) else made))
        return made

    return make


@contextmanager
def _around_runs() -> Iterator[None]:
    tempfile.gettempdir()  # The first call writes a file as a probe, which is not the job's.
    try:
        with ExitStack() as stack:
            for name in set(_FAST_COPIES) & set(vars(shutil)):
                stack.enter_context(replaced(shutil, name, False))
            yield
    finally:
        while _temporary:
            injector, path = _temporary.pop()
            if injector.crash is not None:
                with outside_the_run(), suppress(OSError):
                    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def patches() -> Iterator[Patch]:
    yield _around_runs()
    others = [(sys.modules.get(module), name) for module, name in _OTHER_NAMES.items()]
    targets: list[Any] = [
        *(
            (owner, name, _watch_open)
            for owner, name in [(builtins, "open"), (io, "open"), *others]
        ),
        *((os, name, partial(_watch_paths, "replace")) for name in ("replace", "rename")),
        *((os, name, partial(_watch_paths, "remove")) for name in ("remove", "unlink")),
    ]
    # A function that the test has replaced with a mock is left alone.
    yield from (each for each in targets if inspect.isbuiltin(getattr(each[0], each[1], None)))
    yield tempfile, "_mkstemp_inner", _note_temporary
    yield tempfile, "mkdtemp", _note_temporary
