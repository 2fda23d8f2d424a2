"""This package has the names that plugins and connectors need, beside those in `npipeline`."""

from npipeline._clock import to_seconds
from npipeline._context.context import parent_of, root_of
from npipeline._copying import fingerprint, is_reference
from npipeline._errors import describe_error, require_choice, require_count, require_instance
from npipeline._graph.builder import draft_of
from npipeline._graph.code import is_node_class, signature_of
from npipeline._graph.participant import Delivery, Job, Participant, current_delivery, require_lock
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft
from npipeline._naming import Location
from npipeline._plugins import NO_ITEM, Attempt, Hooks, NodeWatcher, Work, current_work, hookimpl
from npipeline._report import Provenance
from npipeline._resilience.backoff import requested_wait
from npipeline._resilience.transient import is_transient
from npipeline._runtime.calls.requests import wait_to_request, wait_to_retry
from npipeline._runtime.drivers.stream_input import was_cut_short
from npipeline._runtime.nodes.scopes import when_committed
from npipeline._text import printable

__all__ = [
    "NO_ITEM",
    "Attempt",
    "Delivery",
    "Edge",
    "Hooks",
    "Job",
    "Location",
    "NodeKind",
    "NodeSpec",
    "NodeWatcher",
    "Participant",
    "PipelineDraft",
    "Provenance",
    "Work",
    "current_delivery",
    "current_work",
    "describe_error",
    "draft_of",
    "fingerprint",
    "hookimpl",
    "is_node_class",
    "is_reference",
    "is_transient",
    "parent_of",
    "printable",
    "requested_wait",
    "require_choice",
    "require_count",
    "require_instance",
    "require_lock",
    "root_of",
    "signature_of",
    "to_seconds",
    "wait_to_request",
    "wait_to_retry",
    "was_cut_short",
    "when_committed",
]
