"""Reads and writes Parquet files."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors._errors import FileFormatError, Unfit, import_extra, require_positive
from npipeline.connectors._files import FileSink, FileSource, Row, WriteRow
from npipeline.connectors._rows import (
    as_mapping,
    column_names,
    columns_of,
    fields_of,
    is_row_class,
    row_builder,
    unexpected_column,
)
from npipeline.connectors._storage import Target


def _parquet() -> Any:
    return import_extra("pyarrow.parquet", "parquet", "Parquet")


class ParquetSource(FileSource[Row]):
    """The rows of a Parquet file: dicts, or instances of `row_type`."""

    def __init__(
        self,
        path: Target,
        row_type: type[Row] | None = None,
        *,
        batch_size: int = 1000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        _parquet()
        super().__init__(path, storage_options)
        self._build = row_builder(row_type)
        self._batch_size = require_positive("batch_size", batch_size)

    def _read(self, file: IO[bytes]) -> Iterator[Row | FailedItem]:
        name = self._storage.name
        with ExitStack() as stack:
            if self._storage.compressed or not file.seekable():
                # Parquet is read from its end, and by jumping about.
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            for number, record in enumerate(self._records(file), 1):
                try:
                    row = self._build(record)
                except Unfit as unfit:
                    item = {"file": name, "row": number, "raw": record}
                    row = FailedItem(item, unfit.at(f"{name}, row {number}"))
                yield row

    def _records(self, file: IO[bytes]) -> Iterator[dict[str, Any]]:
        from npipeline.connectors._arrow import to_python

        try:
            reader = _parquet().ParquetFile(
                file, buffer_size=64 * 1024, pre_buffer=False, page_checksum_verification=True
            )
            names = reader.schema_arrow.names
            if len(set(names)) < len(names):
                raise ValueError(f"it has duplicate columns: {names}")
            for batch in reader.iter_batches(self._batch_size, use_threads=False):
                yield from to_python(batch)
        except (ValueError, KeyError, NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise  # the storage's own, which a policy may name; pyarrow's are bare
            raise FileFormatError(
                f"{self._storage.name} cannot be read as Parquet: {str(error).rstrip('.')}. Check "
                "that it is a Parquet file and was written in full."
            ) from error


class ParquetSink(FileSink):
    """Writes rows, or lists of rows, and replaces the file only when the run succeeds.

    The types are those of `schema` (a `pyarrow.Schema`), of `row_type` or the first row's class,
    or of the values in the first row group.
    """

    def __init__(
        self,
        path: Target,
        row_type: type | None = None,
        *,
        schema: Any = None,
        compression: str = "snappy",
        row_group_size: int = 20_000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        _parquet()
        import pyarrow as pa  # type: ignore[import-untyped]

        super().__init__(path, storage_options)
        if schema is not None and not isinstance(schema, pa.Schema):
            raise ConfigurationError("schema must be a pyarrow.Schema: see pyarrow.schema().")
        codecs = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")
        if compression not in codecs:
            raise ConfigurationError(f"compression must be one of {codecs}, not {compression!r}.")
        self._hints = {} if row_type is None else _hints_of(row_type)
        self._columns = schema.names if schema else row_type and columns_of(row_type)
        self._schema, self._compression = schema, compression
        self._group_size = require_positive("row_group_size", row_group_size)

    @contextmanager
    def _writer(self, file: IO[bytes]) -> Iterator[WriteRow]:
        columns: dict[str, list[Any]] = {name: [] for name in self._columns or ()}
        hints, writer, written, held = self._hints, None, 0, 0

        def flush() -> None:
            nonlocal writer, written, held
            if writer is not None and not held:
                return
            schema = self._schema if writer is None else writer.schema
            table = self._table(columns, hints, schema, written)
            if writer is None:
                writer = stack.enter_context(closing(self._open(file, table.schema)))
            writer.write_table(table)
            written, held = written + held, 0
            for values in columns.values():
                values.clear()

        def write(item: Any) -> None:
            nonlocal hints, held
            row = as_mapping(item)
            if not columns:
                columns.update({name: [] for name in column_names(row)})
                hints = _hints_of(type(item)) if is_row_class(type(item)) else {}
            if not row.keys() <= columns.keys():
                raise unexpected_column(row, columns, "give all columns with row_type or schema=")
            for name, values in columns.items():
                values.append(row.get(name))
            held += 1
            if held >= self._group_size:
                flush()

        with ExitStack() as stack:
            self._flush = flush
            yield write
            flush()

    def _write_held_rows(self) -> None:
        self._flush()

    def _open(self, file: IO[bytes], schema: Any) -> Any:
        try:
            return _parquet().ParquetWriter(
                file, schema, compression=self._compression, write_page_checksum=True
            )
        except NotImplementedError as error:
            unfit = Unfit(f"{str(error).rstrip('.')}. Give the types with row_type or schema=.")
            raise unfit.at(self._storage.name) from error

    def _table(
        self, columns: dict[str, list[Any]], hints: dict[str, Any], schema: Any, written: int
    ) -> Any:
        import pyarrow as pa

        from npipeline.connectors._arrow import UnfitValue, column_type, to_array

        fields, arrays = [], []
        for name, values in columns.items():
            try:
                if schema is None:
                    fields.append(pa.field(name, column_type(values, hints.get(name, Any))))
                else:
                    fields.append(schema.field(name))
                arrays.append(to_array(values, fields[-1]))
            except UnfitValue as unfit:
                unfit.column = name
                raise unfit.at(f"{self._storage.name}, row {written + unfit.index + 1}") from None
        return pa.Table.from_arrays(arrays, schema=schema or pa.schema(fields))


def _hints_of(row_type: type) -> dict[str, Any]:
    return {field.name: field.hint for field in fields_of(row_type)}
