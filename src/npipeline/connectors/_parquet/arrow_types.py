"""Chooses the Arrow type of a column, from an annotation or from values. It imports pyarrow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, get_args, get_origin
from uuid import UUID

import pyarrow as pa  # type: ignore[import-untyped]

from npipeline.connectors._nanoseconds import nanoseconds_of
from npipeline.connectors._rows import alternatives, fields_of, is_row_class

_DECIMAL = pa.decimal128(38, 18)
SCALARS = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    Decimal: _DECIMAL,
    date: pa.date32(),
    timedelta: pa.duration("us"),
}
_LIST_VIEWS = pa.ListViewType | pa.LargeListViewType
PLACEHOLDER = pa.field("empty", pa.null(), metadata={"npipeline": "placeholder"})
"""We write this column if the rows have none, because Parquet needs a column to count rows."""
MAX_KEYS = 1000
"""If the dicts of a column have more distinct keys than this, we store a map and not a struct."""


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | _LIST_VIEWS)


def with_leaves(kind: Any, change: Callable[[Any], Any], *, loosen: bool = False) -> Any:
    """Apply `change` to each scalar type in `kind`. With `loosen`, allow nulls and any list size."""

    def field(old: Any) -> Any:
        new = old.with_type(with_leaves(old.type, change, loosen=loosen))
        return new.with_nullable(True) if loosen else new

    if pa.types.is_map(kind):
        return pa.map_(field(kind.key_field).with_nullable(False), field(kind.item_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(field(kind.value_field))
    if isinstance(kind, _LIST_VIEWS):
        view = pa.list_view if pa.types.is_list_view(kind) else pa.large_list_view
        return view(field(kind.value_field))
    if is_list(kind):
        return pa.list_(field(kind.value_field), -1 if loosen else getattr(kind, "list_size", -1))
    if pa.types.is_struct(kind):
        return pa.struct([field(member) for member in kind])
    return change(kind)


def declared_type(hint: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Return the Arrow type of an annotation, or None if it must be inferred from the values."""
    types, _ = alternatives(hint)
    if len(types) != 1 or types[0] in enclosing:
        return None
    hint = types[0]
    if is_row_class(hint):
        members = {
            field.name: declared_type(field.hint, (*enclosing, hint)) for field in fields_of(hint)
        }
        return None if not members or None in members.values() else pa.struct(members)
    arguments = [declared_type(argument, enclosing) for argument in get_args(hint)]
    if not arguments:
        return pa.string() if hint is UUID else SCALARS.get(hint)
    if get_origin(hint) in (list, set, frozenset, Sequence) and None not in arguments:
        return pa.list_(*arguments)
    if get_origin(hint) in (dict, Mapping) and None not in arguments:
        return pa.map_(*arguments)
    return None


def inferred_type(values: list[Any], hint: Any = Any) -> Any:
    """Infer a type that is wide enough for later values too. In a mixed column, the first decides.

    Raises pyarrow's error if the first value has no type at all.
    """
    values = [value for value in values if value is not None]
    if not values:
        fallbacks: dict[Any, Any] = {datetime: pa.timestamp("us"), time: pa.time64("us")}
        return fallbacks.get(next(iter(alternatives(hint)[0]), None), pa.null())
    first = values[0]
    if isinstance(first, dict):
        return _type_of_dicts([value for value in values if isinstance(value, dict)])
    if isinstance(first, list):
        lists = (value for value in values if isinstance(value, list))
        return pa.list_(inferred_type([member for value in lists for member in value]))
    if isinstance(first, datetime | time | timedelta):
        unit = "ns" if any(map(nanoseconds_of, values)) else "us"
        if isinstance(first, datetime):
            return pa.timestamp(unit, "UTC" if first.tzinfo else None)  # later zones may differ
        return pa.time64(unit) if isinstance(first, time) else pa.duration(unit)
    if type(first) is int:
        classes = set(map(type, values))
        first = Decimal() if Decimal in classes else 0.0 if float in classes else first
    return SCALARS[type(first)] if type(first) in SCALARS else pa.infer_type([first])


def _type_of_dicts(dicts: list[dict[Any, Any]]) -> Any:
    members: dict[Any, list[Any]] = {}
    for each in dicts:
        for key, member in each.items():
            members.setdefault(key, []).append(member)
    if 0 < len(members) <= MAX_KEYS and all(isinstance(key, str) for key in members):
        return pa.struct({key: inferred_type(values) for key, values in members.items()})
    # Parquet has no struct without fields, but a map may be empty.
    return pa.map_(
        inferred_type([*members] or [""]),
        inferred_type([member for values in members.values() for member in values]),
    )


def borrowed(field: Any) -> Any:
    """Adapt a field of an input file for writing, by dropping what plain values do not preserve."""

    def leaf(kind: Any) -> Any:
        if isinstance(kind, pa.ExtensionType):
            return kind.storage_type
        if pa.types.is_dictionary(kind):  # the order of its categories is not in the rows
            return pa.dictionary(kind.index_type, kind.value_type)
        return kind

    return field.with_type(with_leaves(field.type, leaf))


def widened(field: Any) -> Any:
    """Widen a field of an input file to the type that we would infer, such as int8 to int64."""

    def leaf(kind: Any) -> Any:
        types = pa.types
        if types.is_dictionary(kind):
            return leaf(kind.value_type)
        if types.is_integer(kind) and kind != pa.uint64():
            return pa.int64()
        if types.is_floating(kind):
            return pa.float64()
        if types.is_fixed_size_binary(kind):
            return pa.binary()
        if types.is_decimal(kind) and kind.scale <= 18 and kind.precision - kind.scale <= 20:
            return _DECIMAL
        if getattr(kind, "unit", None) in ("s", "ms"):
            if types.is_timestamp(kind):
                return pa.timestamp("us", kind.tz)
            return pa.time64("us") if types.is_time(kind) else pa.duration("us")
        return kind

    return field.with_type(with_leaves(field.type, leaf, loosen=True)).with_nullable(True)
