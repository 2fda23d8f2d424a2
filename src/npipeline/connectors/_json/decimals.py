"""Gives a `Decimal` field the digits of a JSON number, which a float would lose: 19.90 is not 19.9.

pydantic's own parser reads every fraction as a float. So the record is parsed first, and the row
type's schema says where its `Decimal` fields are. Every other number stays a plain float.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

_Schema: TypeAlias = Mapping[str, Any]
_Restore: TypeAlias = Callable[[Any], Any]

_WRAPPERS = ("schema", "json_schema", "lax_schema", "arguments_schema")
_SEQUENCES = ("list", "set", "frozenset", "tuple", "generator", "deque")


class _FloatWithText(float):
    """A float whose `str()` is its original text, because pydantic makes a `Decimal` from that."""

    text: str

    def __str__(self) -> str:
        return self.text


class DecimalRestorer:
    """Restores the digits of numbers. Parse a record with `parse_float`, then pass it to `restore`.

    With `as_text`, the digits are put back as a string, for a record that is written as JSON again.
    """

    def __init__(self, schema: _Schema, as_text: bool) -> None:
        self._as_text = as_text
        self._texts: dict[int, tuple[float, str]] = {}  # Keeping each float makes its id unique.
        self.forget = self._texts.clear
        self._definitions = {part["ref"]: part for part in schema.get("definitions", ())}
        self._compiled: dict[str, _Restore | None] = {}
        self.restore: _Restore = self._compile(schema) or (lambda value: value)

    def parse_float(self, text: str) -> float:
        number = float(text)
        self._texts[id(number)] = number, text
        return number

    def has_floats(self) -> bool:
        return bool(self._texts)

    def _text(self, value: Any) -> Any:
        found = self._texts.get(id(value))
        return value if found is None else found[1]

    def _with_text(self, value: Any) -> Any:
        found = self._texts.get(id(value))
        if found is None:
            return value
        number = _FloatWithText(value)
        number.text = found[1]
        return number

    def _with_text_throughout(self, value: Any) -> Any:
        return _in_members(self._with_text_throughout, (list, dict))(self._with_text(value))

    def _compile(self, schema: _Schema) -> _Restore | None:
        """Return a function that restores the decimals in a value of `schema`, or None if it has none."""
        kind = schema.get("type", "")
        if kind == "decimal":
            return self._text if self._as_text else self._with_text
        if kind == "definition-ref":
            return self._compile_definition(schema["schema_ref"])
        if kind in ("union", "tagged-union"):
            choices = schema["choices"]
            choices = choices.values() if isinstance(choices, dict) else choices
            parts = [choice[0] if isinstance(choice, tuple) else choice for choice in choices]
            rivals = ("float", "any", "str") if self._as_text else ("float", "any")
            if any(part["type"] in rivals for part in parts):  # that choice would get the number
                parts = [part for part in parts if part["type"] != "decimal"]
            return _in_turn([self._compile(part) for part in parts])
        if "fields" in schema and kind != "dataclass":  # A dataclass lists only names there.
            return self._compile_fields(schema["fields"])
        if kind in _SEQUENCES:
            items = schema.get("items_schema", {})
            if isinstance(items, list) and "variadic_item_index" not in schema:
                return self._compile_fields([{"schema": item} for item in items])
            inner = self._compile(items[-1] if isinstance(items, list) else items)
            return inner and _in_members(inner, list)
        if kind == "dict":
            inner = self._compile(schema.get("values_schema", {}))
            return inner and _in_members(inner, dict)
        wrapped = next((schema[key] for key in _WRAPPERS if key in schema), None)
        if isinstance(wrapped, list):
            return self._compile_fields(wrapped)
        if wrapped is None:
            return None
        if kind in ("function-before", "function-wrap") and not self._as_text:
            # The function may move numbers about, so any of them may reach a Decimal.
            return self._compile(wrapped) and self._with_text_throughout
        return self._compile(wrapped)

    def _compile_definition(self, name: str) -> _Restore | None:
        compiled = self._compiled
        if name not in compiled:
            # A recursive type meets this placeholder, which looks the result up when it is called.
            compiled[name] = lambda value: (compiled[name] or (lambda same: same))(value)
            compiled[name] = self._compile(self._definitions[name])
        return compiled[name]

    def _compile_fields(self, fields: Any) -> _Restore | None:
        steps = []
        for key, field in fields.items() if isinstance(fields, dict) else enumerate(fields):
            if inner := self._compile(field["schema"]):
                alias = field.get("validation_alias", [])
                is_choices = isinstance(alias, list) and all(isinstance(one, list) for one in alias)
                paths = alias if is_choices else [[alias] if isinstance(alias, str) else alias]
                by_name_only = field.get("type") == "dataclass-field"
                names = dict.fromkeys([field.get("name", key), *([] if by_name_only else [key])])
                steps += [_at(path, inner) for path in (*paths, *([name] for name in names))]
        return _in_turn(steps)


def _at(path: Sequence[str | int], restore: _Restore) -> _Restore:
    key, inner = path[0], _at(path[1:], restore) if path[1:] else restore

    def in_object(value: Any) -> Any:
        if type(value) is dict and key in value:
            value[key] = inner(value[key])
        return value

    def in_array(value: Any) -> Any:
        if type(value) is list and -len(value) <= int(key) < len(value):
            value[int(key)] = inner(value[int(key)])
        return value

    return in_object if isinstance(key, str) else in_array


def _in_members(restore: _Restore, kinds: type | tuple[type, ...]) -> _Restore:
    def in_members(value: Any) -> Any:
        if not isinstance(value, kinds):
            return value
        if isinstance(value, dict):
            return {key: restore(member) for key, member in value.items()}
        return list(map(restore, value))  # type: ignore[call-overload]

    return in_members


def _in_turn(steps: Sequence[_Restore | None]) -> _Restore | None:
    needed = [step for step in steps if step]

    def in_turn(value: Any) -> Any:
        for step in needed:
            value = step(value)
        return value

    return in_turn if len(needed) > 1 else next(iter(needed), None)
