"""Collects rows into typed Arrow tables, and writes those as one Parquet file. It imports pyarrow.

A Parquet file cannot be continued after a crash, and cannot change its types midway. So under a
checkpoint, or when a type must widen, the tables are written to the draft file as segments. A
segment is its length followed by an Arrow stream. At the end, `merge` turns the draft into one
Parquet file.
"""

from __future__ import annotations

import base64
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from operator import itemgetter
from typing import IO, Any, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._files.adapters import chunks, writer_to
from npipeline.connectors._parquet import arrow_types as types
from npipeline.connectors._parquet.arrow_values import CONVERSION_ERRORS, all_storable, to_array
from npipeline.connectors._rows import as_mapping, fields_of, is_row_class, unexpected_column

_SAMPLE_ROWS = 20_000
_SAMPLE_BYTES = 32 * 1024 * 1024
"""We stop sampling rows for their types at the first row group that ends past this size."""

_FIX = "Convert the value in a transform, or give the column's type with row_type or schema=."
_GIVE_COLUMNS = "give all columns with row_type or schema="


class WriterSettings(NamedTuple):
    schema: Any
    columns: list[str] | None
    hints: dict[str, Any]
    compression: str
    group_size: int
    in_segments: bool
    """If true, a checkpoint will save the writer's state, so it writes segments from the start."""
    can_merge: bool
    """This is false for an open file, because we cannot read its bytes back to merge them."""
    sources: Callable[[], list[tuple[Any, int]]]
    """This returns the schema and the row count of each Parquet file that the run reads."""


def hints_of(row_type: Any) -> dict[str, Any]:
    return {field.name: field.hint for field in fields_of(row_type)}


