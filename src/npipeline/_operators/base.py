"""The two classes that make an operator, and the services that its driver provides.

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
"""Stands for an item that is not finished. It is None in a run that does not track its items."""


class Port(NamedTuple):
    """One edge into an operator: the node that it comes from and, at a join, its side."""

    feeder: str
    side: str | None


class Host(Protocol):
    """The driver, as an operator sees it. Outputs and receipts take effect after the method returns."""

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
        """Whether every source upstream acknowledges, so that what is held back is not lost."""

    def is_sure_to_end(self, port: Port) -> bool:
        """Whether all that feeds the port is lists, tuples and ranges."""

    def now(self) -> float:
        """The run's monotonic clock, in seconds."""

    def date(self) -> datetime:
        """The run's date and time, in UTC."""

    def emit(self, item: Any, receipt: Receipt) -> None: ...

    def emit_early(self, item: Any, receipt: Receipt) -> Callable[[], None] | None:
        """Emit ahead of outputs with earlier times. Call the result, if any, once those are out.

        Until then, the item's time moves no later node's watermark.
        """

    def release(self, receipt: Receipt, *, filtered: bool = False) -> None:
        """The operator is done with an input. Every input is released once, unless it is held back."""

    def count_held_back(self, items: int) -> None:
        """A stop has left so many inputs unfinished."""

    def let_time_pass(self, receipt: Receipt) -> None:
        """An input that is not released keeps later watermarks behind it, until this is called."""

    def receipt_for(self, key: Hashable, inputs: Iterable[Receipt]) -> Receipt:
        """For an output that is made from `inputs`."""

    def receipt_for_restored(self, key: Hashable) -> Receipt:
        """For an input that `restore` takes up."""

    def receipt_for_batch(self, elements: Sequence[Receipt]) -> Receipt: ...

    def receipt_for_group(self, key: Hashable) -> Receipt:
        """For an output to which `add_to_group` adds inputs."""

    def add_to_group(self, group: Receipt, receipt: Receipt) -> None: ...

    def copy(self, item: Any, *, again: bool) -> Any:
        """A copy of an input. `again` says that it is not the only one, so it must hold no iterator."""

    def copy_setting(self, value: Any) -> Any: ...

    def bind(self, function: Callable[..., Any], arity: int) -> Callable[..., Any]:
        """A user's function, with the context supplied if it takes one."""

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
    """A node that holds state across items. It never waits, and knows no task or channel.

    For each item the driver calls the user's functions of `probes`, then `place`, both under the
    node's policy, and then `on_item`, which no policy covers since it changes the state.
    """

    deadline = math.inf
    """When `on_timer` is due, by `host.now()`."""
    failure_note = ""
    """What to tell the user if their code raises in `on_item`."""
    time: EventTime | None = None
    """If it keeps event time. Each place then starts with the item's timeline and its position."""
    size = 0
    """How many items or groups it holds. While there are any, no later node takes it for idle."""

    def __init__(self, settings: Any, host: Host) -> None:
        self.settings = settings
        self.host = host

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        """The user's functions of one item, such as its key, sync or async."""
        return ()

    def place(self, port: Port, answers: Sequence[Any]) -> Any:
        """Where the item belongs, given what the probes said. It changes no value, and may raise."""
        return None

    @abstractmethod
    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: Any
    ) -> Awaitable[None] | None:
        """Take the item in. The result is an awaitable only if a user's function returned one."""

    def on_timer(self) -> None:
        """`deadline` has passed, and no item waits. It must move the deadline."""
        self.deadline = math.inf

    @abstractmethod
    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        """An edge has no more items. `cut_short` says that a stop ended it."""

    @abstractmethod
    def snapshot(self) -> Any:
        """The state, as plain data and the users' values. It is falsy if there is none."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Take up a snapshot, before any item."""
