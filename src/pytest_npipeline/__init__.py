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
    from pytest_npipeline._exploration.report import ExplorationReport, Finding
    from pytest_npipeline._faults import Fault
    from pytest_npipeline._harness import PipelineTestHarness
    from pytest_npipeline._isolation import check_isolation
    from pytest_npipeline._jobs.result import PipelineTestResult
    from pytest_npipeline._watching.call import Call
    from pytest_npipeline._watching.recording import TimelineEvent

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
    "Call": "_watching.call",
    "ExplorationError": "_errors",
    "ExplorationReport": "_exploration.report",
    "Fault": "_faults",
    "Finding": "_exploration.report",
    "InjectedCrash": "_errors",
    "InjectedFault": "_errors",
    "PipelineHangError": "_errors",
    "PipelineTestHarness": "_harness",
    "PipelineTestResult": "_jobs.result",
    "SharedItemError": "_errors",
    "TimelineEvent": "_watching.recording",
    "check_isolation": "_isolation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
