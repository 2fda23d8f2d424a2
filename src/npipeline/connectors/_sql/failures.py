"""Takes the data out of database errors, which end up in logs, messages and tracebacks.

SQLAlchemy prints a statement's parameters, and databases quote values. The error that leaves here is
still SQLAlchemy's, and the driver's own is whole in its `orig`, which nothing prints.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

_RAISED_BY_USERS_CODE = "a trigger or function raised an error, whose text is in this error's orig"
# SQLSTATE classes whose first line names only tables, columns, constraints and the server's state.
_POSTGRES_WITHOUT_VALUES = ("08", "0A", "21", "23", "25", "28", "3", "40", "42", "5")
_MYSQL_WITHOUT_VALUES = {1048, 1054, 1142, 1143, 1146, 1364, 1451, 1452, 3819, 4025}
# PyMySQL calls these operational, so a policy would retry a bad row, and never set it aside.
_MYSQL_CLASSES = {
    **dict.fromkeys((1364, 3819, 4025), sa.exc.IntegrityError),
    **dict.fromkeys((1292, 1367, 1416, 3140), sa.exc.DataError),
}
_SQLSTATE_CLASSES = {"22": sa.exc.DataError, "23": sa.exc.IntegrityError}
_MYSQL_PLACE = re.compile(r" for (key|column) ('[^']*'|`[^']*`)( at row \d+)?$")
# From the first quote to the last, as a value may hold quotes; a lone quote hides all after it.
_QUOTED = re.compile(r"""(["']).*\1|["'].*""", re.DOTALL)
_AFTER_COLON_OR_NUMBER = re.compile(r"(?<=: ).*|(?<![\w(])[-+]?\d[\w.:+-]*", re.DOTALL)


@contextmanager
def without_data(place: str, kind: str) -> Iterator[None]:
    """Rewords the database errors of the block. `kind` is that of the `Database`."""
    try:
        yield
    except sa.exc.StatementError as error:
        orig = error.orig
        cls = _class_of(error, kind)
        words = _reworded(error, kind)
        message = f"{place}: ({type(orig).__module__}.{type(orig).__name__}) {words}"
        clean = _error(cls, message, orig, error.connection_invalidated)
        raise clean.with_traceback(error.__traceback__) from None


def sqlstate(error: sa.exc.StatementError) -> str:
    """PostgreSQL's code for the error, or "" if the error is the driver's own."""
    return _postgres_fields(error.orig)[0]


def mysql_number(error: sa.exc.StatementError) -> int | None:
    first = next(iter(error.orig.args), None) if error.orig else None
    return first if isinstance(first, int) else None


def _error(
    cls: type[sa.exc.StatementError], message: str, orig: BaseException | None, invalidated: bool
) -> sa.exc.StatementError:
    error = cls.__new__(cls)
    sa.exc.StatementError.__init__(error, message, None, None, orig)
    error.connection_invalidated, error.code = invalidated, None
    # SQLAlchemy's way of pickling, as from a worker, would word the message from `orig` again.
    vars(error)["__reduce__"] = functools.partial(
        tuple, (_error, (cls, message, orig, invalidated))
    )
    return error


def _class_of(error: sa.exc.StatementError, kind: str) -> type[sa.exc.StatementError]:
    """The error's class, unless the driver has filed a bad row under something else."""
    if kind == "mysql":
        return _MYSQL_CLASSES.get(mysql_number(error) or 0, type(error))
    if kind == "postgresql" and error.connection_invalidated:
        return sa.exc.OperationalError
    if kind == "postgresql":
        return _SQLSTATE_CLASSES.get(sqlstate(error)[:2], type(error))
    return type(error)


def _reworded(error: sa.exc.StatementError, kind: str) -> str:
    orig = error.orig
    if not isinstance(error, sa.exc.DBAPIError):
        return "a value could not be converted. The cause is in this error's orig"
    if kind == "postgresql":
        code, text, routine = _postgres_fields(orig)
        if routine == "exec_stmt_raise" or code.startswith(("P0", "38", "39")):
            return _RAISED_BY_USERS_CODE
        is_about_connection = not code and isinstance(
            error, sa.exc.OperationalError | sa.exc.InterfaceError
        )
        if is_about_connection or code.startswith(_POSTGRES_WITHOUT_VALUES):
            return text
        return _masked(text)
    if kind == "mysql" and orig is not None and (number := mysql_number(error)) is not None:
        text = str(orig.args[-1])
        if number in (1643, 1644) or getattr(orig, "sqlstate", None) == "45000":
            return _RAISED_BY_USERS_CODE
        is_about_connection = 2000 <= number < 3000 or number in (1044, 1045, 1049)
        if is_about_connection or number in _MYSQL_WITHOUT_VALUES:
            return f"error {number}, {text}"
        tail = found[0] if (found := _MYSQL_PLACE.search(text)) else ""
        return f"error {number}, {_masked(text.removesuffix(tail))}{tail}"
    if kind == "sqlite":
        if getattr(orig, "sqlite_errorname", None) == "SQLITE_CONSTRAINT_TRIGGER":
            return _RAISED_BY_USERS_CODE
        return re.sub(
            r"(with text|path error near|JSON path:) '.*", r"\1 ...", str(orig), flags=re.S
        )
    return _masked(str(orig))


def _postgres_fields(orig: Any) -> tuple[str, str, str | None]:
    """The SQLSTATE, the message without its detail, and the server routine that raised it."""
    if orig.args and isinstance(fields := orig.args[0], dict):  # pg8000
        return fields.get("C", ""), fields.get("M", ""), fields.get("R")
    diagnostic = getattr(orig, "diag", None)
    if diagnostic is None or not diagnostic.sqlstate:
        return "", " ".join(str(orig).split()), None
    return diagnostic.sqlstate, diagnostic.message_primary or "", diagnostic.source_function


def _masked(text: str) -> str:
    """`text`, without what is in quotes, follows a colon or is a number."""
    return _AFTER_COLON_OR_NUMBER.sub("...", _QUOTED.sub("...", text))
