"""The source that reads a query or a table."""

from __future__ import annotations

import asyncio
import contextvars
import json
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING, Any, TypeVar, get_origin

from npipeline import ConfigurationError, FailedItem, PipelineContext, SourceNode
from npipeline.connectors._errors import Unfit, import_extra, require_positive
from npipeline.connectors._rows import (
    Row,
    alternatives,
    columns_option,
    fields_of,
    is_row_class,
    row_builder,
)
from npipeline.connectors._sql.query_text import for_sqlalchemy
from npipeline.extend import Job, Participant, to_seconds

if TYPE_CHECKING:
    import sqlalchemy as sa

    from npipeline.connectors._sql.cursors import Place
    from npipeline.extend.databases import DatabaseLike

T = TypeVar("T")


class SqlSource(SourceNode[Row], Participant):
    """The rows of a query, or of a whole `table`: dicts, or instances of `row_type`.

    Values are those that the driver gives. A row that does not fit `row_type` goes to the policy as
    a `RowError`. The database's errors end the stream, as SQLAlchemy's, with no values in their
    messages. A restart runs the query again, and drops what was delivered. Fetching happens in a
    thread, unless the `Engine` is tied to its own, and a cancelled run waits for it.

    Args:
        database: The path of a SQLite file, a SQLAlchemy URL or a sync `Engine`.
        query: SQL text with `:name` for each of the `parameters`, or a SQLAlchemy statement.
        batch_size: How many rows are fetched at once.
        cursor: A column that grows when a row is added or changed. Rows come in its order. Under a
            checkpoint, a resume and the next job read only those after the saved cursor and key.
            A row where it is NULL is a `RowError`, in each job.
        key: The columns that tell apart rows with the same cursor. For a table, by default its
            primary key. If they do not, the stream ends with a `ConnectorError`.
        lag: How far behind the saved cursor to read again, for rows that were committed late:
            seconds or a timedelta for a time, a number for a number. It repeats rows.
    """

    on_restart = "replay"

    def __init__(
        self,
        database: DatabaseLike,
        query: str | sa.Executable | None = None,
        row_type: type[Row] | None = None,
        *,
        table: str | sa.Table | None = None,
        schema: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        batch_size: int = 1000,
        cursor: str | None = None,
        key: str | Sequence[str] | None = None,
        lag: float | timedelta | None = None,
    ) -> None:
        import_extra("sqlalchemy", "sql", "A SQL connector")
        from npipeline.connectors._sql.cursors import Place
        from npipeline.connectors._sql.database import ExistingDatabase
        from npipeline.connectors._sql.reader import Reader

        self._database = ExistingDatabase(database)
        if (query is None) == (table is None):
            raise ConfigurationError("SqlSource takes either a query or table=. Pass one of them.")
        parameters = dict(parameters or {})
        statement = _statement(query, parameters, self._database.kind)
        _check_cursor(statement, cursor, key, lag)
        keys = [key] if isinstance(key, str) else key
        self._reader = Reader(
            self._database,
            statement,
            table,
            schema,
            parameters,
            require_positive("batch_size", batch_size),
            cursor,
            None if keys is None else columns_option("key", keys),
            lag,
        )
        self._build = _builder(row_type, self._database.kind)
        self.resumes = cursor is not None
        self.repeats_items = bool(lag)
        self._start = self._place = self._beginning = Place()

    async def open_stream(self, context: PipelineContext) -> AsyncGenerator[Row | FailedItem]:
        name, number = self._database.name, 0
        self._place = self._start
        take = _on_the_loop if self._database.is_tied_to_thread else _in_a_thread
        async with aclosing(take(self._reader.batches(self._start))) as batches:
            async for batch in batches:
                for record, place in batch:
                    number += 1
                    try:
                        if place is not None:
                            self._move_to(place)
                        row = self._build(record)
                    except Unfit as unfit:
                        item = {"database": name, "row": number, "raw": record}
                        row = FailedItem(item, unfit.at(f"{name}, row {number}"))
                    yield row

    def _move_to(self, place: Place) -> None:
        self._place = place
        if place.nulls_after != "all":
            raise Unfit(
                "the cursor is NULL, so no job could tell whether the row is new. Give it a value, "
                "or leave such rows out in the query.",
                self._reader.cursor,
            )

    def checkpoint_target(self) -> str:
        reader = self._reader
        query, parameters = reader.query, dict(reader.parameters)
        if query is not None:
            compiled = query.compile(dialect=self._database.dialect())
            query, parameters = str(compiled), compiled.params | parameters
        values = sorted((name, repr(value)) for name, value in parameters.items())
        what = [query, values, reader.schema, str(reader.table), reader.cursor, reader.key]
        return json.dumps([self._database.address, *what])

    def join_job(self, job: Job | None, state: Any) -> None:
        self._start = self._place = self._beginning._replace(**(state or {}))

    def snapshot(self) -> Any:
        return self._place._asdict() if self.resumes else None

    def carry_over(self, state: Any) -> Any:
        return {"after": state["after"]} if state and state["after"] is not None else None


