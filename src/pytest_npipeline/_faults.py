"""A fault: what the `inject_fault` marker and `with_fault` describe."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, get_args

from npipeline import ConfigurationError, Duration, to_seconds
from pytest_npipeline._error_making import ErrorLike, make_error, spell, spell_error
from pytest_npipeline._errors import InjectedFault

FaultPhase = Literal["before", "after", "open", "close"]
Outcome = Literal["retry", "restart", "circuit_open", "dead_letter", "skip", "fail"]


class FaultOptions(TypedDict, total=False):
    error: ErrorLike | None
    times: int | None
    after: int
    item: int | None
    when: Callable[[Any], object] | None
    during: tuple[Duration, Duration] | None
    probability: float
    delay: Duration
    phase: FaultPhase
    expect: Outcome | None


@dataclass(frozen=True, repr=False)
class Fault:
    """Fires on `times` eligible attempts of a node, after letting `after` of them pass."""

    node_id: str
    error: ErrorLike | None = InjectedFault
    times: int | None = 1
    after: int = 0
    item: int | None = None
    when: Callable[[Any], object] | None = None
    during: tuple[Duration, Duration] | None = None
    probability: float = 1
    delay: Duration = 0
    phase: FaultPhase = "before"
    expect: Outcome | None = None
    must_fire: bool = field(default=True, kw_only=True)
    """False for a generated fault, which the test is not failed for missing."""

    @classmethod
    def from_arguments(cls, *arguments: Any, **options: Any) -> Fault:
        """As the constructor, with a clear error for a mistyped option."""
        known = ["node_id", *FaultOptions.__annotations__]
        for option in options:
            if option not in known:
                nearest = difflib.get_close_matches(option, known, n=1)
                hint = (
                    f"Did you mean {nearest[0]}=?" if nearest else f"It takes {', '.join(known)}."
                )
                raise ConfigurationError(f"inject_fault has no option {option}=. {hint}")
        try:
            inspect.signature(cls).bind(*arguments, **options)
        except TypeError as error:
            raise ConfigurationError(f"inject_fault(node_id, ...): {error}.") from None
        return cls(*arguments, **options)

    def __post_init__(self) -> None:
        try:
            self._check()
        except ConfigurationError as error:
            raise ConfigurationError(f"inject_fault({self.node_id!r}): {error}") from None

    @property
    def window(self) -> tuple[float, float] | None:
        if self.during is None:
            return None
        return to_seconds(self.during[0], "during"), to_seconds(self.during[1], "during")

    def make_error(self) -> BaseException | None:
        return (
            None if self.error is None else make_error(self.error, f"injected at {self.node_id!r}")
        )

    def identity(self) -> Hashable:
        """The same for a fault that a loop or a `@given` test writes again with a new lambda."""
        values = (getattr(self, option.name) for option in dataclasses.fields(self))
        return tuple(getattr(value, "__code__", None) or repr(value) for value in values)

    def arguments(self) -> str:
        """What to write in the marker's parentheses."""
        parts = [spell(self.node_id)]
        for option in dataclasses.fields(self)[1:]:
            value = getattr(self, option.name)
            if option.name != "must_fire" and value != option.default:
                text = spell_error(value) if option.name == "error" else spell(value)
                parts.append(f"{option.name}={text}")
        return ", ".join(parts)

    @property
    def marker(self) -> str:
        """The decorator that injects this fault."""
        return f"@pytest.mark.inject_fault({self.arguments()})"

    def __repr__(self) -> str:
        return f"Fault({self.arguments()})"

    def _check(self) -> None:
        if not isinstance(self.node_id, str):
            raise ConfigurationError("the first argument is the id of a node, as text.")
        for name, least, optional in (("times", 1, True), ("after", 0, False), ("item", 0, True)):
            value = getattr(self, name)
            if not (value is None and optional) and (type(value) is not int or value < least):
                hint = " To choose by value, use when=." if name == "item" else ""
                raise ConfigurationError(
                    f"{name} must be a whole number from {least}, not {value!r}.{hint}"
                )
        for name, choices in (
            ("phase", get_args(FaultPhase)),
            ("expect", (*get_args(Outcome), None)),
        ):
            if getattr(self, name) not in choices:
                listing = ", ".join(map(repr, choices))
                raise ConfigurationError(
                    f"{name} must be one of {listing}, not {getattr(self, name)!r}."
                )
        if not isinstance(self.probability, int | float) or not 0 < self.probability <= 1:
            raise ConfigurationError(
                f"probability must be above 0 and at most 1, not {self.probability!r}."
            )
        if self.when is not None and (
            not callable(self.when) or inspect.iscoroutinefunction(self.when)
        ):
            raise ConfigurationError(
                f"when must be a sync function of the item, not {self.when!r}."
            )
        if self.during is not None:
            window = (
                self.window
                if isinstance(self.during, tuple | list) and len(self.during) == 2
                else None
            )
            if window is None or window[0] >= window[1]:
                raise ConfigurationError(
                    f"during must be (start, end) in seconds, not {self.during!r}."
                )
        if not to_seconds(self.delay, "delay") and self.error is None:
            raise ConfigurationError("with error=None and no delay, it would do nothing.")
        if self.phase in ("open", "close") and (self.item is not None or self.when is not None):
            raise ConfigurationError(
                f"there is no item in phase={self.phase!r}: remove item= and when=."
            )
        if isinstance(self.error, type) or not callable(self.error):
            self.make_error()
