"""A call that gives a generator lasts as long as that does, and can be struck between its values."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Generator
from typing import Any, TypeVar

from pytest_npipeline._calls.live import NO_REPLY, LiveCall
from pytest_npipeline._watching.operations import NamedOperation

_T = TypeVar("_T")


def followed(live: LiveCall, reply: _T) -> _T:
    """The reply of a plain method or a mock, which may be a generator too.

    The dependency may still hold that generator, so a reader who stops early does not close it.
    """
    is_generator = inspect.isgenerator(reply) or inspect.isasyncgen(reply)
    if not is_generator or not isinstance(live.call.details.operation, NamedOperation):
        return reply
    live.go_on_later()
    follow: Any = stream if inspect.isgenerator(reply) else async_stream
    values: _T = follow(live, reply, is_lent=True)
    return values


def stream(
    live: LiveCall, values: Generator[Any, Any, Any], *, is_lent: bool = False
) -> Generator[Any, Any, Any]:
    stays_open = False
    with live:
        try:
            if (reply := live.strike_now("before")) is not NO_REPLY:
                return (yield from reply)
            sent = None
            while True:
                live.raise_if_crashed()
                live.strike_now(live.call.details.values)
                try:
                    with live.inside():
                        value = values.send(sent)
                except StopIteration as end:
                    live.note_reply(None)
                    live.strike_now("after")
                    return end.value
                live.note_value()
                sent = yield value
        except GeneratorExit:
            stays_open = is_lent
            raise
        finally:
            if not stays_open:
                with live.inside():
                    values.close()


async def async_stream(
    live: LiveCall, values: AsyncGenerator[Any, None], *, is_lent: bool = False
) -> AsyncGenerator[Any, None]:
    stays_open = False
    with live:
        try:
            if (reply := await live.strike("before")) is not NO_REPLY:
                values = _as_async(reply)
            while True:
                await live.strike(live.call.details.values)
                live.raise_if_crashed()
                with live.inside():
                    value = await anext(values, NO_REPLY)
                if value is NO_REPLY:
                    live.call.took_effect = True
                    await live.strike("after")
                    return
                live.note_value()
                yield value
        except GeneratorExit:
            stays_open = is_lent
            raise
        finally:
            if not stays_open:
                with live.inside():
                    await values.aclose()


async def _as_async(values: Any) -> AsyncGenerator[Any, None]:
    if hasattr(values, "__aiter__"):
        async for value in values:
            yield value
    else:
        for value in values:
            yield value
