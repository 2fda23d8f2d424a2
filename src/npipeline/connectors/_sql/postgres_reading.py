"""Keeps what PostgreSQL's drivers would drop from a value as they read it.

Each driver is given a reader for the types at risk, which sees the server's text beside the
driver's own value.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import sqlalchemy as sa

from npipeline.connectors._sql.literals import JSON_NULL, Interval, json_with_digits

Load: TypeAlias = Callable[[int, str], Any]
"""The driver's own way to read the text of the type with this OID."""

_JSON, _INTERVAL = (114, 3802), 1186
_MEMBER_TYPES = {199: 114, 3807: 3802, 1187: _INTERVAL}
_TIMES = (1082, 1083, 1114, 1184, 1266)
_ARRAYS_AND_RANGES_OF_TIMES = (1182, 1183, 1115, 1185, 1270, 3908, 3910, 3912, 3909, 3911, 3913)
# Arrays of booleans, bytes, characters, numbers, text, network addresses and UUIDs.
_OTHER_ARRAYS = (
    *(1000, 1001, 1002, 1003, 1005, 1007, 1009, 1014, 1015, 1016),
    *(1021, 1022, 1028, 1231, 651, 791, 1040, 1041, 2951),
)
_AT_RISK = {
    *_JSON,
    _INTERVAL,
    *_MEMBER_TYPES,
    *_TIMES,
    *_ARRAYS_AND_RANGES_OF_TIMES,
    *_OTHER_ARRAYS,
}

_MAY_HOLD_A_FLOAT = re.compile(r"\d[.eE]")
_TIME_THAT_PYTHON_LACKS = re.compile(r"infinity|BC|(?<!:)24:00:00|\d{5}-\d\d-")
# What PostgreSQL makes of a `timedelta` that it is sent.
_PLAIN_INTERVAL = re.compile(r"(\d+ days? ?)?(([01]\d|2[0-3]):\d\d:[\d.]+)?")
_ARRAY_MEMBER = re.compile(r'"((?:[^"\\]|\\.)*+)"|([^,]+)', re.DOTALL)


def _read(load: Load, oid: int, text: str) -> Any:
    if oid in _TIMES:
        return text if _TIME_THAT_PYTHON_LACKS.search(text) else load(oid, text)
    if oid in _JSON:
        return _json(load(oid, text), text)
    if oid == _INTERVAL:
        return _interval(load, text)
    if text.startswith("[") and "]={" in text:  # an array whose first index is not 1
        return text
    if oid not in _MEMBER_TYPES:
        return load(oid, text)
    if text.startswith("{{"):  # as lists, its dimensions would look like JSON's own arrays
        return text
    return [
        None
        if bare == "NULL"
        else _read(load, _MEMBER_TYPES[oid], bare or re.sub(r"(?s)\\(.)", r"\1", quoted))
        for quoted, bare in _ARRAY_MEMBER.findall(text[1:-1])
    ]


def _json(value: Any, text: str) -> Any:
    if value is None:
        return JSON_NULL
    if not _MAY_HOLD_A_FLOAT.search(text):
        return value
    exact = json_with_digits(text)
    return exact if exact == value else value  # the Engine may have its own json_deserializer


def _interval(load: Load, text: str) -> Any:
    try:
        value = None if "infinity" in text else load(_INTERVAL, text)
    except OverflowError:
        return text
    if not isinstance(value, timedelta):
        return text
    return value if _PLAIN_INTERVAL.fullmatch(text) else Interval.of(value, text)


@contextmanager
def reading_exactly(connection: sa.Connection) -> Iterator[None]:
    """Applies to the queries of the block, and leaves the connection as it was."""
    # Some hosts set this to 0, and the server then rounds each float that it sends.
    connection.exec_driver_sql("SET LOCAL extra_float_digits = 3")
    driver = connection.dialect.driver
    if driver == "pg8000":
        with _pg8000_readers(connection.connection.driver_connection):
            yield
        return
    with ExitStack() as stack:
        if register := {"psycopg": _psycopg_readers, "psycopg2": _psycopg2_readers}.get(driver):
            sa.event.listen(connection, "before_cursor_execute", register)
            stack.callback(sa.event.remove, connection, "before_cursor_execute", register)
        yield


@contextmanager
def _pg8000_readers(driver: Any) -> Iterator[None]:
    """pg8000 has readers only for a whole connection, which may belong to the caller's pool."""
    own = {oid: driver.pg_types[oid] for oid in _AT_RISK}
    for oid in own:
        driver.register_in_adapter(oid, functools.partial(_read, lambda o, text: own[o](text), oid))
    try:
        yield
    finally:
        for oid, reader in own.items():
            driver.register_in_adapter(oid, reader)


def _psycopg2_readers(_connection: object, cursor: Any, *_: object) -> None:
    from psycopg2 import extensions  # type: ignore[import-untyped,unused-ignore]

    own = extensions.string_types | cursor.connection.string_types

    def read(oid: int, text: str | None, cursor: Any) -> Any:
        # psycopg2 would read `infinity` as the year 9999, also inside an array or a range.
        if text is None or (
            oid in _ARRAYS_AND_RANGES_OF_TIMES and _TIME_THAT_PYTHON_LACKS.search(text)
        ):
            return text
        return _read(lambda oid, text: own[oid](text, cursor), oid, text)

    for oid in _AT_RISK & own.keys():
        caster = extensions.new_type((oid,), "NPIPELINE", functools.partial(read, oid))
        extensions.register_type(caster, cursor)


def _psycopg_readers(_connection: object, cursor: Any, *_: object) -> None:
    for oid in _AT_RISK:
        if cursor.adapters.get_loader(oid, 0) is not None:
            cursor.adapters.register_loader(oid, _psycopg_loader())


@functools.cache
def _psycopg_loader() -> Any:
    import psycopg

    class ExactLoader(psycopg.adapt.Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            connection = context.connection
            self._encoding = connection.info.encoding
            self._own = {
                each: connection.adapters.get_loader(each, 0)(each, context).load
                for each in (oid, _MEMBER_TYPES.get(oid, oid))
            }

        def load(self, data: Any) -> Any:
            text = str(data, self._encoding)
            try:
                return _read(self._load, self.oid, text)
            except psycopg.DataError:  # it would end the whole stream
                return text

        def _load(self, oid: int, text: str) -> Any:
            # psycopg reads JSON as UTF-8, whatever the connection's encoding.
            return self._own[oid](text.encode("utf-8" if oid in _JSON else self._encoding))

    return ExactLoader
