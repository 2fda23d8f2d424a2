"""Wraps a function so that its calls are intercepted. The wrapper is sync, async or a generator, as it is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from typing import Any, TypeAlias

from pytest_npipeline._calls.interception import CallWatcher
from pytest_npipeline._calls.live import NO_REPLY, LiveCall
from pytest_npipeline.adapters import Operation

Describe: TypeAlias = Callable[[CallWatcher, tuple[Any, ...], dict[str, Any]], Operation | None]
"""Gives the operation for a call's arguments, or None if this run does not watch it."""


def watched(function: Callable[..., Any], describe: Describe, is_async: bool = False) -> Any:
    def operation_for(args: Any, kwargs: Any) -> tuple[CallWatcher, Operation] | None:
        watcher = CallWatcher.current()
        operation = None if watcher is None else describe(watcher, args, kwargs)
        return None if watcher is None or operation is None else (watcher, operation)

    def sync(*args: Any, **kwargs: Any) -> Any:
        if (found := operation_for(args, kwargs)) is None:
            return function(*args, **kwargs)
        return found[0].call(found[1], lambda: function(*args, **kwargs), None)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if (found := operation_for(args, kwargs)) is None:
            return await function(*args, **kwargs)
        return await found[0].call_async(found[1], lambda: function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        values = function(*args, **kwargs)
        if (found := operation_for(args, kwargs)) is None:
            return (yield from values)
        return (yield from _stream(found[0].begin(found[1], can_wait=False), values))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        values = function(*args, **kwargs)
        if (found := operation_for(args, kwargs)) is not None:
            values = _async_stream(found[0].begin(found[1], can_wait=True), values)
        async with aclosing(values):
            async for value in values:
                yield value

    wrapper: Callable[..., Any] = sync
    if is_async or inspect.iscoroutinefunction(function):
        wrapper = asynchronous
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return functools.wraps(function, updated=())(wrapper)


def _stream(live: LiveCall, values: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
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
        finally:
            with live.inside():
                values.close()


async def _async_stream(
    live: LiveCall, values: AsyncGenerator[Any, None]
) -> AsyncGenerator[Any, None]:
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
        finally:
            with live.inside():
                await values.aclose()


async def _as_async(values: Any) -> AsyncGenerator[Any, None]:
    if hasattr(values, "__aiter__"):
        async for value in values:
            yield value
    else:
        for value in values:
            yield value
