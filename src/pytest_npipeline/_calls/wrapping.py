"""Wraps a function so that its calls are intercepted. The wrapper is sync, async or a generator, as it is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from typing import Any, TypeAlias

from pytest_npipeline._calls.interception import CallWatcher
from pytest_npipeline._calls.streams import async_stream, stream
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
        return (yield from stream(found[0].begin(found[1], can_wait=False), values))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        values = function(*args, **kwargs)
        if (found := operation_for(args, kwargs)) is not None:
            values = async_stream(found[0].begin(found[1], can_wait=True), values)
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
