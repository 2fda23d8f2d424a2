"""Watches confluent-kafka's `produce` and `commit`.

A fault is reported through callbacks, which a client gets when it is made. So during a run, the
package's `Producer` and `Consumer` are replaced by subclasses, and only their instances are watched.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, cimpl

from pytest_npipeline._interception.adapters.patching import Patch
from pytest_npipeline.adapters import CallPhase, Operation, intercept

_CODES = {"produce": KafkaError._MSG_TIMED_OUT, "commit": KafkaError.REQUEST_TIMED_OUT}
_PASSING = (*_CODES.values(), KafkaError._TRANSPORT, KafkaError._TIMED_OUT)
_PRODUCE_PARAMETERS = (
    "topic",
    "value",
    "key",
    "partition",
    "callback",
    "on_delivery",
    "timestamp",
    "headers",
)


class _KafkaRequest(Operation):
    """One call of `produce` or `commit`. A fault's `when=` gets the method's own arguments."""

    failure: KafkaError | None = None
    """The injected fault, if it is one that the client would report through a callback."""
    was_sent = False

    def describe(self) -> str:
        return str(self.kwargs.get("topic", ""))

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [KafkaException]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        return (
            KafkaException(KafkaError(_CODES[self.method]))
            if error_type is KafkaException
            else None
        )

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if (
            isinstance(error, KafkaException)
            and error.args
            and isinstance(error.args[0], KafkaError)
        ):
            self.failure, self.was_sent = error.args[0], phase == "after"

    def start(self, proceed: Callable[[], object]) -> None:
        """Make a call that does not wait for the broker. Its fault is kept for a callback."""
        try:
            intercept(self, proceed)
        except KafkaException:
            if self.failure is None:
                raise


class _StandIn(type):
    """Makes `isinstance` accept a client that was made from the real class before the run."""

    def __instancecheck__(cls, instance: object) -> bool:
        stands_for = cls.__base__ if cls.__module__ == __name__ else None
        return (
            isinstance(instance, stands_for) if stands_for else super().__instancecheck__(instance)
        )


class _Reports(deque[Callable[[], object]]):
    """Holds the callbacks for injected faults. Like real ones, they run at the client's next poll."""

    def serve(self) -> int:
        served = 0
        while self:
            self.popleft()()
            served += 1
        return served


def _configuration(args: Any, kwargs: Any) -> dict[str, Any]:
    return {**(args[0] if args else {}), **kwargs}


class Producer(cimpl.Producer, metaclass=_StandIn):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__on_delivery = _configuration(args, kwargs).get("on_delivery")
        self.__reports = _Reports()

    def produce(self, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_PRODUCE_PARAMETERS, args, strict=False)) | kwargs
        callbacks = options.pop("on_delivery", None), options.pop("callback", None)
        callback = callbacks[0] or callbacks[1] or self.__on_delivery or (lambda *_: None)
        request, deciding = _KafkaRequest("kafka", "produce", (), options), threading.Lock()

        def report(error: KafkaError | None, message: Any) -> None:
            with deciding:  # Another thread may poll before the fault has been chosen.
                error = error or request.failure
            callback(error, message)

        with deciding:
            request.start(partial(super().produce, **options, on_delivery=report))
        if request.failure is not None and not request.was_sent:
            parts = {name: _encoded(options.get(name)) for name in ("key", "value")}
            message = cimpl.Message(topic=options["topic"], error=request.failure, **parts)
            self.__reports.append(partial(report, None, message))

    def poll(self, *args: Any, **kwargs: Any) -> int:
        return self.__reports.serve() or super().poll(*args, **kwargs)

    def flush(self, *args: Any, **kwargs: Any) -> int:
        self.__reports.serve()
        return super().flush(*args, **kwargs)

    def __len__(self) -> int:
        return super().__len__() + len(self.__reports)


class Consumer(cimpl.Consumer, metaclass=_StandIn):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__on_commit = _configuration(args, kwargs).get("on_commit")
        self.__reports = _Reports()

    def commit(self, *args: Any, **kwargs: Any) -> Any:
        request = _KafkaRequest("kafka", "commit", args, kwargs)
        proceed = partial(super().commit, *args, **kwargs)
        if not kwargs.get("asynchronous", args[2] if args[2:] else True):
            return intercept(request, proceed)
        request.start(proceed)
        if request.failure is not None and not request.was_sent and self.__on_commit is not None:
            offsets = kwargs.get("offsets", [])
            self.__reports.append(partial(self.__on_commit, request.failure, offsets))
        return None

    def poll(self, *args: Any, **kwargs: Any) -> Any:
        self.__reports.serve()
        return super().poll(*args, **kwargs)

    def consume(self, *args: Any, **kwargs: Any) -> Any:
        self.__reports.serve()
        return super().consume(*args, **kwargs)


def _encoded(part: str | bytes | None) -> Any:
    return part.encode() if isinstance(part, str) else part


def patches() -> Iterator[Patch]:
    # A name that the test has replaced with a mock is left alone.
    yield confluent_kafka, "Producer", lambda real: Producer if real is cimpl.Producer else real
    yield confluent_kafka, "Consumer", lambda real: Consumer if real is cimpl.Consumer else real


def is_transient(error: BaseException) -> bool:
    cause = error.args[0] if isinstance(error, KafkaException) and error.args else None
    return isinstance(cause, KafkaError) and (cause.retriable() or cause.code() in _PASSING)
