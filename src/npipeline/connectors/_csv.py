"""CSV files."""

from __future__ import annotations

import csv
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from npipeline import FailedItem, PipelineContext, SinkNode, SourceNode


class CsvSource(SourceNode[Any]):
    on_restart = "replay"

    def __init__(self, path: str | os.PathLike[str], row_type: type | None = None) -> None:
        self.path = path
        self._adapter: TypeAdapter[Any] = TypeAdapter(row_type or dict)

    def open_stream(self, context: PipelineContext) -> Iterator[Any]:
        with open(self.path, encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            for row in reader:
                try:
                    yield self._adapter.validate_python(row)
                except ValidationError as error:
                    yield FailedItem({"line": reader.line_num}, error)


class CsvSink(SinkNode[Any]):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __enter__(self) -> Self:
        self._draft = self.path.with_name(f".{self.path.name}.tmp")
        self._file = self._draft.open("w", encoding="utf-8", newline="")
        self._writer: csv.DictWriter[str] | None = None
        return self

    async def consume(self, items: AsyncIterator[Any], context: PipelineContext) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(Any)
        async for item in items:
            row = adapter.dump_python(item, mode="json")
            if self._writer is None:
                self._writer = csv.DictWriter(self._file, list(row))
                self._writer.writeheader()
            self._writer.writerow(row)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if error_type is None:
            self._draft.replace(self.path)
        else:
            self._draft.unlink()
