"""Defines `Fault`, which is what the `inject_fault` marker and `with_fault` describe."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict, get_args

from npipeline import ConfigurationError, Duration
from npipeline.extend import to_seconds
from pytest_npipeline._error_making import (
    ErrorLike,
    is_local_name,
    make_error,
    renewed,
    spell,
    spell_error,
)
from pytest_npipeline._errors import InjectedFault
from pytest_npipeline.adapters import Failure

FaultPhase = Literal["before", "after", "open", "close"]
Expectation = Literal["retry", "restart", "circuit_open", "dead_letter", "skip", "fail"]

_FAILURES_OF_A_REPLY = ("cut_body", "ended_stream")
_OTHER_WAYS = ("status", "reply", "failure", "crash", "drop")
_LEAST = {"times": 1, "after": 0, "item": 0, "call": 0, "status": 100, "value": 0, "run": 0}


class FaultOptions(TypedDict, total=False):
    """The keyword arguments of `inject_fault` and `with_fault`. `Fault` explains them."""

    error: ErrorLike | None
    times: int | None
    after: int
    item: int | None
    when: Callable[[Any], object] | None
    during: tuple[Duration, Duration] | None
    probability: float
    delay: Duration
    phase: FaultPhase
    expect: Expectation | None
    call: int | None
    status: int | None
    reply: bool
    failure: Failure | None
    value: int | None
    crash: bool
    drop: bool
    run: int | None


@dataclass(frozen=True, repr=False)
class Fault:
    """A fault fires on `times` eligible attempts or calls, after it has let `after` of them pass.

    Making one raises `ConfigurationError` for options that could not work.

    Attributes:
        node_id: A node's id, to fail around its code. Or a dependency, such as "gateway", or
            one of its methods, such as "gateway.charge", to fail calls.
        error: What to raise: a class, an instance, a factory, or a dotted name such as
            "sqlite3.IntegrityError". None gives `delay` alone.
        times: How often it fires in each run, counted across sub-pipelines, retries and restarts.
            None means always.
        after: How many eligible attempts pass first.
        item: Only the node's n-th item, from 0, on any of its attempts.
        when: Only the items, or the calls, that this accepts.
        during: Only from the first of these virtual times up to the second.
        probability: Only this share of the attempts, which the seed picks. Use it with `times=None`.
        delay: The virtual seconds that pass first, inside the node's `timeout`. Other tasks go on
            while an async call waits. At a sync call, it only moves the clock.
        phase: "before" the work, or "after" it, as when a reply is lost. For a node, also "open"
            or "close".
        expect: What the fault must lead to, at the node or at a composite around it: "retry",
            "restart", "circuit_open", "dead_letter", "skip" or "fail". Otherwise the test fails.
        call: The number of the first call to fail, from 0, among those that `item` and `when`
            accept. After it, only calls of the same method for the same item can fail.
        status: Answer an HTTP call with this status. The server sees the request only with
            `phase="after"`.
        reply: Answer with the dependency's bad reply, from `replies=`.
        failure: "cut_body" breaks a reply off half way. "ended_stream" ends a stream of events half
            way, with no error. "expired_credentials" answers 401 until the job logs in again.
            "partial_batch" fails the second half of an AWS batch. "full_disk" lets half of a write
            reach its file.
        value: Fail a generator once it has given this many values.
        crash: End the run as if the process had died. No later call takes effect, no policy hears
            of it, and the result's error is an `InjectedCrash`.
        drop: Silently drop a source's item, and acknowledge it as filtered.
        run: Only the test's n-th run, from 0.
    """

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
    expect: Expectation | None = None
    _: KW_ONLY
    call: int | None = None
    status: int | None = None
    reply: bool = False
    failure: Failure | None = None
    value: int | None = None
    crash: bool = False
    drop: bool = False
    run: int | None = None
    must_fire: bool = True
    """This is False for a generated fault. A test does not fail if such a fault never fires."""

    @classmethod
    def from_arguments(cls, *arguments: Any, **options: Any) -> Fault:
        """Make a fault as the constructor does, but raise a clear error for a mistyped option."""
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
        if self.failure in _FAILURES_OF_A_REPLY:
            object.__setattr__(self, "phase", "after")

    @property
    def window(self) -> tuple[float, float] | None:
        if self.during is None:
            return None
        return to_seconds(self.during[0], "during"), to_seconds(self.during[1], "during")

    @property
    def needs_call(self) -> bool:
        """Whether the fault has an option that applies only to a call, and not to a node."""
        return self.reply or {self.call, self.status, self.value, self.failure} != {None}

    @property
    def raises(self) -> bool:
        """Whether the fault raises `error`, and is not another kind of fault, such as a status."""
        return self.error is not None and not any(getattr(self, way) for way in _OTHER_WAYS)

    @property
    def only_delays(self) -> bool:
        return self.error is None and not any(getattr(self, way) for way in _OTHER_WAYS)

    def make_error(self) -> BaseException | None:
        return (
            None
            if self.error is None
            else make_error(renewed(self.error), f"injected at {self.node_id!r}")
        )

    def identity(self) -> Hashable:
        """Return a key that stays equal when a loop or `@given` makes this fault again with a new lambda."""
        values = (getattr(self, option.name) for option in dataclasses.fields(self))
        return tuple(getattr(value, "__code__", None) or repr(value) for value in values)

    def arguments(self) -> str:
        """Return the source code to write between the marker's parentheses."""
        parts = [spell(self.node_id)]
        for option in sorted(dataclasses.fields(self)[1:], key=lambda each: each.name != "call"):
            value = getattr(self, option.name)
            is_implied = option.name == "must_fire" or (option.name == "phase" and self.failure)
            if not is_implied and value != option.default:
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
            raise ConfigurationError(
                "the first argument is the id of a node, or the name of a dependency, as text."
            )
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not (value is None and name != "after") and (
                type(value) is not int or value < least
            ):
                hint = " To choose by value, use when=." if name == "item" else ""
                raise ConfigurationError(
                    f"{name} must be a whole number from {least}, not {value!r}.{hint}"
                )
        for name, choices in (
            ("phase", get_args(FaultPhase)),
            ("expect", (*get_args(Expectation), None)),
            ("failure", (*get_args(Failure), None)),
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
        self._check_effect()

    def _check_effect(self) -> None:
        ways = [f"{name}=" for name in _OTHER_WAYS if getattr(self, name)]
        if self.error not in (InjectedFault, None):
            ways.append("error=")
        if len(ways) > 1:
            raise ConfigurationError(f"{' and '.join(ways)} exclude each other. Keep one.")
        phases = ("before", "after") if self.failure in _FAILURES_OF_A_REPLY else ("before",)
        if self.failure is not None and (self.phase not in phases or self.value is not None):
            raise ConfigurationError("failure= says when it fires: remove phase= and value=.")
        if self.needs_call and (self.drop or self.phase in ("open", "close")):
            raise ConfigurationError(
                "call=, status=, reply= and value= apply to a call, which has only the phases "
                "'before' and 'after', and no drop=."
            )
        if self.value is not None and (self.reply or self.status or self.phase != "before"):
            raise ConfigurationError("value= says when it fires: remove phase=, reply= or status=.")
        if not to_seconds(self.delay, "delay") and self.only_delays:
            raise ConfigurationError("with error=None and no delay, it would do nothing.")
        if self.phase in ("open", "close") and (self.item is not None or self.when is not None):
            raise ConfigurationError(
                f"there is no item in phase={self.phase!r}: remove item= and when=."
            )
        is_factory = callable(self.error) and not isinstance(self.error, type)
        if not (is_factory or is_local_name(self.error)):
            self.make_error()
