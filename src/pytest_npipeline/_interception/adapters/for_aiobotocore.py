"""Watches aiobotocore, which s3fs uses, in the same way as botocore."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator
from typing import Any

import aiohttp
from aiobotocore import awsrequest, client, endpoint  # type: ignore[import-untyped]

from pytest_npipeline._interception.adapters.for_aiohttp import cut_content
from pytest_npipeline._interception.adapters.for_botocore import BotocoreAttempt, note_origin
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.waits import is_on_fsspecs_loop, skipping_waits
from pytest_npipeline.adapters import intercept_async


class _AiobotocoreAttempt(BotocoreAttempt):
    response_class = awsrequest.AioAWSResponse

    def complete(self, work: Coroutine[Any, Any, Any]) -> Any:
        return work

    def can_cut(self, raw: object) -> bool:
        return isinstance(raw, aiohttp.ClientResponse) and hasattr(raw, "_protocol")

    async def cut(self, reply: Any) -> Any:
        await cut_content(reply[0].raw)
        return reply


def _watch(real: Method) -> Method:
    async def get_response(self: Any, request: Any, operation_model: Any, context: Any) -> Any:
        attempt = _AiobotocoreAttempt(real, self, request, operation_model, context)
        attempt.can_be_slow = not is_on_fsspecs_loop()
        try:
            return await intercept_async(attempt, attempt.send), None
        except Exception as error:
            return attempt.result_of(error)

    return get_response


def patches() -> Iterator[Patch]:
    yield client.AioBaseClient, "_convert_to_request_dict", note_origin
    yield endpoint.AioEndpoint, "_do_get_response", _watch
    yield from skipping_waits("aiobotocore.endpoint", "s3fs.core")
