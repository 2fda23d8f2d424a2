"""Defines the options of a run that keeps checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_count
from npipeline._storage.stores import Store

if TYPE_CHECKING:
    from npipeline._storage.database import DatabaseLike

    StoreLike: TypeAlias = DatabaseLike | Store


class Checkpoint:
    """Where and how often a run saves its progress, so that another run can resume it.

    A checkpoint is taken after `every` or `every_items`, whichever comes first, and at a stop and
    at the end. Nothing is opened until a run starts. Raises `ConfigurationError` for a bad option.

    Args:
        store: The path of a SQLite file, which is created if need be; a SQLAlchemy URL or `Engine`
            for PostgreSQL; or a `Store`.
        name: Tells apart the pipelines that share a store. By default the pipeline's name. Only
            one run at a time can use a name.
        every: Seconds, or a `timedelta`.
        every_items: A number of source items.
        job: Names the job, such as "2026-03-14". A finished job of that name is not run again.
        ignore: The parameters that may differ when a job is resumed, such as a token.

    Attributes:
        may_drop_job: Whether a pipeline whose sinks all have `replace=True` drops an unfinished job
            of another `job`, instead of being refused. It is false unless you set it, as the
            command does.
    """

    may_drop_job = False

    def __init__(
        self,
        store: StoreLike,
        name: str | None = None,
        every: Duration = 5,
        every_items: int | None = None,
        job: str | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        if every_items is not None:
            require_count("every_items", every_items)
        for option, text in (("name", name), ("job", job)):
            if text is not None and not (isinstance(text, str) and text and text.isprintable()):
                raise ConfigurationError(f"{option}= takes one line of text, not {text!r}.")
        self.store = store_of(store)
        self.name = name
        self.every = to_seconds(every, "every", positive=True)
        self.every_items = every_items
        self.job = job
        is_one = isinstance(ignore, str) or not isinstance(ignore, Iterable)
        self.ignore: tuple[str, ...] = (ignore,) if is_one else tuple(ignore)  # type: ignore[assignment]
        if not all(isinstance(parameter, str) for parameter in self.ignore):
            raise ConfigurationError("ignore= takes the names of parameters, such as ['token'].")

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.store)!r}, name={self.name!r}, job={self.job!r})"


def store_of(store: StoreLike) -> Store:
    """Return the store that a path, URL or engine names, without opening it.

    Each kind of store is imported on first use, which keeps `import npipeline` quick.
    """
    if isinstance(store, Store):
        return store
    from npipeline._storage.sqlite_store import SqliteStore

    if isinstance(store, str | os.PathLike) and "://" not in os.fspath(store):
        return SqliteStore(os.fspath(store))
    if not isinstance(store, str) and not type(store).__module__.startswith("sqlalchemy."):
        raise ConfigurationError(
            "A checkpoint's store is a path, such as 'nightly.db', or a SQLAlchemy URL or Engine "
            f"for PostgreSQL, not a {type(store).__name__}."
        )
    from npipeline._storage.database import Database
    from npipeline._storage.postgres_store import PostgresStore

    database = Database(store)
    if database.kind == "sqlite":
        return SqliteStore(database.file or "")
    if database.kind != "postgresql":
        raise ConfigurationError(
            f"Checkpoints cannot be kept in {database.kind}. Use PostgreSQL, or a local path."
        )
    return PostgresStore(database)
