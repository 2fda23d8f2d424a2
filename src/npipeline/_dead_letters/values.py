"""Items as JSON. What JSON has no word for becomes an object with a `$type`."""

from __future__ import annotations

import base64
import datetime as dt
import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from npipeline._dead_letters import classes
from npipeline._dead_letters.errors import BadValue
from npipeline._errors import describe_error

MAX_DEPTH = 100
_MAX_PLAIN_INT_BITS = 2048  # Python refuses to read or write very long decimal numbers


def _to_base64(value: bytes) -> str:
    return base64.b64encode(value).decode("ascii")


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


# Exact type: its tag, then how to get to and from the tag's "value".
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", lambda value: [*value.as_integer_ratio()], lambda pair: Fraction(*pair)),
    bytes: ("bytes", _to_base64, _from_base64),
    bytearray: ("bytearray", _to_base64, lambda text: bytearray(_from_base64(text))),
    UUID: ("uuid", str, UUID),
    dt.timedelta: (
        "timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posix_path", str, PurePosixPath),
    PureWindowsPath: ("windows_path", str, PureWindowsPath),
    IPv4Address: ("ipv4", str, IPv4Address),
    IPv6Address: ("ipv6", str, IPv6Address),
}
_SCALAR_READERS = {tag: read for tag, _, read in _SCALARS.values()}
_MOMENTS: dict[str, Any] = {"datetime": dt.datetime, "date": dt.date, "time": dt.time}
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (dict, OrderedDict, Counter, defaultdict)
}
_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str, Decimal)}
_CLASS_KINDS = ("dataclass", "namedtuple", "attrs", "pydantic")


def encode(value: Any, depth: int = 0) -> Any:
    """Raises `BadValue` for what would not come back as it is."""
    cls = type(value)
    if (
        value is None
        or cls in (str, bool)
        or (cls is int and value.bit_length() <= _MAX_PLAIN_INT_BITS)
        or (cls is float and math.isfinite(value))
    ):
        return value
    if cls in _SCALARS:
        tag, write, _ = _SCALARS[cls]
        return {"$type": tag, "value": write(value)}
    if depth >= MAX_DEPTH:
        raise BadValue(f"contains itself, or is nested over {MAX_DEPTH} deep. Flatten the item.")
    if cls is list:
        return _each(encode, value, depth + 1)
    if cls is dict and "$type" not in value and all(type(key) is str for key in value):
        return _by_name(encode, value, "[{!r}]", depth + 1)
    if cls is SimpleNamespace:
        return {"$type": "namespace", "value": _by_name(encode, vars(value), ".{}", depth + 1)}
    if cls in _COLLECTIONS.values():
        node = {"$type": cls.__name__, "value": _each(encode, value, depth + 1)}
        return node | {"maxlen": value.maxlen} if cls is deque else node
    if cls in _MAPPINGS.values():
        return _encode_mapping(value, depth + 1)
    if kind := classes.kind_of(cls):
        return _encode_instance(value, kind, depth + 1)
    return _encode_moment(value)


def _encode_mapping(value: Any, depth: int) -> dict[str, Any]:
    keys, values = _each(encode, value, depth), _each(encode, value.values(), depth)
    pairs = [list(pair) for pair in zip(keys, values, strict=True)]
    node = {"$type": type(value).__name__.lower(), "value": pairs}
    factory = getattr(value, "default_factory", None)
    if factory is None:
        return node
    if factory not in _FACTORIES.values():
        raise BadValue("is a defaultdict whose factory is code, which is not stored. Use a dict.")
    return node | {"factory": factory.__name__}


def _encode_instance(value: Any, kind: str, depth: int) -> dict[str, Any]:
    node: dict[str, Any] = {"$type": kind, "class": classes.name_of(type(value))}
    if isinstance(value, enum.Flag):
        return node | {"value": value.value}
    if kind == "enum":
        return node | {"name": value.name}
    fields, attributes = classes.take_apart(value, kind)
    node["fields"] = _by_name(encode, fields, ".{}", depth)
    if attributes:
        node["attributes"] = _by_name(encode, attributes, ".{}", depth)
    if unset := classes.unset_fields(value, kind):
        node["unset"] = unset
    return node


