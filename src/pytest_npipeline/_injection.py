"""Fires one run's faults, and works out what each of them led to."""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

from npipeline import NO_ITEM, Attempt, Clock, ConfigurationError, Failure, to_seconds
from pytest_npipeline._faults import Fault, FaultPhase


@dataclass(eq=False)
class ArmedFault:
    """A fault in one run. `attempts` counts those in its phase; `eligible`, those it could fire on."""

    fault: Fault
    random: Random
    attempts: int = 0
    eligible: int = 0
    fired: int = 0
    outcomes: set[str] = field(default_factory=set)
    delayed_origins: set[tuple[str, int]] = field(default_factory=set)


class Injector:
    def __init__(
        self,
        faults: Iterable[Fault],
        seed: int,
        clock: Clock,
        on_fire: Callable[[Fault, Attempt, Any], None],
    ) -> None:
        # Seeded apart, so that a fault on one node does not change when one on another fires.
        ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.armed = [
            ArmedFault(fault, Random(f"{seed} {fault.node_id} {next(ranks[fault.node_id])}"))
            for fault in faults
        ]
        self.misuse: ConfigurationError | None = None
        """An error in a fault's own `when` or `error`, which a policy must not be able to hide."""
        self._clock = clock
        self._on_fire = on_fire
        self._by_node: dict[str, list[ArmedFault]] = defaultdict(list)
        self._culprits: dict[int, tuple[BaseException, set[ArmedFault]]] = {}
        for armed in self.armed:
            self._by_node[armed.fault.node_id].append(armed)

    def on_node(self, node_id: str) -> list[ArmedFault]:
        return self._by_node.get(node_id, [])

    async def inject(
        self, faults: Iterable[ArmedFault], attempt: Attempt, item: Any, index: int | None
    ) -> None:
        """Of several faults that are due, the first with an error raises; the rest wait their turn."""
        due = [armed for armed in faults if self._is_due(armed, item, index)]
        for armed in due:
            fault = armed.fault
            armed.fired += 1
            self._on_fire(fault, attempt, item)
            if delay := to_seconds(fault.delay, "delay"):
                if attempt.provenance is not None:
                    armed.delayed_origins |= attempt.provenance.origins()
                await self._clock.sleep(delay)
            if (error := self._guarded(fault, fault.make_error)) is not None:
                self._blame(error, [armed])
                raise error

    def note_cancelled(self, node_id: str, error: BaseException, attempt: Attempt) -> None:
        """An attempt that a timeout may have cut short."""
        if attempt.provenance is not None:
            self._blame(error, self._delayers(node_id, attempt.provenance.origins()))

    def note_decision(self, failure: Failure, outcome: str) -> None:
        timed_out = isinstance(failure.error, TimeoutError) and any(
            isinstance(link, asyncio.CancelledError) for link in chain(failure.error)
        )
        if timed_out and failure.provenance is not None:
            self._blame(
                failure.error, self._delayers(failure.node_id, failure.provenance.origins())
            )
        # A dead letter or a failure counts only once it stands: a composite may yet undo it.
        if outcome not in ("dead_letter", "fail"):
            self.credit(failure.error, outcome)

    def credit(self, error: BaseException, outcome: str) -> None:
        for link in chain(error):
            for armed in self._culprits.get(id(link), (link, ()))[1]:
                armed.outcomes.add(outcome)

    def _delayers(self, node_id: str, origins: frozenset[tuple[str, int]]) -> list[ArmedFault]:
        return [
            armed
            for armed in self.armed
            if is_within(armed.fault.node_id, node_id)
            and not armed.delayed_origins.isdisjoint(origins)
        ]

    def _blame(self, error: BaseException, faults: list[ArmedFault]) -> None:
        if faults:
            self._culprits.setdefault(id(error), (error, set()))[1].update(faults)

    def _is_due(self, armed: ArmedFault, item: Any, index: int | None) -> bool:
        fault, window = armed.fault, armed.fault.window
        armed.attempts += 1
        if fault.item is not None and fault.item != index:
            return False
        if window is not None and not window[0] <= self._clock.monotonic() < window[1]:
            return False
        when = fault.when
        if when is not None and (
            item is NO_ITEM or not self._guarded(fault, lambda: bool(when(item)))
        ):
            return False
        if fault.probability < 1 and armed.random.random() >= fault.probability:
            return False
        armed.eligible += 1
        return armed.eligible > fault.after and (fault.times is None or armed.fired < fault.times)

    def _guarded(self, fault: Fault, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            if self.misuse is None:
                self.misuse = ConfigurationError(
                    f"inject_fault({fault.arguments()}) itself raised {error!r}. Mend its when= or error=."
                )
                self.misuse.__cause__ = error
            return None


def fires_before(fault: Fault, phase: str, *, is_source: bool) -> bool:
    """A source's item is known only once it has been read, so `when` has to wait for that."""
    if phase == "item":
        return fault.phase == "before" and not (is_source and fault.when is not None)
    return fault.phase == phase == "open"


def fires_after(fault: Fault, phase: str, *, is_source: bool) -> bool:
    phases: tuple[FaultPhase, ...] = ("before", "after") if phase == "item" else ("close",)
    in_phase = fault.phase in phases and phase != "open"
    return in_phase and not fires_before(fault, phase, is_source=is_source)


def is_within(node_id: str, composite_id: str) -> bool:
    """Whether the node is that node, or nested in it."""
    return node_id == composite_id or node_id.startswith(f"{composite_id}::")


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__
