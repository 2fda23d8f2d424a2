"""Everything that a harness has been told."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npipeline import DeadLetter, Definition
from pytest_npipeline._checkpointing import Checkpointing
from pytest_npipeline._dependencies import Dependency
from pytest_npipeline._faults import Fault
from pytest_npipeline._virtual_time.frozen import Moment


class Replay(NamedTuple):
    """Makes a run the replay of these letters. `allow` is passed on to it."""

    letters: list[DeadLetter]
    allow: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Never changed: each `with_` method, and each run of a sweep, makes another."""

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
    mock_resources: Mapping[str, Any] = field(default_factory=dict)
    mock_sinks: bool = False
    services: Mapping[type[Any], Any] = field(default_factory=dict)
    plugins: tuple[object, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    invariants: tuple[Callable[[], object], ...] = ()
    checkpointing: Checkpointing | None = None
    seed: int | None = None
    faults: tuple[Fault, ...] = ()
    uses_markers: bool = False
    frozen_at: Moment | None = None
    max_items: int | None = None
    real_time: bool = False
    real_executors: bool = False
    generated: bool = False
    """One of the many runs that a sweep or a property makes, rather than the test's own."""
    is_in_trial: bool = False
    """Whether other runs may follow it as another process would, if it fails."""
    may_be_replayed: bool = False
    """Whether a replay follows it, if its faults cause dead letters."""
    replay: Replay | None = None

    @property
    def references(self) -> tuple[object, ...]:
        """The objects that are never copied."""
        named = (each.subject for each in self.dependencies if each.function is None)
        return (*self.shared, *named, *self.mock_resources.values())