class ParquetRowWriter:
    """Buffers rows, and writes them in row groups. The first rows decide the columns and types."""

    def __init__(self, file: IO[bytes], settings: WriterSettings, state: Any) -> None:
        self._settings = settings
        self._out = TableWriter(
            file, settings.compression, settings.group_size, settings.in_segments
        )
        self._held = _Columns({name: [] for name in settings.columns or ()})
        self._schema = settings.schema
        self._declared = {name: _Declared.of(hint) for name, hint in settings.hints.items()}
        self._borrowed: set[str] = set()
        """These columns took their type from an input file, and may still be widened."""
        self._written = self._late_columns = 0
        self._measured_rows = self._memory_size = 0
        if state is not None:
            self._restore(state)

    def write(self, item: Any) -> None:
        row = as_mapping(item)
        if not self._held.add(row):
            if not row.keys() <= self._held.names.keys():
                self._add_columns(item, row)
            self._held.add_sparse(row)
        if self._held.count % self._settings.group_size == 0 and self._has_seen_enough():
            self._flush()

    def _has_seen_enough(self) -> bool:
        """Return whether the schema is known, or enough rows are buffered to infer it."""
        held = self._held
        if not held.names:
            return False
        if self._schema is not None or self._settings.columns or held.count >= _SAMPLE_ROWS:
            return True
        self._memory_size += sum(
            _memory_size(each[self._measured_rows :]) for each in held.lists().values()
        )
        self._measured_rows = held.count
        return self._memory_size >= _SAMPLE_BYTES

    def _add_columns(self, item: Any, row: Mapping[Any, Any]) -> None:
        new = [name for name in row if name not in self._held.names]
        if self._schema is not None or self._settings.columns:
            raise unexpected_column(row, self._held.names, _GIVE_COLUMNS)
        if odd := [name for name in new if not isinstance(name, str)]:
            raise InvalidValue(f"a column is named by {kind_of(odd[0])}. Use strings as keys.")
        self._late_columns += len(new) if self._held.names else 0
        if self._late_columns > types.MAX_KEYS:
            raise InvalidValue(
                f"the rows have more than {types.MAX_KEYS:,} columns that the first one lacks. Put "
                f"such keys in a dict in one column, or {_GIVE_COLUMNS}."
            )
        hints = hints_of(type(item)) if is_row_class(type(item)) else {}
        self._declared |= {name: _Declared.of(hints[name]) for name in new if name in hints}
        count = self._held.count
        self._held = _Columns(self._held.lists() | {name: [None] * count for name in new}, count)

    def state(self) -> Any:
        if self._schema is not None and self._held.count:
            self._flush()
        declared = pa.schema({name: each.type for name, each in self._declared.items()})
        return {
            "schema": None if self._schema is None else _as_text(self._schema),
            "declared": _as_text(declared),
            "firm": [name for name, each in self._declared.items() if each.is_firm],
            "borrowed": sorted(self._borrowed),
            "columns": {
                name: all_storable(values, keeps_uuids=True)
                for name, values in self._held.lists().items()
            },
            "counts": [self._written, self._held.count, self._late_columns],
        }

    def _restore(self, state: Any) -> None:
        self._written, count, self._late_columns = state["counts"]
        if not (self._written or count):
            return  # No row was written, so a new row_type or schema= applies.
        self._schema = state["schema"] and _from_text(state["schema"])
        self._declared = {
            field.name: _Declared(field.type, field.name in state["firm"])
            for field in _from_text(state["declared"])
        }
        self._borrowed = set(state["borrowed"])
        self._held = _Columns({name: [*values] for name, values in state["columns"].items()}, count)

    def finish(self) -> None:
        if (count := self._held.count) and not self._held.names:
            self._schema = pa.schema([types.PLACEHOLDER])
            self._held = _Columns({types.PLACEHOLDER.name: [None] * count}, count)
        if self._schema is None and not self._held.names:
            empty = [schema for schema, rows in self._settings.sources() if not rows]
            self._schema = pa.schema(map(types.borrowed, empty[0] if len(empty) == 1 else []))
            self._held = _Columns({name: [] for name in self._schema.names})
        if self._held.count or not self._written:
            self._flush()
        self._out.end_parquet()

    @property
    def needs_merging(self) -> bool:
        return self._out.in_segments

    def merge(self, draft: IO[bytes], file: IO[bytes]) -> None:
        """Turn the segments in `draft` into the final Parquet file."""
        self._out.merge(draft, file, self._schema)

    def _flush(self) -> None:
        is_settled = self._schema is not None
        fitted = [
            (self._fit if is_settled else self._choose_field)(name, values)
            for name, values in self._held.lists().items()
        ]
        metadata = self._schema.metadata if is_settled else None
        self._schema = pa.schema([field for field, _ in fitted], metadata)
        self._out.write(pa.Table.from_arrays([array for _, array in fitted], schema=self._schema))
        self._written += self._held.count
        self._held = _Columns({name: [] for name in self._held.names})

    def _choose_field(self, name: str, values: list[Any]) -> tuple[Any, Any]:
        declared = self._declared.get(name)
        if declared is None or not declared.is_firm:
            for schema, _ in self._settings.sources():
                if (index := schema.get_field_index(name)) >= 0:
                    field = types.borrowed(schema.field(index))
                    if (array := to_array(values, field, strict=True)) is not None:
                        self._borrowed.add(name)
                        return field, array
        field = pa.field(name, self._type_of(name, values, declared))
        return field, self._array(values, field)

    def _type_of(self, name: str, values: list[Any], declared: _Declared | None) -> Any:
        first = next((index for index, value in enumerate(values) if value is not None), None)
        if declared is not None and (declared.is_firm or first is None):
            return declared.type
        try:
            return types.inferred_type(all_storable(values))
        except CONVERSION_ERRORS:
            raise self._value_error(name, values, first or 0, "has no Parquet type") from None

    def _fit(self, name: str, values: list[Any]) -> tuple[Any, Any]:
        field = self._schema.field(name)
        if name in self._borrowed:
            if (array := to_array(values, field, strict=True)) is not None:
                return field, array
            # A transform has changed the column, so it gets the wider type that we would have
            # inferred.
            if (wider := types.widened(field)) != field and not self._settings.can_merge:
                self._array(values, field, strict=True)
            field = wider
            self._borrowed.remove(name)
        return field, self._array(values, field)

    def _array(self, values: list[Any], field: Any, strict: bool = False) -> Any:
        array = to_array(values, field, strict=strict)
        if array is not None:
            return array
        misfits = (
            index
            for index, value in enumerate(values)
            if to_array([value], field, strict=strict) is None
        )
        raise self._value_error(
            field.name, values, next(misfits, 0), f"does not fit the type {field.type}"
        )

    def _value_error(self, name: str, values: list[Any], index: int, problem: str) -> InvalidValue:
        invalid = InvalidValue(f"{kind_of(values[index])} {problem}. {_FIX}", name)
        invalid.row = self._written + index + 1
        return invalid


