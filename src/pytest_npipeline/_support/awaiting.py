"""Lets one piece of logic, written as a coroutine, serve both sync and async callers."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Coroutine
from typing import Any, TypeVar

__tracebackhide__ = True

_T = TypeVar("_T")


def finish_now(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Return the result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: _T = end.value
        return result
    coroutine.close()
    raise RuntimeError("Sync code was given something to wait for.")


async def awaited(value: Any) -> Any:
    """Await `value` if it is a coroutine or a future. Return any other value as it is."""
    return await value if inspect.iscoroutine(value) or asyncio.isfuture(value) else value
