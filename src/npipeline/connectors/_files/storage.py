"""Works out what a connector's `path` points to: a local file, a URL or an open file."""

from __future__ import annotations

import copy
import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any, TypeAlias

from npipeline import ConfigurationError
from npipeline.connectors._errors import import_extra
from npipeline.connectors._files.adapters import (
    RelayReader,
    buffered,
    compression_of,
    uncompressing,
)
from npipeline.connectors._files.folders import LocalFolder, RemoteFolder, without_caches
from npipeline.connectors._files.pipes import is_pipe, open_for_reading, pipe_reader

PathOrFile: TypeAlias = str | os.PathLike[str] | IO[bytes]

_WEB = ("http://", "https://")


class Storage:
    """The location of a connector's file: either an open `stream`, or `file_name` in `folder`."""

    name: str
    """The path or URL without its secrets, for messages and dead letters."""
    identity: str
    """Within one process, this is the same for every spelling of the same path."""
    folder: LocalFolder | RemoteFolder

    def __init__(self, target: PathOrFile, options: Mapping[str, Any] | None) -> None:
        self.stream: IO[bytes] | None = None
        self.compression: str | None = None
        self.local_path: str | None = None
        self.file_name = ""
        if isinstance(target, str | os.PathLike):
            self._locate(os.fspath(target), options or {})
        elif isinstance(target, io.TextIOBase) or not hasattr(target, "readable"):
            raise ConfigurationError(
                "A file connector takes a path, a URL or a binary file, such as sys.stdin.buffer "
                f"or open(path, 'rb'), not a {type(target).__name__}."
            )
        else:
            self.stream = target
            self.name = _public_name(str(getattr(target, "name", "<stream>")))
            self.identity = f"<stream {id(target)}>"

    def _locate(self, path: str, options: Mapping[str, Any]) -> None:
        if not path:
            raise ConfigurationError("A file connector's path is empty. Name a file.")
        self.name = _public_name(path)
        if "://" in path:
            ends_in_slash = path.partition("::")[0].endswith("/")
            locate = _resolve_http if path.startswith(_WEB) else self._resolve
            filesystem, path = locate(path, options)
            if not _is_local(filesystem):
                path = path.rstrip("/") + "/" * ends_in_slash
                self.file_name = path.rpartition("/")[2]
                self.folder = RemoteFolder(filesystem, path.removesuffix(self.file_name), self.name)
                self.identity = f"{id(without_caches(filesystem))}:{path}"
                self.compression = compression_of(path.partition("?")[0]) or compression_of(path)
                return
        self.local_path = os.path.abspath(os.path.expanduser(path))
        self.identity = os.path.realpath(os.path.expanduser(path))
        folder, self.file_name = os.path.split(self.identity)
        self.folder = LocalFolder(folder, self.name)
        self.compression = compression_of(path)

    def _resolve(self, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        try:
            return url_to_fs(url, **options)  # type: ignore[no-any-return]
        except (ImportError, ValueError) as error:
            raise ConfigurationError(
                f"{self.name}: {error}. Check the URL, and install the fsspec package for it."
            ) from error

    def child(self, path: str) -> Storage:
        """Return the file at the relative `path`, in the folder that this object points to."""
        child = copy.copy(self)
        # In a chain such as zip://rows::s3://bucket/all.zip, the first URL holds the path.
        before, scheme, rest = self.name.partition("://")
        own, chain, after = rest.partition("::") if scheme else (before, "", "")
        own = f"{own.rstrip('/')}/{path}"
        child.name = before + scheme + own + chain + after if scheme else own
        child.file_name = path.rpartition("/")[2]
        subfolder = f"{self.file_name}/{path}".lstrip("/").removesuffix(child.file_name)
        child.folder = self.folder.subfolder(subfolder, child.name)
        child.compression = compression_of(path)
        child.identity = f"{self.identity.rstrip('/')}/{path}"
        if self.local_path is not None:
            child.local_path = os.path.join(self.local_path, path)
            child.identity = os.path.realpath(child.local_path)
        return child

    @property
    def full_path(self) -> str:
        """The absolute path, with forward slashes and no query. It is empty for an open file."""
        if self.local_path is not None:
            return self.local_path.replace(os.sep, "/")
        return "" if self.stream else self.folder.path_of(self.file_name).partition("?")[0]

    @property
    def is_folder(self) -> bool:
        return self.stream is None and self.folder.is_folder(self.file_name)

    @property
    def address(self) -> str:
        """The location as a checkpoint identifies it. It leaves out a URL's credentials and query."""
        return self.name if self.local_path is None else self.identity

    @property
    def is_special(self) -> bool:
        """Whether the path is a pipe or a device, which can be neither replaced nor read again."""
        path = self.local_path or ""
        return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))

    @property
    def is_stream(self) -> bool:
        return self.stream is not None or self.is_special

    @property
    def may_wait(self) -> bool:
        """Whether a read or a write can take long enough to hold up the event loop."""
        if self.stream is None:
            return self.local_path is None or self.is_special
        raw = getattr(self.stream, "raw", self.stream)
        return not (isinstance(raw, io.BytesIO | io.FileIO) and raw.seekable())

    @contextmanager
    def reading(self, interruption: threading.Event | None = None) -> Iterator[IO[bytes]]:
        """Open the file, and yield it uncompressed. Setting `interruption` ends a wait for a pipe."""
        with ExitStack() as stack:
            if self.stream is not None:
                file = self.stream
            elif self.is_special:
                file = stack.enter_context(open_for_reading(self.local_path or ""))
            else:
                file = stack.enter_context(self.folder.open(self.file_name))
            if interruption is not None and is_pipe(file):
                file = pipe_reader(file, interruption)
            elif file is self.stream or not isinstance(file, io.BufferedReader):
                file = buffered(RelayReader(file))
            yield stack.enter_context(uncompressing(file, self.compression, self.name))


def _resolve_http(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return an HTTP file system and the URL. `url_to_fs` would misread a `::` in the URL."""
    import fsspec  # type: ignore[import-untyped]

    aiohttp = import_extra("aiohttp", "remote", "An HTTP URL")
    url = url.partition("#")[0]
    # aiohttp would allow five minutes for a whole reply, however slowly the pipeline reads it.
    client = {"timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=300)}
    if compression_of(url.partition("?")[0]):
        # Stores often label a .gz file with Content-Encoding: gzip. It must be unpacked only once.
        client |= {"auto_decompress": False, "skip_auto_headers": ["Accept-Encoding"]}
    client |= options.get("client_kwargs", {})
    return fsspec.filesystem("http", **{**options, "client_kwargs": client}), url


def _is_local(filesystem: Any) -> bool:
    from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

    return isinstance(without_caches(filesystem), LocalFileSystem)


def _public_name(url: str) -> str:
    """Return `url` without its user, password and query. Checkpoints store a digest of this."""
    if "://" not in url:
        return url
    parts = []
    for link in [url] if url.startswith(_WEB) else url.split("::"):
        scheme, mark, rest = link.partition("://")
        host, slash, path = rest.partition("?")[0].partition("/")
        parts.append(scheme + mark + host.rpartition("@")[2] + slash + path)
    return "::".join(parts)
