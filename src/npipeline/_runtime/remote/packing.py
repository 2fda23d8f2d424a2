"""Turns nodes, items and errors into bytes for a worker, and back.

Shared objects, and classes that a worker cannot import, go into a numbered table. A worker gets each
entry once; after that both sides refer to it by number, so it keeps its identity and costs nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import logging
import os
import pickle
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from types import MethodType
from typing import Any, NoReturn

import cloudpickle  # type: ignore[import-untyped]

from npipeline._context.context import MAPPINGS, PipelineContext, Services
from npipeline._errors import ExecutorError
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._runtime.remote.error_packing import reduce_error, reduces_itself

_SENT_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_SERVICES_SENT = (
    *("resilience_policy", "optimization_profile", "pipeline_name"),
    *("composite_id", "configuration", "inherited_mappings"),
)
# aiohttp keeps headers in these, which refuse to be pickled.
_MULTIDICT_VIEWS = frozenset({"MultiDictProxy", "CIMultiDictProxy"})
# For each class that travels by value, the process that defined it, or None if it was received.
_homes: weakref.WeakKeyDictionary[type, int | None] = weakref.WeakKeyDictionary()


class Table:
    """One side's view of the numbered objects. Only the driver, which gives `shared`, adds to it."""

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
        """What `value` refers to is added first, so a worker can load the entries in order."""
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
            for cls in pickler.classes:  # or each result of such a class would carry it whole
                self.number_of(cls)
        return number

    def _dumps(self, value: object) -> bytes:
        return _Pickler(self).pickled(value)

    def _remember(self, value: object) -> int:
        self._numbers[id(value)] = number = len(self.objects)
        self.objects.append(value)
        return number


class DriverOnly:
    """Stands on a worker for what stays with the driver."""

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

    def __init__(self, table: Table | None) -> None:
        self._file = io.BytesIO()
        self._table = table
        self._run_wide: _RunWide | None = None
        self.classes: list[type] = []
        """Those that were pickled by value."""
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
        if issubclass(cls, PipelineContext):  # a node's closure may hold the one that `define` got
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
    """Does not look into errors, which can always be sent, and whose parts may lead back to them."""

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), BaseException):
            return NotImplemented if reduces_itself(value) else (object, ())
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Finds again in the table what `_Pickler` sent by number."""

    def __init__(self, data: bytes, table: Table) -> None:
        super().__init__(io.BytesIO(data))
        self._table = table

    def persistent_load(self, number: int) -> Any:
        return self._table.objects[number]


class _RunWide:
    """Becomes, once per worker, the services that every level shares, such as the token."""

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
    """Cloudpickle would give even the original class copies of its methods and their globals."""
    if _homes.setdefault(cls, None) != os.getpid():
        fill(cls, state)


def can_pack(value: object) -> bool:
    try:
        _Probe(None).pickled(value)
    except Exception:
        return False
    return True
