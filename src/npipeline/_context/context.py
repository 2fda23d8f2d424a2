"""Defines the context that nodes receive, and the isolated contexts of sub-pipelines."""

from __future__ import annotations

import copy
import logging
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from npipeline._cancellation import Block, CancellationToken
from npipeline._clock import SYSTEM_CLOCK, Clock
from npipeline._context.members import (
    CompositeContextConfiguration,
    CompositeContextKeys,
    ExecutionConfiguration,
    Lineage,
    LineageSink,
    Logger,
    NodeEnvironment,
    Observability,
    Observer,
    OptimizationProfile,
    RunIdentity,
    Scope,
    StatefulRegistry,
)
from npipeline._copying import copy_value, is_reference
from npipeline._errors import ConfigurationError, require_choice, require_instance
from npipeline._report import RunReport
from npipeline._resilience.decisions import DeadLetterSink, ResiliencePolicy
from npipeline._storage.checkpoint import Checkpoint
from npipeline._text import kind_of

if TYPE_CHECKING:
    from npipeline._storage.checkpoint import StoreLike

T = TypeVar("T")

MAPPINGS = ("parameters", "items", "properties")
INHERITING_PARAMETERS = (
    "A sub-pipeline sees its parent's parameters only with context_configuration="
    "CompositeContextConfiguration(inherit_parent_parameters=True)."
)
_MOST_VALUES_SCANNED = 16
RUNNING: ContextVar[PipelineContext | None] = ContextVar("npipeline.running", default=None)


@dataclass(slots=True)
class Services:
    """What all the contexts of one pipeline or sub-pipeline share during a run."""

    cancellation_token: CancellationToken
    shared: dict[int, object]
    dead_letter_sink: DeadLetterSink | None
    resilience_policy: ResiliencePolicy | None
    optimization_profile: OptimizationProfile
    logger: Logger
    tracer: Any
    lineage_sink: LineageSink | None
    state_manager: Any
    stateful_registry: StatefulRegistry | None
    stop: CancellationToken = field(default_factory=CancellationToken)
    clock: Clock = SYSTEM_CLOCK
    observer: Observer = field(default_factory=Observer)
    environment: NodeEnvironment = field(default_factory=NodeEnvironment)
    progress: Callable[[], RunReport | None] = lambda: None
    pipeline_name: str = ""
    composite_id: str = ""
    configuration: CompositeContextConfiguration = CompositeContextConfiguration.DEFAULT
    inherited_mappings: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None
    results_in: Checkpoint | None = None
    """Where `once=` keeps its results in a run that saves no checkpoint, such as a replay."""
    resources: ChainMap[str, Any] = field(default_factory=ChainMap)

    def for_child(
        self, composite_id: str, pipeline_name: str, configuration: CompositeContextConfiguration
    ) -> Services:
        """Return the services of a composite's sub-pipeline, as its configuration asks."""
        return replace(
            self,
            composite_id=composite_id,
            pipeline_name=pipeline_name,
            configuration=configuration,
            inherited_mappings=tuple(
                name for name in MAPPINGS if getattr(configuration, f"inherit_parent_{name}")
            ),
            resilience_policy=None,
            resources=self.resources.new_child(),
            dead_letter_sink=self.dead_letter_sink
            if configuration.inherit_dead_letter_sink
            else None,
            lineage_sink=self.lineage_sink if configuration.inherit_lineage_sink else None,
            observer=(
                self.observer
                if configuration.inherit_execution_observer
                else self.observer.isolated()
            ),
        )


class _Lazy(Generic[T]):
    """Works like `functools.cached_property`, but two threads that race get the same value."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._make.__name__, self._make(instance))
        return value


class _Service(Generic[T]):
    """Makes a field of `Services` an attribute of the context.

    A value that is assigned on the root context also lasts for its later runs.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: PipelineContext | None, owner: type | None = None) -> T:
        if context is None:
            return self  # type: ignore[return-value]
        value: T = getattr(context._services, self._name)
        return value

    def __set__(self, context: PipelineContext, value: T) -> None:
        if isinstance(context, ChildContext):
            context._services = copy.copy(context._services)  # other children share the original
        else:
            setattr(context._given, self._name, value)
        setattr(context._services, self._name, value)


