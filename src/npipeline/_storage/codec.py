"""Encodes values as JSON, for dead letters and checkpoints.

A value of a type that JSON lacks becomes an object with a `$type` key. Whatever `encode` accepts,
`decode` gives back equal and of the same type. Neither imports a module, uses pickle, or runs the
constructor of a user's record class.
"""

from __future__ import annotations

import base64
import datetime as dt
import enum
import hashlib
import ipaddress
import itertools
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import NoneType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import npipeline._storage.classes as classes
from npipeline._errors import CodecError, describe_error

MAX_DEPTH = 100
_MAX_PLAIN_INT_BITS = 2048  # Python refuses to read or write very long decimal numbers


def _to_base64(value: bytes) -> str:
    return base64.b64encode(value).decode("ascii")


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


# Each exact type has a tag, a function that makes the stored "value", and one that reads it.
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", lambda value: [*value.as_integer_ratio()], lambda pair: Fraction(*pair)),
    bytes: ("bytes", _to_base64, _from_base64),
    bytearray: ("bytearray", _to_base64, lambda text: bytearray(_from_base64(text))),
    UUID: ("uuid", str, UUID),
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posix_path", str, PurePosixPath),
    PureWindowsPath: ("windows_path", str, PureWindowsPath),
    ipaddress.IPv4Address: ("ipv4", str, ipaddress.IPv4Address),
    ipaddress.IPv6Address: ("ipv6", str, ipaddress.IPv6Address),
    ipaddress.IPv4Network: ("ipv4_network", str, ipaddress.IPv4Network),
    ipaddress.IPv6Network: ("ipv6_network", str, ipaddress.IPv6Network),
    ipaddress.IPv4Interface: ("ipv4_interface", str, ipaddress.IPv4Interface),
    ipaddress.IPv6Interface: ("ipv6_interface", str, ipaddress.IPv6Interface),
}
_SCALAR_READERS = {tag: read for tag, _, read in _SCALARS.values()}
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (dict, OrderedDict, Counter, defaultdict)
}
_FACTORIES = {
    cls.__name__: cls
    for cls in (list, set, dict, int, float, str, Decimal, bool, tuple, Counter, deque)
}
_CLASS_KINDS = ("dataclass", "namedtuple", "attrs", "pydantic", "range")
_UNORDERED = ("set", "frozenset", "dict", "counter", "defaultdict")
_COLLECTION_TYPES = frozenset(_COLLECTIONS.values())
_MAPPING_TYPES = frozenset(_MAPPINGS.values())
_ALWAYS_PLAIN = frozenset({str, bool, NoneType})
_NESTED = frozenset({list, dict})
_SMALL = 2**63
_FEWEST_ROWS = 16
_SLICE = 100
_only_text = frozenset({str}).issuperset


def encode(value: Any, depth: int = 0) -> Any:
    """Return new data for `json.dumps`. Raises `CodecError` if it would not decode unchanged."""
    cls: Any = type(value)
    if (
        cls in _ALWAYS_PLAIN
        or (cls is int and value.bit_length() <= _MAX_PLAIN_INT_BITS)
        or (cls is float and math.isfinite(value))
    ):
        return value
    if cls in _SCALARS:
        tag, write, _ = _SCALARS[cls]
        return {"$type": tag, "value": write(value)}
    if depth >= MAX_DEPTH:
        raise CodecError(f"contains itself, or is nested over {MAX_DEPTH} deep. Flatten it.")
    depth += 1
    if cls in _PLAIN_TIME_TYPES:
        return _plain_time(value)
    if cls is list:
        return _encode_rows(value, depth) or _encode_each(value, depth)
    if cls is dict and "$type" not in value and _only_text(map(type, value)):
        return _encode_named(value, "[{!r}]", depth)
    if cls in _COLLECTION_TYPES:
        node = {"$type": cls.__name__, "value": _encode_each(value, depth)}
        return node | {"maxlen": value.maxlen} if cls is deque else node
    if cls in _MAPPING_TYPES:
        return _encode_mapping(value, depth)
    if cls is SimpleNamespace:
        return {"$type": "namespace", "value": _encode_named(vars(value), ".{}", depth)}
    kind = classes.tag_of(cls)
    if issubclass(cls, TIME_TYPES) and kind != "exact_text":
        if moment := _encode_time(value):
            return moment
    elif kind:
        return _encode_instance(value, kind, depth)
    raise CodecError(
        f"is a {cls.__module__}.{cls.__qualname__}, which could not be read back. Make it a "
        "dataclass or plain data."
    )


