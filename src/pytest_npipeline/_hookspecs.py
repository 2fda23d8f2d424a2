"""The hooks that this plugin adds to pytest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_npipeline.adapters import Adapter


def pytest_npipeline_adapters() -> Iterable[Adapter]:
    """Return adapters for more client libraries. It is called for every run, so keep it quick."""
    return ()