def _statement(query: Any, parameters: Mapping[str, Any], kind: str) -> Any:
    import sqlalchemy as sa

    if not isinstance(query, str):
        return query
    if query.isidentifier():
        raise ConfigurationError(f"{query!r} is not a query. Pass table={query!r}.")
    text, names = for_sqlalchemy(query, kind)
    if missing := sorted(names - parameters.keys()):
        raise ConfigurationError(
            f"The query has the parameter :{missing[0]}. Give it a value in parameters=, or write "
            f"\\:{missing[0]} if it is none."
        )
    return sa.text(text)


def _check_cursor(statement: Any, cursor: object, key: object, lag: Any) -> None:
    if cursor is None and (key is not None or lag is not None):
        raise ConfigurationError("key= and lag= belong to a cursor. Pass cursor= too.")
    if cursor is not None and not (isinstance(cursor, str) and cursor):
        raise ConfigurationError(f"cursor must be the name of one column, not {cursor!r}.")
    can_be_subquery = hasattr(statement, "subquery") or hasattr(statement, "columns")
    if cursor is not None and statement is not None and not can_be_subquery:
        raise ConfigurationError("cursor= needs a SELECT or a table. Pass one, or leave it out.")
    if lag is not None:
        to_seconds(lag, "lag")


def _builder(row_type: Any, kind: str) -> Callable[[dict[str, Any]], Any]:
    """Builds a `row_type`, also from the text and durations that drivers give for JSON and times."""
    build = row_builder(row_type)
    readers: dict[str, Callable[[Any], Any]] = {}
    for field in fields_of(row_type) if is_row_class(row_type) else ():
        hints = [get_origin(hint) or hint for hint in alternatives(field.hint)[0]]
        names = (field.name, *field.aliases)
        if kind != "postgresql" and hints and all(map(_is_container, hints)):
            readers |= dict.fromkeys(names, _parsed_json)
        elif hints == [time]:
            readers |= dict.fromkeys(names, _time_of_day)
    if not readers:
        return build
    return lambda record: build(
        record | {name: read(record[name]) for name, read in readers.items() if name in record}
    )


def _is_container(hint: Any) -> bool:
    containers = (Mapping, list, tuple, set, frozenset)
    return (
        hint is Sequence
        or is_row_class(hint)
        or (isinstance(hint, type) and issubclass(hint, containers))
    )


def _parsed_json(value: Any) -> Any:
    with suppress(ValueError, RecursionError):  # then the row type refuses the text
        return json.loads(value) if isinstance(value, str) else value
    return value


def _time_of_day(value: Any) -> Any:
    is_within_a_day = isinstance(value, timedelta) and not value.days
    return (datetime.min + value).time() if is_within_a_day else value


async def _on_the_loop(batches: Generator[T]) -> AsyncGenerator[T]:
    with closing(batches):
        for batch in batches:
            yield batch


async def _in_a_thread(batches: Generator[T]) -> AsyncGenerator[T]:
    """Runs `batches` in one thread, which has ended by the time that this has."""
    loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(1, "npipeline sql")

    def call(function: Any, *arguments: Any) -> asyncio.Future[Any]:
        return loop.run_in_executor(pool, contextvars.copy_context().run, function, *arguments)

    try:
        while (batch := await call(next, batches, None)) is not None:
            yield batch
    finally:
        closed = call(batches.close)  # behind a fetch that was cancelled, and still runs
        try:
            await asyncio.shield(closed)
        finally:
            pool.shutdown(wait=closed.done())
