"""Takes users' objects apart and rebuilds them, with no import and no call of a constructor."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from npipeline._errors import CodecError

Values = dict[str, Any]

_CLASSES_CACHED = 256
# The PostgreSQL drivers' classes for a range, and the attributes that make one.
_RANGE_FIELDS = {
    "psycopg.types.range:Range": ("_lower", "_upper", "_bounds"),
    "psycopg2._range:Range": ("_lower", "_upper", "_bounds"),
    "pg8000.types:Range": ("lower", "upper", "bounds"),
}


@functools.lru_cache(_CLASSES_CACHED)
def tag_of(cls: Any) -> str | None:
    """Return the `$type` under which instances of a class are stored, or None if they cannot be."""
    pydantic = sys.modules.get("pydantic.main")
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else None
    if issubclass(cls, int | str) and cls is not bool and not _can_hold_attributes(cls):
        return "int_subclass" if issubclass(cls, int) else "str_subclass"
    if issubclass(cls, float | datetime.timedelta) and hasattr(cls, "exact_text"):
        return "exact_text"  # It keeps a database's text for a value that Python would round.
    if issubclass(cls, datetime.datetime | datetime.time | datetime.timedelta):
        return "nanoseconds"  # Nanoseconds are all that a subclass of these may add.
    if _range_fields(cls):
        return "range"
    if hasattr(cls, "__del__") or issubclass(cls, BaseException | dict | list | set | str | int):
        return None  # These hold more than their fields.
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if hasattr(cls, "__attrs_attrs__"):
        return "attrs"
    if pydantic is not None and issubclass(cls, pydantic.BaseModel):
        return "pydantic"
    return None


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _can_hold_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__) or any(vars(base).get("__slots__") for base in cls.__mro__)


def _range_fields(cls: type) -> tuple[str, ...]:
    bases = map(name_of, cls.__mro__)
    return next((_RANGE_FIELDS[base] for base in bases if base in _RANGE_FIELDS), ())


def take_apart(value: Any, kind: str) -> tuple[Values, Values, list[str]]:
    """Return an object's fields, its other attributes, and the names of its unset fields.

    A field is unset if it has no value or, in a pydantic model, was left at its default.
    """
    cls: Any = type(value)
    declared = _fields(cls, kind)
    if kind == "namedtuple":
        fields = dict(zip(declared, value, strict=True))
    else:
        fields = {name: getattr(value, name) for name in declared if hasattr(value, name)}
    if kind == "pydantic":
        unset = [name for name in declared if name not in value.model_fields_set]
        return fields | (value.model_extra or {}), value.__pydantic_private__ or {}, unset
    unset = (
        [] if len(fields) == len(declared) else [name for name in declared if name not in fields]
    )
    own = getattr(value, "__dict__", None)
    if not own or own.keys() <= fields.keys():
        return fields, {}, unset
    attributes = {
        name: attribute
        for name, attribute in own.items()
        if name not in fields
        and name != "__orig_class__"
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    return fields, attributes, unset


def as_columns(rows: list[Any]) -> dict[str, list[Any]] | None:
    """Return each field's values, if the rows are of one dataclass and hold just its fields."""
    cls: Any = type(rows[0])
    if tag_of(cls) != "dataclass" or set(map(type, rows)) != {cls}:
        return None
    declared = _fields(cls, "dataclass")
    if cls.__dictoffset__ and not set().union(*map(vars, rows)) <= declared.keys():
        return None
    try:
        return {name: list(map(operator.attrgetter(name), rows)) for name in declared}
    except AttributeError:  # A field is unset.
        return None


