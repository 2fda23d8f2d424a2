"""Parquet. Importing this package does not import pyarrow, which is an extra."""

from npipeline.connectors._parquet.nodes import ParquetSink, ParquetSource

__all__ = ["ParquetSink", "ParquetSource"]
