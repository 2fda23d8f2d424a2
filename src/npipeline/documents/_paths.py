"""What a dotted path means. Expressions, queries and sorts each treat arrays in their own way."""

from __future__ import annotations

from typing import Any, TypeAlias

from npipeline.documents._values import MISSING, Document

Path: TypeAlias = tuple[str, ...]


def follow(value: Any, path: Path) -> Any:
    """As in `"$a.b"`: an array gives the array of what its objects have at the rest of the path."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is list:
            rest = path[depth:]
            found = [follow(item, rest) for item in value if type(item) is dict]
            return [item for item in found if item is not MISSING]
        else:
            return MISSING
    return value


def candidates(value: Any, path: Path, *, expand: bool = True) -> list[Any]:
    """As in a query: all that the path may stand for. `expand` adds a final array's elements."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is list:
            return _array_candidates(value, path[depth:], expand)
        else:
            return [MISSING]
    return [*value, value] if expand and type(value) is list else [value]


def _array_candidates(array: list[Any], path: Path, expand: bool) -> list[Any]:
    found = []
    for item in array:
        if type(item) is dict:
            found += candidates(item, path, expand=expand)
    item = element_at(array, path[0])
    if item is not MISSING and len(path) == 1:
        found.append(item)
    elif type(item) in (dict, list):
        found += candidates(item, path[1:], expand=expand)
    return found


def is_position(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10 and name == str(int(name))


def element_at(array: list[Any], name: str) -> Any:
    return array[int(name)] if is_position(name) and int(name) < len(array) else MISSING


def nested(value: Any, path: Path) -> Any:
    """As in `$unwind`: through objects only."""
    for name in path:
        if type(value) is not dict:
            return MISSING
        value = value.get(name, MISSING)
    return value


def with_field(document: Any, path: Path, value: Any) -> Document:
    """A copy with `value` at `path`, or without the field. Objects replace what is in the way."""
    name = path[0]
    changed: Document = document.copy() if type(document) is dict else {}
    if len(path) > 1:
        changed[name] = with_field(changed.get(name), path[1:], value)
    elif value is MISSING:
        changed.pop(name, None)
    else:
        changed[name] = value
    return changed
