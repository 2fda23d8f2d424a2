"""Writes Arrow tables as one Parquet file, also across runs. Needs pyarrow.

A Parquet file cannot be continued after a crash, nor change its types on the way. So at a
checkpoint, or when a type must widen, the writer goes over to closed pieces: each is its length,
then an Arrow stream. `merge` makes one Parquet file of them in the end.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from npipeline.connectors._errors import Unfit
from npipeline.connectors._files.adapters import chunks, writer_to

_LENGTH_BYTES = 8


class Tables:
    """Writes tables: as one Parquet file for as long as that is possible, then as pieces."""

    def __init__(self, file: IO[bytes], compression: str, group_size: int, in_pieces: bool) -> None:
        self._file, self._compression, self._group_size = file, compression, group_size
        self._parquet: Any = None
        self._parquet_size = 0
        self.in_pieces = in_pieces

    def write(self, table: Any) -> None:
        if self._parquet is not None and self._parquet.schema != table.schema:
            self.end_parquet()
            self.in_pieces = True
        if self.in_pieces:
            self._write_piece(table)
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

    def _write_piece(self, table: Any) -> None:
        self._open(pa.MockOutputStream(), table.schema).close()  # refuse a wrong type now
        piece = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(piece, table.schema, options=options) as stream:
            stream.write_table(table)
        data = piece.getvalue()
        self._file.write(data.size.to_bytes(_LENGTH_BYTES))
        self._file.write(data)

    def merge(self, draft: IO[bytes], file: IO[bytes], schema: Any) -> None:
        """The row groups come out as if there had never been a checkpoint."""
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
            raise Unfit(f"{problem}. Give other types with row_type or schema=.") from error
