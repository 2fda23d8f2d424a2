"""Bytes in and out: local paths, fsspec URLs, open files and gzip."""

from __future__ import annotations

import gzip
import io
import os
import secrets
import stat
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, Any, TypeAlias, cast

from npipeline import ConfigurationError
from npipeline.connectors._errors import (
    ConnectorError,
    FileFormatError,
    MissingFileError,
    import_extra,
)

Target: TypeAlias = str | os.PathLike[str] | IO[bytes]

_being_written: set[str] = set()
_claiming = threading.Lock()


class Storage:
    """One file. `name` is safe to show; `identity` is equal for two spellings of one path."""

    def __init__(self, target: Target, options: Mapping[str, Any] | None) -> None:
        self.stream: IO[bytes] | None = None
        self._filesystem: Any = None
        self._path = ""
        if isinstance(target, str | os.PathLike):
            self._locate(os.fspath(target), options or {})
        elif isinstance(target, io.TextIOBase) or not hasattr(target, "readable"):
            raise ConfigurationError(
                "A file connector takes a path, a URL or a binary file, such as sys.stdin.buffer "
                f"or open(path, 'rb'), not a {type(target).__name__}."
            )
        else:
            self.stream = target
            self.name = str(getattr(target, "name", "<stream>"))
            self.identity = f"<stream {id(target)}>"
        self.compressed = self._path.lower().endswith(".gz")

    def _locate(self, path: str, options: Mapping[str, Any]) -> None:
        if not path:
            raise ConfigurationError("A file connector's path is empty. Name a file.")
        self.name = path
        if "://" in path:
            core = import_extra("fsspec.core", "remote", "A URL")
            self.name = _without_secrets(path)
            try:
                filesystem, path = core.url_to_fs(path, **options)
            except (ImportError, ValueError) as error:
                raise ConfigurationError(
                    f"{self.name}: {error}. Check the URL, and install the fsspec package for it."
                ) from error
            if not getattr(filesystem, "local_file", False) or "file" not in filesystem.protocol:
                self._filesystem, self._path = filesystem, path
                self.identity = f"{id(filesystem)}:{path}"
                return
        self._path = os.path.expanduser(path)
        self.identity = os.path.realpath(self._path)

    @contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file = self.stream or stack.enter_context(self._open())
            if self.compressed:
                file = cast(
                    "IO[bytes]", stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb"))
                )
            try:
                yield file
            except (gzip.BadGzipFile, zlib.error, EOFError) as error:
                raise FileFormatError(
                    f"{self.name} is cut short, damaged or not gzip ({error}). Fetch it again or, "
                    "if it is not compressed, take .gz off its name."
                ) from error

    def _open(self) -> IO[bytes]:
        opener = open if self._filesystem is None else self._filesystem.open
        try:
            return cast("IO[bytes]", opener(self._path, "rb"))
        except (FileNotFoundError, IsADirectoryError):
            where = "" if self._filesystem else f" ({self.identity})"
            raise MissingFileError(
                f"There is no file {self.name}{where}. Check the path."
            ) from None

    def holds_data(self) -> bool:
        if self._filesystem is not None:
            return bool(self._filesystem.exists(self._path))
        return os.path.isfile(self.identity) and os.path.getsize(self.identity) > 0

    def spare_name(self) -> str:
        """A new file name with the same ending, for the same folder."""
        path = self.identity if self._filesystem is None else self._path
        stem, dot, ending = os.path.basename(path).partition(".")
        return f"{stem}.partial-{secrets.token_hex(4)}{dot}{ending}"

    @contextmanager
    def writing(self, other_name: Callable[[], str | None]) -> Iterator[IO[bytes]]:
        """A file that is kept if, and only if, the block raises nothing.

        It then takes the place of the old one, unless `other_name` gives it a name of its own.
        """
        if self.stream is not None:
            yield self.stream
            self.stream.flush()
            return
        with ExitStack() as stack:
            file = stack.enter_context(self._draft(stack, other_name))
            if self.compressed:
                # No name or time in the header, so that the same rows give the same bytes.
                packer = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
                file = cast("IO[bytes]", stack.enter_context(packer))
            yield file

    def _draft(
        self, stack: ExitStack, other_name: Callable[[], str | None]
    ) -> AbstractContextManager[IO[bytes]]:
        if self._filesystem is None:
            if os.path.isdir(self._path):
                raise ConnectorError(f"{self.name} is a folder. Give the path of a file in it.")
            if os.path.exists(self._path) and not os.path.isfile(self._path):
                return open(self._path, "wb")  # a device or a pipe must not be replaced
        stack.enter_context(self._claim())
        return (self._local_draft if self._filesystem is None else self._remote_draft)(other_name)

    @contextmanager
    def _claim(self) -> Iterator[None]:
        with _claiming:
            if self.identity in _being_written:
                raise ConnectorError(
                    f"Two sinks are writing {self.name}, and one would replace the other's rows. "
                    "Connect both branches to one sink, or give each its own file."
                )
            _being_written.add(self.identity)
        try:
            yield
        finally:
            _being_written.remove(self.identity)

    @contextmanager
    def _local_draft(self, other_name: Callable[[], str | None]) -> Iterator[IO[bytes]]:
        path, (folder, name) = self.identity, os.path.split(self.identity)
        if not os.path.isdir(folder):
            raise MissingFileError(f"Cannot write {self.name}: create the folder {folder} first.")
        old = os.stat(path) if os.path.exists(path) else None
        if not os.access(folder, os.W_OK) or (old and not os.access(path, os.W_OK)):
            raise ConnectorError(
                f"Cannot write {self.name}: the file or its folder is read-only. Make both "
                "writable, or choose another path."
            )
        draft, mode = os.path.join(folder, _draft_name()), 0o600 if old else 0o666
        try:
            with open(draft, "xb", opener=lambda new, flags: os.open(new, flags, mode)) as file:
                yield file
                file.flush()
                if old:
                    _copy_access(old, draft)
                os.fsync(file.fileno())
            os.replace(draft, os.path.join(folder, other_name() or name))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
        _sync_folder(folder)

    @contextmanager
    def _remote_draft(self, other_name: Callable[[], str | None]) -> Iterator[IO[bytes]]:
        folder, slash, name = self._path.rpartition("/")
        draft = folder + slash + _draft_name()
        try:
            with self._filesystem.open(draft, "wb") as file:
                yield file
            self._filesystem.mv(draft, folder + slash + (other_name() or name))
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                self._filesystem.rm_file(draft)
            raise


def _draft_name() -> str:
    return f".npipeline-{secrets.token_hex(8)}.tmp"


def _copy_access(old: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    os.chmod(path, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _without_secrets(url: str) -> str:
    """Drops the user, password and query, as the name ends up in logs and dead letters."""
    parts = []
    for link in url.split("::"):
        scheme, mark, rest = link.partition("://")
        host, slash, path = rest.partition("?")[0].partition("/")
        parts.append(scheme + mark + host.rpartition("@")[2] + slash + path)
    return "::".join(parts)
