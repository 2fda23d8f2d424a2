"""Defines the objects that a context holds, and the options that say what a sub-pipeline inherits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Final, Protocol, TypeAlias

from npipeline._errors import UnknownNodeError, require_instance
from npipeline._report import LineageRecord, NodeExecutionStatus, RunReport
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.decisions import ResiliencePolicy
from npipeline._resilience.rate_limit import RateLimit

if TYPE_CHECKING:
    from npipeline._runtime.core.tickets import ScopeTicket


class Observer:
    """Calls a pipeline's plugins. This base class has no plugins.

    The layers below `_plugins` use it, since they cannot import its subclass `ExecutionObserver`.
    """

    plugins: tuple[object, ...] = ()

    def implements(self, hook: str) -> bool:
        """Return whether some plugin implements the hook of this name."""
        return False

    def call(self, hook: str, **arguments: object) -> list[Any]:
        """Call a hook, and return the results that are not None. A plugin's error is raised."""
        return []

    def isolated(self) -> Observer:
        """Return the observer for a sub-pipeline that does not inherit this one."""
        return self


Logger: TypeAlias = "logging.Logger | logging.LoggerAdapter[Any]"


class OptimizationProfile(StrEnum):
    """`HIGH_THROUGHPUT` does not copy items for broadcasts, retries and dead letters.

    It is safe only if no node changes an item in place.
    """

    DEFAULT = "default"
    HIGH_THROUGHPUT = "high_throughput"


class LineageHandler(Protocol):
    def handle(self, record: LineageRecord, context: Any, /) -> object: ...


LineageSink: TypeAlias = LineageHandler | Callable[[LineageRecord], object]


class StatefulRegistry(Protocol):
    def register(self, node_id: str, node: Any, /) -> object: ...


@dataclass(frozen=True, slots=True)
class RunIdentity:
    """`context.run_identity`: which run and pipeline this is, and when the run started.

    A child has its own `pipeline_id` and `pipeline_name`, and by default inherits the rest.
    """

    pipeline_id: str
    run_id: str
    pipeline_name: str
    start_time: datetime


@dataclass(frozen=True, slots=True)
class Observability:
    """`context.observability`: the run's logger, tracer and plugins.

    `progress()` gives the report so far, or None before the run starts. Its counts may be an item
    ahead until the run ends.
    """

    logger: Logger
    tracer: Any
    execution_observer: Observer
    progress: Callable[[], RunReport | None] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Lineage:
    """`context.lineage`: `sink` gets a `LineageRecord` for each source item, if it is set."""

    sink: LineageSink | None


@dataclass(frozen=True, slots=True)
class ResilienceOptions:
    """The options in force for one node. `policy` is the node's own, or else the default."""

    policy: ResiliencePolicy | None
    circuit_breaker: CircuitBreakerOptions | None
    timeout: float | None
    rate_limit: RateLimit | None
    max_materialized_items: int