class PipelineContext:
    """The user's three mappings, and the services of a run.

    A definition gets it, and so does a node that has a required parameter for it. It serves one run
    at a time, and may serve another afterwards. Each child of a composite gets a context of its
    own. An argument of the wrong kind raises `ConfigurationError`.

    Args:
        parameters: The run's inputs. A dict that you pass is used as it is, like the next two.
        items: State that nodes share. A checkpoint saves it.
        properties: Data of extensions.
        shared: Objects that the engine never copies. See `share`.
        cancellation_token: Cancels the run, from any thread.
        dead_letter_sink: Takes dead letters, where the builder sets no sink.
        resilience_policy: The policy of the root's nodes, where the builder sets none.
        optimization_profile: Whether items are copied for broadcasts, retries and dead letters.
        logger: Gets the engine's log lines. By default, the logger "npipeline".
        tracer: An OpenTelemetry tracer, which gets the run's spans.
        lineage_sink: A callable, or an object with `handle(record, context)`, that gets a
            `LineageRecord` for each source item.
        state_manager: Any object of yours, passed through to every level.
        stateful_registry: Its `register(node_id, node)` is called for each `StatefulNode`.
        checkpoint: A `Checkpoint`, or just its store, so that an interrupted job can be resumed.
    """

    dead_letter_sink = _Service[DeadLetterSink | None]()
    checkpoint = _Service[Checkpoint | None]()
    state_manager = _Service[Any]()
    stateful_registry = _Service[StatefulRegistry | None]()

    def __init__(
        self,
        parameters: Mapping[str, Any] | None = None,
        items: Mapping[str, Any] | None = None,
        properties: Mapping[str, Any] | None = None,
        *,
        shared: Iterable[object] = (),
        cancellation_token: CancellationToken | None = None,
        dead_letter_sink: DeadLetterSink | None = None,
        resilience_policy: ResiliencePolicy | None = None,
        optimization_profile: OptimizationProfile = OptimizationProfile.DEFAULT,
        logger: Logger | None = None,
        tracer: Any = None,
        lineage_sink: LineageSink | None = None,
        state_manager: Any = None,
        stateful_registry: StatefulRegistry | None = None,
        checkpoint: Checkpoint | StoreLike | None = None,
    ) -> None:
        require_choice("optimization_profile", optimization_profile, OptimizationProfile)
        if isinstance(shared, Mapping) or not isinstance(shared, Iterable):
            raise ConfigurationError("shared= takes a list of objects: write shared=[the_object].")
        if cancellation_token is not None:
            require_instance("cancellation_token", cancellation_token, CancellationToken)
        _require_method("logger", logger, "hasHandlers", "logging.getLogger(name)")
        _require_method("tracer", tracer, "start_span", "opentelemetry.trace.get_tracer(name)")
        if not callable(lineage_sink):
            _require_method("lineage_sink", lineage_sink, "handle", "a function of the record")
        self.parameters = _writable("parameters", parameters)
        self.items = _writable("items", items)
        self.properties = _writable("properties", properties)
        self._running = False
        self._given = self._services = Services(
            cancellation_token=cancellation_token or CancellationToken(),
            shared={id(value): value for value in shared},
            dead_letter_sink=dead_letter_sink,
            resilience_policy=resilience_policy,
            optimization_profile=OptimizationProfile(optimization_profile),
            logger=logger or logging.getLogger("npipeline"),
            tracer=tracer,
            lineage_sink=lineage_sink,
            state_manager=state_manager,
            stateful_registry=stateful_registry,
            checkpoint=(
                checkpoint
                if checkpoint is None or isinstance(checkpoint, Checkpoint)
                else Checkpoint(checkpoint)
            ),
        )

    @staticmethod
    def current() -> PipelineContext | None:
        """Return the root context of the calling run. `__enter__` and `__exit__` can use this."""
        return RUNNING.get()

    @_Lazy
    def run_identity(self) -> RunIdentity:
        """The ids, name and start time of the current run, or of the last run once it has ended."""
        return self._new_identity()

    @property
    def observability(self) -> Observability:
        """The logger, tracer and plugins, and the report so far."""
        services = self._services
        return Observability(services.logger, services.tracer, services.observer, services.progress)

    @property
    def execution_configuration(self) -> ExecutionConfiguration:
        """The profile, the default policy, and the options in force at each node."""
        services = self._services
        return ExecutionConfiguration(
            services.optimization_profile, services.resilience_policy, services.environment
        )

    @property
    def node_environment(self) -> NodeEnvironment:
        """The ids and statuses of the nodes at every level, once the run has started."""
        return self._services.environment

    @property
    def lineage(self) -> Lineage:
        """The lineage sink in force for this pipeline."""
        return Lineage(self._services.lineage_sink)

    @property
    def cancellation_token(self) -> CancellationToken:
        """The run's token, which all its contexts share."""
        return self._services.cancellation_token

    @property
    def clock(self) -> Clock:
        """The runner's clock. A node that waits through it takes no real time in tests."""
        return self._services.clock

    @property
    def resources(self) -> Mapping[str, Any]:
        """What `add_resource()` entered, by name, for this pipeline and those around it."""
        return self._services.resources

    @property
    def stop_requested(self) -> bool:
        """Whether `request_stop()` has been called, on any context of this run."""
        return self._services.stop.cancelled

    def request_stop(self) -> None:
        """End the sources, and let the items in flight finish. Any thread may call this.

        It stops the whole run, from a child's context too. The runner returns a report, with
        `stopped` set if a source had not ended. A call between two runs stops the next one.
        """
        self._services.stop.cancel()

    def share(self, value: T) -> T:
        """Mark `value` as a reference, which is never copied, for the life of the root context."""
        self._services.shared[id(value)] = value
        return value

    def copy(self, value: T) -> T:
        """Return a deep copy, in which shared objects and live resources stay references.

        Raises `NestingLimitError` for a value that is nested deeper than Python can recurse.
        """
        return copy_value(value, self._services.shared)

    def __deepcopy__(self, memo: object) -> PipelineContext:
        return self

    def _new_identity(self) -> RunIdentity:
        services = self._services
        return RunIdentity(_new_id(), _new_id(), services.pipeline_name, services.clock.now())

    def _holds_mutable_data(self) -> bool:
        """Return whether an item might be part of a mapping, so that a sub-pipeline needs a copy of it.

        This is asked for every item, so a big mapping is not scanned. The answer is then True,
        which costs at most a needless copy.
        """
        shared = self._services.shared
        for name in MAPPINGS:
            mapping = self.__dict__.get(name)  # a child makes its mappings on first use
            if mapping and (
                len(mapping) > _MOST_VALUES_SCANNED
                or not all(is_reference(value, shared) for value in list(mapping.values()))
            ):
                return True
        return False

    def _stand_in(self, name: str) -> PipelineContext:
        """Return a context for building a graph outside a run. It has the same data as this one."""
        other = copy.copy(self)
        other._given = other._services = replace(self._services, pipeline_name=name)
        return other

    def _serving(self, name: str, clock: Clock, observer: Observer) -> AbstractContextManager[None]:
        """Give the context fresh services for one run, and keep them afterwards for inspection."""
        return Block(lambda: self._begin_run(name, clock, observer), self._end_run)

    def _begin_run(self, name: str, clock: Clock, observer: Observer) -> None:
        if self._running:
            raise ConfigurationError(
                "This context already belongs to a running pipeline. Give each concurrent run its "
                "own PipelineContext; to nest pipelines, use add_composite()."
            )
        self._running = True
        self._services = replace(
            self._given,
            pipeline_name=name,
            clock=clock,
            observer=observer,
            environment=NodeEnvironment(),
            resources=ChainMap(),
            stop=self._services.stop,
        )
        self.__dict__["run_identity"] = self._new_identity()

    def _end_run(self) -> None:
        self._services.stop = CancellationToken()
        self._running = False


