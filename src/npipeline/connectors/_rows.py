"""Builds, validates and takes apart rows: dicts, dataclasses, attrs classes and pydantic models.

No error message shows a row's values.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from typing_extensions import TypedDict, TypeVar

from npipeline import ConfigurationError
from npipeline._text import brief, kind_of, without_values
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._nanoseconds import nanoseconds_of

Row = TypeVar("Row", default=dict[str, Any])

_SCALARS = frozenset([str, int, float, bool, NoneType, Decimal, date, datetime])


class Field(NamedTuple):
    name: str
    hint: Any
    """This is `Any` if the class has its own converter, which must see the original value."""
    required: bool
    aliases: tuple[str, ...] = ()


def rows_of(item: Any) -> Sequence[Any]:
    """Return the rows in an item. A list is a batch of rows, and anything else is one row."""
    return item if isinstance(item, list) else (item,)


def is_row_class(cls: Any) -> bool:
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or _is_attrs(cls) or _is_model(cls)
    )


def fields_of(row_type: Any) -> list[Field]:
    """Return the fields that the constructor of `row_type` takes."""
    if not is_row_class(row_type):
        raise ConfigurationError(
            f"row_type must be a dataclass, an attrs class or a pydantic model, not {row_type!r}. "
            "Leave it out to use dicts."
        )
    if _is_model(row_type):
        return _model_fields(row_type)
    try:
        hints = get_type_hints(row_type, include_extras=True)
    except NameError as error:
        raise ConfigurationError(
            f"The annotations of {row_type.__name__} cannot be resolved: {error}. Define or import "
            "that name at the top level of the class's module."
        ) from None
    if _is_attrs(row_type):
        nothing = sys.modules["attr"].NOTHING
        return [
            Field(
                field.alias,
                Any if field.converter else hints.get(field.name, field.type or Any),
                field.default is nothing,
            )
            for field in row_type.__attrs_attrs__
            if field.init
        ]
    missing = dataclasses.MISSING
    return [
        Field(
            field.name,
            hints[field.name],
            field.default is missing and field.default_factory is missing,
        )
        for field in dataclasses.fields(row_type)
        if field.init
    ]


def _model_fields(model: Any) -> list[Field]:
    from pydantic import BeforeValidator, PlainValidator, WrapValidator

    converted = {
        name
        for validator in model.__pydantic_decorators__.field_validators.values()
        if validator.info.mode != "after"
        for name in validator.info.fields
    }
    fields = []
    for name, info in model.model_fields.items():
        converts = name in converted or any(
            isinstance(note, BeforeValidator | PlainValidator | WrapValidator)
            for note in info.metadata
        )
        choices = getattr(info.validation_alias, "choices", [info.validation_alias])
        aliases = tuple(alias for alias in choices if isinstance(alias, str))
        fields.append(
            Field(name, Any if converts else info.annotation, info.is_required(), aliases)
        )
    return fields


def alternatives(hint: Any) -> tuple[list[Any], bool]:
    """Return the types that `hint` allows, without unions or aliases, and whether it allows None."""
    found, pending = [], [hint]
    while pending:
        hint = pending.pop()
        if get_origin(hint) is Annotated:
            pending.append(get_args(hint)[0])
        elif get_origin(hint) in (Union, UnionType):
            pending += reversed(get_args(hint))
        elif hasattr(hint, "__supertype__"):  # This is a NewType.
            pending.append(hint.__supertype__)
        elif type(hint).__name__ == "TypeAliasType":
            pending.append(hint.__value__)
        else:
            found.append(hint)
    return [hint for hint in found if hint is not NoneType], NoneType in found


def row_builder(row_type: Any) -> Callable[[Any], Any]:
    """Return a function that validates plain data and builds a `row_type`, or raises `InvalidValue`.

    It converts values even for strict fields, because a file or table cannot hold every Python
    type.
    """
    if row_type is None:
        return lambda data: data
    adapter = adapter_of(row_type)
    validate = adapter.validator.validate_python

    def build(data: Any) -> Any:
        try:
            return validate(data, strict=False, by_name=True)
        except Exception as error:
            invalid = explain_validation_error(
                error, data, type_name(row_type), adapter.core_schema
            )
        raise invalid

    return build


def adapter_of(row_type: Any) -> Any:
    """Return pydantic's `TypeAdapter` for the row type, which may also contain attrs classes."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter: Any = TypeAdapter(_with_attrs_support(row_type))
        adapter.validator.validate_python  # noqa: B018  (raises if an annotation is undefined)
    except (PydanticUserError, RecursionError) as error:
        raise ConfigurationError(
            f"{type_name(row_type)} cannot be a row_type: {str(error).split('. ')[0]}. Use field "
            "types that pydantic can validate, or read dicts and convert them in a transform."
        ) from None
    return adapter


