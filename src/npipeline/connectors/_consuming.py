"""What the brokers' sources share: a client in a thread of its own, for as long as the node is open.

The thread keeps the worker's place in its group even while a node blocks the event loop. It never
decodes a message or runs user code, and the loop never waits for a broker.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from npipeline import PipelineContext, SourceNode
from npipeline.connectors._messages import BrokerUnavailableError, Message
from npipeline.extend import NodeSpec, Participant

TICK_SECONDS = 0.1
"""How long a finished message may wait for its acknowledgement to be sent."""
MOST_REPEATS = 1_000
"""How many finished messages may be unacknowledged, unless the source has `max_in_flight`."""
_SECONDS_TO_ACKNOWLEDGE = 20.0
_SECONDS_TO_ACKNOWLEDGE_AT_A_STOP = 3.0
_SECONDS_TO_DISCONNECT = 2.0


class Session(ABC):
    """One connection to a broker. `_work`, `_finish` and `_disconnect` run in its thread."""

    def __init__(self, place: str, context: PipelineContext) -> None:
        self.place = place
        self.logger = context.observability.logger
        self.nudge = threading.Event()
        """Set to have the thread look at what the loop has changed."""
        self.is_wanted = False
        """Whether the loop has given out all that was read, and waits for more."""
        self.context = context
        self._has_raised = False
        self._closing = threading.Event()
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        # A daemon, since a client may wait for a broker that is gone longer than a stop can.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run,), name=place, daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def raise_if_failed(self) -> None:
        """Raise the error that ended the thread's work."""
        if self._error is not None:
            self._has_raised = True
            raise self._error

    async def until_changed(self) -> None:
        """Wait for the thread's next `_wake`."""
        self.raise_if_failed()
        self.nudge.set()
        await self._changed.wait()
        self._changed.clear()

    async def close(self, *, has_failed: bool) -> None:
        """Send the last acknowledgements, and raise if the broker did not take them."""
        self._closing.set()
        self.nudge.set()
        if self._thread.ident is None:  # it was made only for this
            self.start()
        is_urgent = has_failed or self.context.stop_requested
        seconds = _SECONDS_TO_ACKNOWLEDGE_AT_A_STOP if is_urgent else _SECONDS_TO_ACKNOWLEDGE
        await asyncio.to_thread(self._join, seconds)
        if has_failed or self._has_raised:  # so that the policy can restart it
            return
        self.raise_if_failed()
        if not self._finished.is_set() and self.owes_acknowledgements():
            raise self._unacknowledged(f"no answer in {seconds:g} s")

    def _unacknowledged(self, cause: str) -> BrokerUnavailableError:
        return BrokerUnavailableError(
            f"{self.place}: the last finished messages could not be acknowledged ({cause}). "
            "Nothing is lost, but the broker will give them again."
        )

    def _join(self, seconds: float) -> None:
        if not self.owes_acknowledgements() or self._finished.wait(seconds):
            self._thread.join(_SECONDS_TO_DISCONNECT)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the run has given up waiting, and its loop is closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def _run(self) -> None:
        for step in (self._work, self._closing.wait, self._finish, self._leave):
            try:
                step()
            except BaseException as error:
                self._error = self._error or error
                self._wake()

    def _leave(self) -> None:
        self._finished.set()
        self._disconnect()

    @abstractmethod
    def _work(self) -> None:
        """Connect, and then read and acknowledge until `_closing` is set."""

    @abstractmethod
    def _finish(self) -> None:
        """Send the last acknowledgements. Also called after `_work` has raised."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    @abstractmethod
    def owes_acknowledgements(self) -> bool:
        """Whether a message has settled, and the broker has not heard of it."""


S = TypeVar("S", bound=Session)


class GroupSource(Participant, SourceNode[Message], Generic[S]):
    """A source that connects at its first read, which a stop can interrupt, and not as it opens."""

    on_restart = "resume"

    def __init__(self) -> None:
        self._session: S | None = None
        self._closed_session: S | None = None
        """The last of this run, if a restart has closed it. Its messages may still settle."""
        self._max_in_flight: int | None = None
        self._may_need_more_to_settle = False
        """Whether a message may stay unsettled until later ones are read, so that a wait would hang."""

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        self._closed_session = None
        self._max_in_flight = node.max_in_flight
        self._may_need_more_to_settle = any(map(_holds_items, downstream))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: Any, *_: object) -> None:
        session, self._session, earlier = self._session, None, self._closed_session
        if session is None and earlier is not None and earlier.owes_acknowledgements():
            session = self._new_session(earlier.context)
        if session is not None:
            self._closed_session = session
            await session.close(has_failed=error_type is not None)

    async def _begin(self, context: PipelineContext) -> S:
        if self._session is not None:  # in a composite, it is read again for each item
            await self.__aexit__(None)
        self._session = session = self._new_session(context)
        session.start()
        return session

    @abstractmethod
    def _new_session(self, context: PipelineContext) -> S: ...


def _holds_items(node: NodeSpec) -> bool:
    if node.operator is not None:
        return node.operator.holds_inputs
    return node.is_stream_node and node.child is None and not node.stateless
