"""Lets one piece of logic, written as a coroutine, serve both sync and async callers."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Coroutine
from typing import Any, TypeVar

__tracebackhide__ = True

_T = TypeVar("_T")


def finish_now(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that never has to wait."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: _T = end.value
        return result
    coroutine.close()
    raise RuntimeError("Sync code was given something to wait for.")


async def awaited(value: Any) -> Any:
    """What a function returned, whether it was sync or async. Other awaitables are left alone."""
    return await value if inspect.iscoroutine(value) or asyncio.isfuture(value) else value
