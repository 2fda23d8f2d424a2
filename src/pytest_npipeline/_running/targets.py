"""The engine plugin that refuses a fault whose target the pipeline does not have."""

from __future__ import annotations

from npipeline import ConfigurationError, PipelineGraph
from npipeline.extend import NodeKind, hookimpl
from pytest_npipeline._calls.clients import all_adapters
from pytest_npipeline._running.mocks import Mocks
from pytest_npipeline._setup import Setup
from pytest_npipeline._support.ids import FEEDER_ID, is_scaffolding
from pytest_npipeline._watching.operations import ACKNOWLEDGE, CHECKPOINT, DEAD_LETTERS


class FaultTargets:
    def __init__(self, setup: Setup, mocks: Mocks) -> None:
        self._setup = setup
        self._mocks = mocks

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        kinds = {node.id: node.kind for node in graph.walk()}
        for fault in self._setup.faults:
            name = fault.node_id
            is_node = name in kinds and (name == FEEDER_ID or not is_scaffolding(name))
            if (is_node and not fault.needs_call) or self._names_calls(name, kinds):
                continue
            if fault.needs_call or "." in name:
                known = ", ".join(map(repr, self._dependency_names()))
                raise ConfigurationError(
                    f"inject_fault({fault.arguments()}) names no dependency. Name it with "
                    f"with_dependency(), or use one of: {known}."
                )
            known_ids = [node_id for node_id in kinds if not is_scaffolding(node_id)]
            named = [dependency.name for dependency in self._setup.dependencies]
            raise self._mocks.unknown_node(name, [*known_ids, *named])

    def _dependency_names(self) -> list[str]:
        named = [dependency.name for dependency in self._setup.dependencies]
        clients = [adapter.dependency for adapter in all_adapters()]
        return list(dict.fromkeys([*named, *clients, DEAD_LETTERS, CHECKPOINT]))

    def _names_calls(self, name: str, kinds: dict[str, NodeKind]) -> bool:
        if kinds.get(name.removesuffix(f".{ACKNOWLEDGE}")) is NodeKind.SOURCE:
            return name not in kinds or name in self._dependency_names()
        dotted = f"{name}.".casefold()
        return any(dotted.startswith(f"{each}.".casefold()) for each in self._dependency_names())
