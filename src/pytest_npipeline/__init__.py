"""Test npipeline pipelines under injected faults.

pytest imports this package at every start, so its names load only when they are used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_npipeline._errors import (
        ExplorationError,
        InjectedCrash,
        InjectedFault,
        PipelineHangError,
        SharedItemError,
    )
    from pytest_npipeline._faults import Fault
    from pytest_npipeline._harness.harness import PipelineTestHarness
    from pytest_npipeline._harness.isolation import check_isolation
    from pytest_npipeline._harness.recording import TimelineEvent
    from pytest_npipeline._harness.result import PipelineTestResult
    from pytest_npipeline._interception.call import Call
    from pytest_npipeline._sweep.findings import ExplorationReport, Finding

__all__ = [
    "Call",
    "ExplorationError",
    "ExplorationReport",
    "Fault",
    "Finding",
    "InjectedCrash",
    "InjectedFault",
    "PipelineHangError",
    "PipelineTestHarness",
    "PipelineTestResult",
    "SharedItemError",
    "TimelineEvent",
    "check_isolation",
]

_MODULES = {
    "Call": "_interception.call",
    "ExplorationError": "_errors",
    "ExplorationReport": "_sweep.findings",
    "Fault": "_faults",
    "Finding": "_sweep.findings",
    "InjectedCrash": "_errors",
    "InjectedFault": "_errors",
    "PipelineHangError": "_errors",
    "PipelineTestHarness": "_harness.harness",
    "PipelineTestResult": "_harness.result",
    "SharedItemError": "_errors",
    "TimelineEvent": "_harness.recording",
    "check_isolation": "_harness.isolation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
