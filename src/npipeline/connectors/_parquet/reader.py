"""Reads the records of a Parquet file in small batches. It imports pyarrow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from npipeline._text import brief
from npipeline.connectors._errors import FileFormatError, InvalidValue, RecordTooLargeError
from npipeline.connectors._parquet.arrow_types import PLACEHOLDER
from npipeline.connectors._parquet.arrow_values import Unreadable, to_python

_BATCH_BYTES = 16 * 1024 * 1024


class ParquetReader:
    """Reads those columns of a file that are in `wanted`, or all of them if it is None."""

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        wanted: Collection[str] | None,
        batch_size: int,
        limit: int,
    ) -> None:
        self._name, self._batch_size, self._limit = name, batch_size, limit
        self._bytes = file
        self._dictionary_file: Any = None
        """This is the same file, opened on demand so that text stays dictionary-encoded."""
        with self._damage_explained():
            self._file = _open(file, "us")
            self._in_nanoseconds = _open(file, "ns", self._file.metadata)
            self.schema = self._in_nanoseconds.schema_arrow
        self.rows: int = self._file.metadata.num_rows
        if (
            self.schema.equals(pa.schema([PLACEHOLDER]))
            and self.schema[0].metadata == PLACEHOLDER.metadata
        ):
            wanted = ()
        self.columns = [name for name in self.schema.names if wanted is None or name in wanted]
        if twice := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise FileFormatError(
                f"{name} has duplicate columns: {brief(twice, most_elements=30)}. Rename them, "
                "or pass a row_type that leaves them out."
            )
        coarse = self._file.schema_arrow
        self._int96 = [
            name for name in self.columns if coarse.field(name) != self.schema.field(name)
        ]
        self._leaves = [
            index
            for index, path in enumerate(self._file.reader.column_paths)
            if wanted is None or path[0] in wanted
        ]

    def records(self, skip: int = 0) -> Iterator[tuple[dict[str, Any], InvalidValue | None]]:
        """Yield each record after the first `skip`, with its error or None.

        A value that cannot be read is None in its record.
        """
        metadata, before = self._file.metadata, 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            if group.num_rows and before + group.num_rows > skip:
                yield from islice(self._group(index, before), max(0, skip - before), None)
            before += group.num_rows

    def _group(
        self, index: int, before: int
    ) -> Iterator[tuple[dict[str, Any], InvalidValue | None]]:
        group = self._file.metadata.row_group(index)
        if not self.columns:
            yield from (({}, None) for _ in range(group.num_rows))
            return
        # A long run of one value is stored in a few bytes, so values count as well as bytes.
        chunks = map(group.column, self._leaves)
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        average = max(1, size // group.num_rows)
        if average > 2 * self._limit + _BATCH_BYTES:  # The margin is for headers and statistics.
            raise self._too_large(before + 1, before + group.num_rows)
        expected = average + sum(self._longest_repeated(index, leaf) for leaf in self._leaves)
        batch_size = max(1, min(self._batch_size, _BATCH_BYTES // expected))

        def batches(file: Any, columns: list[str]) -> Iterator[Any]:
            with self._damage_explained():
                yield from file.iter_batches(batch_size, [index], columns, use_threads=False)

        wrapped = batches(self._in_nanoseconds, self._int96) if self._int96 else repeat(None)
        for batch, finer in zip(batches(self._file, self.columns), wrapped, strict=False):
            fitting = self._rows_within_limit(batch)
            yield from self._records_of(batch.slice(0, fitting), finer and finer.slice(0, fitting))
            before += fitting
            if fitting < batch.num_rows:
                raise self._too_large(before + 1, before + 1)

    def _longest_repeated(self, index: int, leaf: int) -> int:
        """Return the size of the longest value in a column's dictionary, as every row may repeat it."""
        metadata = self._file.metadata
        chunk = metadata.row_group(index).column(leaf)
        if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
            return 0
        if chunk.total_uncompressed_size * self._batch_size <= _BATCH_BYTES // len(self._leaves):
            return 0
        with self._damage_explained():
            self._dictionary_file = self._dictionary_file or _open(
                self._bytes, "us", metadata, self._leaves
            )
            batches = self._dictionary_file.reader.iter_batches(
                1, [index], [leaf], use_threads=False
            )
            return _longest_entry(next(batches).column(0))

    def _rows_within_limit(self, batch: Any) -> int:
        """Return how many rows come before the first one that is too large."""
        if batch.num_rows == 0 or batch.nbytes <= self._limit:
            return int(batch.num_rows)
        sizes = (batch.slice(row, 1).nbytes for row in range(batch.num_rows))
        return next((row for row, size in enumerate(sizes) if size > self._limit), batch.num_rows)

    def _records_of(
        self, batch: Any, finer: Any
    ) -> Iterator[tuple[dict[str, Any], InvalidValue | None]]:
        names, columns, has_unreadable = self.columns, [], False
        for name in names:
            values, is_unreadable = to_python(
                batch[name], finer[name] if name in self._int96 else None
            )
            columns.append(values)
            has_unreadable |= is_unreadable
        for row in zip(*columns, strict=True):
            record = dict(zip(names, row, strict=True))
            yield record, _take_out_unreadable(record) if has_unreadable else None

    def _too_large(self, first: int, last: int) -> RecordTooLargeError:
        place = f"row {first}" if first == last else f"one of rows {first} to {last}"
        return RecordTooLargeError(
            f"{self._name}, {place}: the record is larger than {self._limit:,} bytes. If it really "
            "is that large, raise max_record_size=."
        )

    @contextmanager
    def _damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise  # This is a storage error, which a policy may want to match.
            raise FileFormatError(
                f"{self._name} cannot be read as Parquet: {str(error).rstrip('.')}. Check that it "
                "is a Parquet file and was written in full."
            ) from error


def _open(file: IO[bytes], int96_unit: str, metadata: Any = None, coded: Any = None) -> Any:
    return pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=coded,
        buffer_size=64 * 1024,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _longest_entry(array: Any) -> int:
    if pa.types.is_struct(array.type):
        return max((_longest_entry(member) for member in array.flatten()), default=0)
    if array.type.num_fields:
        return _longest_entry(array.values)
    if not pa.types.is_dictionary(array.type):
        return 0
    return pc.max(pc.binary_length(array.dictionary)).as_py() or 0


def _take_out_unreadable(record: dict[str, Any]) -> InvalidValue | None:
    invalid = None
    for name, value in record.items():
        if type(value) is Unreadable:
            record[name] = None
            fix = "Correct the value, or pass a row_type without this column."
            invalid = invalid or InvalidValue(f"{value.problem}. {fix}", name)
    return invalid
