"""Blocking storage calls, made from the event loop."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """`asyncio.to_thread`, but a cancellation waits for the call to end.

    So no write is still under way when the caller goes on to release a lock or close a connection.
    """
    loop = asyncio.get_running_loop()
    call = loop.run_in_executor(None, contextvars.copy_context().run, function, *arguments)
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        while not call.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(call)
        raise
