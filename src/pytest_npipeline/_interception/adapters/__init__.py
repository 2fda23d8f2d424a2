"""The adapters that come with the plugin.

Importing this package imports no client library. Each `for_` module imports its own, and is loaded
only once the test has imported that library too.
"""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from pytest_npipeline._interception.adapters.patching import missing, patched
from pytest_npipeline.adapters import Adapter


def _adapter(module: str, dependency: str, oldest: str = "", *, file: str = "") -> Adapter:
    """Return the adapter in `for_<file>.py`, which has `patches()`, and may have `is_transient(error)`.

    `oldest` is the first supported `__version__` of the package. `file` defaults to its name.
    """
    package = module.partition(".")[0]

    def load() -> ModuleType:
        return importlib.import_module(f"{__name__}.for_{file or package}")

    def version_problem() -> str | None:
        # PyMySQL's `__version__` is the version of mysqlclient that it stands in for.
        attributes = vars(sys.modules[package])
        version = str(attributes.get("VERSION_STRING") or attributes.get("__version__", oldest))
        if _numbers(version) < _numbers(oldest):
            return f"{package} {version} is installed, and the harness needs {oldest} or later"
        return None

    def unsupported() -> str | None:
        if (problem := version_problem()) is not None:
            return problem
        if names := missing(load().patches()):
            return f"this version of {package} has no {', '.join(names)} for the harness to watch"
        return None

    def patch() -> AbstractContextManager[None]:
        return patched(() if version_problem() else load().patches())

    def is_transient(error: BaseException) -> bool:
        knows_errors = version_problem() is None and hasattr(load(), "is_transient")
        return knows_errors and load().is_transient(error)

    return Adapter(module, dependency, patch, is_transient, unsupported)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@functools.cache
def _aws_services() -> list[str]:
    """Return the names of botocore's services, without importing it."""
    spec = importlib.util.find_spec("botocore")
    folders = (spec and spec.submodule_search_locations) or ()
    return [path.name for folder in folders for path in Path(folder, "data").iterdir()]


ADAPTERS = (
    _adapter("io", "file", file="files"),
    _adapter("httpx", "http", "0.27"),
    _adapter("httpx2", "http", "2.0"),
    _adapter("urllib.request", "http"),
    _adapter("urllib3", "http", "2.0"),
    _adapter("requests", "http", "2.32"),
    _adapter("aiohttp", "http", "3.12"),
    replace(_adapter("botocore", "s3", "1.34"), other_dependencies=_aws_services),
    _adapter("aiobotocore", "s3", "2.13"),
    _adapter("sqlalchemy", "sql", "2.0.31"),
    _adapter("django.db", "sql", "4.2"),
    _adapter("sqlite3", "sql"),
    _adapter("psycopg", "sql", "3.2"),
    _adapter("psycopg2", "sql", "2.9"),
    _adapter("asyncpg", "sql", "0.30"),
    _adapter("pymysql", "sql", "1.1"),
    _adapter("redis", "redis", "5.2"),
    _adapter("confluent_kafka", "kafka", "2.6"),
)
