"""The SQL source and sink reach databases through SQLAlchemy.

SQLAlchemy does not convert our values, because its types round and cut them. It is an optional
dependency, so the modules that need it are imported only when a connector is created.
"""

from npipeline.connectors._sql.literals import JSON_NULL
from npipeline.connectors._sql.sink import SqlSink
from npipeline.connectors._sql.source import SqlSource

__all__ = ["JSON_NULL", "SqlSink", "SqlSource"]
