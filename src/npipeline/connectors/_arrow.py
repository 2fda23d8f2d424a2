"""Python values as Arrow columns, with nothing changed on the way. Needs pyarrow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any, get_args, get_origin
from uuid import UUID

import pyarrow as pa  # type: ignore[import-untyped]

from npipeline.connectors._errors import Unfit, brief
from npipeline.connectors._rows import alternatives, fields_of, is_row_class, plain

_DECIMAL = pa.decimal128(38, 18)
_SCALARS = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    Decimal: _DECIMAL,
    date: pa.date32(),
    timedelta: pa.duration("us"),
}
_NATIVE = {*_SCALARS, datetime, time, NoneType}
_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_FIX = "Convert the value in a transform, or give the column's type with row_type or schema=."


class UnfitValue(Unfit):
    index = 0
    """Which of the column's values it is about."""


def declared_type(hint: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """The Arrow type of an annotation, or None if only the values can tell."""
    types, _ = alternatives(hint)
    if len(types) != 1 or types[0] in enclosing:
        return None
    hint = types[0]
    if is_row_class(hint):
        members = {
            field.name: declared_type(field.hint, (*enclosing, hint)) for field in fields_of(hint)
        }
        return None if None in members.values() else pa.struct(members)
    arguments = [declared_type(argument, enclosing) for argument in get_args(hint)]
    if get_origin(hint) in (list, set, frozenset, Sequence) and None not in arguments:
        return pa.list_(*arguments)
    if get_origin(hint) in (dict, Mapping) and None not in arguments:
        return pa.map_(*arguments)
    return pa.string() if hint is UUID else _SCALARS.get(hint)


def column_type(values: list[Any], hint: Any) -> Any:
    """The type for a column that starts with `values`."""
    declared = declared_type(hint)
    if declared is not None:
        return declared
    values = [_storable(value) for value in values]
    try:
        inferred = pa.infer_type(values) if values else pa.null()
        if pa.types.is_null(inferred):
            fallbacks = {datetime: pa.timestamp("us"), time: pa.time64("us")}
            return fallbacks.get(alternatives(hint)[0][0], inferred)
        return _widened(inferred)
    except _REFUSALS as error:
        raise UnfitValue(
            f"from here on, the values have no Parquet type ({error}). {_FIX}"
        ) from None


def _widened(kind: Any) -> Any:
    """Leaves room for later rows, whose decimals may be longer and whose zones may differ."""
    if pa.types.is_decimal(kind):
        return _DECIMAL
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp("us", "UTC")
    if pa.types.is_list(kind):
        return pa.list_(_widened(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _widened(field.type) for field in kind})
    return kind


def to_array(values: list[Any], field: Any) -> Any:
    """Raises `UnfitValue` for the first value that `field` would not give back as it is."""
    array = _exact_array(values, field)
    if array is not None:
        return array
    index = next(i for i, value in enumerate(values) if _exact_array([value], field) is None)
    unfit = UnfitValue(f"{brief(values[index])} does not fit the type {field.type}. {_FIX}")
    unfit.index = index
    raise unfit


def _exact_array(values: list[Any], field: Any) -> Any:
    classes = set(map(type, values))
    if NoneType in classes and not field.nullable:
        return None
    if not classes <= _NATIVE:
        values = [_storable(value) for value in values]
    try:
        array = pa.array(values, field.type)
    except _REFUSALS:
        return None
    if all(_SCALARS.get(cls) == field.type for cls in classes - {NoneType}):
        return array
    # pyarrow would cut 1.5 to 1, a datetime to its date, and a dict to the keys that it knows.
    return array if all(map(_same, values, to_python(array))) else None


def to_python(data: Any) -> list[Any]:
    return data.to_pylist(maps_as_pydicts="strict")  # type: ignore[no-any-return]


def _storable(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, dict):
        return {key: _storable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_storable(member) for member in value]
    return str(value) if isinstance(value, UUID) else value


def _same(given: Any, stored: Any) -> bool:
    if isinstance(given, dict) and isinstance(stored, dict):
        return given.keys() <= stored.keys() and all(
            _same(given[key], stored[key]) for key in given
        )
    if isinstance(given, list) and isinstance(stored, list):
        return all(map(_same, given, stored))
    if isinstance(given, float) and isinstance(stored, float):
        return True  # NaN, or a narrower float that the schema asks for
    if (
        isinstance(given, datetime)
        and isinstance(stored, datetime)
        and given.tzinfo
        and stored.tzinfo
    ):
        return not given - stored  # == is false across zones in the hour that clocks repeat
    return bool(given == stored)
