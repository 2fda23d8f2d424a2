"""The Parquet source and sink import pyarrow only when one of them is created."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors._errors import InvalidValue, import_extra
from npipeline.connectors._files.adapters import random_access
from npipeline.connectors._files.drafts import Conversion
from npipeline.connectors._files.listing import with_partition
from npipeline.connectors._files.outputs import RowWriter
from npipeline.connectors._files.positions import FilePosition, ReadTracker, SavedFilePosition
from npipeline.connectors._files.sink import FileSink
from npipeline.connectors._files.source import MAX_RECORD_SIZE, FileSource, sources_opened_in
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._rows import Row, columns_of, fields_of, is_row_class, row_builder
from npipeline.extend import require_count

if TYPE_CHECKING:
    from npipeline.connectors._parquet.reader import ParquetReader

_CODECS = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")


class ParquetSource(FileSource[Row]):
    """Reads the rows of a Parquet file in order, as dicts or as instances of `row_type`.

    Only the columns that `row_type` can use are read. A row with a value that Python cannot hold,
    such as the year 10000, is a `RowError` for the source's policy. A damaged file is a
    `FileFormatError`, and a row of more than `max_record_size` bytes a `RecordTooLargeError`; both
    end the stream. `batch_size` rows are decoded at once, or fewer if they are large.

    `path` may be a folder, whose files are read in order of path. `pattern` chooses them by name.
    """

    _verifies_state = True

    def __init__(
        self,
        path: PathOrFile,
        row_type: type[Row] | None = None,
        *,
        pattern: str | None = None,
        batch_size: int = 1000,
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        import_extra("pyarrow.parquet", "parquet", "Parquet")
        super().__init__(path, row_type, pattern, storage_options)
        self._build = row_builder(row_type)
        self._wanted = needed_columns(row_type)
        require_count("batch_size", batch_size)
        require_count("max_record_size", max_record_size)
        self._batch_size, self._limit = batch_size, max_record_size
        self._schema_and_rows: tuple[Any, int] | None = None

    # A position's offset counts rows, and its state is the columns and a checksum of their values.
    # A byte offset would not work, because correcting one row rewrites the whole file.

    def _read_rows(
        self, file: IO[bytes], position: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        name, skip = self._storage.name, position.offset if position else 0
        checksum = position.state[1] if position and skip else 0
        partition = self._partition
        with self._reader(file, self._wanted) as reader:
            self._schema_and_rows = reader.schema, reader.rows
            for number, (record, invalid) in enumerate(reader.records(skip), skip + 1):
                if position is not None:
                    checksum = _add_to_checksum(checksum, record)
                try:
                    if invalid is not None:
                        raise invalid
                    row = self._build(with_partition(record, partition) if partition else record)
                except InvalidValue as problem:
                    item = {"file": name, "row": number, "raw": record}
                    row = FailedItem(item, problem.at(f"{name}, row {number}"))
                if position is not None:
                    position.offset, position.state = number, [reader.columns, checksum]
                yield row

    @contextmanager
    def _reader(self, file: IO[bytes], wanted: Collection[str] | None) -> Iterator[ParquetReader]:
        from npipeline.connectors._parquet.reader import ParquetReader

        # Parquet needs random access, because its metadata is at the end.
        with random_access(file, copy=self._storage.compression is not None) as whole:
            yield ParquetReader(whole, self._storage.name, wanted, self._batch_size, self._limit)

    def _follow(self, file: IO[bytes], tracker: ReadTracker) -> IO[bytes]:
        return file

    def _verify(self, place: SavedFilePosition) -> SavedFilePosition | None:
        def state_of(wanted: Collection[str] | None) -> list[Any] | None:
            count = checksum = 0
            with self._storage.reading() as file, self._reader(file, wanted) as reader:
                for record, _ in islice(reader.records(), place.offset):
                    count, checksum = count + 1, _add_to_checksum(checksum, record)
            return [reader.columns, checksum] if count == place.offset else None

        state = state_of(self._wanted)
        if state is None or state[0] == place.state[0]:
            return place if state == place.state else None
        # The row type has other fields by now, or the file other columns.
        return place._replace(state=state) if state_of(place.state[0]) == place.state else None

    def _describe(self, place: SavedFilePosition) -> str:
        return f"up to row {place.offset:,}"


def _add_to_checksum(checksum: int, record: dict[str, Any]) -> int:
    return zlib.crc32(repr([*record.values()]).encode(), checksum)


class ParquetSink(FileSink):
    """Writes rows, or lists of rows, and replaces the file only when the run succeeds.

    A column's type comes from the first of these that has one: `schema` (a `pyarrow.Schema`);
    `row_type` or the rows' class; the column of that name in a Parquet file that the run reads, if
    the values still fit it; the values in the first 20,000 rows. A value that its column
    would change is a `RowError`, which fails the run.
    """

    def __init__(
        self,
        path: PathOrFile,
        row_type: type | None = None,
        *,
        schema: Any = None,
        compression: str = "snappy",
        row_group_size: int = 20_000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        import_extra("pyarrow.parquet", "parquet", "Parquet")
        import pyarrow as pa  # type: ignore[import-untyped]

        from npipeline.connectors._parquet.writer import hints_of

        super().__init__(path, storage_options)
        if schema is not None and not isinstance(schema, pa.Schema):
            raise ConfigurationError("schema must be a pyarrow.Schema: see pyarrow.schema().")
        if compression not in _CODECS:
            raise ConfigurationError(f"compression must be one of {_CODECS}, not {compression!r}.")
        self._hints = {} if row_type is None else hints_of(row_type)
        declared = None if row_type is None else columns_of(row_type)
        self._columns: list[str] | None = declared if schema is None else schema.names
        self._schema, self._compression = schema, compression
        require_count("row_group_size", row_group_size)
        self._group_size = row_group_size

    def checkpoint_obstacle(self) -> str | None:
        if self._is_stream:
            return (
                f"{self._storage.name} is a pipe or an open file, in which Parquet cannot be "
                "continued after a crash. Pass a path."
            )
        return super().checkpoint_obstacle()

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        from npipeline.connectors._parquet.writer import ParquetRowWriter, WriterSettings

        settings = WriterSettings(
            self._schema,
            self._columns,
            self._hints,
            self._compression,
            self._group_size,
            in_segments=self._job is not None and not self._has_parts,
            can_merge=not self._is_stream,
            sources=self._parquet_inputs,
        )
        return ParquetRowWriter(file, settings, state)

    def _conversion(self, writer: Any) -> Conversion | None:
        return writer.merge if writer.needs_merging else None

    def _parquet_inputs(self) -> list[tuple[Any, int]]:
        sources = sources_opened_in(self._context) if self._context else []
        return [
            source._schema_and_rows
            for source in sorted(sources, key=lambda source: source._storage.name)
            if isinstance(source, ParquetSource) and source._schema_and_rows
        ]


_WRAPPERS = {"model", "dataclass", "function-after"}
"""These kinds of pydantic schema pass the record to an inner schema without reading it."""


def needed_columns(row_type: Any) -> set[str] | None:
    """Return the columns that `row_type` uses, or None if a validator or `extra=` may read any."""
    if not is_row_class(row_type):
        return None
    if hasattr(row_type, "__attrs_attrs__"):
        return {field.name for field in fields_of(row_type)}
    from pydantic import PydanticUserError, TypeAdapter

    try:
        schema: Any = TypeAdapter(row_type).core_schema
    except PydanticUserError:  # it has a field of an attrs class
        return {*getattr(row_type, "__dataclass_fields__", ())} or None
    if schema["type"] == "definitions":
        definitions = {each["ref"]: each for each in schema["definitions"]}
        schema = definitions.get(schema["schema"].get("schema_ref"), schema["schema"])
    while schema["type"] in _WRAPPERS:
        extra = schema.get("config", {}).get("extra_fields_behavior")
        if extra in ("allow", "forbid") or schema.get("custom_init"):
            return None
        schema = schema["schema"]
    if schema["type"] == "dataclass-args":
        fields = {field["name"]: field for field in schema["fields"]}
    elif schema["type"] == "model-fields":
        fields = schema["fields"]
    else:
        return None
    return {*fields}.union(*(_names_in(field.get("validation_alias")) for field in fields.values()))


def _names_in(alias: Any) -> set[str]:
    """Return the names in a pydantic alias, which is a name, a path, or a list of paths."""
    if isinstance(alias, list):
        return set().union(*map(_names_in, alias))
    return {alias} if isinstance(alias, str) else set()
