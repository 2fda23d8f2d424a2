"""Finds the fakes of a pipeline's run, and tells them from its nodes and its items."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from npipeline.extend import NodeSpec, NodeWatcher, PipelineDraft, Provenance, hookimpl
from pytest_npipeline._harness.setup import Setup
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.discovery import FakeRules
from pytest_npipeline._interception.patches import all_adapters
from pytest_npipeline._interception.watcher import CallWatcher
from pytest_npipeline._support.objects import reachable


def unnamed_fakes(setup: Setup, *, is_swept: bool) -> list[Dependency]:
    """Return the fakes to watch beside the named ones. Outside a sweep, a fault must name them."""
    wanted = {
        fault.node_id.partition(".")[0].casefold()
        for fault in setup.faults
        if fault.needs_call or "." in fault.node_id
    }
    wanted -= {each.name.casefold() for each in setup.dependencies}
    wanted -= {each.dependency for each in all_adapters()} if wanted else set()
    if not is_swept and not wanted:
        return []
    nodes = [
        *(setup.definition, getattr(setup.definition, "__self__", None), *setup.plugins),
        *(*setup.mock_nodes.values(), *setup.mock_composites.values(), *setup.services.values()),
        *setup.context_options.values(),
    ]
    mappings = (setup.parameters, setup.items, setup.properties, setup.mock_resources)
    roots = [pair for mapping in mappings for pair in mapping.items()]
    roots += [("", each) for each in (*nodes, *setup.shared)]
    fakes = FakeRules(all_adapters(), setup.dependencies).unnamed_fakes(roots, nodes)
    return [fake for fake in fakes if is_swept or fake.name.casefold() in wanted]


class NodesAndItems(NodeWatcher):
    """An engine plugin that stops watching a supposed fake once it proves to be a node or an item."""

    def __init__(self, watcher: CallWatcher) -> None:
        self._watcher = watcher

    @hookimpl(tryfirst=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        parts = [draft.dead_letter_sink, draft.policy, *(edge.predicate for edge in draft.edges)]
        for node in draft.nodes.values():
            parts += [node.target, node.policy, node.on_settled]
            parts += [each[1] for each in node.operator.callbacks()] if node.operator else []
        for part in parts:
            self._watcher.stop_watching(part)
            # In `add_sink(store.put)` the store is a fake, but a worker that holds a store is a node.
            method = inspect.unwrap(part) if inspect.isroutine(part) else None
            if inspect.ismethod(method) and self._holds_a_fake(method.__self__):
                self._watcher.stop_watching(method.__self__)

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher:
        return self

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        # An item's attributes are not followed, because a message may refer to its broker.
        waiting, seen = [item], set()
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                self._watcher.stop_watching(value)
                waiting += _members(value)

    def _holds_a_fake(self, owner: object) -> bool:
        parts = (part for part in reachable(owner) if part is not owner)
        return any(self._watcher.named(part, "") is not None for part in parts)


def _members(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return list(value.values())
    return value if type(value) in (list, tuple) else ()
