"""Drives a route."""

from __future__ import annotations

from npipeline._errors import UnmatchedRouteError
from npipeline._graph.code import adapt, awaited
from npipeline._graph.specs import Edge
from npipeline._runtime.attempt import Attempt, watched
from npipeline._runtime.items import examine
from npipeline._runtime.node import Node
from npipeline._runtime.wiring import Driver, Wiring


def route_driver(node: Node, edges: list[Edge]) -> Driver:
    conditions = [
        (n, adapt(edge.predicate, 1)) for n, edge in enumerate(edges) if edge.predicate is not None
    ]
    otherwise = next((n for n, edge in enumerate(edges) if edge.otherwise), None)

    async def choose(attempt: Attempt) -> int:
        for branch, condition in conditions:
            if await awaited(condition.call(attempt.context, attempt.item)):
                return branch
        if otherwise is None:
            raise UnmatchedRouteError(
                f"No branch of the route {node.id!r} accepts the item. Add connect_otherwise(), or "
                "a rule that skips or dead-letters UnmatchedRouteError."
            )
        return otherwise

    call = watched(node, choose)

    async def drive(wiring: Wiring) -> None:
        while await wiring.inbox.ready():
            if attempt := await examine(node, call, wiring.inbox.take(), wiring.context):
                pause = wiring.outlet.emit_to(
                    attempt.result, node.emit(attempt.item, attempt.provenance)
                )
                if pause is not None:
                    await pause

    return drive