class _Columns:
    """Buffers the values of rows by column. The set of columns never changes."""

    def __init__(self, lists: dict[str, list[Any]], count: int = 0) -> None:
        self.names = self._lists = lists
        self.count = count
        # This holds the values row after row. Slicing it later is much faster than appending to
        # each column now.
        self._recent: list[Any] = []
        self._values_of = itemgetter(*lists) if len(lists) > 1 else None

    def add(self, row: Mapping[Any, Any]) -> bool:
        """Add the row quickly if it has exactly these columns, and return whether it was added."""
        if self._values_of is None or len(row) != len(self._lists):
            return False
        try:
            self._recent += self._values_of(row)
        except KeyError:
            return False
        self.count += 1
        return True

    def add_sparse(self, row: Mapping[Any, Any]) -> None:
        self._recent += map(row.get, self._lists)
        self.count += 1

    def lists(self) -> dict[str, list[Any]]:
        for index, values in enumerate(self._lists.values()):
            values += self._recent[index :: len(self._lists)]
        self._recent = []
        return self._lists


class _Declared(NamedTuple):
    """Holds the type from an annotation. Unless `is_firm`, it is used only if all values are None."""

    type: Any
    is_firm: bool

    @classmethod
    def of(cls, hint: Any) -> _Declared:
        declared = types.declared_type(hint)
        return (
            cls(types.inferred_type([], hint), False) if declared is None else cls(declared, True)
        )


def _memory_size(values: list[Any]) -> int:
    """Estimate the bytes of memory that `values` take, including everything nested in them."""
    total, seen = 0, {}
    pending = [*values]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value  # We keep the value so that its id is not reused.
            total += sys.getsizeof(value)
            if isinstance(value, Mapping) or is_row_class(type(value)):
                pending += as_mapping(value).values()
            elif isinstance(value, list | tuple | set | frozenset):
                pending += value
    return total


def _as_text(schema: Any) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _from_text(text: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


_LENGTH_BYTES = 8


class TableWriter:
    """Writes tables directly as Parquet for as long as that is possible, and then as segments."""

    def __init__(
        self, file: IO[bytes], compression: str, group_size: int, in_segments: bool
    ) -> None:
        self._file, self._compression, self._group_size = file, compression, group_size
        self._parquet: Any = None
        self._parquet_size = 0
        self.in_segments = in_segments

    def write(self, table: Any) -> None:
        if self._parquet is not None and self._parquet.schema != table.schema:
            self.end_parquet()
            self.in_segments = True
        if self.in_segments:
            self._write_segment(table)
            return
        if self._parquet is None:
            self._parquet = self._open(writer_to(self._write_counted), table.schema)
        self._parquet.write_table(table, row_group_size=self._group_size)

    def _write_counted(self, data: bytes) -> None:
        self._parquet_size += self._file.write(data)

    def end_parquet(self) -> None:
        if self._parquet is not None:
            self._parquet.close()
            self._parquet = None

    def _write_segment(self, table: Any) -> None:
        self._open(pa.MockOutputStream(), table.schema).close()  # This checks the types early.
        segment = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(segment, table.schema, options=options) as stream:
            stream.write_table(table)
        data = segment.getvalue()
        self._file.write(data.size.to_bytes(_LENGTH_BYTES))
        self._file.write(data)

    def merge(self, draft: IO[bytes], file: IO[bytes], schema: Any) -> None:
        """Copy `draft` to `file` as Parquet, with the row groups that an unbroken run would write."""
        size, held = self._group_size, schema.empty_table()
        with closing(self._open(file, schema)) as parquet:
            for table in self._read_back(draft):
                held = pa.concat_tables([held, table.cast(schema)])
                while held.num_rows >= size:
                    parquet.write_table(held.slice(0, size), row_group_size=size)
                    held = held.slice(size)
            if held.num_rows:
                parquet.write_table(held, row_group_size=size)

    def _read_back(self, draft: IO[bytes]) -> Iterator[Any]:
        if self._parquet_size:
            with ExitStack() as stack:
                copy = stack.enter_context(tempfile.TemporaryFile())
                copy.writelines(chunks(draft, self._parquet_size))
                first = stack.enter_context(pq.ParquetFile(copy))
                for index in range(first.num_row_groups):
                    yield first.read_row_group(index, use_threads=False)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        while length := draft.read(_LENGTH_BYTES):
            yield pa.ipc.open_stream(draft.read(int.from_bytes(length)), options=options).read_all()

    def _open(self, file: Any, schema: Any) -> Any:
        try:
            return pq.ParquetWriter(
                file, schema, compression=self._compression, write_page_checksum=True
            )
        except NotImplementedError as error:
            problem = str(error).rstrip(".")
            raise InvalidValue(f"{problem}. Give other types with row_type or schema=.") from error