def _encode_rows(rows: list[Any], depth: int) -> list[Any] | None:
    """Encode a batch of dataclass objects a column at a time, which is quicker and gives the same.

    Return None for any other list, and if a row needs a closer look.
    """
    if len(rows) < _FEWEST_ROWS or depth >= MAX_DEPTH - 1:
        return None
    if (columns := classes.as_columns(rows)) is None:
        return None
    try:
        encoded = [_encode_column(values, depth + 1) for values in columns.values()]
    except CodecError:
        return None  # Row by row, the error will name its place.
    name = classes.name_of(type(rows[0]))
    each_row = map(dict, map(zip, itertools.repeat(columns), zip(*encoded, strict=True)))
    return [{"$type": "dataclass", "class": name, "fields": fields} for fields in each_row]


def _encode_column(values: list[Any], depth: int) -> list[Any]:
    found = set(map(type, values))
    if found <= _ALWAYS_PLAIN or (found == {int} and max(map(abs, values)) < _SMALL):
        return values
    if found == {Decimal}:
        return [{"$type": "decimal", "value": text} for text in map(str, values)]
    if found == {dt.datetime} and _text_is_enough(values):
        return [{"$type": "datetime", "value": text} for text in map(dt.datetime.isoformat, values)]
    if found <= _PLAIN_TIME_TYPES:
        return list(map(_plain_time, values))
    return _encode_each(values, depth)


def _text_is_enough(moments: list[dt.datetime]) -> bool:
    """Return whether no time has a fold or a named zone, which its ISO 8601 text would lose."""
    zones = set(map(type, map(attrgetter("tzinfo"), moments)))
    is_named = any(issubclass(zone, ZoneInfo) for zone in zones)
    return not is_named and not any(map(attrgetter("fold"), moments))


# Most members are text or small numbers, so these two loops pass them without a call.
def _encode_each(values: Iterable[Any], depth: int, keys: Iterable[Any] = ()) -> list[Any]:
    encoded = list(values)
    try:
        for index, value in enumerate(encoded):
            cls = type(value)
            if not (cls in _ALWAYS_PLAIN or (cls is int and -_SMALL < value < _SMALL)):
                encoded[index] = encode(value, depth)
    except CodecError as error:
        error.steps.append(f"[{list(keys)[index] if keys else index!r}]")
        raise
    return encoded


def _encode_named(values: dict[str, Any], step: str, depth: int) -> dict[str, Any]:
    encoded = dict(values)
    try:
        for name, value in encoded.items():
            cls = type(value)
            if not (cls in _ALWAYS_PLAIN or (cls is int and -_SMALL < value < _SMALL)):
                encoded[name] = encode(value, depth)
    except CodecError as error:
        error.steps.append(step.format(name))
        raise
    return encoded


def _encode_mapping(value: Any, depth: int) -> dict[str, Any]:
    try:
        keys = _encode_each(value, depth)
    except CodecError as error:
        error.steps.append(".keys()")
        raise
    values = _encode_each(value.values(), depth, keys=value)
    pairs = list(map(list, zip(keys, values, strict=True)))
    node = {"$type": type(value).__name__.lower(), "value": pairs}
    factory = getattr(value, "default_factory", None)
    if factory is None:
        return node
    if factory not in _FACTORIES.values():
        raise CodecError("is a defaultdict whose factory is code, which is not stored. Use a dict.")
    return node | {"factory": factory.__name__}


def _encode_instance(value: Any, kind: str, depth: int) -> dict[str, Any]:
    node: dict[str, Any] = {"$type": kind, "class": classes.name_of(type(value))}
    if isinstance(value, enum.Flag):
        return node | {"value": value.value}
    if kind == "enum":
        return node | {"name": value.name}
    if kind == "int_subclass":
        return node | {"value": encode(int.__int__(value))}
    if kind == "str_subclass":
        return node | {"value": str.__str__(value)}
    if kind == "exact_text":
        return node | {"value": encode(value.as_builtin()), "text": value.exact_text}
    fields, attributes, unset = classes.take_apart(value, kind)
    node["fields"] = _encode_named(fields, ".{}", depth)
    if attributes:
        node["attributes"] = _encode_named(attributes, ".{}", depth)
    if unset:
        node["unset"] = unset
    return node


