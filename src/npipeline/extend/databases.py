"""Connects to a database as the built-in SQL connectors do. Importing this imports SQLAlchemy."""

from npipeline._storage.database import Database, DatabaseLike

__all__ = ["Database", "DatabaseLike"]
