"""Defines the messages between a worker and the *driver*, the main process, and pickles their contents.

Shared objects, and classes that a worker cannot import, go into a numbered table. A worker gets each entry
once. After that both sides refer to it by number, so it keeps its identity and costs nothing to send.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import io
import logging
import os
import pickle
import uuid
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from types import MemberDescriptorType, MethodType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import cloudpickle  # type: ignore[import-untyped]

from npipeline._context.context import MAPPINGS, PipelineContext, Services
from npipeline._errors import Culprit, ExecutorError
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._report import Fate, NodeReport
from npipeline._resilience.decisions import DeadLetter

_SENT_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_SERVICES_SENT = (
    *("resilience_policy", "optimization_profile", "pipeline_name"),
    *("composite_id", "configuration", "inherited_mappings"),
)
# aiohttp keeps headers in these, which refuse to be pickled.
_MULTIDICT_VIEWS = frozenset({"MultiDictProxy", "CIMultiDictProxy"})
# For each class that travels by value, the process that defined it, or None if it was received.
_homes: weakref.WeakKeyDictionary[type, int | None] = weakref.WeakKeyDictionary()


class ObjectTable:
    """One side's copy of the numbered objects. Only the driver, which passes `shared`, adds to it."""

    def __init__(self, shared: Mapping[int, object] | None = None) -> None:
        self.blobs: list[bytes] = []
        self.objects: list[Any] = []
        self._shared = shared
        self._numbers: dict[int, int] = {}

    def pack(self, value: Any) -> Any:
        return value if type(value) in _SENT_AS_THEY_ARE else self._dumps(value)

    def unpack(self, packed: Any) -> Any:
        return _Unpickler(packed, self).load() if type(packed) is bytes else packed

    def add(self, value: object) -> int:
        """Add `value` after the objects it refers to, so that a worker can load the entries in order."""
        self.blobs.append(self._dumps(value))
        return self._remember(value)

    def load(self, blobs: list[bytes]) -> None:
        for blob in blobs[len(self.objects) :]:
            self._remember(self.unpack(blob))

    def number_of(self, value: object) -> int | None:
        number = self._numbers.get(id(value))
        if (
            number is None
            and self._shared is not None
            and (id(value) in self._shared or _is_unimportable(value))
        ):
            pickler = _Pickler(None)
            self.blobs.append(pickler.pickled(value))
            number = self._remember(value)
            # Otherwise each result of such a class would carry the whole class.
            for cls in pickler.classes:
                self.number_of(cls)
        return number

    def _dumps(self, value: object) -> bytes:
        return _Pickler(self).pickled(value)

    def _remember(self, value: object) -> int:
        self._numbers[id(value)] = number = len(self.objects)
        self.objects.append(value)
        return number


class DriverOnly:
    """Replaces, on a worker, an object that stays with the driver. Using it raises an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise ExecutorError(
            f"The {self._name} stays with the driver. Use it in a node without executor=."
        )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what is in the table by its number, and leaves what belongs to the driver behind."""

    def __init__(self, table: ObjectTable | None) -> None:
        self._file = io.BytesIO()
        self._table = table
        self._run_wide: _RunWide | None = None
        self.classes: list[type] = []
        """The classes that were pickled by value."""
        super().__init__(self._file)

    def pickled(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: object) -> int | None:
        if self._table is None or type(value) in _SENT_AS_THEY_ARE:
            return None
        return self._table.number_of(value)

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, BaseException):
            return reduce_error(value, can_pack)
        if cls.__name__ in _MULTIDICT_VIEWS and cls.__module__.startswith("multidict"):
            return cls, (value.copy(),)
        if issubclass(cls, Executor):
            return DriverOnly, ("executor",)
        if cls is Services:
            self._run_wide = self._run_wide or _RunWide(value)
            fields = {name: getattr(value, name) for name in _SERVICES_SENT}
            for name in ("dead_letter_sink", "state_manager", "stateful_registry"):
                fields[name] = None if getattr(value, name) is None else DriverOnly(name)
            return _services, (self._run_wide, fields)
        # A node's closure may hold the context that `define` got.
        if issubclass(cls, PipelineContext):
            return context_with, (value._services, snapshot(value, MAPPINGS))
        # A built node no longer needs what it was built from, which may not be sendable.
        if cls is NodeSpec and value.target is not None and (value.code or value.child):
            return dataclasses.replace(value, target=None).__reduce_ex__(4)
        if cls is PipelineGraph and value.definition is not None:
            return dataclasses.replace(value, definition=None).__reduce_ex__(4)
        # A copy of the function would not share its globals with the class's other methods.
        if cls is MethodType and self._table is not None and _is_in_its_class(value):
            return getattr, (value.__self__, value.__name__)
        parts = super().reducer_override(value)
        if issubclass(cls, type) and parts is not NotImplemented and len(parts) == 6:
            self.classes.append(value)
            _homes.setdefault(value, os.getpid())
            return *parts[:5], functools.partial(_fill_class, parts[5])
        return parts