def _encode_moment(value: Any) -> dict[str, Any]:
    for tag, cls in _MOMENTS.items():
        if isinstance(value, cls):
            node = {"$type": tag, "value": value.isoformat()}
            zone = getattr(value, "tzinfo", None)
            if isinstance(zone, ZoneInfo) and zone.key:
                node["zone"] = zone.key
            if getattr(value, "fold", 0):
                node["fold"] = 1
            # A subclass, such as a frozen clock's, passes if the plain type holds all of its value.
            if type(value) is cls or _decode_moment(node) == value:
                return node
            break
    raise BadValue(
        f"is a {type(value).__module__}.{type(value).__qualname__}, which could not be read back. "
        "Make it a dataclass or plain data before this node, or use a dead-letter sink of your own."
    )


def _decode_moment(node: dict[str, Any]) -> Any:
    value = _MOMENTS[node["$type"]].fromisoformat(node["value"])
    if "zone" in node:
        value = value.replace(tzinfo=ZoneInfo(node["zone"]))
    return value.replace(fold=1) if node.get("fold") else value


def decode(node: Any, known: classes.KnownClasses, depth: int = 0) -> Any:
    """Raises `BadValue`."""
    if not isinstance(node, list | dict):
        return node
    if depth > MAX_DEPTH:
        raise BadValue(f"is nested over {MAX_DEPTH} deep. Mend or remove the line.")
    if isinstance(node, list):
        return _each(decode, node, known, depth + 1)
    if "$type" not in node:
        return _by_name(decode, node, "[{!r}]", known, depth + 1)
    try:
        return _decode_tagged(node, known, depth + 1)
    except BadValue:
        raise
    except Exception as error:
        raise BadValue(
            f"is not a valid {node['$type']} ({describe_error(error)}). Mend or remove the line."
        ) from None


def _decode_tagged(node: dict[str, Any], known: classes.KnownClasses, depth: int) -> Any:
    tag = node["$type"]
    if tag in _SCALAR_READERS:
        return _SCALAR_READERS[tag](node["value"])
    if tag in _MOMENTS:
        return _decode_moment(node)
    if tag == "namespace":
        return SimpleNamespace(**_by_name(decode, node["value"], ".{}", known, depth))
    if tag in _COLLECTIONS:
        elements = _each(decode, node["value"], known, depth)
        return deque(elements, node["maxlen"]) if tag == "deque" else _COLLECTIONS[tag](elements)
    if tag in _MAPPINGS:
        mapping = (
            defaultdict(_FACTORIES[node["factory"]]) if "factory" in node else _MAPPINGS[tag]()
        )
        for pair in node["value"]:
            key, value = _each(decode, pair, known, depth)
            mapping[key] = value
        return mapping
    if tag == "enum":
        cls = known.find(node["class"], tag)
        return cls(node["value"]) if issubclass(cls, enum.Flag) else cls.__members__[node["name"]]
    if tag in _CLASS_KINDS:
        cls = known.find(node["class"], tag)
        fields = _by_name(decode, node["fields"], ".{}", known, depth)
        attributes = _by_name(decode, node.get("attributes", {}), ".{}", known, depth)
        return classes.put_together(cls, tag, fields, attributes, node.get("unset", []))
    raise BadValue(f"has the unknown $type {tag!r}. Upgrade npipeline, or mend the line.")


def _each(convert: Callable[..., Any], values: Iterable[Any], *arguments: Any) -> list[Any]:
    converted: list[Any] = []
    try:
        for value in values:
            converted.append(convert(value, *arguments))
    except BadValue as error:
        error.steps.append(f"[{len(converted)}]")
        raise
    return converted


def _by_name(
    convert: Callable[..., Any], values: dict[str, Any], step: str, *arguments: Any
) -> dict[str, Any]:
    converted = {}
    for name, value in values.items():
        try:
            converted[name] = convert(value, *arguments)
        except BadValue as error:
            error.steps.append(step.format(name))
            raise
    return converted
