"""Decides when one run's faults fire, and works out what each of them led to."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from npipeline import ConfigurationError
from npipeline.extend import NO_ITEM
from pytest_npipeline._errors import InjectedCrash, chain
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import FRAMEWORK, Call
from pytest_npipeline._patching import outside_the_run
from pytest_npipeline._virtual_time.clocks import RunClock


class Expiry:
    """Decides which requests of one run get 401, for one fault with `failure="expired_credentials"`.

    A test's server often hands out the same token at every login. So a token works again once the
    job has repeated a call that it made before it first used the token.
    """

    def __init__(self) -> None:
        self._first_made: dict[Hashable, int] = {}
        self._first_used: dict[Hashable, int] = {}
        self._expired: Hashable | None = None

    def begin(self, call: Call) -> None:
        self._expired = call.details.operation.credentials

    def refuses(self, call: Call) -> bool:
        """Record a call, and return whether it carries the credentials that have expired."""
        credentials, order = call.details.operation.credentials, call.details.order
        first_made = self._first_made.setdefault((call.name, call.arguments, credentials), order)
        self._first_used.setdefault(credentials, order)
        if self._expired is None:
            return False
        if first_made < self._first_used[self._expired] and call.details.purpose != FRAMEWORK:
            self._expired = None
            return False
        return credentials == self._expired


@dataclass(eq=False)
class ArmedFault:
    """A fault and its counters in one run.

    `chances` counts the attempts in the fault's phase, or the calls with its name. `eligible`
    counts those that also met its options. `claimed` counts the calls under way in which it is
    about to fire.
    """

    fault: Fault
    random: Random
    targets_calls: bool = True
    chances: int = 0
    chosen: int = 0
    """The calls that met `item=` and `when=`, which are those that `call=` counts."""
    eligible: int = 0
    claimed: int = 0
    fired: int = 0
    scope: Hashable = None
    """For a fault with `call=`, the method, caller and key of that call."""
    expiry: Expiry = field(default_factory=Expiry)
    led_to: set[str] = field(default_factory=set)
    delayed_origins: set[tuple[str, int]] = field(default_factory=set)


class Injection(NamedTuple):
    """The record that a fault fired once: in `call` or, if that is None, around a node's code."""

    fault: Fault
    node_id: str
    item: Any
    origins: frozenset[tuple[str, int]]
    order: int
    call: Call | None = None