class _Probe(_Pickler):
    """Tests whether a value can be pickled. It skips errors, which can always be sent in some form."""

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), BaseException):
            return NotImplemented if reduces_itself(value) else (object, ())
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Looks up in the table the objects that `_Pickler` sent by number."""

    def __init__(self, data: bytes, table: ObjectTable) -> None:
        super().__init__(io.BytesIO(data))
        self._table = table

    def persistent_load(self, number: int) -> Any:
        return self._table.objects[number]


class _RunWide:
    """Unpickles as the services that all the sub-pipelines on a worker share, such as the token."""

    def __init__(self, services: Services) -> None:
        self._logger_name = getattr(services.logger, "name", "npipeline")
        self._resource_names = list(services.resources)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_services, (self._logger_name, self._resource_names)


def _new_services(logger_name: str, resource_names: list[str]) -> Services:
    services = PipelineContext(logger=logging.getLogger(logger_name))._services
    services.resources.update({name: DriverOnly(f"resource {name!r}") for name in resource_names})
    return services


def _services(run_wide: Services, fields: dict[str, Any]) -> Services:
    return dataclasses.replace(run_wide, **fields)


def snapshot(context: PipelineContext, mappings: tuple[str, ...]) -> dict[str, Any]:
    return {"run_identity": context.run_identity} | {
        name: dict(getattr(context, name)) for name in mappings
    }


def context_with(services: Services, state: dict[str, Any]) -> PipelineContext:
    context = PipelineContext()
    context._given = context._services = services
    vars(context).update(state)
    return context


def _is_unimportable(value: Any) -> bool:
    return issubclass(type(value), type) and (
        value.__module__ == "__main__" or "<locals>" in value.__qualname__
    )


def _is_in_its_class(method: MethodType) -> bool:
    name = getattr(method, "__name__", "")
    return getattr(type(method.__self__), name, None) is method.__func__


def _fill_class(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    """Fill in a received class, but leave the original alone: cloudpickle would replace its methods."""
    if _homes.setdefault(cls, None) != os.getpid():
        fill(cls, state)


def can_pack(value: object) -> bool:
    try:
        _Probe(None).pickled(value)
    except Exception:
        return False
    return True


CanPack: TypeAlias = Callable[[object], bool]


def reduce_error(error: BaseException, can_pack: CanPack) -> Any:
    """Pickle an error with its type, which policies match on, and every attribute that can be sent.

    By default, pickle calls the constructor with `args`, which many classes do not accept, and assigns the
    attributes, which a frozen error refuses. It also leaves out slots and the cause.
    """
    cls = type(error)
    recipe, own_state = _own_reduction(error, can_pack)
    attributes = _packable(
        _slots_of(error) | vars(error) | {"__cause__": error.__cause__}, can_pack
    )
    arguments = tuple(part if can_pack(part) else repr(part) for part in error.args)
    required = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    state = (own_state, attributes | {"args": arguments})
    return _new_error, (cls, recipe, required), state, None, None, _fill_error


def reduces_itself(error: BaseException) -> bool:
    """Whether the error's own class defines `__reduce__`. If that cannot be sent, the error cannot."""
    return inspect.isfunction(vars(type(error)).get("__reduce__"))


