"""Defines the source that reads a query or a table, and parses a query's `:name` parameters."""

from __future__ import annotations

import asyncio
import contextvars
import json
import re
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_origin
from weakref import WeakKeyDictionary

from npipeline import ConfigurationError, FailedItem, PipelineContext, SourceNode
from npipeline.connectors._errors import InvalidValue, import_extra
from npipeline.connectors._rows import (
    Row,
    alternatives,
    columns_option,
    fields_of,
    is_row_class,
    row_builder,
)
from npipeline.connectors._sql.literals import JSON_NULL, json_with_digits
from npipeline.extend import Job, NodeSpec, Participant, require_count, to_seconds

if TYPE_CHECKING:
    import sqlalchemy as sa

    from npipeline.connectors._sql.cursors import CursorTracker
    from npipeline.extend.databases import DatabaseLike

T = TypeVar("T")

_CURSOR_IS_NULL = (
    "the cursor is NULL, so no job could tell whether the row is new. Give it a value, or leave "
    "such rows out in the query."
)


class SqlSource(SourceNode[Row], Participant):
    """Reads the rows of a query, or of a whole `table`, as dicts or as instances of `row_type`.

    Values are those that the driver gives. A row that does not fit `row_type` goes to the policy as
    a `RowError`. The database's errors end the stream, as SQLAlchemy's, with no values in their
    messages. A restart goes on from the `cursor`. Without one, it runs the query again and drops
    what was delivered. Fetching happens in a thread, unless the `Engine` is tied to its own, and a
    cancelled run waits for it.

    Args:
        database: The path of a SQLite file, a SQLAlchemy URL, or a sync `Engine` or `Connection`.
        query: SQL text with `:name` for each of the `parameters`, or a SQLAlchemy statement.
        batch_size: How many rows are fetched at once.
        cursor: A column that grows when a row is added or changed. Rows come in its order. Under a
            checkpoint, a resume and the next job read the rows with a higher cursor, and those with
            the saved one that were not delivered. A row where it is NULL is a `RowError`, in each
            job.
        key: The columns that tell apart rows with the same cursor. For a table, by default its
            primary key. If they do not, the stream ends with a `ConnectorError`.
        lag: How far behind the saved cursor to read again, for rows that were committed late:
            seconds or a timedelta for a time, a number for a number. It repeats rows.
    """

    on_restart: Literal["replay", "resume"] | None = "replay"

    def __init__(
        self,
        database: DatabaseLike | sa.Connection,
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
        from npipeline.connectors._sql.cursors import CursorPosition
        from npipeline.connectors._sql.database import database_for
        from npipeline.connectors._sql.reader import QueryReader

        self._database = database_for(database)
        if (query is None) == (table is None):
            raise ConfigurationError("SqlSource takes either a query or table=. Pass one of them.")
        parameters = dict(parameters or {})
        statement = _statement(query, parameters, self._database.kind)
        require_count("batch_size", batch_size)
        _check_cursor(statement, cursor, key, lag)
        keys = [key] if isinstance(key, str) else key
        self._reader = QueryReader(
            self._database,
            statement,
            table,
            schema,
            parameters,
            batch_size,
            cursor,
            None if keys is None else columns_option("key", keys),
            lag,
        )
        self._build = _builder(row_type, self._database.kind)
        self.resumes = self.carries_over = cursor is not None
        self.repeats_items = bool(lag)
        if self.resumes:
            self.on_restart = "resume"
        self._start = CursorPosition()
        self._has_checkpoint = self._restarts_from_cursor = False
        self._latest: CursorTracker | None = None
        # This holds each reading's tracker, so that a restart can go on from it. A restart has the
        # same context and task as before. Another node, run or child of a composite has not.
        self._readings: WeakKeyDictionary[PipelineContext, WeakKeyDictionary[Any, CursorTracker]]
        self._readings = WeakKeyDictionary()

    async def open_stream(self, context: PipelineContext) -> AsyncGenerator[Row | FailedItem]:
        from npipeline.connectors._sql.cursors import MOST_KEYS, NO_CURSOR, CursorTracker

        name, cursor, task = self._database.name, self._reader.cursor, asyncio.current_task()
        readings: MutableMapping[Any, CursorTracker] = {}
        if self._restarts_from_cursor:
            readings = self._readings.setdefault(context, WeakKeyDictionary())
        earlier = readings.get(task)
        # Without a checkpoint no later job could miss a row, so a restart need not repeat any.
        lag = self._reader.lag if self._has_checkpoint else None
        tracker = CursorTracker(earlier.position() if earlier else self._start, lag)
        tracker.rows = earlier.rows if earlier else 0
        self._latest = readings[task] = tracker
        take = _on_the_loop if self._database.is_tied_to_thread else _in_a_thread
        async with aclosing(take(self._reader.batches(tracker))) as batches:
            async for batch in batches:
                for record, where, sort_key in batch:
                    if sort_key and not tracker.take(where, sort_key):
                        continue
                    tracker.rows += 1
                    try:
                        if where == NO_CURSOR:
                            raise InvalidValue(_CURSOR_IS_NULL, cursor)
                        row = self._build(record)
                    except InvalidValue as invalid:
                        item = {"database": name, "row": tracker.rows, "raw": record}
                        row = FailedItem(item, invalid.at(f"{name}, row {tracker.rows}"))
                    yield row
        tracker.finish()
        if tracker.too_many_keys and self._has_checkpoint:
            context.observability.logger.warning(
                "%s: more than %s rows have the last value of the cursor %r, so the next job would "
                "miss a new row with that value and a lower key. Use a finer cursor, or lag=.",
                *(name, f"{MOST_KEYS:,}", cursor),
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

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        self._restarts_from_cursor = self.resumes and node.on_restart == "resume"

    def join_job(self, job: Job | None, state: Any) -> None:
        self._start = type(self._start)(**(state or {}))
        self._has_checkpoint, self._latest = job is not None, None

    def snapshot(self) -> Any:
        position = self._latest.position() if self._latest else self._start
        return position._asdict() if self.resumes else None

    def carry_over(self, state: Any) -> Any:
        if not state or state["after"] is None:
            return None
        return {name: value for name, value in state.items() if name != "nulls_after"}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the readings in progress out of a copy, such as one for a worker process."""
        return vars(self) | {"_readings": None, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _readings=WeakKeyDictionary())


def _statement(query: Any, parameters: Mapping[str, Any], kind: str) -> Any:
    import sqlalchemy as sa

    if not isinstance(query, str):
        return query
    if query.isidentifier():
        raise ConfigurationError(f"{query!r} is not a query. Pass table={query!r}.")
    text, names = _escaped_query(query, kind)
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
    """Return a function that builds a `row_type`. It first converts JSON text and times of day."""
    build = row_builder(row_type)
    readers: dict[str, Callable[[Any], Any]] = {}
    for field in fields_of(row_type) if is_row_class(row_type) else ():
        hints = [get_origin(hint) or hint for hint in alternatives(field.hint)[0]]
        names = (field.name, *field.aliases)
        if kind != "postgresql" and hints and all(map(_is_container, hints)):
            readers |= dict.fromkeys(names, _parsed_json)
        elif hints == [time]:
            readers |= dict.fromkeys(names, _time_of_day)
        elif kind == "postgresql" and field.hint not in (Any, object):
            readers |= dict.fromkeys(names, _null_as_none)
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
    with suppress(ValueError, RecursionError):  # The row type will refuse text that is not JSON.
        return json_with_digits(value) if isinstance(value, str) else value
    return value


def _null_as_none(value: Any) -> Any:
    return None if value is JSON_NULL else value


def _time_of_day(value: Any) -> Any:
    is_within_a_day = isinstance(value, timedelta) and not value.days
    return (datetime.min + value).time() if is_within_a_day else value


async def _on_the_loop(batches: Generator[T]) -> AsyncGenerator[T]:
    with closing(batches):
        for batch in batches:
            yield batch


async def _in_a_thread(batches: Generator[T]) -> AsyncGenerator[T]:
    """Run the generator in one thread, and wait for that thread to end when this is closed."""
    loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(1, "npipeline sql")

    def call(function: Any, *arguments: Any) -> asyncio.Future[Any]:
        return loop.run_in_executor(pool, contextvars.copy_context().run, function, *arguments)

    try:
        while (batch := await call(next, batches, None)) is not None:
            yield batch
    finally:
        # This waits its turn behind a cancelled fetch that is still running.
        closed = call(batches.close)
        try:
            await asyncio.shield(closed)
        finally:
            pool.shutdown(wait=closed.done())


# These match literals, quoted names and comments, where a colon does not start a parameter.
_STRING, _NAME = r"'[^']*'", r'"[^"]*"'
_COMMENTS = [r"--[^\n]*", r"/\*.*?\*/"]
_ESCAPING_STRING = r"'(?:[^'\\]|\\.|'')*+'"
_NOT_CODE = {
    "postgresql": [
        rf"(?<!\w)[eE]{_ESCAPING_STRING}",
        r"(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
        *(_STRING, _NAME, *_COMMENTS),
    ],
    "mysql": [
        _ESCAPING_STRING,
        r'"(?:[^"\\]|\\.)*+"',
        "`[^`]*`",
        r"(?:#|--\s)[^\n]*",
        _COMMENTS[1],
    ],
    "sqlite": [_STRING, _NAME, "`[^`]*`", r"\[[^\]]*\]", *_COMMENTS],
}
_PARAMETER = r"(?<![:\w\\]):(?P<parameter>[^\W\d]\w*)"


def _escaped_query(query: str, kind: str) -> tuple[str, set[str]]:
    """Return `query` as `sqlalchemy.text` needs it, and the names of its parameters.

    SQLAlchemy would find parameters inside literals too, so we escape the colons there. We also
    drop a last semicolon, so that the query can be a subquery.
    """
    not_code = _NOT_CODE.get(kind, [_STRING, _NAME, *_COMMENTS])
    last_semicolon = r"(?P<end>;(?=(?:[\s;]|--[^\n]*+)*+\Z))"
    names = set()

    def rewrite(found: re.Match[str]) -> str:
        if found["parameter"]:
            names.add(found["parameter"])
            return f"{found[0]} "  # Without the space, SQLAlchemy would misread :id::int.
        # A colon with a backslash before it is escaped already, in SQLAlchemy's way.
        return "" if found["end"] else re.sub(r"(?<!\\):", r"\\:", found[0])

    pattern = "|".join([*not_code, _PARAMETER, last_semicolon, r"(?<![:\w\\]):\d"])
    # The line break ends a last comment, which would swallow a closing bracket.
    return re.sub(pattern, rewrite, query, flags=re.DOTALL) + "\n", names
