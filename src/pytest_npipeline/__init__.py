"""Test npipeline pipelines under injected faults.

pytest imports this package at every start, so its names load only when they are used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_npipeline._errors import InjectedFault, PipelineHangError
    from pytest_npipeline._faults import Fault
    from pytest_npipeline._harness import PipelineTestHarness
    from pytest_npipeline._recording import TimelineEvent
    from pytest_npipeline._result import PipelineTestResult

__all__ = [
    "Fault",
    "InjectedFault",
    "PipelineHangError",
    "PipelineTestHarness",
    "PipelineTestResult",
    "TimelineEvent",
]

_MODULES = {
    "Fault": "_faults",
    "InjectedFault": "_errors",
    "PipelineHangError": "_errors",
    "PipelineTestHarness": "_harness",
    "PipelineTestResult": "_result",
    "TimelineEvent": "_recording",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
