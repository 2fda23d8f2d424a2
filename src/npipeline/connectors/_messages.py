"""What the brokers' connectors share: the message, its encoding, and their errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from npipeline import ConfigurationError
from npipeline._text import kind_of, without_values
from npipeline.connectors._errors import ConnectorError, InvalidValue
from npipeline.connectors._json import RecordParser, to_json


class BrokerError(ConnectorError):
    """A broker refused something, such as a login or a topic. Trying again will not help."""


class BrokerUnavailableError(BrokerError, ConnectionError):
    """A broker cannot be reached or did not answer. A write may or may not have taken effect."""


@dataclass(frozen=True, init=False)
class Message:
    """One message of a broker. A source sets the fields that its broker has; the rest are None.

    For a sink or a test, `Message(value)` is enough. In a `RowError`'s dead letter, `value` is the
    bytes that could not be decoded.

    Attributes:
        value: The decoded payload. For a Redis entry with no field `value`, the dict of its fields.
        key: Kafka's key, as bytes. A sink also takes text or a whole number.
        headers: Kafka's headers as bytes, with a list for a name that repeats. From Redis, any
            fields of the entry beside `value`.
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
        # The generated one sets frozen fields one by one, which takes longer than decoding.
        fields = self.__dict__
        fields["value"], fields["key"], fields["headers"] = value, key, headers or {}
        fields["topic"], fields["partition"], fields["offset"] = topic, partition, offset
        fields["timestamp"], fields["stream"], fields["id"] = timestamp, stream, id


def require_name(option: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"{option} must be a string that is not empty, not {name!r}.")
    return name


def decoder(row_type: Any, loads: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """A function from a payload to its value. It raises `InvalidValue`."""
    from pydantic_core import from_json as parse_quickly

    fix = "For another format pass loads=, such as loads=bytes."
    # `loads` is not left to the parser, which would call a binary payload bad JSON.
    after_loads = None if loads is None else lambda data: data
    row = RecordParser(Any if row_type is None else row_type, after_loads, fix, "").row

    def from_json(payload: bytes) -> Any:
        try:
            return row(payload.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError:
            raise InvalidValue(f"not JSON: it is not UTF-8 text. {fix}") from None

    def from_plain_json(payload: bytes) -> Any:
        """The quick parser misses a repeated key, so it serves only where keys can be counted."""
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


def encoder(dumps: Callable[[Any], bytes | str] | None) -> Callable[[Any], bytes]:
    """Return a function from a value to its payload. It raises `InvalidValue`."""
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
