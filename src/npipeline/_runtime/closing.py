"""Ending an iterator that was not read to its end."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator, Generator


async def close_iterator(iterator: object) -> None:
    """Runs a generator's `finally` now, rather than whenever it is collected."""
    if isinstance(iterator, AsyncGenerator):
        await iterator.aclose()
    elif isinstance(iterator, Generator | io.IOBase):
        iterator.close()
