"""Works out which columns a row type can use, so that a source need not read the others."""

from __future__ import annotations

from typing import Any

from npipeline.connectors._rows import fields_of, is_row_class

_WRAPPERS = {"model", "dataclass", "function-after"}
"""The kinds of pydantic schema that hand the record to an inner schema without looking at it."""


def needed_columns(row_type: Any) -> set[str] | None:
    """None if it may look at any column, as a model does that has `extra=` or a validator."""
    if not is_row_class(row_type):
        return None
    if hasattr(row_type, "__attrs_attrs__"):
        return {field.name for field in fields_of(row_type)}
    from pydantic import PydanticUserError, TypeAdapter

    try:
        schema: Any = TypeAdapter(row_type).core_schema
    except PydanticUserError:  # it has a field of an attrs class
        return {*getattr(row_type, "__dataclass_fields__", ())} or None
    if schema["type"] == "definitions":
        definitions = {each["ref"]: each for each in schema["definitions"]}
        schema = definitions.get(schema["schema"].get("schema_ref"), schema["schema"])
    while schema["type"] in _WRAPPERS:
        extra = schema.get("config", {}).get("extra_fields_behavior")
        if extra in ("allow", "forbid") or schema.get("custom_init"):
            return None
        schema = schema["schema"]
    if schema["type"] == "dataclass-args":
        fields = {field["name"]: field for field in schema["fields"]}
    elif schema["type"] == "model-fields":
        fields = schema["fields"]
    else:
        return None
    return {*fields}.union(*(_names_in(field.get("validation_alias")) for field in fields.values()))


def _names_in(alias: Any) -> set[str]:
    """An alias is a name, a path, or a list of paths."""
    if isinstance(alias, list):
        return set().union(*map(_names_in, alias))
    return {alias} if isinstance(alias, str) else set()