def decode(node: Any, known: classes.KnownClasses, depth: int = 0) -> Any:
    """Return the value that `encode` was given. Raises `CodecError` if the data is damaged."""
    if type(node) not in _NESTED:
        return node
    if depth > MAX_DEPTH:
        raise CodecError(f"is nested over {MAX_DEPTH} deep. Mend or remove it.")
    if isinstance(node, list):
        return _decode_each(node, known, depth + 1)
    if "$type" not in node:
        return _decode_named(node, "[{!r}]", known, depth + 1)
    try:
        return _decode_tagged(node, known, depth + 1)
    except CodecError:
        raise
    except Exception as error:
        raise CodecError(
            f"is not a valid {node['$type']} ({describe_error(error)}). Mend or remove it."
        ) from None


def _decode_tagged(node: dict[str, Any], known: classes.KnownClasses, depth: int) -> Any:
    tag = node["$type"]
    if tag in _SCALAR_READERS:
        return _SCALAR_READERS[tag](node["value"])
    if tag in _TIME_TAGS:
        return _decode_time(node, known)
    if tag == "namespace":
        return SimpleNamespace(**_decode_named(node["value"], ".{}", known, depth))
    if tag in _COLLECTIONS:
        elements = _decode_each(node["value"], known, depth)
        return deque(elements, node["maxlen"]) if tag == "deque" else _COLLECTIONS[tag](elements)
    if tag in _MAPPINGS:
        mapping = (
            defaultdict(_FACTORIES[node["factory"]]) if "factory" in node else _MAPPINGS[tag]()
        )
        for pair in node["value"]:
            key, value = _decode_each(pair, known, depth)
            mapping[key] = value
        return mapping
    if tag == "enum":
        cls = known.find(node["class"], tag)
        return cls(node["value"]) if issubclass(cls, enum.Flag) else cls.__members__[node["name"]]
    if tag == "int_subclass":
        return int.__new__(known.find(node["class"], tag), decode(node["value"], known, depth))
    if tag == "str_subclass":
        return str.__new__(known.find(node["class"], tag), node["value"])
    if tag == "exact_text":
        return known.find(node["class"], tag).of(decode(node["value"], known, depth), node["text"])
    if tag in _CLASS_KINDS:
        cls = known.find(node["class"], tag)
        fields = _decode_named(node["fields"], ".{}", known, depth)
        attributes = _decode_named(node.get("attributes", {}), ".{}", known, depth)
        return classes.put_together(cls, tag, fields, attributes, node.get("unset", []))
    raise CodecError(f"has the unknown $type {tag!r}. Upgrade npipeline, or mend it.")


def _decode_each(nodes: list[Any], known: classes.KnownClasses, depth: int) -> list[Any]:
    decoded = list(nodes)
    try:
        for index, node in enumerate(decoded):
            if type(node) in _NESTED:
                decoded[index] = decode(node, known, depth)
    except CodecError as error:
        error.steps.append(f"[{index}]")
        raise
    return decoded


def _decode_named(
    nodes: dict[str, Any], step: str, known: classes.KnownClasses, depth: int
) -> dict[str, Any]:
    decoded = {**nodes}
    try:
        for name, node in decoded.items():
            if type(node) in _NESTED:
                decoded[name] = decode(node, known, depth)
    except CodecError as error:
        error.steps.append(step.format(name))
        raise
    return decoded


def to_json(node: Any) -> bytes:
    """Return encoded data as one line of UTF-8, without a line end."""
    text = json.dumps(
        node, ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
    )
    # For a lone surrogate, Python's backslash escape is also JSON's.
    return text.encode("utf-8", "backslashreplace")


def items_to_json(pairs: list[Any]) -> bytes:
    """Do as `to_json(encode(pairs))`, but quickly where each pair is a tag and a batch of rows.

    We encode and write a slice of a batch at a time. Encoding everything first would keep so many
    objects alive that the garbage collector took as long as the work itself.
    """
    from pydantic_core import to_json as dump  # It is several times as quick as `json`.

    def pieces(value: Any, depth: int) -> Iterator[bytes]:
        if type(value) is not list:
            yield dump(encode(value, depth))
            return
        yield b"["
        for start in range(0, len(value), 1 if depth < 2 else _SLICE):
            yield b"," if start else b""
            if depth < 2:
                yield from pieces(value[start], depth + 1)
            else:
                yield dump(encode(value[start : start + _SLICE], depth))[1:-1]
        yield b"]"

    # pydantic refuses a lone surrogate and very deep nesting, and our own error needs its whole path.
    with suppress(CodecError, ValueError):
        return b"".join(pieces(pairs, 0))
    return to_json(encode(pairs))


