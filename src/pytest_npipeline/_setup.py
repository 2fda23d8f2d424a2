"""Everything that a harness has been told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from npipeline import Definition
from pytest_npipeline._faults import Fault
from pytest_npipeline._time.frozen import Moment


@dataclass(frozen=True, kw_only=True)
class Setup:
    definition: Definition
    parameters: Mapping[str, Any] = field(default_factory=dict)
    items: Mapping[str, Any] = field(default_factory=dict)
    properties: Mapping[str, Any] = field(default_factory=dict)
    shared: tuple[object, ...] = ()
    context_options: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str | None, list[Any]] = field(default_factory=dict)
    """By source id; None stands for the only source, or a sub-pipeline's input."""
    mock_composites: Mapping[str, Any] = field(default_factory=dict)
    mock_nodes: Mapping[str, Any] = field(default_factory=dict)
    mock_sinks: bool = False
    services: Mapping[type[Any], Any] = field(default_factory=dict)
    plugins: tuple[object, ...] = ()
    seed: int | None = None
    faults: tuple[Fault, ...] = ()
    uses_markers: bool = False
    frozen_at: Moment | None = None
    max_items: int | None = None
    real_time: bool = False
    real_executors: bool = False
    generated: bool = False
    """One of the many runs that a sweep or a property makes, rather than the test's own."""
