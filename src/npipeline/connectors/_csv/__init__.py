"""This package has the CSV source and sink.

To read a file, `records` splits the text, `header` finds the columns, and `cells` parses the
values.
"""

from npipeline.connectors._csv.sink import CsvSink
from npipeline.connectors._csv.source import CsvSource

__all__ = ["CsvSink", "CsvSource"]
