"""Reads and writes the files of one folder, on the local disk or behind an fsspec URL.

A `name` is relative to the folder, and is never expanded as a glob pattern. All calls block.
"""

from __future__ import annotations

import glob
import io
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from npipeline.connectors._errors import ConnectorError, MissingFileError
from npipeline.connectors._files.adapters import RelayReader, UnseekableReader


class LocalFolder:
    """A folder on the local disk. Error messages call the connector's file `shown`."""

    def __init__(self, path: str, shown: str) -> None:
        self._path, self._shown = path, shown

    def path_of(self, name: str) -> str:
        return os.path.join(self._path, name)

    def open(self, name: str) -> IO[bytes]:
        try:
            return open(self.path_of(name), "rb")
        except IsADirectoryError:
            raise _is_a_folder(self._shown) from None
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(
                f"There is no file {self._shown} ({self.path_of(name)}). Check the path."
            ) from None

    def size(self, name: str) -> int | None:
        """Return the size of the file, or None if there is no such file."""
        path = self.path_of(name)
        return os.path.getsize(path) if os.path.isfile(path) else None

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the size of each file whose name starts with `prefix`, by name."""
        names = os.listdir(self._path) if os.path.isdir(self._path) else []
        found = {}
        for name in names:
            if name.startswith(prefix):
                with suppress(FileNotFoundError):  # another program has just removed it
                    found[name] = os.lstat(self.path_of(name)).st_size
        return found

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path_of(name))

    def entries(self, name: str) -> list[tuple[str, bool]]:
        """Return each name in the subfolder `name`, and whether it is a folder.

        Symbolic links are followed. Pipes, sockets and devices are left out.
        """
        path = Path(self.path_of(name))
        if any(map(path.samefile, path.parents)):
            raise ConnectorError(
                f"{self._shown} cannot be read: {path} links to a folder that it is in, so its "
                "files would be read again and again. Remove that link."
            )
        return [
            (entry.name, entry.is_dir())
            for entry in path.iterdir()
            if entry.is_file() or entry.is_dir() or not entry.exists()  # a broken link must fail
        ]

    def subfolder(self, name: str, shown: str) -> LocalFolder:
        return LocalFolder(self.path_of(name), shown)

    def require_writable(self, name: str) -> None:
        path = self.path_of(name)
        if os.path.isdir(path):
            raise _is_a_folder(self._shown)
        if not os.path.isdir(self._path):
            raise MissingFileError(
                f"Cannot write {self._shown}: create the folder {self._path} first."
            )
        if not os.access(self._path, os.W_OK) or (
            os.path.exists(path) and not os.access(path, os.W_OK)
        ):
            raise ConnectorError(
                f"Cannot write {self._shown}: the file or its folder is read-only. Make both "
                "writable, or choose another path."
            )

    def create(self, name: str, like: str) -> IO[bytes]:
        """Create a file, with the owner and permissions of the file `like` if that exists."""
        path, model = self.path_of(name), self.path_of(like)
        old = os.stat(model) if os.path.exists(model) else None
        mode = 0o600 if old else 0o666
        file = open(path, "xb", opener=lambda new, flags: os.open(new, flags, mode))  # noqa: SIM115
        try:
            if old:
                _copy_owner_and_mode(old, path)
        except BaseException:
            file.close()
            raise
        return file

    def sync(self, file: IO[bytes]) -> bool:
        """Make what was written durable, and return whether the file is still open for writing."""
        file.flush()
        os.fsync(file.fileno())
        self._sync_folder()
        return True

    def abandon(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # on a full disk, closing fails as the write did
            file.close()

    def rename(self, old: str, new: str) -> None:
        os.replace(self.path_of(old), self.path_of(new))
        self._sync_folder()

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path_of(name))

    def _sync_folder(self) -> None:
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class RemoteFolder:
    """The methods of `LocalFolder` for fsspec. `prefix` is the path, and ends in a slash."""

    def __init__(self, filesystem: Any, prefix: str, shown: str) -> None:
        self._reader, self._prefix, self._shown = filesystem, prefix, shown
        self._filesystem = without_caches(filesystem)
        self._is_web = "http" in self._filesystem.protocol

    def path_of(self, name: str) -> str:
        return self._prefix + name

    def open(self, name: str) -> IO[bytes]:
        path = self.path_of(name)
        try:
            if self._is_web and self._reader is self._filesystem:
                return self._download(path)
            self._refuse_a_folder(name)
            return cast("IO[bytes]", self._reader.open(path, "rb"))
        except IsADirectoryError:
            raise _is_a_folder(self._shown) from None
        except Exception as error:
            real = self._explain(error)
            raise real from (error.__cause__ if real is error else None)

    def _explain(self, error: Exception) -> Exception:
        """Return the error to raise for a failed read: its real cause, without the URL's secrets."""
        # fsspec reports every failure of an HTTP request as a missing file, caused by the real one.
        if self._is_web and isinstance(error, FileNotFoundError):
            error = error.__cause__ if isinstance(error.__cause__, Exception) else error
        if isinstance(error, ConnectorError):
            return error
        if isinstance(error, FileNotFoundError) or getattr(error, "status", None) in (404, 410):
            return MissingFileError(f"There is no file {self._shown}. Check the path.")
        if self._is_web and hasattr(error, "request_info"):
            _hide_secrets(error)
        return error

    def size(self, name: str) -> int | None:
        info = self._info(name)
        return None if info is None or info["type"] == "directory" else int(info["size"] or 0)

    def sizes(self, prefix: str) -> dict[str, int]:
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in self._list("")}
        return {name: size for name, size in sizes.items() if name.startswith(prefix)}

    def is_folder(self, name: str) -> bool:
        if self._is_web:
            return False
        try:
            return not name or (self._info(name) or {}).get("type") == "directory"
        except PermissionError:  # write-only credentials cannot inspect a path
            return False

    def entries(self, name: str) -> list[tuple[str, bool]]:
        # Some programs store an empty object under a folder's own name, and it is listed too.
        return [
            (path.rpartition("/")[2], entry["type"] == "directory")
            for entry in self._list(name)
            if (path := entry["name"].strip("/")) != self.path_of(name).strip("/")
        ]

    def subfolder(self, name: str, shown: str) -> RemoteFolder:
        return RemoteFolder(self._reader, self.path_of(name), shown)

    def _list(self, name: str) -> list[Any]:
        path = self._filesystem._strip_protocol(self.path_of(name))  # an archive's `ls` omits this
        self._filesystem.invalidate_cache(path)
        try:
            return list(self._filesystem.ls(path, detail=True))
        except FileNotFoundError:  # an object store has no empty folders
            return []

    def require_writable(self, name: str) -> None:
        if self._is_web:
            raise ConnectorError(
                f"Cannot write {self._shown}: an HTTP URL can only be read. Write a local file, "
                "or use the store's own scheme, such as s3://."
            )
        self._refuse_a_folder(name)

    def create(self, name: str, like: str) -> IO[bytes]:
        return cast("IO[bytes]", self._filesystem.open(self.path_of(name), "wb"))

    def sync(self, file: IO[bytes]) -> bool:
        file.close()  # an object exists only once it is whole
        return False

    def abandon(self, file: Any) -> None:
        # The error that led here is the one to report.
        with suppress(Exception):
            file.discard()
        with suppress(Exception):
            file.close()

    def rename(self, old: str, new: str) -> None:
        old, new = self.path_of(old), self.path_of(new)
        if glob.has_magic(old + new):  # `mv` would expand the path as a glob pattern
            self._filesystem.cp_file(old, new)
            self._filesystem.rm_file(old)
        else:
            self._filesystem.mv(old, new)
        if self._reader is not self._filesystem:
            self._reader.pop_from_cache(new)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self.path_of(name))

    def _info(self, name: str) -> Any:
        self._filesystem.invalidate_cache(self.path_of(name))
        try:
            return self._filesystem.info(self.path_of(name))
        except FileNotFoundError:
            return None

    def _refuse_a_folder(self, name: str) -> None:
        """Raise if `name` is a prefix, which an object store would read as an empty file."""
        if self.is_folder(name):
            raise _is_a_folder(self._shown)

    def _download(self, url: str) -> IO[bytes]:
        """Open `url` with range requests if possible, as a server may drop a slow download."""
        from fsspec.implementations.http import HTTPFile  # type: ignore[import-untyped]

        web = self._filesystem
        file = web.open(url, "rb")
        if isinstance(file, HTTPFile):
            if file.size <= file.blocksize or _serves_ranges(web, url, file.size):
                return _ClosingReader(RelayReader(file, self._explain), file)
            file.close()
            file = web.open(url, "rb", block_size=0, size=file.size)
        return _ClosingReader(UnseekableReader(file, self._explain), file)


