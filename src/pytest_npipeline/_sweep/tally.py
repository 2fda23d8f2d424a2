"""Judges a test's faults over all of its runs: each must fire, and lead to what it expects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from npipeline._text import counted
from pytest_npipeline._current import FAULT_MARKER, CurrentTest, current_test
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.injection import ArmedFault


@dataclass
class _Total:
    fault: Fault
    runs: int = 0
    chances: int = 0
    eligible: int = 0
    fired: int = 0
    led_to: set[str] = field(default_factory=set)
    call_names: set[str] | None = None
    """The names of the calls that the fault's runs made, if it is a fault on calls."""


class FaultTally:
    """Counts the faults of one test. `marked` holds those of its markers, from the top down."""

    def __init__(self, marked: Iterable[Fault] = ()) -> None:
        self.marked = tuple(marked)
        self._totals: dict[Hashable, _Total] = {}
        self.declare(self.marked)

    def declare(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            if fault.must_fire:
                self._totals.setdefault((fault.identity(), 1), _Total(fault))

    def withdraw(self, faults: Iterable[Fault]) -> None:
        """Stop requiring these faults to fire, because their run raised an error that the test has seen."""
        for fault in faults:
            total = self._totals.get(key := (fault.identity(), 1))
            if total is not None and not total.runs and total.fault not in self.marked:
                del self._totals[key]

    def add_run(self, faults: Iterable[ArmedFault], call_names: set[str]) -> None:
        # The faults of one run are judged separately, even if one lambda made the `when` of them all.
        alike: Counter[Hashable] = Counter()
        for armed in faults:
            if armed.fault.must_fire:
                alike[identity := armed.fault.identity()] += 1
                total = self._totals.setdefault((identity, alike[identity]), _Total(armed.fault))
                total.runs += 1
                total.chances = max(total.chances, armed.chances)
                total.eligible = max(total.eligible, armed.eligible)
                total.fired += armed.fired
                total.led_to |= armed.led_to
                if armed.targets_calls:
                    total.call_names = call_names | (total.call_names or set())

    def complaints(self) -> Iterator[str]:
        for total in self._totals.values():
            fault = total.fault
            name = f"inject_fault({fault.arguments()})"
            if not total.fired:
                yield f"{name} never fired, so it tested nothing: {self._why_not(total)}"
            elif fault.expect is not None and fault.expect not in total.led_to:
                led_to = ", ".join(map(repr, sorted(total.led_to))) or "no decision"
                yield (
                    f"{name} did not lead to {fault.expect!r}. It fired "
                    f"{counted(total.fired, 'time')}, and led to {led_to}. Change the "
                    "node's policy, or expect=."
                )

    def _why_not(self, total: _Total) -> str:
        fault = total.fault
        if not total.runs and fault.run is not None:
            return f"the test made no run number {fault.run} with it. They count from 0."
        if not total.runs and fault in self.marked:
            return (
                "the test made no run with it. Markers reach only run() and run_async() of the "
                "pipeline_harness fixture, and not explore(). To reach a plain function, add "
                "@pytest.mark.explore(job=...)."
            )
        if not total.runs:
            return "the test made no run with it. with_fault() returns a new harness: run that one."
        if total.call_names is not None and not total.chances:
            listing = ", ".join(sorted(total.call_names)) or "none"
            return f"no call has that name. The run's calls were: {listing}."
        if not total.chances:
            return f"no attempt of {fault.node_id!r} got as far as phase={fault.phase!r}. Check the input."
        if not total.eligible:
            options = [
                name
                for name in ("call", "item", "when", "during")
                if getattr(fault, name) is not None
            ]
            listing = ", ".join(f"{name}=" for name in options or ["probability"])
            if total.call_names is not None:
                return f"none of the {total.chances} calls met {listing}, less the reliable ones."
            return f"none of the node's {total.chances} attempts met {listing}."
        if total.eligible <= fault.after:
            return f"after={fault.after} let all {total.eligible} eligible attempts pass."
        if total.call_names is not None:
            return "no call that it chose got as far as its phase= or value=."
        return "another fault took each attempt on which it was due."


def tally_of(test: CurrentTest) -> FaultTally:
    """Return the test's tally. Raise `ConfigurationError` if an `inject_fault` marker is wrong."""

    def read_markers() -> FaultTally:
        # pytest lists the closest marker first, but people read from the top.
        marks = reversed(list(test.item.iter_markers(FAULT_MARKER)))
        return FaultTally(Fault.from_arguments(*mark.args, **mark.kwargs) for mark in marks)

    return test.state.get(FaultTally, read_markers)


def tally_run(armed: Sequence[ArmedFault], calls: Iterable[Call]) -> None:
    """Add a finished run's faults to the test's tally. Outside a test, judge them at once."""
    if not any(each.fault.must_fire for each in armed):
        return
    test = current_test()
    tally = FaultTally() if test is None else tally_of(test)
    tally.add_run(armed, {call.name for call in calls})
    if test is None and (complaints := list(tally.complaints())):
        raise AssertionError("\n".join(complaints))
