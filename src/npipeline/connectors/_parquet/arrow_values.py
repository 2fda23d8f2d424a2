"""Python values to and from Arrow columns, with nothing changed on the way. Needs pyarrow."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, time, timedelta
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa  # type: ignore[import-untyped]

from npipeline.connectors._nanoseconds import nanoseconds_of
from npipeline.connectors._parquet.arrow_times import carrier, decoder, encoder, join_int96
from npipeline.connectors._parquet.arrow_types import SCALARS
from npipeline.connectors._rows import plain

_NATIVE = {*SCALARS, datetime, time, NoneType}
REFUSALS = (
    pa.ArrowException,
    TypeError,
    ValueError,
    OverflowError,
    LookupError,
    AttributeError,
    RecursionError,
)
"""What pyarrow, or a conversion around it, raises for a value that it cannot take."""


class Unreadable(NamedTuple):
    """Stands in a column for a value that Python cannot hold."""

    problem: str


def to_python(array: Any, wrapped: Any = None) -> tuple[list[Any], bool]:
    """The values of `array`, and whether any is `Unreadable`.

    For a column with INT96 timestamps, `array` has them in microseconds and `wrapped` in
    nanoseconds.
    """
    arrays = (array,) if wrapped is None else (array, wrapped)
    try:
        return _values(*arrays), False
    except REFUSALS:
        return [_value_at(arrays, index) for index in range(len(array))], True


def _value_at(arrays: tuple[Any, ...], index: int) -> Any:
    try:
        return _values(*(array.slice(index, 1) for array in arrays))[0]
    except REFUSALS as error:
        # pyarrow's own words would show the value.
        if isinstance(error, UnicodeError):
            return Unreadable("its text is not UTF-8")
        if isinstance(error, OverflowError):
            return Unreadable(f"its {arrays[-1].type} is outside the range that Python has")
        if isinstance(error, KeyError) and "map<" in str(arrays[-1].type):
            return Unreadable("its map has a key twice")
        return Unreadable(f"its {arrays[-1].type} has no form in Python ({type(error).__name__})")


def _values(array: Any, wrapped: Any = None) -> list[Any]:
    if wrapped is None:
        values, decode = _as_list(array, carrier(array.type)), decoder(array.type)
    else:
        integers = carrier(wrapped.type)
        values = join_int96(_as_list(array, integers), _as_list(wrapped, integers))
        decode = decoder(wrapped.type)
    return values if decode is None else list(map(decode, values))


def _as_list(array: Any, kind: Any) -> list[Any]:
    # Asking for dicts makes pyarrow take a slower way, also where there are no maps.
    options = {"maps_as_pydicts": "strict"} if kind.num_fields else {}
    return _retyped(array, kind).to_pylist(**options)  # type: ignore[no-any-return]


def _retyped(array: Any, kind: Any) -> Any:
    """`array` as its carrier type, or the other way round."""
    try:
        return array if array.type == kind else array.cast(kind)
    except pa.ArrowNotImplementedError:  # pyarrow cannot cast a list view
        return array.view(kind)


def to_array(values: list[Any], field: Any, *, strict: bool = False) -> Any:
    """None unless `field` gives every value back as it is.

    With `strict`, each must also keep its class: 1 may not become 1.0, nor a float be rounded.
    """
    classes = set(map(type, values))
    if NoneType in classes and not field.nullable:
        return None
    kind = field.type
    try:
        if not classes <= _NATIVE:
            values = [storable(value, keeps_uuids=strict) for value in values]
        encode, carried = encoder(kind), carrier(kind)
        array = pa.array(values if encode is None else list(map(encode, values)), carried)
        array = _retyped(array, kind)
        if all(_always_fits(cls, kind) for cls in classes - {NoneType}):
            return array
        # pyarrow would cut 1.5 to 1, a datetime to its date, and a dict to the keys that it knows.
        return array if all(map(_comparer(strict), values, _values(array))) else None
    except REFUSALS:
        return None


def _always_fits(cls: type, kind: Any) -> bool:
    """Whether pyarrow stores every value of `cls` unchanged, or else raises."""
    if cls is int:
        return bool(pa.types.is_integer(kind))
    return bool(SCALARS.get(cls) == kind or (cls is str and pa.types.is_large_string(kind)))


def storable(value: Any, *, keeps_uuids: bool = False) -> Any:
    """`value` as the lists, dicts and scalars that Arrow takes."""

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {visit(plain(key)): visit(member) for key, member in value.items()}
        if isinstance(value, list):
            return [visit(member) for member in value]
        if type(value).__module__ == "numpy" and value.dtype.kind in "biuf":
            return value.tolist()
        return str(value) if isinstance(value, UUID) and not keeps_uuids else value

    return value if type(value) in _NATIVE else visit(plain(value))


def _comparer(strict: bool) -> Callable[[Any, Any], bool]:
    def same(given: Any, stored: Any) -> bool:
        if isinstance(given, dict) and isinstance(stored, dict):
            fits = given.keys() == stored.keys() if strict else given.keys() <= stored.keys()
            return fits and all(same(given[key], stored[key]) for key in given)
        if isinstance(given, list) and isinstance(stored, list):
            return all(map(same, given, stored))
        if isinstance(given, float) and isinstance(stored, float):
            # Unless it is strict, a narrower float is what the schema asks for.
            return not strict or given == stored or given != given
        if isinstance(given, datetime) and isinstance(stored, datetime):
            # == is false across zones in the hour that clocks repeat.
            is_same_instant = not datetime.__sub__(given, stored)
            return is_same_instant and nanoseconds_of(given) == nanoseconds_of(stored)
        if isinstance(given, time | timedelta):
            return bool(stored == given) and nanoseconds_of(given) == nanoseconds_of(stored)
        return bool(given == stored) and (not strict or type(given) is type(stored))

    return same
