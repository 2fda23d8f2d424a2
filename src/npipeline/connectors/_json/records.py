"""Converts one record to and from JSON, in the same way for a file, a request and a message."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import jiter

from npipeline import NPipelineError
from npipeline._text import kind_of, without_values
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._files.listing import PartitionFields, with_partition
from npipeline.connectors._json.decimals import DecimalRestorer
from npipeline.connectors._rows import (
    adapter_of,
    explain_validation_error,
    jsonable,
    own_json,
    schema_parts,
    type_name,
)

Dumps: TypeAlias = Callable[[Any], str | bytes]


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=jsonable).encode


def to_json(
    value: Any, dumps: Dumps | None = None, fix: str = "Convert the value in a transform."
) -> bytes:
    """Encode `value` as UTF-8 JSON, with `dumps` if given. On failure, raise `InvalidValue` with `fix`."""
    try:
        if dumps is not None:
            text = dumps(value)
        else:
            text = (type(value) is not dict and own_json(value)) or _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        problem = without_values(str(error), value)
        raise InvalidValue(f"{kind_of(value)} cannot be written as JSON ({problem}). {fix}") from (
            error if dumps else None
        )
    # For a lone surrogate, Python's escape is also JSON's.
    return text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text


# This finds an exponent of three digits or more. A pattern that begins with one letter is far quicker.
_LONG_EXPONENT = re.compile(r"e[-+0-9][0-9][0-9]+(?<![-+][0-9]{2})(?![^\s,\]}])").search
_EXACT = frozenset({str, int, bool, type(None)})
_REFUSED = object()


class RecordParser:
    """Parses JSON records into rows, under the row type's own strictness and settings.

    `syntax_fix` is the advice in an error about invalid JSON, and `shape_fix` is the advice in an
    error about a record that is not an object. A record is given the `partition` fields it lacks.
    """

    def __init__(
        self,
        row_type: Any,
        loads: Callable[[str], Any] | None,
        syntax_fix: str,
        shape_fix: str,
        partition: PartitionFields | None = None,
    ) -> None:
        self._syntax_fix, self._shape_fix = syntax_fix, shape_fix
        self._row_type, self._has_own_loads = row_type, loads is not None
        self._partition = partition
        self._decimals = None
        if row_type is not None:
            adapter = adapter_of(row_type)
            self._schema, self._validator = adapter.core_schema, adapter.validator
            parts = list(schema_parts(self._schema))
            kinds = [part.get("type") for part in parts]
            # A strict date field takes a string only from JSON, and a validator may ask for the
            # mode. Any other type judges parsed values alike, and is spared a second parse.
            self._needs_json = any(part.get("strict") is True for part in parts) or (
                ("with-info" in kinds or "json-or-python" in kinds) and "decimal" not in kinds
            )
            if loads is None and "decimal" in kinds:
                self._decimals = DecimalRestorer(self._schema, as_text=self._needs_json)
        decoder = json.JSONDecoder(
            object_pairs_hook=_without_duplicates,
            parse_float=self._decimals.parse_float if self._decimals else _float_in_range,
        )
        self._decode = decoder.decode
        self._loads = loads or self._parse_quickly

    def row(self, raw: str) -> Any:
        digits = self._decimals
        if digits:
            digits.forget()
        try:
            data = self._loads(raw)
        except InvalidValue:
            raise
        except RecursionError:
            raise InvalidValue("the record is nested too deeply. Flatten it.") from None
        except Exception as error:  # whatever `loads` raises, it is about this record
            invalid = self._unreadable(raw, error)
            raise invalid from invalid.__cause__
        if self._partition:
            data = with_partition(data, self._partition)
        if self._row_type is None:
            if type(data) is not dict and isinstance(data, list | str | int | float | None):
                raise InvalidValue(f"{kind_of(data)} is not a JSON object. {self._shape_fix}")
            return data
        try:
            if digits and digits.has_floats():
                data = digits.restore(data)
            if self._needs_json and (text := self._as_json(data, raw)):
                return self._validator.validate_json(text, by_name=True)
            return self._validator.validate_python(data, by_name=True)
        except Exception as error:
            invalid = explain_validation_error(error, data, type_name(self._row_type), self._schema)
        raise invalid

    def _parse_quickly(self, raw: str) -> Any:
        """Parse with jiter, which is twice as quick, unless only the `json` module can judge `raw`.

        jiter refuses lone surrogates and more than 200 levels, and would read 1e400 as infinity.
        """
        try:
            data = jiter.from_json(raw.encode(), catch_duplicate_keys=True, cache_mode="keys")
        except ValueError:
            data = _REFUSED
        if type(data) is dict and _EXACT.issuperset(map(type, data.values())):
            return data
        if self._decimals:  # It needs each float's digits, and later records will be like this one.
            self._loads = self._decode
        elif data is not _REFUSED and not _LONG_EXPONENT(raw.replace("E", "e")):
            return data
        return self._decode(raw)

    def _as_json(self, data: Any, raw: str) -> str | None:
        """Return `data` as JSON text, or None if `loads` made values that JSON lacks, such as dates."""
        if not self._decimals and not self._has_own_loads and not self._partition:
            return raw
        try:
            return json.dumps(data)
        except TypeError:
            return None

    def _unreadable(self, raw: str, error: Exception) -> InvalidValue:
        """Describe why parsing failed. We word syntax errors, as `loads` calls every record line 1."""
        try:
            data = json.loads(raw)
        except json.JSONDecodeError as syntax:
            problem = f"{syntax.msg.removesuffix(' at')} at character {syntax.pos + 1}"
            return InvalidValue(f"not JSON: {problem}. {self._syntax_fix}")
        except (ValueError, RecursionError):
            data = raw
        problem = without_values(str(error), data)
        fix = "" if isinstance(error, NPipelineError) else ". Correct it."
        invalid = InvalidValue(f"the record cannot be read: {problem}{fix}")
        invalid.__cause__ = error
        return invalid


def _float_in_range(text: str) -> float:
    """Refuse a number such as 1e400 or 1e-400, which `float` would turn into infinity or zero."""
    number = float(text)
    if math.isinf(number) or (not number and text.lower().partition("e")[0].strip("-0.")):
        raise InvalidValue("a number is beyond the range of a float. Read it into a Decimal field.")
    return number


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InvalidValue(
            "this key appears twice. Remove one, or pass loads=json.loads to keep the last.", key
        )
    return record