def keep_results_in(context: PipelineContext, checkpoint: Checkpoint | None) -> None:
    """Let `once=` use the results of `checkpoint`, in runs of a context that has no checkpoint.

    Such a run holds the checkpoint's lock, but is no job: it neither resumes nor saves one.
    """
    context._given.results_in = checkpoint


class ChildContext(PipelineContext):
    """A sub-pipeline's context.

    One is made for every item of a composite, so it must be cheap: the mappings that it does not
    inherit, and its identity, are made on first use.
    """

    _running = True
    _scope: Scope | None = None
    """The runtime sets this when the child first defers something."""

    def __init__(self, parent: PipelineContext, services: Services) -> None:
        self._parent = parent
        self._services = services
        if services.inherited_mappings:
            self._inherit()

    def _inherit(self) -> None:
        names = self._services.inherited_mappings
        # We copy them together, so that an object in two mappings is still one object.
        copies = self.copy([dict(getattr(self._parent, name)) for name in names])
        self.__dict__.update(zip(names, copies, strict=True))
        if "properties" in names:
            self.properties.update(self._parent_properties())

    def _parent_properties(self) -> dict[str, Any]:
        parent = self._parent.run_identity
        return {
            CompositeContextKeys.PARENT_NODE_ID: self._services.composite_id,
            CompositeContextKeys.PARENT_PIPELINE_ID: parent.pipeline_id,
            CompositeContextKeys.PARENT_PIPELINE_NAME: parent.pipeline_name,
        }

    def _new_identity(self) -> RunIdentity:
        if not self._services.configuration.inherit_run_identity:
            return super()._new_identity()
        name = self._services.pipeline_name
        return replace(self._parent.run_identity, pipeline_id=_new_id(), pipeline_name=name)

    @_Lazy
    def parameters(self) -> MutableMapping[str, Any]:
        return {}

    @_Lazy
    def items(self) -> MutableMapping[str, Any]:
        return {}

    @_Lazy
    def properties(self) -> MutableMapping[str, Any]:
        return self._parent_properties()