def type_name(row_type: Any) -> str:
    return getattr(row_type, "__name__", repr(row_type))


def _with_attrs_support(hint: Any) -> Any:
    """Return `hint` with each attrs class replaced by a type that pydantic can build."""
    from pydantic import AfterValidator

    if _is_attrs(hint):
        members = {}
        for field in fields_of(hint):
            member = _with_attrs_support(field.hint)
            members[field.name] = member if field.required else NotRequired[member]
        shape = TypedDict(hint.__name__, members)  # type: ignore[misc]
        return Annotated[shape, AfterValidator(lambda values: hint(**values))]
    arguments = tuple(map(_with_attrs_support, get_args(hint)))
    if all(map(operator.is_, arguments, get_args(hint))):
        return hint
    origin = get_origin(hint)
    return (Union if origin is UnionType else origin)[arguments]


def as_mapping(row: Any) -> Mapping[Any, Any]:
    """Return a row's values by column name. Raise `InvalidValue` if it is not a row."""
    if type(row) is dict:
        return row
    convert = _converter(type(row))  # type: ignore[arg-type]
    if convert is None:
        raise InvalidValue(
            f"{kind_of(row)} is not a row. Pass a dict, a dataclass, an attrs or pydantic object, "
            "or a list of them."
        )
    return convert(row)


