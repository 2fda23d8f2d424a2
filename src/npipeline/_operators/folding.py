"""What all aggregates share: groups, their limit, and what becomes of them at the end.

After a stop no value is passed off as complete: it is held back or, if the user asked for
that, marked `partial`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._graph.settings import AggregateSettings
from npipeline._operators.base import Host, Operator, Port, Receipt
from npipeline._operators.event_time import EventTime, Timeline


class Group:
    __slots__ = ("items", "receipt", "value")

    def __init__(self, value: Any, receipt: Receipt) -> None:
        self.value = value
        self.receipt = receipt
        self.items = 0
        """Those for which this is the last window, so that each counts once."""


class Folding(Operator):
    settings: AggregateSettings
    failure_note = (
        "Its accumulate, merge or initial raised this, and the value may be half changed, so its "
        "policy does not apply. Check items in a node before the aggregate."
    )

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._accumulate = host.bind(settings.accumulate, 2)
        self._was_cut_short = False

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        settings = self.settings
        later = (settings.timestamp, settings.time_options.watermark_by)
        return [settings.key or _no_key, *(each for each in later if each is not None)]

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        host = self.host
        self._was_cut_short |= cut_short
        if not is_last or (self._was_cut_short and host.saves_state):
            return
        if self._was_cut_short and (host.can_be_given_again or not self.settings.partial_windows):
            host.count_held_back(sum(group.items for group in self._groups()))
        else:
            self._emit_all(partial=self._was_cut_short)

    @abstractmethod
    def _groups(self) -> Iterable[Group]: ...

    @abstractmethod
    def _emit_all(self, *, partial: bool) -> None: ...

    def _initial(self) -> Any:
        """The value of a new group, if there is room for one."""
        if self.size >= self.host.max_state_items:
            raise StateLimitError(
                f"The aggregate holds over {self.host.max_state_items:,} groups. Raise "
                "max_state_items=, or use a coarser key or shorter windows."
            )
        initial = self.settings.initial
        return initial() if callable(initial) else self.host.copy_setting(initial)

    def _new_time(self, on_due: Callable[[Timeline, Any], None]) -> EventTime:
        host = self.host
        options = self.settings.time_options
        return EventTime(options, on_due, date=host.date, max_values=host.max_state_items)


async def set_value(group: Group, then: Callable[[], Any]) -> None:
    """Await what an async function of the user's gave, and go on."""
    group.value = await group.value
    if (more := then()) is not None:
        await more


def _no_key(item: Any) -> Hashable:
    return None
