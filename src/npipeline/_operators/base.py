"""Defines the two classes that make an operator, and the services that its driver provides.

An operator's file subclasses both. `OperatorSettings` holds the user's arguments, and tells the
rest of the code how to treat the node. `Operator` holds the state of one run.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from npipeline._operators.event_time import EventTime, TimeSettings

Receipt: TypeAlias = Any
"""A token for an unfinished item. A source item is acknowledged when all its receipts are released.

It is None in a run that does not track its items.
"""


class Port(NamedTuple):
    """One edge into an operator, named by the node that it comes from and, at a join, by its side."""

    feeder: str
    side: str | None


class Host(Protocol):
    """The services that the runtime's driver gives an operator.

    Calls of `emit` and `release` take effect after the operator's own method has returned.
    """

    node_id: str
    max_state_items: int
    ports: Sequence[Port]
    saves_state: bool
    """Whether a checkpoint keeps what the operator holds after a stop."""

    @property
    def ports_end_together(self) -> bool:
        """Whether the same sources feed every port."""

    @property
    def can_be_given_again(self) -> bool:
        """Whether every source upstream acknowledges its items, and so gives unfinished ones again."""

    def is_sure_to_end(self, port: Port) -> bool:
        """Return whether every source that feeds the port is a list, a tuple or a range."""

    def now(self) -> float:
        """Return the time of the run's monotonic clock, in seconds."""

    def date(self) -> datetime:
        """Return the current date and time on the run's clock, in UTC."""

    def emit(self, item: Any, receipt: Receipt) -> None:
        """Pass an output on. The receipt goes with it, so the operator must not release that."""

    def emit_early(self, item: Any, receipt: Receipt) -> Callable[[], None] | None:
        """Emit an output although outputs with earlier event times may still follow it.

        The output advances no later node's watermark until the returned function is called. Call it
        once those earlier outputs have been emitted. The result is None if no later node has a watermark.
        """

    def release(self, receipt: Receipt, *, filtered: bool = False) -> None:
        """Say that the operator has finished with an input, and whether it filtered that input out."""

    def count_held_back(self, items: int) -> None:
        """Report that a stop has left this many inputs unfinished."""

    def let_time_pass(self, receipt: Receipt) -> None:
        """Let later nodes' watermarks pass an input that the operator still holds."""

    def receipt_for(self, key: Hashable, inputs: Iterable[Receipt]) -> Receipt:
        """Return a new receipt for an output that is made from `inputs`."""

    def receipt_for_restored(self, key: Hashable) -> Receipt:
        """Return a new receipt for an input that `restore` reads from a snapshot."""

    def receipt_for_batch(self, elements: Sequence[Receipt]) -> Receipt: ...

    def receipt_for_group(self, key: Hashable) -> Receipt:
        """Return a new receipt for an output whose inputs will be added with `add_to_group`."""

    def add_to_group(self, group: Receipt, receipt: Receipt) -> None: ...

    def copy(self, item: Any, *, again: bool) -> Any:
        """Return a copy of an input. Pass `again` if it was copied before; an iterator in it then raises."""

    def copy_setting(self, value: Any) -> Any: ...

    def bind(self, function: Callable[..., Any], arity: int) -> Callable[..., Any]:
        """Return a user's function, wrapped so that it gets the context if it asks for it."""

    def is_awaitable(self, value: object) -> bool: ...


class OperatorSettings(ABC):
    """An operator's arguments and traits. Other code finds this as `NodeSpec.operator`.

    The constructor raises `ConfigurationError` for a wrong value. The default traits describe an
    operator that has one input, holds its items, and needs to see all of them.
    """

    name: ClassVar[str]
    """The default name of the node. Checkpoints store it, so it must never change."""
    takes_max_state_items = True
    option_hints: ClassVar[Mapping[str, str]] = {}
    """Advice for keywords that users may try, and that the builder method does not take."""

    needs_all_input = True
    """Whether its outputs are wrong if it sees only a part of its input.

    If so, a replay of dead letters through it needs the user's consent, it cannot be added to an
    unfinished job, and a Kafka source that feeds it must not lose a partition.
    """
    replay_risk = (
        "works on the whole stream, and would see only the replayed items: its totals, "
        "order or limits would cover those alone."
    )
    """What the refusal of such a replay says, after the node's name."""
    holds_inputs = True
    """Whether an input can stay unfinished until more inputs arrive."""
    acts_on_end = True
    """Whether it treats the end of its input as final, so that no input may follow in a resume."""
    emits_on_timer = False
    """Whether it can emit what it holds just because time has passed on the clock."""
    makes_batches = False
    """Whether each output is a list of its inputs."""
    combines_items = False
    """Whether it folds inputs into one value, so that a repeated input changes that value."""
    has_sides = False
    """Whether it has a left and a right input, and matches the items of one with the other."""
    unmatched_sides: tuple[str, ...] = ()
    """The sides whose items it emits even if they have no match."""
    time: TimeSettings | None = None
    """How it keeps event time, or None if it does not."""
    state_form: str | None = None
    """A word for the meaning of its state. A job is not resumed after this has changed."""
    window_form: Mapping[str, Any] = {}
    """The sizes of its windows in seconds. A job is not resumed after these have changed."""

    @abstractmethod
    def create(self, host: Host) -> Operator:
        """Return a new operator with no state."""

    def callbacks(self) -> Iterator[tuple[str, Any, int]]:
        """Yield each of the user's functions: its keyword, itself, and its number of arguments."""
        yield from ()

    def problems(self) -> Iterator[str]:
        """Yield a message, with the fix, for each argument that conflicts with another."""
        yield from ()

    def carry_over_risk(self, node_id: str) -> str | None:
        """Say what goes wrong if a source that feeds it goes on where the last job ended.

        Each job starts with no state. The text follows "The position of 'x' carries over and".
        Return None if nothing goes wrong.
        """
        return None


class Operator(ABC):
    """The state of an operator in one run. It never waits, and knows nothing of tasks or channels.

    For each item, the driver calls the user's functions that `probes` returns, and passes their
    answers to `place`. The node's policy handles errors in both. The driver then calls `on_item`.
    That changes the state, so an error in it fails the run.
    """

    deadline = math.inf
    """The time at which the driver must call `on_timer`, on the clock of `host.now()`."""
    failure_note = ""
    """The text that is added to an error which the user's code raises in `on_item`."""
    time: EventTime | None = None
    """Its watermarks, if it has any. `place` must then return `(timeline, position, ...)`."""
    size = 0
    """How many items or groups it holds. While this is not 0, later nodes do not treat it as idle."""

    def __init__(self, settings: Any, host: Host) -> None:
        self.settings = settings
        self.host = host

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        """Return the user's functions to call on each item, such as its key. They may be async."""
        return ()

    def place(self, port: Port, answers: Sequence[Any]) -> Any:
        """Return the `place` for `on_item`, from the probes' answers. Raise an error for a bad item."""
        return None

    @abstractmethod
    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: Any
    ) -> Awaitable[None] | None:
        """Add the item to the state. Return an awaitable only if a user's function returned one."""

    def on_timer(self) -> None:
        """Act because `deadline` has passed while no item is waiting. This must change `deadline`."""
        self.deadline = math.inf

    @abstractmethod
    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        """Handle the end of one input edge. `cut_short` means that a stop ended it, and not the data."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Return the state as plain data and the user's values, or a false value if there is none."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Load a state that `snapshot` returned. The driver calls this before the first item."""
