"""CSV. Text goes through `records`, `table` and `rows` to the source, and `lines` makes the sink's."""

from npipeline.connectors._csv.sink import CsvSink
from npipeline.connectors._csv.source import CsvSource

__all__ = ["CsvSink", "CsvSource"]
