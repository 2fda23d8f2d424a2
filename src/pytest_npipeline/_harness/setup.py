"""Holds a harness's settings, and the names of the nodes and calls that the harness adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npipeline import Checkpoint, CompositeNaming, DeadLetter, Definition
from npipeline.extend.checkpoints import MemoryStore
from pytest_npipeline._current import current_test
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._virtual_time.clocks import Moment


class ReplayRequest(NamedTuple):
    """The dead letters that a run is to replay, and the `allow=` to pass to the replay."""

    dead_letters: list[DeadLetter]
    allow: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings of a harness. Each `with_` method, and each run of a sweep, makes a changed copy."""

    definition: Definition
    parameters: Mapping[str, Any] = field(default_factory=dict)
    items: Mapping[str, Any] = field(default_factory=dict)
    properties: Mapping[str, Any] = field(default_factory=dict)
    shared: tuple[object, ...] = ()
    context_options: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str | None, list[Any]] = field(default_factory=dict)
    """The items by source id. None stands for the only source, or for a sub-pipeline's input."""
    mock_composites: Mapping[str, Any] = field(default_factory=dict)
    mock_nodes: Mapping[str, Any] = field(default_factory=dict)
    mock_resources: Mapping[str, Any] = field(default_factory=dict)
    mock_sinks: bool = False
    services: Mapping[type[Any], Any] = field(default_factory=dict)
    plugins: tuple[object, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    invariants: tuple[Callable[[], object], ...] = ()
    checkpointing: Checkpointing | None = None
    results_in: Checkpoint | None = None
    """Where `once=` keeps its results in a run that has no checkpoint."""
    seed: int | None = None
    faults: tuple[Fault, ...] = ()
    uses_markers: bool = False
    frozen_at: Moment | None = None
    max_items: int | None = None
    real_time: bool = False
    real_executors: bool = False
    generated: bool = False
    """Whether a sweep or a property made this run, and not the test itself."""
    finds_fakes: bool = False
    """Whether fakes are watched without being named, even if the test has no `explore` marker."""
    is_in_trial: bool = False
    """Whether this run is part of a trial, in which a rerun may follow a failure."""
    may_be_replayed: bool = False
    """Whether a replay will follow if the run's faults cause dead letters."""
    replay: ReplayRequest | None = None

    @property
    def references(self) -> tuple[object, ...]:
        """The objects that are never copied."""
        named = (each.subject for each in self.dependencies if each.function is None)
        return (*self.shared, *named, *self.mock_resources.values())


class _Stores(dict["Checkpointing", MemoryStore]):
    """The checkpoint stores of one execution of a test."""


class Checkpointing:
    """The settings of `with_checkpoint`.

    A harness and those made from it share one store, which is new for each execution of a test.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._store = MemoryStore()
        Checkpoint(self._store, **options)  # This refuses a bad option at the line that gave it.

    def anew(self) -> Checkpointing:
        """Return the same options with an empty store."""
        return Checkpointing(self._options)

    def checkpoint(self) -> Checkpoint:
        test = current_test()
        if test is None:
            return Checkpoint(self._store, **self._options)
        store = test.state.get(_Stores).setdefault(self, MemoryStore())
        return Checkpoint(store, **self._options)


# These nodes make up the parent that the harness puts around a sub-pipeline that is tested alone.
# The sub-pipeline keeps its own, short ids.
FEEDER_ID, WRAPPER_ID, COLLECTOR_ID = "<input>", "<sub-pipeline>", "<output>"
_GATE = " <gate>"


def gate_id(name: str) -> str:
    """Return the id for a gate, which is a filter that keeps some items out of a run."""
    return name + _GATE


def is_gate(node_id: str) -> bool:
    return node_id.endswith(_GATE)


def is_harness_node(node_id: str) -> bool:
    """Return whether the harness added this node. Results do not show such nodes."""
    return node_id in (FEEDER_ID, WRAPPER_ID, COLLECTOR_ID) or is_gate(node_id)


def is_within(node_id: str, composite_id: str) -> bool:
    """Return whether the node is `composite_id` itself, or is nested in it."""
    return node_id == composite_id or node_id.startswith(composite_id + CompositeNaming.SEPARATOR)


DEFINE = "define"
"""The caller of the calls that are made before any node runs."""

# The names by which faults and findings refer to the engine's own calls.
DEAD_LETTERS = "dead_letters"
CHECKPOINT = "checkpoint"
ACKNOWLEDGE = "on_settled"
