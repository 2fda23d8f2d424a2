"""Checks a Kafka cluster's settings, connects to it, and translates its errors.

Error messages must not show the settings, because those may hold a password.
"""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npipeline import ConfigurationError
from npipeline.connectors._errors import import_extra
from npipeline.connectors._messages import BrokerError, BrokerUnavailableError

ANSWER_SECONDS = 10.0
# A host may have a second address, which the client tries only after it reports all brokers down.
_SECONDS_AFTER_ALL_DOWN = 2.0
_FIRST_TIMEOUT_SECONDS = 0.5
# A cluster calls a topic unknown until the news of its creation has reached every broker.
_SECONDS_FOR_A_NEW_TOPIC = 5.0
_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")
_TRANSIENT_ERRORS = frozenset(
    {
        *("_TRANSPORT", "_ALL_BROKERS_DOWN", "_RESOLVE", "_TIMED_OUT", "_TIMED_OUT_QUEUE"),
        *("_MSG_TIMED_OUT", "_WAIT_COORD", "REQUEST_TIMED_OUT", "NETWORK_EXCEPTION"),
        *("LEADER_NOT_AVAILABLE", "NOT_LEADER_FOR_PARTITION", "BROKER_NOT_AVAILABLE"),
        *("COORDINATOR_LOAD_IN_PROGRESS", "COORDINATOR_NOT_AVAILABLE", "NOT_COORDINATOR"),
        *("NOT_ENOUGH_REPLICAS", "NOT_ENOUGH_REPLICAS_AFTER_APPEND"),
    }
)
_REFUSED_LOGIN = ("_AUTHENTICATION", "SASL_AUTHENTICATION_FAILED")
# librdkafka gives every failed login one code. Only its text shows a dropped connection.
_DROPPED_CONNECTION = re.compile("transport failure|timed out|disconnected|send failed", re.I)
MISSING_TOPIC = ("UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC")


def require_topic(topic: object) -> str:
    if not isinstance(topic, str) or not _TOPIC_NAME.fullmatch(topic):
        raise ConfigurationError(
            f"{topic!r} is no topic's name, which has up to 249 letters, digits, dots, dashes and "
            "underscores. Pass several topics as a list."
        )
    return topic


def is_transient(error: Any) -> bool:
    if error.name() == "_AUTHENTICATION":
        return bool(_DROPPED_CONNECTION.search(error.str()))
    return bool(error.retriable()) or error.name() in _TRANSIENT_ERRORS


def _is_refused_login(error: Any) -> bool:
    return error.name() in _REFUSED_LOGIN and not is_transient(error)


def explain(place: str, error: Any) -> BrokerError:
    """Translate a `KafkaError` into a `BrokerError` that names the place, the cause and the fix."""
    name, text = error.name(), error.str().rstrip(".")
    if name in MISSING_TOPIC:
        return BrokerError(f"{place}: there is no such topic. Check its name, or create it.")
    if _is_refused_login(error):
        return BrokerError(
            f"{place}: the login was refused ({text}). Check the sasl.* settings in config=."
        )
    if is_transient(error):
        return BrokerUnavailableError(
            f"{place}: the cluster is not available ({text}). Check the address, that Kafka is "
            "running, and security.protocol in config=."
        )
    return BrokerError(f"{place}: {text} ({name}).")


class Cluster:
    """Holds the checked settings for a client. The user's `config` may not contradict `fixed`."""

    def __init__(
        self,
        servers: str | Sequence[str],
        config: Mapping[str, Any] | None,
        fixed: Mapping[str, Any],
    ) -> None:
        self.library = import_extra("confluent_kafka", "kafka", "A Kafka connector")
        listed = servers.split(",") if isinstance(servers, str) else servers
        if (
            not isinstance(listed, list | tuple)
            or not listed
            or not all(
                isinstance(each, str) and each.strip() and "@" not in each for each in listed
            )
        ):
            raise ConfigurationError(
                'servers must look like "host:9092,other:9092", or be a list of such addresses. A '
                "login goes in config=, as sasl.username and sasl.password."
            )
        address = ",".join(sorted(each.strip() for each in listed))
        self.name = f"Kafka at {address}"
        self.config = dict(config or {})
        for setting, value in fixed.items():
            if str(self.config.get(setting, value)).lower() != str(value).lower():
                raise ConfigurationError(
                    f"config= cannot change {setting!r}, which the connector sets to {value!r}. "
                    "Remove it."
                )
        self.config |= {**fixed, "bootstrap.servers": address}


class KafkaConnection:
    """Wraps a consumer or producer, and records its errors. One thread at a time may poll it."""

    def __init__(self, cluster: Cluster, kind: str, settings: Mapping[str, Any]) -> None:
        self._cluster = cluster
        self._refusal = self._last_error = None
        self._all_down_at = math.inf
        self.may_be_down = False
        """This is set when a connection fails. The caller clears it, as the client reports no recovery."""
        self._users_callback = settings.get("error_cb")
        settings = {"logger": logging.getLogger("npipeline.kafka"), **settings}
        try:
            self.client = getattr(cluster.library, kind)({**settings, "error_cb": self._on_error})
        except cluster.library.KafkaException as error:
            raise ConfigurationError(f"{cluster.name}, config=: {error.args[0].str()}") from None

    def partitions_of(self, topic: str, should_stop: Callable[[], bool] = bool) -> list[int]:
        """Return the topic's partition numbers, and retry for a few seconds if the cluster is not ready.

        Call this only before the client reads, because it polls and would discard a message.
        """
        place, began = f"{self._cluster.name}, topic {topic!r}", time.monotonic()
        while True:
            try:
                # The timeout starts short, to notice a refusal or a stop, and grows for a slow cluster.
                seconds = max(_FIRST_TIMEOUT_SECONDS, (time.monotonic() - began) / 4)
                found = self.client.list_topics(topic, timeout=seconds).topics[topic]
                if found.error is None:
                    return sorted(found.partitions)
                error = found.error
            except self._cluster.library.KafkaException as raised:
                self.client.poll(0)  # This calls `_on_error` with the real cause.
                error = self._refusal or self._last_error or raised.args[0]
            deadline = min(began + ANSWER_SECONDS, self._all_down_at + _SECONDS_AFTER_ALL_DOWN)
            if error.name() in MISSING_TOPIC:
                deadline = began + _SECONDS_FOR_A_NEW_TOPIC
            elif not is_transient(error):
                deadline = began
            if should_stop() or time.monotonic() >= deadline:
                raise explain(place, error)
            time.sleep(0.05)

    def raise_if_refused(self, place: str) -> None:
        if self._refusal is not None:
            raise explain(place, self._refusal)

    def _on_error(self, error: Any) -> None:
        self.may_be_down = True
        if error.fatal() or _is_refused_login(error):
            self._refusal = error
        elif error.name() == "_ALL_BROKERS_DOWN":
            self._all_down_at = min(self._all_down_at, time.monotonic())
        else:
            self._last_error = error
        if self._users_callback is not None:
            self._users_callback(error)