def as_columns(rows: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """Return the values of each column, without making a mapping of each row.

    Return None unless the rows are dicts with the same keys, or of one dataclass or attrs class.
    """
    cls = type(first := rows[0])
    if set(map(type, rows)) != {cls}:
        return None
    if cls is dict and all(map(first.keys().__eq__, map(dict.keys, rows))):
        return {name: list(map(operator.itemgetter(name), rows)) for name in first}
    if not is_row_class(cls) or _is_model(cls) or issubclass(cls, Mapping):
        return None
    return {column: list(map(operator.attrgetter(name), rows)) for column, name in _attributes(cls)}


@functools.lru_cache(maxsize=256)
def _converter(cls: Any) -> Callable[[Any], Mapping[Any, Any]] | None:
    if issubclass(cls, Mapping):
        return dict
    if _is_model(cls):
        return operator.methodcaller("model_dump")
    if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return operator.methodcaller("_asdict")
    if not is_row_class(cls):
        return None
    names = _attributes(cls)
    return lambda row: {column: getattr(row, name) for column, name in names}


def _attributes(cls: Any) -> list[tuple[str, str]]:
    if _is_attrs(cls):
        return [(field.alias, field.name) for field in cls.__attrs_attrs__]
    return [(field.name, field.name) for field in dataclasses.fields(cls)]


def columns_of(row_type: Any) -> list[str]:
    """Return the columns that `as_mapping` gives for an instance of `row_type`."""
    fields_of(row_type)  # This refuses anything that is not a row class.
    if not _is_model(row_type):
        return [column for column, _ in _attributes(row_type)]
    by_alias = row_type.model_config.get("serialize_by_alias")
    return [
        (by_alias and info.serialization_alias) or name
        for name, info in row_type.model_fields.items()
        if not info.exclude
    ] + list(row_type.model_computed_fields)


def plain(value: Any, for_json: bool = False) -> Any:
    """Convert rows to dicts, collections to lists and enums to their values, at any depth.

    With `for_json`, a pydantic model is converted by its own JSON settings.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return plain(value.value, for_json)
    convert = _converter(type(value))  # type: ignore[arg-type]
    if convert is not None:
        if for_json and (text := own_json(value)) is not None:
            return json.loads(text)
        members = convert(value).items()
        if for_json:  # a key may be a time too
            return {
                plain(key, True) if _has_nanoseconds(key) else key: plain(member, True)
                for key, member in members
            }
        return {key: plain(member) for key, member in members}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(member, for_json) for member in value]
    if for_json and _has_nanoseconds(value):
        return value.isoformat()
    return value


def _has_nanoseconds(value: object) -> bool:
    """Return whether `value` is a time with nanoseconds, which pydantic would cut off."""
    return isinstance(value, datetime | time | timedelta) and nanoseconds_of(value) > 0


def jsonable(value: Any) -> Any:
    """Return the JSON form of a value that the `json` module does not know, such as a date."""
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(plain(value, for_json=True), inf_nan_mode="constants")
    except (ValueError, RecursionError) as error:
        raise InvalidValue(
            f"{kind_of(value)} has no form as text ({without_values(str(error), value)}). Convert "
            "it in a transform."
        ) from None


def own_json(row: Any) -> str | None:
    """Return the JSON that a pydantic model or dataclass writes for itself, or None for other rows.

    The result is also None if pydantic would turn NaN or infinity into null, unless the model asks
    for that.
    """
    cls = type(row)
    if not hasattr(cls, "__pydantic_serializer__"):
        return None
    if _is_model(cls):
        if _is_overridden(cls.model_dump) and not _is_overridden(cls.model_dump_json):
            return None  # the override may keep a secret out, and model_dump_json does not call it
        text: str = row.model_dump_json(fallback=jsonable)
    else:
        text = cls.__pydantic_serializer__.to_json(row, fallback=jsonable).decode()
    return None if "null" in text and _has_nan_or_infinity(row, False) else text


def _is_overridden(method: Any) -> bool:
    return bool(method.__module__ != "pydantic.main")


def _has_nan_or_infinity(value: Any, is_intended: bool) -> bool:
    if isinstance(value, float):
        return not (is_intended or math.isfinite(value))
    if value is None or isinstance(value, str | int):
        return False
    cls = type(value)
    if hasattr(cls, "__pydantic_serializer__"):
        config = cls.model_config if _is_model(cls) else cls.__pydantic_config__
        is_intended = "ser_json_inf_nan" in config
    if _is_model(cls):
        members = [*vars(value).values(), value.__pydantic_extra__]
        members += [getattr(value, name) for name in cls.__pydantic_computed_fields__]
    elif convert := _converter(cls):  # type: ignore[arg-type]
        members = list(convert(value).values())
    else:
        members = list(value) if isinstance(value, list | tuple | set | frozenset) else []
    return any(_has_nan_or_infinity(member, is_intended) for member in members)


def column_names(names: Iterable[Any]) -> list[str]:
    """Return `names` as a list. Raise `InvalidValue` unless they are distinct, non-empty strings."""
    listed = list(names)
    if (
        isinstance(names, str)
        or not listed
        or not all(isinstance(name, str) and name for name in listed)
        or len(set(listed)) < len(listed)
    ):
        keys = [name if isinstance(name, str) else type(name) for name in listed]
        shown = brief(names if isinstance(names, str) else keys, most_elements=30)
        raise InvalidValue(
            f"{shown} cannot name the columns. Use a list of distinct, non-empty strings."
        )
    return listed


def columns_option(option: str, names: Iterable[str]) -> list[str]:
    try:
        return column_names(names)
    except InvalidValue as invalid:
        raise ConfigurationError(f"{option}: {invalid.problem}") from None


def unexpected_column(row: Mapping[Any, Any], columns: Iterable[str], fix: str) -> InvalidValue:
    known = list(columns)
    column = next(name for name in row if name not in known)
    return InvalidValue(
        f"this column is not one of {brief(known, most_elements=30)}. "
        f"Remove it from the row, or {fix}.",
        str(column),
    )


def _is_attrs(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__attrs_attrs__")


def _is_model(cls: Any) -> bool:
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_dump")


_MAY_QUOTE_THE_VALUE = ("value_error", "assertion_error", "union_tag_invalid", "uuid_parsing")


def explain_validation_error(
    error: Exception, data: Any, type_name: str, schema: Mapping[str, Any]
) -> InvalidValue:
    """Describe why `data` is not a valid row. If the class's own code raised, that is the cause.

    A `ValidationError` is never the cause, as a traceback would print the values in it.
    """
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        reason = f"{type(error).__name__}: {without_values(str(error), data)}"
        invalid = InvalidValue(f"{type_name} refused the row ({reason}). Correct the row.")
        invalid.__cause__ = error
        return invalid
    first = error.errors()[0]
    reason, is_custom = first["msg"], "url" not in first
    if is_custom or first["type"] in _MAY_QUOTE_THE_VALUE:
        reason = without_values(reason, data)
    problem = f"the value does not fit ({reason})"
    invalid = InvalidValue(
        f"{'a value is missing' if first['type'] == 'missing' else problem}. "
        f"Correct the row, or change {type_name}.",
        _column(first["loc"], first["type"], schema),
    )
    cause = first.get("ctx", {}).get("error")
    invalid.__cause__ = cause if isinstance(cause, Exception) else None
    return invalid


def _column(path: tuple[int | str, ...], kind: str, schema: Mapping[str, Any]) -> str | None:
    """Return the dotted path to a value. A dict's key is shown as `*`, since it may be data."""
    if len(path) > 1 and any(part.get("type") == "dict" for part in schema_parts(schema)):
        declared = {name for part in schema_parts(schema) for name in _strings(part)}
        declared.update(map(str, path[-1:] if kind == "missing" else ()))
        path = (
            path[0],
            *(key if isinstance(key, int) or key in declared else "*" for key in path[1:]),
        )
    return ".".join(map(str, path)) or None


def _strings(part: Mapping[str, Any]) -> list[str]:
    return [text for text in (*part, *part.values()) if isinstance(text, str)]


def schema_parts(schema: Any) -> Iterator[Mapping[str, Any]]:
    """Yield every dict in a pydantic core schema."""
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, dict):
                yield part
            pending += part.values() if isinstance(part, dict) else part
