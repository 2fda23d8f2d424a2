"""How an error is pickled between a worker and the driver, so that it reaches its policy whole."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, TypeAlias

CanPack: TypeAlias = Callable[[object], bool]


def reduce_error(error: BaseException, can_pack: CanPack) -> Any:
    """Keeps the type, which a policy matches on, and each part of the state that can travel.

    Pickle's own way calls the constructor with `args`, which many classes do not accept, and assigns
    the attributes, which a frozen error refuses. It also leaves out slots and the cause.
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
    """Whether the error's very class says what it is rebuilt from. If that cannot travel, nor can it."""
    return inspect.isfunction(vars(type(error)).get("__reduce__"))


def _own_reduction(error: BaseException, can_pack: CanPack) -> tuple[Any, Any]:
    """The call that rebuilds the error, if that can be trusted, and the state for `__setstate__`."""
    cls = type(error)
    try:
        make, arguments, state = (*error.__reduce_ex__(4), None)[:3]
    except Exception:
        return None, None
    # A constructor that is written in Python may take anything, unless the class says what.
    is_trusted = not inspect.isfunction(cls.__init__) or any(
        map(inspect.isfunction, (cls.__reduce__, cls.__reduce_ex__))
    )
    is_usable = reduces_itself(error) or (is_trusted and can_pack((make, arguments)))
    recipe = (make, arguments) if is_usable else None
    if isinstance(state, dict):
        return recipe, _packable(state, can_pack)
    return recipe, state if can_pack(state) else None


def _slots_of(error: BaseException) -> dict[str, Any]:
    """The attributes outside `__dict__`: `__slots__`, and those of built-in errors, such as `errno`."""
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
        with suppress(Exception):  # as when a subclass has changed the constructor's parameters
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
        with suppress(Exception):  # a frozen error refuses
            error.__setstate__(state)
