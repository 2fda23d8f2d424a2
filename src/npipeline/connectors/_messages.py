"""The Kafka and Redis connectors share these errors, codecs and base classes.

`Message` must stay in this module, because checkpoints and dead letters store its module and name.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from npipeline import ConfigurationError, PipelineContext, SourceNode
from npipeline._text import kind_of, without_values
from npipeline.connectors._errors import ConnectorError, InvalidValue
from npipeline.connectors._json import RecordParser, to_json
from npipeline.connectors._rows import rows_of
from npipeline.extend import NodeSpec, Participant


class BrokerError(ConnectorError):
    """A broker refused something, such as a login or a topic. Trying again will not help."""


class BrokerUnavailableError(BrokerError, ConnectionError):
    """A broker cannot be reached or did not answer. A write may or may not have taken effect."""


@dataclass(frozen=True, init=False)
class Message:
    """A message from or for a broker. A source leaves None in the fields that its broker lacks.

    For a sink or a test, `Message(value)` is enough. In a `RowError`'s dead letter, `value` is the
    bytes that could not be decoded.

    Attributes:
        value: The decoded payload. A Redis entry with no field `value` gives a dict of its fields.
        key: Kafka's key, as bytes. A sink also takes text or a whole number.
        headers: Kafka's headers as bytes, with a list for a name that repeats. Redis gives
            the entry's fields other than `value`.
        timestamp: Seconds since 1970: the record's time in Kafka, or the time in Redis's id.
    """

    value: Any
    key: Any = None
    headers: dict[str, Any] = field(default_factory=dict)
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    timestamp: float | None = None
    stream: str | None = None
    id: str | None = None

    def __init__(
        self,
        value: Any,
        key: Any = None,
        headers: dict[str, Any] | None = None,
        topic: str | None = None,
        partition: int | None = None,
        offset: int | None = None,
        timestamp: float | None = None,
        stream: str | None = None,
        id: str | None = None,
    ) -> None:
        # The `__init__` that `dataclass` writes for a frozen class takes about three times as long.
        fields = self.__dict__
        fields["value"], fields["key"], fields["headers"] = value, key, headers or {}
        fields["topic"], fields["partition"], fields["offset"] = topic, partition, offset
        fields["timestamp"], fields["stream"], fields["id"] = timestamp, stream, id


def decoder(row_type: Any, loads: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """Return a function that decodes a payload, and raises `InvalidValue` if it cannot."""
    from pydantic_core import from_json as parse_quickly

    fix = "For another format pass loads=, such as loads=bytes."
    # We call `loads` ourselves, because the parser would report a binary payload as bad JSON.
    after_loads = None if loads is None else lambda data: data
    row = RecordParser(Any if row_type is None else row_type, after_loads, fix, "").row

    def from_json(payload: bytes) -> Any:
        try:
            return row(payload.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError:
            raise InvalidValue(f"not JSON: it is not UTF-8 text. {fix}") from None

    def from_plain_json(payload: bytes) -> Any:
        """Use the fast parser, which overlooks a repeated key, if counting shows that none repeats."""
        try:
            value = parse_quickly(payload)
        except ValueError:
            return from_json(payload)
        keys = len(value) if type(value) is dict else 0
        if payload.count(b":") == keys or (payload.count(b'":') == keys and b" :" not in payload):
            return value
        return from_json(payload)

    def through_loads(payload: bytes) -> Any:
        assert loads is not None
        try:
            return row(loads(payload))
        except InvalidValue:
            raise
        except Exception as error:
            problem = without_values(str(error), payload)
            raise InvalidValue(f"loads= raised {type(error).__name__}: {problem}") from error

    if loads is not None:
        return through_loads
    return from_plain_json if row_type is None else from_json


def _encoder(dumps: Callable[[Any], bytes | str] | None) -> Callable[[Any], bytes]:
    """Return a function that encodes a value, and raises `InvalidValue` if it cannot."""
    if dumps is None:
        return _bytes_or_json
    if not callable(dumps):
        raise ConfigurationError(
            f"dumps must be a function, such as json.dumps, not {kind_of(dumps)}."
        )

    def through_dumps(value: Any) -> bytes:
        try:
            payload: object = dumps(value)
            payload = payload.encode() if isinstance(payload, str) else payload
        except Exception as error:
            problem = without_values(str(error), value)
            raise InvalidValue(f"dumps= raised {type(error).__name__}: {problem}") from error
        if not isinstance(payload, bytes | bytearray | memoryview):
            raise InvalidValue(f"dumps= returned {kind_of(payload)}. It must return bytes or text.")
        return bytes(payload)

    return through_dumps


def _bytes_or_json(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return to_json(value, fix="Convert it in a transform, or pass dumps=.")


TICK_SECONDS = 0.1
"""A finished message waits at most this long before its acknowledgement is sent."""
MAX_UNACKED = 1_000
"""At most this many finished messages are unacknowledged, unless the source has `max_in_flight`."""
_SECONDS_TO_ACKNOWLEDGE = 20.0
_SECONDS_TO_ACKNOWLEDGE_AT_A_STOP = 3.0
_SECONDS_TO_DISCONNECT = 2.0


class BrokerSession(ABC):
    """A session is one connection of a source to its broker, served by a thread of its own.

    The thread keeps the worker in its consumer group even while a node blocks the event loop. It never
    decodes a message or runs user code, and the event loop never waits for the broker. `_work`,
    `_finish` and `_disconnect` run in the thread, in that order.
    """

    def __init__(self, place: str, context: PipelineContext) -> None:
        self.place = place
        self.logger = context.observability.logger
        self.wake_thread = threading.Event()
        """The source sets this to wake the thread after it has changed something."""
        self.needs_messages = False
        """This is true while the source has emitted all that was read, and waits for more."""
        self.context = context
        self._has_raised = False
        self._closing = threading.Event()
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        # It is a daemon, because a client may wait for a dead broker for longer than a stop may take.
        self.thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run,), name=place, daemon=True
        )

    def raise_if_failed(self) -> None:
        """Raise the error that ended the thread's work."""
        if self._error is not None:
            self._has_raised = True
            raise self._error

    async def until_changed(self) -> None:
        """Wake the thread, and wait until it reports a change or an error."""
        self.raise_if_failed()
        self.wake_thread.set()
        await self._changed.wait()
        self._changed.clear()

    async def close(self, *, has_failed: bool) -> None:
        """Send the last acknowledgements, and raise if the broker did not take them."""
        self._closing.set()
        self.wake_thread.set()
        if self.thread.ident is None:  # The session was created only to send acknowledgements.
            self.thread.start()
        is_urgent = has_failed or self.context.stop_requested
        seconds = _SECONDS_TO_ACKNOWLEDGE_AT_A_STOP if is_urgent else _SECONDS_TO_ACKNOWLEDGE
        await asyncio.to_thread(self._join, seconds)
        if has_failed or self._has_raised:  # A second error would keep the policy from restarting.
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
            self.thread.join(_SECONDS_TO_DISCONNECT)

    def _wake_source(self) -> None:
        with suppress(RuntimeError):  # The run may have stopped waiting, and closed its event loop.
            self._loop.call_soon_threadsafe(self._changed.set)

    def _run(self) -> None:
        for step in (self._work, self._closing.wait, self._finish, self._leave):
            try:
                step()
            except BaseException as error:
                self._error = self._error or error
                self._wake_source()

    def _leave(self) -> None:
        self._finished.set()
        self._disconnect()

    @abstractmethod
    def _work(self) -> None:
        """Connect, and then read and acknowledge until `_closing` is set."""

    @abstractmethod
    def _finish(self) -> None:
        """Send the last acknowledgements. This is also called after `_work` has raised."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    @abstractmethod
    def owes_acknowledgements(self) -> bool:
        """Return whether any settled message has yet to be acknowledged to the broker."""


S = TypeVar("S", bound=BrokerSession)


class GroupSource(Participant, SourceNode[Message], Generic[S]):
    """This is the base of the sources that read in a consumer group.

    It connects at the first read and not when it opens, because a stop can interrupt a read.
    """

    on_restart = "resume"

    def __init__(self) -> None:
        self._session: S | None = None
        self._closed_session: S | None = None
        """This is the run's last closed session. Its messages may still settle during a restart."""
        self._max_in_flight: int | None = None
        self._downstream_holds_items = False
        """If a later node holds items until more arrive, waiting for them to settle would hang."""

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        self._closed_session = None
        self._max_in_flight = node.max_in_flight
        self._downstream_holds_items = any(map(_holds_items, downstream))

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
        if self._session is not None:  # A composite node reads its source again for each item.
            await self.__aexit__(None)
        self._session = session = self._new_session(context)
        session.thread.start()
        return session

    @abstractmethod
    def _new_session(self, context: PipelineContext) -> S: ...


def _holds_items(node: NodeSpec) -> bool:
    if node.operator is not None:
        return node.operator.holds_inputs
    return node.is_stream_node and node.child is None and not node.stateless


class BrokerSink(Participant, ABC):
    """This is the base of the broker sinks. It encodes a whole batch before it sends any of it."""

    blocking = True
    idempotent = False

    def __init__(self, place: str, dumps: Callable[[Any], bytes | str] | None) -> None:
        self._place, self._encode = place, _encoder(dumps)
        self._clients: list[Any] = []  # Each `with` adds one, and calls use the first.

    def __call__(self, item: Any) -> None:
        if not self._clients:
            raise ConnectorError(
                f"This {type(self).__name__} is not open. Pass it to add_sink() itself, or call it "
                "inside `with`."
            )
        try:
            records = [self._to_record(each) for each in rows_of(item)]
        except InvalidValue as invalid:
            raise invalid.at(self._place) from None
        self._send(self._clients[0], records)

    def checkpoint_target(self) -> str:
        return self._place

    @abstractmethod
    def _to_record(self, item: Any) -> Any: ...

    @abstractmethod
    def _send(self, client: Any, records: list[Any]) -> None: ...
