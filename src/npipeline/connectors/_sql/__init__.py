"""Reads and writes databases, through SQLAlchemy.

SQLAlchemy carries statements and connections, but does not convert values: its types round and cut
them. It is an extra, so the modules that import it at the top are imported only when they are used.
"""

from npipeline.connectors._sql.literals import JSON_NULL
from npipeline.connectors._sql.sink import SqlSink
from npipeline.connectors._sql.source import SqlSource

__all__ = ["JSON_NULL", "SqlSink", "SqlSource"]