class _ClosingReader(io.BufferedReader):
    """A buffered reader of `relay` that also closes `file` when it is closed."""

    def __init__(self, relay: RelayReader, file: IO[bytes]) -> None:
        super().__init__(relay)
        self._file = file

    def close(self) -> None:
        self._file.close()
        super().close()


def without_caches(filesystem: Any) -> Any:
    """Return the real file system behind any caching layers, such as `filecache::`."""
    from fsspec.implementations.cached import CachingFileSystem  # type: ignore[import-untyped]

    while isinstance(filesystem, CachingFileSystem):
        filesystem = filesystem.fs
    return filesystem


def _serves_ranges(web: Any, url: str, size: int) -> bool:
    with web.open(url, "rb", size=size, cache_type="none") as probe:
        probe.seek(1)
        try:
            probe.read(1)
        except ValueError:
            return False
    return True


def _hide_secrets(error: Any) -> None:
    """Remove the URL's user and query, and the request's headers, from an aiohttp error."""
    request = error.request_info
    url = request.url.with_user(None).with_query(None)
    error.request_info = type(request)(url, request.method, {}, url)
    error.history = ()
    error.args = (error.request_info, ())


def _is_a_folder(shown: str) -> MissingFileError:
    return MissingFileError(f"{shown} is a folder. Give the path of a file in it.")


def _copy_owner_and_mode(old: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    os.chmod(path, stat.S_IMODE(old.st_mode))