def digest(node: Any) -> str:
    """Return the SHA-256 of encoded data, ignoring the order of sets and dicts, and class modules."""
    return hashlib.sha256(_canonical(node).encode()).hexdigest()


def _canonical(node: Any) -> str:
    if type(node) is list:
        return f"[{','.join(map(_canonical, node))}]"
    if type(node) is not dict:
        return ascii(node)
    tag = node.get("$type")
    if tag in _UNORDERED and type(node.get("value")) is list:
        return f"{tag}({','.join(sorted(map(_canonical, node['value'])))})"
    if tag is not None and "class" in node:
        # A script's classes are in `__main__` only while it is run as one.
        node = node | {"class": str(node["class"]).partition(":")[2]}
    members = [f"{name!a}:{_canonical(node[name])}" for name in sorted(node)]
    return f"{{{','.join(members)}}}"


TIME_TYPES = (dt.date, dt.time, dt.timedelta)
_TIME_TAGS = frozenset({"datetime", "date", "time", "timedelta", "nanoseconds"})

_ISO_TYPES: dict[str, Any] = {"datetime": dt.datetime, "date": dt.date, "time": dt.time}
_CLOCK_PARTS = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
# These are the keywords of each type's constructor, and the one that pandas' subclass adds.
_PARTS: dict[type, tuple[tuple[str, ...], str]] = {
    dt.datetime: (("year", "month", "day", *_CLOCK_PARTS), "nanosecond"),
    dt.time: (_CLOCK_PARTS, "nanosecond"),
    dt.timedelta: (("days", "seconds", "microseconds"), "nanoseconds"),
}
_PLAIN_TIME_TYPES = frozenset({dt.date, *_PARTS})


def _encode_time(value: Any) -> dict[str, Any] | None:
    """Encode a subclass of a date, time or duration. Return None if it would not decode equal."""
    with suppress(AttributeError, TypeError, ValueError):
        plain, (_, finer) = next(
            (entry for entry in _PARTS.items() if isinstance(value, entry[0])), (dt.date, ((), ""))
        )
        if nanoseconds := getattr(value, finer, 0):
            node = {
                "$type": "nanoseconds",
                "class": classes.name_of(type(value)),
                "value": _plain_time(plain(**_time_keywords(value))),
                "nanoseconds": int(nanoseconds),
            }
        else:  # The plain type holds the whole value, as for freezegun's subclasses.
            node = _plain_time(value)
        if _decode_time(node, classes.KnownClasses([type(value)])) == value:
            return node
    return None


def _decode_time(node: dict[str, Any], known: classes.KnownClasses) -> Any:
    if node["$type"] == "timedelta":
        return dt.timedelta(*node["value"])
    if node["$type"] == "nanoseconds":
        coarse = _decode_time(node["value"], known)
        finer = {_PARTS[type(coarse)][1]: node["nanoseconds"]}
        return known.find(node["class"], "nanoseconds")(**_time_keywords(coarse), **finer)
    value = _ISO_TYPES[node["$type"]].fromisoformat(node["value"])
    if "zone" in node:
        value = value.replace(tzinfo=ZoneInfo(node["zone"]))
    return value.replace(fold=1) if node.get("fold") else value


def _plain_time(value: Any) -> dict[str, Any]:
    if type(value) is dt.datetime and not value.fold and not isinstance(value.tzinfo, ZoneInfo):
        return {"$type": "datetime", "value": value.isoformat()}
    if isinstance(value, dt.timedelta):
        return {"$type": "timedelta", "value": [value.days, value.seconds, value.microseconds]}
    tag = "time" if isinstance(value, dt.time) else "datetime" if hasattr(value, "hour") else "date"
    node = {"$type": tag, "value": value.isoformat()}
    zone = getattr(value, "tzinfo", None)
    if isinstance(zone, ZoneInfo) and zone.key:
        node["zone"] = zone.key
    if getattr(value, "fold", 0):
        node["fold"] = 1
    return node


def _time_keywords(value: Any) -> dict[str, Any]:
    names = next(names for cls, (names, _) in _PARTS.items() if isinstance(value, cls))
    return {name: getattr(value, name) for name in names}
