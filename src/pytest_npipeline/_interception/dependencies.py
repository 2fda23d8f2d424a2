"""Defines a dependency, which is a fake or a client whose methods are watched."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from unittest.mock import NonCallableMock

from npipeline import ConfigurationError
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._support.objects import is_immutable, listed

__tracebackhide__ = True

ALWAYS_RELIABLE = frozenset({"close", "aclose", "release", "rollback"})


@dataclass(frozen=True, eq=False)
class Dependency:
    """The checked arguments of `with_dependency`.

    For a dotted path, `function` is the last name, and `subject` is the module or class that has
    it. `is_named` is False for a fake that the sweep has found by itself.
    """

    subject: Any
    function: str | None
    name: str
    errors: tuple[ErrorLike, ...] | None
    refusals: tuple[ErrorLike, ...]
    reliable: frozenset[str]
    replies: Mapping[str, Callable[..., object]]
    on_disconnect: Callable[[], object] | None
    is_named: bool = True

    @classmethod
    def unnamed(cls, fake: object, name: str) -> Dependency:
        return cls(fake, None, name, None, (), frozenset(), {}, None, is_named=False)

    @classmethod
    def of(
        cls,
        obj: object,
        name: str | None,
        errors: Iterable[ErrorLike] | None,
        refusals: Iterable[ErrorLike],
        reliable: Iterable[str],
        replies: Mapping[str, Callable[..., object]] | None,
        on_disconnect: Callable[[], object] | None,
    ) -> Dependency:
        subject, function = _resolve(obj) if type(obj) is str else (_watchable(obj), None)
        if name is None:
            name = function or getattr(obj if inspect.ismodule(obj) else type(obj), "__name__", "")
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"with_dependency(): name is some text, not {name!r}.")
        dependency = cls(
            subject,
            function,
            name,
            None if errors is None else listed(errors),
            listed(refusals),
            frozenset(listed(reliable)),
            dict(replies or {}),
            on_disconnect,
        )
        dependency._check()
        return dependency

    @property
    def target(self) -> object:
        """The object or the function that is watched."""
        return self.subject if self.function is None else getattr(self.subject, self.function)

    def is_reliable(self, method: str) -> bool:
        return method in self.reliable or method.rpartition(".")[2] in ALWAYS_RELIABLE

    def _check(self) -> None:
        place = f"with_dependency({self.name!r})"
        for error in (*(self.errors or ()), *self.refusals):
            make_error(error, "")
        for method in (*self.reliable - ALWAYS_RELIABLE, *self.replies):
            if not self._has_method(method):
                raise ConfigurationError(
                    f"{place}: reliable= and replies= name its public methods, and it has no "
                    f"method {method!r}."
                )
        for reply in self.replies.values():
            if not callable(reply):
                raise ConfigurationError(
                    f"{place}: replies= holds functions of a call's arguments, not {reply!r}. "
                    "For a fixed reply, write lambda *args, **kwargs: reply."
                )
        if self.on_disconnect is not None and not callable(self.on_disconnect):
            raise ConfigurationError(f"{place}: on_disconnect is a function with no arguments.")

    def _has_method(self, method: object) -> bool:
        if self.function is not None or not isinstance(method, str):
            return method == self.function
        if method == self.name and callable(self.subject):
            return True
        found = self.subject
        for name in method.split("."):
            found = getattr(found, name, None)
        return not method.startswith("_") and callable(found)


def _resolve(path: str) -> tuple[object, str]:
    holder, _, function = path.rpartition(".")
    try:
        subject = pkgutil.resolve_name(holder)
        found = getattr(subject, function)
    except (ValueError, ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"with_dependency({path!r}): {error}. Give the path by which the calling code finds "
            "the function, as for mock.patch, such as 'shop.billing.charge'."
        ) from None
    if isinstance(found, type) or not callable(found):
        raise ConfigurationError(
            f"with_dependency({path!r}) is not a function. For an object, pass the object itself."
        )
    return subject, function


def _watchable(obj: object) -> object:
    if isinstance(obj, NonCallableMock) or inspect.ismodule(obj):
        return obj
    if inspect.isroutine(obj):
        raise ConfigurationError(
            "with_dependency() cannot watch a function that is passed to it. Give its dotted path, "
            "as for mock.patch; for a method, give its object."
        )
    if isinstance(obj, type):
        raise ConfigurationError(f"with_dependency() takes an instance: pass {obj.__name__}().")
    if is_immutable(type(obj)) and not hasattr(obj, "__dict__"):
        name = type(obj).__name__
        raise ConfigurationError(
            f"with_dependency() cannot watch a {name}, whose methods cannot be replaced. Pass an "
            f"instance of a subclass of {name}, or of a class that wraps one."
        )
    return obj