class Injector:
    """Holds a run's faults. Calls from any thread may ask it which of them are due."""

    def __init__(self, faults: Iterable[Fault], seed: int, clock: RunClock) -> None:
        # Each fault has its own seed, so that a fault at one place does not change when another fires.
        ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.armed = [
            ArmedFault(fault, Random(f"{seed} {fault.node_id} {next(ranks[fault.node_id])}"))
            for fault in faults
        ]
        self.injections: list[Injection] = []
        self.misuse: ConfigurationError | None = None
        """An error in a fault's own `when` or `error`. It is kept here so that the job cannot hide it."""
        self.crash: InjectedCrash | None = None
        self.on_injection: Callable[[Injection], None] = lambda injection: None
        self.on_crash: Callable[[], object] = lambda: None
        self.clock = clock
        self.order = itertools.count()
        """Numbers the calls, injections and other events of the run, in the order of time."""
        self._lock = threading.RLock()
        self._culprits: dict[int, tuple[BaseException, set[ArmedFault]]] = {}
        self._unsettled: dict[tuple[str, Hashable], set[ArmedFault]] = defaultdict(set)

    def claim(self, call: Call, index: int | None) -> list[ArmedFault]:
        """Return the faults that are due in this call. Each must be passed to `release` afterwards."""
        due = []
        with self._lock:
            for armed in self.armed:
                expires = armed.fault.failure == "expired_credentials"
                is_target = armed.targets_calls and call.is_named(armed.fault.node_id)
                if (expires and armed.expiry.refuses(call)) or (
                    is_target and self._is_due(armed, call, index)
                ):
                    armed.claimed += 1
                    due.append(armed)
        return due

    def release(self, armed: ArmedFault) -> None:
        with self._lock:
            armed.claimed -= 1

    def fire(
        self,
        armed: ArmedFault,
        node_id: str,
        item: Any,
        origins: frozenset[tuple[str, int]],
        call: Call | None = None,
    ) -> None:
        injection = Injection(armed.fault, node_id, item, origins, next(self.order), call)
        with self._lock:
            armed.fired += 1
            if call is not None and armed.fault.failure == "expired_credentials":
                armed.expiry.begin(call)
            if armed.fault.delay:
                armed.delayed_origins |= origins
            self.injections.append(injection)
        self.on_injection(injection)

    def begin_crash(self, fault: Fault) -> InjectedCrash:
        self.crash = InjectedCrash(f"The process died, by inject_fault({fault.arguments()}).")
        self.on_crash()
        return self.crash

    def raise_if_crashed(self) -> None:
        if self.crash is not None:
            raise InjectedCrash(*self.crash.args)

    def note_faulted_call(self, armed: ArmedFault, node_id: str, key: Hashable) -> None:
        """Remember to blame this fault for whatever error ends the attempt that made the call."""
        self._unsettled[node_id, key].add(armed)

    def note_end(self, node_id: str, key: Hashable, error: BaseException | None) -> None:
        """Blame `error` on the faults that fired in an attempt which has now ended.

        A `key` of None stands for what the caller does outside its attempts.
        """
        faults = self._unsettled.pop((node_id, key), ())
        if error is not None:
            self.blame(error, faults)

    def blame(self, error: BaseException, faults: Iterable[ArmedFault]) -> None:
        if culprits := set(faults):
            self._culprits.setdefault(id(error), (error, set()))[1].update(culprits)

    def culprits(self, error: BaseException) -> set[ArmedFault]:
        """Return the faults that caused this error, or an error that it was raised from."""
        return {
            armed for link in chain(error) for armed in self._culprits.get(id(link), (link, ()))[1]
        }

    def credit(self, error: BaseException, consequence: str) -> None:
        for armed in self.culprits(error):
            armed.led_to.add(consequence)

    def checked(self, fault: Fault, function: Callable[[], Any]) -> Any:
        """Call a function that was given to the fault. If it raises, record a misuse and return None."""
        try:
            with outside_the_run():
                return function()
        except Exception as error:
            self.refuse(fault, f"itself raised {error!r}. Mend its when= or error=.", error)
            return None

    def refuse(self, fault: Fault, problem: str, cause: Exception | None = None) -> None:
        if self.misuse is None:
            self.misuse = ConfigurationError(f"inject_fault({fault.arguments()}) {problem}")
            self.misuse.__cause__ = cause

    def _is_in_scope(self, armed: ArmedFault, call: Call) -> bool:
        # A restarted reader goes on from another position, but it is still in the same outage.
        key = None if call.details.purpose == "read" else call.details.key
        scope = (call.name, call.node_id, key)
        if armed.chosen == armed.fault.call:
            armed.scope = scope
        armed.chosen += 1
        if call.details.operation.reliable and not armed.fault.crash:
            return False
        return armed.fault.call is None or armed.scope == scope

    def _is_due(self, armed: ArmedFault, subject: Any, index: int | None) -> bool:
        fault, window = armed.fault, armed.fault.window
        armed.chances += 1
        if fault.item is not None and fault.item != index:
            return False
        when = fault.when
        if when is not None and (
            subject is NO_ITEM or not self.checked(fault, lambda: bool(when(subject)))
        ):
            return False
        if isinstance(subject, Call) and not self._is_in_scope(armed, subject):
            return False
        if window is not None and not window[0] <= self.clock.monotonic() < window[1]:
            return False
        if fault.probability < 1 and armed.random.random() >= fault.probability:
            return False
        armed.eligible += 1
        has_turns_left = fault.times is None or armed.fired + armed.claimed < fault.times
        return armed.eligible > fault.after and has_turns_left
