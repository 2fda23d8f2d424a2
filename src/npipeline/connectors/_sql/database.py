"""What the SQL connectors need of a database, beyond connecting: its tables and its address."""

from __future__ import annotations

import os
import warnings
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from npipeline.connectors._errors import (
    ConnectorError,
    MissingDependencyError,
    MissingFileError,
    brief,
)
from npipeline.extend.databases import Database


class Untyped(sa.types.UserDefinedType[Any]):
    """Makes SQLAlchemy pass a value to or from the driver with no conversion and no cast."""

    cache_ok = True


class ExistingDatabase(Database):
    """A database that has its tables already."""

    missing_driver_error = MissingDependencyError

    @property
    def address(self) -> str:
        """Where it points, which a new password or driver does not change."""
        url = self.url.set(drivername=self.kind).difference_update_query(["password", "passwd"])
        return self.file or url.render_as_string(hide_password=True)

    def dialect(self) -> sa.Dialect:
        """For spelling a statement without connecting."""
        return self.url.set(drivername=self.kind).get_dialect()()

    def engine(self) -> AbstractContextManager[sa.Engine]:  # type: ignore[override]
        if self.given_engine is None and self.file and not os.path.isfile(self.file):
            raise MissingFileError(  # SQLite would create it, empty
                f"There is no SQLite file {self.file}. Check the path, or create the database and "
                "its tables first."
            )
        return super().engine()

    def table(self, engine: sa.Engine, table: str | sa.Table, schema: str | None) -> sa.Table:
        """The caller's `Table`, or the named one as the database describes it."""
        if not isinstance(table, str):
            return table
        # Values go untyped, so a column of a type that SQLAlchemy lacks, such as xml, is no trouble.
        warnings.filterwarnings("ignore", category=sa.exc.SAWarning, module=f"{__name__}$")
        with self.turn():
            try:
                return sa.Table(
                    table, sa.MetaData(), schema=schema, autoload_with=engine, resolve_fks=False
                )
            except sa.exc.NoSuchTableError:
                known = sa.inspect(engine).get_table_names(schema)
        raise ConnectorError(
            f"{self.name} has no table {table!r}, only {brief(known)}. Create it first, or check "
            "its name and schema=."
        )
