"""The adapters that come with the plugin.

Importing this package imports no client library. Each `for_` module imports its own, and is loaded
only once the test has imported that library too.
"""

from __future__ import annotations

import importlib

from pytest_npipeline._interception.adapters.patching import patched
from pytest_npipeline.adapters import Adapter


def _adapter(library: str, dependency: str) -> Adapter:
    name = f"{__name__}.for_{library}"
    return Adapter(
        library,
        dependency,
        lambda: patched(importlib.import_module(name).patches()),
        lambda error: importlib.import_module(name).is_transient(error),
    )


ADAPTERS = (
    _adapter("httpx", "http"),
    _adapter("requests", "http"),
    _adapter("aiohttp", "http"),
    _adapter("sqlalchemy", "sql"),
    _adapter("psycopg", "sql"),
    _adapter("asyncpg", "sql"),
    _adapter("redis", "redis"),
    _adapter("confluent_kafka", "kafka"),
)