def put_together(cls: Any, kind: str, fields: Values, attributes: Values, unset: list[str]) -> Any:
    """Rebuild what `take_apart` took apart, without running `__init__` or validators again."""
    declared = _fields(cls, kind)
    takes_extra = kind == "pydantic" and cls.model_config.get("extra") == "allow"
    extra = {name: value for name, value in fields.items() if name not in declared}
    if extra and not takes_extra:
        raise CodecError(
            f"has the field {next(iter(extra))!r}, which {cls.__name__} no longer has. "
            "Put the field back, or remove it from what is stored."
        )
    values = {}
    for name, default in declared.items():
        if name in fields:
            values[name] = fields[name]
        elif default is not None:
            values[name] = default()
        elif name not in unset:
            raise CodecError(
                f"lacks the field {name!r} of {cls.__name__}. Give the field a default, or add it "
                "to what is stored."
            )
    if kind == "namedtuple":
        instance = tuple.__new__(cls, values.values())
    elif kind == "pydantic":
        instance = object.__new__(cls)
        state = {
            "__dict__": values,
            "__pydantic_fields_set__": set(fields) - set(unset),
            "__pydantic_extra__": extra if takes_extra else None,
            "__pydantic_private__": attributes if cls.__private_attributes__ else None,
        }
        instance.__setstate__(state)
        return instance
    else:
        instance = object.__new__(cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
    if attributes:
        vars(instance).update(attributes)
    return instance


@functools.lru_cache(_CLASSES_CACHED)
def _fields(cls: Any, kind: str) -> dict[str, Callable[[], Any] | None]:
    """Map each field's name to a function that makes its default, or to None if it has none."""
    if kind == "namedtuple":
        defaults = cls._field_defaults
        return {
            name: _constant(defaults[name]) if name in defaults else None for name in cls._fields
        }
    if kind == "range":
        return dict.fromkeys(_range_fields(cls))
    if kind == "dataclass":
        return {field.name: _dataclass_default(field) for field in dataclasses.fields(cls)}
    if kind == "attrs":
        return {field.name: _attrs_default(field.default) for field in cls.__attrs_attrs__}
    return {
        name: None
        if field.is_required()
        else functools.partial(field.get_default, call_default_factory=True)
        for name, field in cls.model_fields.items()
    }


def _dataclass_default(field: dataclasses.Field[Any]) -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    return None if field.default is dataclasses.MISSING else _constant(field.default)


def _attrs_default(default: Any) -> Callable[[], Any] | None:
    attr = sys.modules["attr"]
    if isinstance(default, attr.Factory):
        return None if default.takes_self else default.factory
    return None if default is attr.NOTHING else _constant(default)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


class KnownClasses:
    """Finds a stored class by its name: in `types`, and then in the modules that are imported.

    `fallback` is tried after the stored module, since a script's classes are in `__main__` only
    while it runs as a script, and under its own name when it is imported.
    """

    def __init__(self, types: Iterable[type] = (), fallback: str = "__main__") -> None:
        self._given = tuple(types)
        self._fallback = fallback
        self._found: dict[tuple[str, str], type] = {}

    def find(self, name: str, kind: str) -> Any:
        if (name, kind) not in self._found:
            self._found[name, kind] = self._search(name, kind)
        return self._found[name, kind]

    def _search(self, name: str, kind: str) -> type:
        module, _, qualified = name.partition(":")
        short = qualified.rpartition(".")[2]
        given = [cls for cls in self._given if name_of(cls) == name] or [
            cls for cls in self._given if cls.__name__ == short
        ]
        modules = [module, self._fallback]
        if module.startswith("npipeline."):
            # An earlier release may have had one of our own classes in another module.
            modules += ["npipeline", *(m for m in list(sys.modules) if m.startswith("npipeline."))]
        in_modules = [_loaded(each, qualified) for each in modules]
        for cls in itertools.chain(given, in_modules, _unlisted(modules, qualified)):
            if isinstance(cls, type) and tag_of(cls) == kind:
                return cls
        raise CodecError(
            f"is the {kind} {name}, and no such class is loaded. Reading imports nothing: import "
            f"{short} into the module that defines the pipeline or, where there is such an option, "
            f"pass types=[{short}]."
        )


def _unlisted(modules: list[str], qualified: str) -> Iterator[type]:
    """Yield, newest first, the classes that are no attribute of their module, such as local ones."""
    seen, waiting = set(), [object]
    while waiting:
        cls = waiting.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            # They are listed in the order in which they were made.
            waiting += type.__subclasses__(cls)
            if cls.__qualname__ == qualified and cls.__module__ in modules:
                yield cls


def _loaded(module: str, qualified: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified.split("."):
        # We avoid getattr(), since a module's __getattr__ may import things.
        found = getattr(found, "__dict__", {}).get(name)
    return found
