"""A streaming pipeline engine that never loses or repeats an item silently."""

from npipeline._cancellation import CancellationToken
from npipeline._clock import Clock, Duration
from npipeline._context.configuration import CompositeContextConfiguration, CompositeContextKeys
from npipeline._context.context import PipelineContext
from npipeline._context.members import (
    ExecutionConfiguration,
    Lineage,
    NodeEnvironment,
    Observability,
    OptimizationProfile,
    ResilienceOptions,
    RunIdentity,
)
from npipeline._dead_letters.errors import DeadLetterFileError, RecordedError, ReplayRefusedError
from npipeline._dead_letters.files import JsonLinesDeadLetterSink
from npipeline._dead_letters.in_memory import InMemoryDeadLetterSink
from npipeline._dead_letters.reading import read_dead_letters
from npipeline._dead_letters.replay import (
    ReplayReport,
    replay_dead_letters,
    replay_dead_letters_async,
)
from npipeline._dead_letters.sql import SqlDeadLetterSink
from npipeline._durable.checkpoint import Checkpoint
from npipeline._errors import (
    CheckpointError,
    CircuitOpenError,
    ConfigurationError,
    DeadLetterSinkFullError,
    EarlyItemError,
    ErrorBudgetError,
    ExecutorError,
    LateItemError,
    MaterializationLimitError,
    NestingLimitError,
    NPipelineError,
    PipelineCancelledError,
    PipelineExecutionError,
    PipelineValidationError,
    ReadOnceError,
    ReplayDivergedError,
    StateLimitError,
    UnknownNodeError,
    UnmatchedRouteError,
)
from npipeline._graph.assembly import NodeHandle
from npipeline._graph.builder import PipelineBuilder
from npipeline._graph.nodes import (
    Definition,
    FailedItem,
    PipelineDefinition,
    Position,
    SinkNode,
    SourceNode,
    StatefulNode,
    StreamTransformNode,
    TransformNode,
)
from npipeline._graph.settings import GroupResult, Window, WindowResult
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft, PipelineGraph
from npipeline._hooks import ExecutionObserver, Hooks, hookimpl
from npipeline._location import Location
from npipeline._naming import CompositeNaming
from npipeline._report import (
    Fate,
    LineageRecord,
    NodeExecutionStatus,
    NodeReport,
    Resumed,
    RunReport,
)
from npipeline._resilience.backoff import Backoff
from npipeline._resilience.breaker import CircuitBreakerOptions, CircuitState
from npipeline._resilience.dead_letters import DeadLetter, DeadLetterSink
from npipeline._resilience.decisions import Action, Failure, ResilienceDecision, ResiliencePolicy
from npipeline._resilience.policy import ResiliencePolicyBuilder, Rule, RulePolicy
from npipeline._resilience.rate_limit import RateLimit
from npipeline._runner import PipelineRunner
from npipeline._watching import NO_ITEM, Attempt, NodeWatcher, Provenance

__all__ = [
    "NO_ITEM",
    "Action",
    "Attempt",
    "Backoff",
    "CancellationToken",
    "Checkpoint",
    "CheckpointError",
    "CircuitBreakerOptions",
    "CircuitOpenError",
    "CircuitState",
    "Clock",
    "CompositeContextConfiguration",
    "CompositeContextKeys",
    "CompositeNaming",
    "ConfigurationError",
    "DeadLetter",
    "DeadLetterFileError",
    "DeadLetterSink",
    "DeadLetterSinkFullError",
    "Definition",
    "Duration",
    "EarlyItemError",
    "Edge",
    "ErrorBudgetError",
    "ExecutionConfiguration",
    "ExecutionObserver",
    "ExecutorError",
    "FailedItem",
    "Failure",
    "Fate",
    "GroupResult",
    "Hooks",
    "InMemoryDeadLetterSink",
    "JsonLinesDeadLetterSink",
    "LateItemError",
    "Lineage",
    "LineageRecord",
    "Location",
    "MaterializationLimitError",
    "NPipelineError",
    "NestingLimitError",
    "NodeEnvironment",
    "NodeExecutionStatus",
    "NodeHandle",
    "NodeKind",
    "NodeReport",
    "NodeSpec",
    "NodeWatcher",
    "Observability",
    "OptimizationProfile",
    "PipelineBuilder",
    "PipelineCancelledError",
    "PipelineContext",
    "PipelineDefinition",
    "PipelineDraft",
    "PipelineExecutionError",
    "PipelineGraph",
    "PipelineRunner",
    "PipelineValidationError",
    "Position",
    "Provenance",
    "RateLimit",
    "ReadOnceError",
    "RecordedError",
    "ReplayDivergedError",
    "ReplayRefusedError",
    "ReplayReport",
    "ResilienceDecision",
    "ResilienceOptions",
    "ResiliencePolicy",
    "ResiliencePolicyBuilder",
    "Resumed",
    "Rule",
    "RulePolicy",
    "RunIdentity",
    "RunReport",
    "SinkNode",
    "SourceNode",
    "SqlDeadLetterSink",
    "StateLimitError",
    "StatefulNode",
    "StreamTransformNode",
    "TransformNode",
    "UnknownNodeError",
    "UnmatchedRouteError",
    "Window",
    "WindowResult",
    "hookimpl",
    "read_dead_letters",
    "replay_dead_letters",
    "replay_dead_letters_async",
]