def _own_reduction(error: BaseException, can_pack: CanPack) -> tuple[Any, Any]:
    """Return the call that rebuilds the error, if it can be trusted, and the state for `__setstate__`."""
    cls = type(error)
    try:
        make, arguments, state = (*error.__reduce_ex__(4), None)[:3]
    except Exception:
        return None, None
    # A constructor that is written in Python may take any arguments, unless the class declares them.
    is_trusted = not inspect.isfunction(cls.__init__) or any(
        map(inspect.isfunction, (cls.__reduce__, cls.__reduce_ex__))
    )
    is_usable = reduces_itself(error) or (is_trusted and can_pack((make, arguments)))
    recipe = (make, arguments) if is_usable else None
    if isinstance(state, dict):
        return recipe, _packable(state, can_pack)
    return recipe, state if can_pack(state) else None


def _slots_of(error: BaseException) -> dict[str, Any]:
    """Return the attributes outside `__dict__`: slots, and those of built-in errors, such as `errno`."""
    slots = {}
    for base in type(error).__mro__:
        is_built_in = "__slots__" not in vars(base)
        for name, member in vars(base).items():
            # The object of an AttributeError can be anything, and is no part of the error.
            if type(member) is MemberDescriptorType and (base, name) != (AttributeError, "obj"):
                with suppress(AttributeError):
                    value = member.__get__(error)
                    # A built-in error shows an unset attribute as None, but prints one set to None.
                    if value is not None or not is_built_in:
                        slots[name] = value
    return slots


def _packable(attributes: dict[str, Any], can_pack: CanPack) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if can_pack(value)}


def _new_error(cls: Any, recipe: Any, required: tuple[Any, ...]) -> BaseException:
    if recipe is not None:
        make, arguments = recipe
        with suppress(Exception):  # A subclass may have changed the constructor's parameters.
            made = make(*arguments)
            if isinstance(made, cls):
                return made  # type: ignore[no-any-return]
    built_in = next(base for base in cls.__mro__ if _has_built_in_constructor(base))
    return built_in.__new__(cls, *required)  # type: ignore[no-any-return]


def _has_built_in_constructor(cls: type) -> bool:
    return issubclass(cls, BaseException) and inspect.isbuiltin(vars(cls).get("__new__"))


def _fill_error(error: BaseException, state: tuple[Any, dict[str, Any]]) -> None:
    own_state, attributes = state
    _offer_state(error, own_state)
    read_only = {}
    for name, value in attributes.items():
        try:
            object.__setattr__(error, name, value)
        except AttributeError:
            read_only[name] = value
    _offer_state(error, read_only)  # psycopg2 sets `pgcode` in no other way


def _offer_state(error: BaseException, state: Any) -> None:
    if state:
        with suppress(Exception):  # A frozen error refuses the assignment.
            error.__setstate__(state)


# A chunk should take long enough to hide the cost of a task, but still share the work evenly.
CHUNK_SECONDS = 0.1
_IMPORT_ID = uuid.uuid4().hex


def this_process() -> str:
    """Return an id that differs for each process, also between machines and after a fork."""
    return f"{_IMPORT_ID} {os.getpid()}"


@dataclass(frozen=True)
class Chunk:
    """The work for one task. `items` holds `(index in contexts, packed item)`, and `blobs` the table."""

    node_key: str
    serial: int
    """This makes each chunk unique, because Dask would run tasks with equal arguments only once."""
    node_number: int
    table_size: int
    blobs: list[bytes] | None
    tracked: bool
    ends_at_error: bool
    contexts: list[Any]
    items: list[tuple[int, Any]]
    driver: str = field(default_factory=this_process)


class Raised(NamedTuple):
    """An error on a worker. `node_id` is None for an error of the composite itself, such as a timeout."""

    error: BaseException
    node_id: str | None = None
    note: str = ""
    fatal: bool = False
    while_opening: bool = False
    raised_by: Culprit = "node"


class ChildResult(NamedTuple):
    """The result of a sub-pipeline that succeeded on a worker. The driver commits its drops."""

    outputs: list[Any]
    drops: list[tuple[str, DeadLetter | None]]
    fate: Fate | None


@dataclass
class Reply:
    """A worker's answer. Each result is a value, `ChildResult` or `Raised`, with the nodes it reached."""

    results: list[tuple[Any, tuple[str, ...]]] = field(default_factory=list)
    """There are fewer results than items if the worker left the rest untouched."""
    fatal: Any = None
    counts: dict[str, NodeReport] = field(default_factory=dict)
    seconds: float = 0.0
    """The time spent on items. It leaves out opening and closing, which smaller chunks would not save."""
    stop_requested: bool = False
    cancelled: bool = False
