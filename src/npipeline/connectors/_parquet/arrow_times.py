"""Converts the Arrow types that pyarrow gets wrong, at any depth. Needs pyarrow.

What pyarrow makes of nanoseconds depends on whether pandas is installed, and it wraps a time of
day that is out of range. So such values cross as integers, and are converted here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, time, timedelta
from typing import Any, TypeAlias

import pyarrow as pa  # type: ignore[import-untyped]

from npipeline.connectors._nanoseconds import NanoDatetime, NanoTime, NanoTimedelta, nanoseconds_of
from npipeline.connectors._parquet.arrow_types import is_list, with_leaves

Convert: TypeAlias = Callable[[Any], Any]

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MICROSECOND = timedelta(microseconds=1)
_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


def _is_ours(kind: Any) -> bool:
    return bool(pa.types.is_time(kind)) or getattr(kind, "unit", None) == "ns"


def _crosses_as_storage(kind: Any) -> bool:
    """True for an extension type that may hold times, or is defined in Python, as pandas' are."""
    return isinstance(kind, pa.ExtensionType) or (
        isinstance(kind, pa.BaseExtensionType)
        and (kind.storage_type.num_fields > 0 or _is_ours(kind.storage_type))
    )


def carrier(kind: Any) -> Any:
    """`kind`, with integers in place of the times that are converted here."""

    def leaf(kind: Any) -> Any:
        if _crosses_as_storage(kind):
            return carrier(kind.storage_type)
        return pa.type_for_alias(f"int{kind.bit_width}") if _is_ours(kind) else kind

    return with_leaves(kind, leaf)


def decoder(kind: Any) -> Convert | None:
    """From a value of `carrier(kind)` to the real one. None if they are the same."""
    return _deep(kind, _leaf_decoder, checks_nulls=False)


def encoder(kind: Any) -> Convert | None:
    """The inverse of `decoder`. It also refuses a nested None that `kind` does not allow."""
    return _deep(kind, _leaf_encoder, checks_nulls=True)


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


def _deep(kind: Any, leaf: Callable[[Any], Convert], checks_nulls: bool) -> Convert | None:
    def of_field(field: Any) -> Convert | None:
        convert = _deep(field.type, leaf, checks_nulls)
        if not checks_nulls or field.nullable:
            return convert
        return lambda value: (convert or _unchanged)(_required(value))

    if _crosses_as_storage(kind):
        return _deep(kind.storage_type, leaf, checks_nulls)
    convert: Convert | None = None
    if _is_ours(kind):
        convert = leaf(kind)
    elif pa.types.is_map(kind):
        key, item = _deep(kind.key_type, leaf, checks_nulls), of_field(kind.item_field)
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
    """Nanoseconds, from one value read twice: in microseconds, and in nanoseconds modulo 2**64.

    An INT96 timestamp has more range and precision together than any one Arrow type.
    """
    if isinstance(coarse, dict):
        return dict(join_int96([*coarse.items()], [*wrapped.items()]))
    if isinstance(coarse, list | tuple):
        return list(map(join_int96, coarse, wrapped))
    if type(coarse) is int and coarse != wrapped:  # any other integer is the same in both
        return coarse * 1000 + (wrapped - coarse * 1000) % 2**64
    return coarse