def _writable(name: str, mapping: Mapping[str, Any] | None) -> MutableMapping[str, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ConfigurationError(f"{name}= takes a dict, not {kind_of(mapping)}.")
    return mapping if isinstance(mapping, MutableMapping) else dict(mapping or {})


def _require_method(name: str, service: object, method: str, example: str) -> None:
    if service is not None and not hasattr(service, method):
        raise ConfigurationError(
            f"{name}= got {kind_of(service)}, which has no {method}(). Pass {example}."
        )


def _new_id() -> str:
    return str(uuid.uuid4())


def parent_of(context: PipelineContext) -> PipelineContext | None:
    """Return the context of the pipeline that holds this child's composite, or None for a root."""
    return context._parent if isinstance(context, ChildContext) else None


def missing_parameter_hint(error: BaseException, context: PipelineContext) -> str:
    """Return a hint if `error` is about a parameter that only an enclosing pipeline has.

    The hint starts with a space, so that it can be appended to a message. Without one, return "".
    """
    key = error.args[0] if isinstance(error, KeyError) and len(error.args) == 1 else None
    if not isinstance(key, str) or key in context.parameters:
        return ""
    while isinstance(context, ChildContext):
        context = context._parent
        if key in context.parameters:
            return f" A pipeline around this one has the parameter {key!r}. {INHERITING_PARAMETERS}"
    return ""


def root_of(context: PipelineContext) -> PipelineContext:
    """Return the context that the run was started with."""
    while isinstance(context, ChildContext):
        context = context._parent
    return context