class NodeEnvironment:
    """The nodes of a run, at every depth, by their full ids."""

    def __init__(self) -> None:
        self._ids: dict[int, tuple[object, list[str]]] = {}
        self._statuses: dict[str, NodeExecutionStatus] = {}
        self._options: dict[str, ResilienceOptions] = {}

    def register_node(self, node_id: str, node: object) -> None:
        """Give `node` an id, as a run does. Use this to call a node outside a pipeline."""
        _, ids = self._ids.setdefault(id(node), (node, []))
        if node_id not in ids:
            ids.append(node_id)
        self._statuses.setdefault(node_id, NodeExecutionStatus.PENDING)

    def try_get_node_id(self, node: object) -> str | None:
        """Return the id of a node instance, or None if it has no id or several."""
        _, ids = self._ids.get(id(node), (None, []))
        return ids[0] if len(ids) == 1 else None

    def get_node_id(self, node: object) -> str:
        """Return the id of a node instance. Raises `UnknownNodeError` if it has none, or several."""
        node_id = self.try_get_node_id(node)
        if node_id is not None:
            return node_id
        if id(node) in self._ids:
            ids = " and ".join(map(repr, self._ids[id(node)][1]))
            raise UnknownNodeError(f"{node!r} is used as {ids}. Give each node its own instance.")
        raise UnknownNodeError(
            f"{node!r} is not a node of this run. Outside a pipeline, call register_node() first."
        )

    def get_node_status(self, node_id: str) -> NodeExecutionStatus:
        """Return `PENDING` until the node has finished. Raises `UnknownNodeError` for a wrong id."""
        if self._options and node_id not in self._statuses:
            raise UnknownNodeError.for_id(node_id, self._statuses)
        return self._statuses.get(node_id, NodeExecutionStatus.PENDING)

    def node_statuses(self) -> dict[str, NodeExecutionStatus]:
        """Return the statuses of the nodes that have finished."""
        statuses = self._statuses.copy().items()
        return {name: status for name, status in statuses if status != NodeExecutionStatus.PENDING}


@dataclass(frozen=True, slots=True)
class ExecutionConfiguration:
    """`context.execution_configuration`: the profile, and the pipeline's default policy."""

    optimization_profile: OptimizationProfile
    resilience_policy: ResiliencePolicy | None
    _environment: NodeEnvironment = field(repr=False)

    def resilience_options(self, node_id: str) -> ResilienceOptions:
        """Return the options in force at a node. Raises `UnknownNodeError` for a wrong id."""
        options = self._environment._options
        if node_id not in options:
            raise UnknownNodeError.for_id(node_id, options)
        return options[node_id]


@dataclass(frozen=True, kw_only=True)
class CompositeContextConfiguration:
    """What a sub-pipeline inherits, for a composite's `context_configuration=`.

    By default (`DEFAULT`) a child shares its parent's services and sees none of its data.
    `INHERIT_ALL` also gives it the parent's `parameters`, `items` and `properties`. Each child gets
    its own deep copy of them, so nothing that it writes reaches its parent or another child, except
    in shared objects.
    """

    if TYPE_CHECKING:  # at run time, Hypothesis would print these as fields of every example
        DEFAULT: ClassVar[CompositeContextConfiguration]
        INHERIT_ALL: ClassVar[CompositeContextConfiguration]

    inherit_parent_parameters: bool = False
    inherit_parent_items: bool = False
    inherit_parent_properties: bool = False
    inherit_run_identity: bool = True
    inherit_lineage_sink: bool = True
    inherit_execution_observer: bool = True
    inherit_dead_letter_sink: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_instance(name, value, bool)


CompositeContextConfiguration.DEFAULT = CompositeContextConfiguration()
CompositeContextConfiguration.INHERIT_ALL = CompositeContextConfiguration(
    inherit_parent_parameters=True, inherit_parent_items=True, inherit_parent_properties=True
)


class CompositeContextKeys:
    """The `PARENT_` keys are in a child's `properties`. `INPUT_ITEM` is a harness parameter."""

    INPUT_ITEM: Final = "npipeline.input_item"
    PARENT_NODE_ID: Final = "npipeline.parent_node_id"
    PARENT_PIPELINE_ID: Final = "npipeline.parent_pipeline_id"
    PARENT_PIPELINE_NAME: Final = "npipeline.parent_pipeline_name"


@dataclass(slots=True)
class Scope:
    """What one attempt of a composite has put off until the attempt succeeds.

    It works like a transaction: if the attempt fails, the scope is thrown away with all that it
    holds.
    """

    deferred: list[Callable[[], object]] = field(default_factory=list)
    """These calls record the skips, dead letters and rows of file sinks, in order."""
    can_be_undone: bool = True
    """This is False for a whole-stream child that is never restarted, and so defers nothing."""
    ticket: ScopeTicket | None = None
    """In a run that tracks items, the tickets (which track each item) in the child derive from this one."""
