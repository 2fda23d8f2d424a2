"""Watches botocore at each attempt: below its retries, and above the hook at which moto answers.

aiobotocore makes the same methods async, so the logic is written as coroutines that serve both.
"""

from __future__ import annotations

import io
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any

from botocore import awsrequest, client, endpoint, exceptions, httpchecksum  # type: ignore[import-untyped]

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._error_parts import refused
from pytest_npipeline._interception.adapters import aws
from pytest_npipeline._interception.adapters.for_urllib3 import response_of
from pytest_npipeline._interception.adapters.http import cut_reply, disconnected
from pytest_npipeline._interception.adapters.patching import Method, Patch, is_watched
from pytest_npipeline._interception.adapters.waits import skipping_waits
from pytest_npipeline._support.awaiting import awaited, finish_now
from pytest_npipeline.adapters import CallPhase, Failure, Operation, intercept

_ORIGIN = "npipeline_origin"
_SHOWN_PARAMETERS = ("Bucket", "TableName", "StreamName", "DeliveryStreamName", "FunctionName")


@dataclass(frozen=True)
class _Origin:
    """Holds the arguments from which a client made a request, so that a smaller one can be made."""

    client: Any
    parameters: dict[str, Any]
    options: dict[str, Any]


class BotocoreAttempt(Operation):
    """One attempt of an operation. A fault's `when=` gets the operation's parameters as `kwargs`.

    Its reply is botocore's pair of an HTTP response and a parsed one.
    """

    statuses = MappingProxyType({429: "before", 503: "before", 500: "after"})
    response_class: Any = awsrequest.AWSResponse

    def __init__(self, send: Method, endpoint: Any, request: Any, model: Any, context: Any) -> None:
        self._origin: _Origin | None = context.get(_ORIGIN)
        parameters = self._origin.parameters if self._origin else {}
        super().__init__(model.service_model.service_name, model.name, (), parameters)
        self._name = f"{self.dependency}.{self.method}"
        self._send, self._endpoint, self._request = send, endpoint, request
        self._model, self._context = model, context
        self._can_be_cut = False
        self._own_error: BaseException | None = None
        if self.dependency == "s3":  # S3 asks its clients to slow down with 503.
            self.statuses = MappingProxyType({503: "before", 500: "after"})

    async def send(self, request: Any = None) -> Any:
        """Make the real attempt, and raise the error that botocore would return."""
        try:
            reply, error = await awaited(
                self._send(self._endpoint, request or self._request, self._model, self._context)
            )
        except Exception as error:
            self._own_error = error
            raise
        if error is not None:
            raise error
        return reply

    def result_of(self, error: Exception) -> tuple[None, Exception]:
        """Return an error in the way that botocore hands it to its retries, unless botocore raised it."""
        if error is self._own_error:
            raise error
        return None, error

    def describe(self) -> str:
        names = [self.kwargs.get(name) for name in _SHOWN_PARAMETERS]
        names += [self.kwargs.get("Key"), str(self.kwargs.get("QueueUrl", "")).rpartition("/")[2]]
        return "/".join(name for name in names if name and isinstance(name, str))

    def describe_reply(self, reply: Any) -> str:
        response = reply[0]
        # botocore reads any other body within the attempt, so a cut there is a lost reply.
        is_stream = self._model.has_streaming_output and not self._model.has_event_stream_output
        has_body = response.status_code in (200, 206) and reply[1].get("ContentLength") != 0
        self._can_be_cut = is_stream and has_body and self.can_cut(response.raw)
        return str(response.status_code)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [exceptions.EndpointConnectionError]
        return [exceptions.ReadTimeoutError, exceptions.ConnectionClosedError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [exceptions.ConnectTimeoutError] if phase == "before" else []

    def status_for(self, error_type: type[BaseException]) -> int | None:
        return 503 if error_type is exceptions.ClientError else None

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        known = {"operation_name": self.method}
        if issubclass(error_type, exceptions.BotoCoreError):
            cause = refused() if phase == "before" else disconnected()
            known = {"endpoint_url": self._request.url, "error": cause}  # type: ignore[dict-item]
        elif not issubclass(error_type, exceptions.ClientError):
            return None
        return instance_of(error_type, aws.MESSAGE, **known)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        _close(reply)

    def reply_with(self, status: int, reply: Any) -> Any:
        return self.complete(self._reply_with(status, reply))

    def failures(self) -> Sequence[Failure]:
        if self._origin is not None and aws.split_batch(self._name, self.kwargs)[1]:
            return ["partial_batch"]
        return ["cut_body"] if self._can_be_cut else []

    def fail(self, failure: Failure, reply: Any) -> Any:
        return self.complete(self.cut(reply) if failure == "cut_body" else self._send_half())

    def complete(self, work: Coroutine[Any, Any, Any]) -> Any:
        return finish_now(work)

    def can_cut(self, raw: object) -> bool:
        return True

    async def cut(self, reply: Any) -> Any:
        response, parsed = reply
        stream = parsed[self._model.output_shape.serialization["payload"]]
        cut = cut_reply("GET", response.status_code, response.headers.items(), response.raw.read())
        checks_length = getattr(response.raw, "enforce_content_length", False)
        response.raw = response_of(cut, "GET", enforce_content_length=checks_length)
        stream._raw_stream = response.raw
        return reply

    async def _reply_with(self, status: int, reply: Any) -> Any:
        if reply is None and hasattr(body := self._request.body, "read"):
            while await awaited(body.read(io.DEFAULT_BUFFER_SIZE)):
                pass
        _close(reply)
        code = aws.error_code(self.dependency, self._model, status)
        return self._made_up_reply(status, Error={"Code": code, "Message": aws.MESSAGE})

    async def _send_half(self) -> Any:
        kept, failed = aws.split_batch(self._name, self.kwargs)
        if kept is None:
            reply = self._made_up_reply(200)
        else:
            reply = await self.send(await self._request_for(kept))
        if reply[0].status_code == 200:
            aws.add_failures(self._name, reply[1], failed)
        return reply

    async def _request_for(self, parameters: dict[str, Any]) -> Any:
        """Repeat the client's steps from parameters to a signed request."""
        assert self._origin is not None
        client, model = self._origin.client, self._model
        request = await awaited(
            client._convert_to_request_dict(parameters, model, **self._origin.options)
        )
        event = f"before-call.{model.service_model.service_id.hyphenize()}.{model.name}"
        details = {"request_signer": client._request_signer, "context": self._context}
        await awaited(client.meta.events.emit(event, model=model, params=request, **details))
        httpchecksum.apply_request_checksum(request)
        return await awaited(self._endpoint.create_request(request, model))

    def _made_up_reply(self, status: int, **fields: Any) -> Any:
        # Older versions of aiobotocore read the headers again, and S3's handlers parse the content.
        raw = SimpleNamespace(raw_headers=())
        response = self.response_class(self._request.url, status, {}, raw)
        response._content = b"<Reply/>"
        metadata = {"HTTPStatusCode": status, "HTTPHeaders": {}}
        return response, {**fields, "ResponseMetadata": metadata}


def _close(reply: Any) -> None:
    if reply is not None and hasattr(reply[0].raw, "close"):
        reply[0].raw.close()


def note_origin(real: Method) -> Method:
    def convert(
        self: Any, api_params: Any, operation_model: Any, *args: Any, **options: Any
    ) -> Any:
        if is_watched() and not args and options.get("context") is not None:
            options["context"][_ORIGIN] = _Origin(self, api_params, options)
        return real(self, api_params, operation_model, *args, **options)

    return convert


def _watch(real: Method) -> Method:
    def get_response(self: Any, request: Any, operation_model: Any, context: Any) -> Any:
        attempt = BotocoreAttempt(real, self, request, operation_model, context)
        try:
            return intercept(attempt, lambda: finish_now(attempt.send())), None
        except Exception as error:
            return attempt.result_of(error)

    return get_response


def patches() -> Iterator[Patch]:
    yield client.BaseClient, "_convert_to_request_dict", note_origin
    yield endpoint.Endpoint, "_do_get_response", _watch
    yield from skipping_waits("botocore.endpoint")
