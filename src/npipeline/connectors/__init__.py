"""Sources and sinks for files and databases."""

from npipeline.connectors._csv import CsvSink, CsvSource

__all__ = ["CsvSink", "CsvSource"]
