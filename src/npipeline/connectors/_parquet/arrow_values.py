"""Converts Python values to and from Arrow columns without changing them. It imports pyarrow.

pyarrow's handling of nanoseconds depends on whether pandas is installed, and it wraps a time of day
that is out of range. So we pass such values to and from pyarrow as integers, and convert them here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, time, timedelta
from types import NoneType
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

import pyarrow as pa  # type: ignore[import-untyped]

from npipeline.connectors._nanoseconds import NanoDatetime, NanoTime, NanoTimedelta, nanoseconds_of
from npipeline.connectors._parquet.arrow_types import SCALARS, is_list, with_leaves
from npipeline.connectors._rows import plain

_NATIVE = {*SCALARS, datetime, time, NoneType}
CONVERSION_ERRORS = (
    pa.ArrowException,
    TypeError,
    ValueError,
    OverflowError,
    LookupError,
    AttributeError,
    RecursionError,
)
"""pyarrow, or our conversion around it, raises one of these for a value that it cannot take."""


class Unreadable(NamedTuple):
    """Takes the place of a value that Python cannot represent, such as the year 10000."""

    problem: str


def to_python(array: Any, wrapped: Any = None) -> tuple[list[Any], bool]:
    """Return the values of `array`, and whether any of them is `Unreadable`.

    For a column with INT96 timestamps, `array` has them in microseconds and `wrapped` in
    nanoseconds.
    """
    arrays = (array,) if wrapped is None else (array, wrapped)
    try:
        return _values(*arrays), False
    except CONVERSION_ERRORS:
        return [_value_at(arrays, index) for index in range(len(array))], True


def _value_at(arrays: tuple[Any, ...], index: int) -> Any:
    try:
        return _values(*(array.slice(index, 1) for array in arrays))[0]
    except CONVERSION_ERRORS as error:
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
        values, decode = _as_list(array, transfer_type(array.type)), decoder(array.type)
    else:
        integers = transfer_type(wrapped.type)
        values = join_int96(_as_list(array, integers), _as_list(wrapped, integers))
        decode = decoder(wrapped.type)
    return values if decode is None else list(map(decode, values))


def _as_list(array: Any, kind: Any) -> list[Any]:
    # Asking for dicts makes pyarrow take a slower way, also where there are no maps.
    options = {"maps_as_pydicts": "strict"} if kind.num_fields else {}
    return _retyped(array, kind).to_pylist(**options)  # type: ignore[no-any-return]


def _retyped(array: Any, kind: Any) -> Any:
    """Cast `array` to its transfer type, or back from it."""
    try:
        return array if array.type == kind else array.cast(kind)
    except pa.ArrowNotImplementedError:  # pyarrow cannot cast a list view
        return array.view(kind)


def to_array(values: list[Any], field: Any, *, strict: bool = False) -> Any:
    """Return `values` as an array of `field`'s type, or None if that would change any of them.

    With `strict`, each must also keep its class: 1 may not become 1.0, nor a float be rounded.
    """
    classes = set(map(type, values))
    if NoneType in classes and not field.nullable:
        return None
    kind = field.type
    try:
        values = all_storable(values, keeps_uuids=strict)
        encode, carried = encoder(kind), transfer_type(kind)
        array = pa.array(values if encode is None else list(map(encode, values)), carried)
        array = _retyped(array, kind)
        if all(_always_fits(cls, kind) for cls in classes - {NoneType}):
            return array
        compared = array
        if classes <= {datetime, NoneType} and pa.types.is_timestamp(kind) and kind.unit == "us":
            values = _telling_times(values)
            compared = pa.array(values, kind)
        # pyarrow would cut 1.5 to 1, a datetime to its date, and a dict to the keys that it knows.
        return array if all(map(_comparer(strict), values, _values(compared))) else None
    except CONVERSION_ERRORS:
        return None


def _always_fits(cls: type, kind: Any) -> bool:
    """Return whether pyarrow never silently changes a value of `cls` that it stores as `kind`."""
    if cls is int:
        return bool(pa.types.is_integer(kind))
    return bool(SCALARS.get(cls) == kind or (cls is str and pa.types.is_large_string(kind)))


def _telling_times(values: list[Any]) -> list[datetime]:
    """Return the few times that show whether a column of microseconds keeps all of `values`.

    Reading a time back is slow, and only its offset from UTC or its range can keep it from fitting.
    """
    times = list(filter(None, values))
    by_offset = dict(zip(map(datetime.utcoffset, times), times, strict=True))
    return [*by_offset.values(), min(times), max(times)]


def all_storable(values: list[Any], *, keeps_uuids: bool = False) -> list[Any]:
    """Convert `values` to the lists, dicts and scalars that Arrow accepts, in a new list."""
    if _NATIVE.issuperset(map(type, values)):
        return values.copy()
    return [_storable(value, keeps_uuids) for value in values]


def _storable(value: Any, keeps_uuids: bool) -> Any:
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


Convert: TypeAlias = Callable[[Any], Any]

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MICROSECOND = timedelta(microseconds=1)
_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


def _is_passed_as_integer(kind: Any) -> bool:
    return bool(pa.types.is_time(kind)) or getattr(kind, "unit", None) == "ns"


def _is_passed_as_storage(kind: Any) -> bool:
    """Return whether `kind` is an extension type that may hold times, or is defined in Python."""
    return isinstance(kind, pa.ExtensionType) or (
        isinstance(kind, pa.BaseExtensionType)
        and (kind.storage_type.num_fields > 0 or _is_passed_as_integer(kind.storage_type))
    )


def transfer_type(kind: Any) -> Any:
    """Return the type in which values pass to and from pyarrow: `kind`, with integers for times."""

    def leaf(kind: Any) -> Any:
        if _is_passed_as_storage(kind):
            return transfer_type(kind.storage_type)
        return pa.type_for_alias(f"int{kind.bit_width}") if _is_passed_as_integer(kind) else kind

    return with_leaves(kind, leaf)


def decoder(kind: Any) -> Convert | None:
    """Return a function that converts a value of `transfer_type(kind)`, or None if none is needed."""
    return _nested_converter(kind, _leaf_decoder, checks_nulls=False)


def encoder(kind: Any) -> Convert | None:
    """Return the inverse of `decoder(kind)`. It also refuses a nested None that `kind` forbids."""
    return _nested_converter(kind, _leaf_encoder, checks_nulls=True)


def _leaf_decoder(kind: Any) -> Convert:
    scale = _NANOSECONDS[kind.unit]
    # pyarrow knows how to read a zone's name.
    has_zone = getattr(kind, "tz", None)
    zone = has_zone and pa.scalar(0, pa.timestamp("us", kind.tz)).as_py().tzinfo

    def decode(number: int) -> Any:
        microseconds, nanoseconds = divmod(number * scale, 1000)
        span = timedelta(0, 0, microseconds)
        if is_timestamp:
            moment = (_UTC_EPOCH + span).astimezone(zone) if zone else _EPOCH + span
            return NanoDatetime.of(moment, nanoseconds) if nanoseconds else moment
        if is_duration:
            return (
                NanoTimedelta(0, 0, microseconds, nanoseconds=nanoseconds) if nanoseconds else span
            )
        if span.days:
            raise OverflowError("a time of day is out of range")
        clock = (_EPOCH + span).time()
        return NanoTime.of(clock, nanoseconds) if nanoseconds else clock

    is_timestamp, is_duration = pa.types.is_timestamp(kind), pa.types.is_duration(kind)
    return decode


def _leaf_encoder(kind: Any) -> Convert:
    scale = _NANOSECONDS[kind.unit]

    def encode(value: Any) -> int:
        # The plain classes do the sums, as pandas' would count the nanoseconds a second time.
        if isinstance(value, datetime):
            span = datetime.__sub__(value, _UTC_EPOCH if value.tzinfo else _EPOCH)
        elif isinstance(value, time):
            span = datetime.combine(_EPOCH, value, None) - _EPOCH
        else:
            span = value
        return (
            int(timedelta.__floordiv__(span, _MICROSECOND) * 1000 + nanoseconds_of(value)) // scale
        )

    return encode


def _nested_converter(
    kind: Any, leaf: Callable[[Any], Convert], checks_nulls: bool
) -> Convert | None:
    def of_field(field: Any) -> Convert | None:
        convert = _nested_converter(field.type, leaf, checks_nulls)
        if not checks_nulls or field.nullable:
            return convert
        return lambda value: (convert or _unchanged)(_required(value))

    if _is_passed_as_storage(kind):
        return _nested_converter(kind.storage_type, leaf, checks_nulls)
    convert: Convert | None = None
    if _is_passed_as_integer(kind):
        convert = leaf(kind)
    elif pa.types.is_map(kind):
        key, item = _nested_converter(kind.key_type, leaf, checks_nulls), of_field(kind.item_field)
        if key or item:
            convert = _each_pair(key or _unchanged, item or _unchanged)
    elif is_list(kind):
        if member := of_field(kind.value_field):
            convert = _each_member(member)
    elif pa.types.is_struct(kind):
        fields = {field.name: each for field in kind if (each := of_field(field))}
        convert = _each_field(fields) if fields else None
    return convert and _unless_none(convert)


def _each_pair(key: Convert, item: Convert) -> Convert:
    return lambda pairs: {key(name): item(value) for name, value in dict(pairs).items()}


def _each_member(member: Convert) -> Convert:
    return lambda members: [member(value) for value in members]


def _each_field(fields: Mapping[str, Convert]) -> Convert:
    return lambda record: {
        **record,
        **{name: each(record.get(name)) for name, each in fields.items()},
    }


def _unless_none(convert: Convert) -> Convert:
    return lambda value: None if value is None else convert(value)


def _unchanged(value: Any) -> Any:
    return value


def _required(value: Any) -> Any:
    if value is None:
        raise ValueError("a required value is missing")
    return value


def join_int96(coarse: Any, wrapped: Any) -> Any:
    """Combine two readings of a timestamp, in microseconds and in nanoseconds modulo 2**64.

    An INT96 timestamp has more range and precision together than any one Arrow type.
    """
    if isinstance(coarse, dict):
        return dict(join_int96([*coarse.items()], [*wrapped.items()]))
    if isinstance(coarse, list | tuple):
        return list(map(join_int96, coarse, wrapped))
    if type(coarse) is int and coarse != wrapped:  # any other integer is the same in both
        return coarse * 1000 + (wrapped - coarse * 1000) % 2**64
    return coarse
