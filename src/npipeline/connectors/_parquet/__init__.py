"""This package has the Parquet connectors. Importing it does not import pyarrow, which is optional."""

from npipeline.connectors._parquet.nodes import ParquetSink, ParquetSource

__all__ = ["ParquetSink", "ParquetSource"]
