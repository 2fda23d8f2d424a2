"""Connects to a database as the built-in SQL connectors do. Importing this imports SQLAlchemy."""

from npipeline._storage.database import Database, DatabaseLike
from npipeline._storage.files import GIVE_UP_AFTER_SECONDS, WARN_AFTER_SECONDS

__all__ = ["GIVE_UP_AFTER_SECONDS", "WARN_AFTER_SECONDS", "Database", "DatabaseLike"]
