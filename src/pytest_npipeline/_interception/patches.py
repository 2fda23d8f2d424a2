"""The adapters of the client libraries that are imported, and which errors pass with time."""

from __future__ import annotations

import sys

from pytest_npipeline._current import current_test
from pytest_npipeline._errors import chain
from pytest_npipeline._interception.adapters import ADAPTERS
from pytest_npipeline.adapters import Adapter


def all_adapters() -> list[Adapter]:
    """The shipped ones, and those of the running test's plugins and `conftest.py` files."""
    test = current_test()
    answers = [] if test is None else test.item.ihook.pytest_npipeline_adapters()
    return [*ADAPTERS, *(adapter for answer in answers for adapter in answer)]


def adapters_in_use() -> list[Adapter]:
    return [adapter for adapter in all_adapters() if sys.modules.get(adapter.module) is not None]


def is_transient(error: BaseException) -> bool:
    """Whether it, or an error that it was raised from, says that a service was out of reach."""
    adapters = adapters_in_use()
    return any(
        isinstance(link, ConnectionError | TimeoutError)
        or any(adapter.is_transient(link) for adapter in adapters)
        for link in chain(error)
    )
