"""Connecting to a database as the shipped SQL connectors do. Importing this imports SQLAlchemy."""

from npipeline._durable.database import Database, DatabaseLike

__all__ = ["Database", "DatabaseLike"]
