"""Drives a route: each item goes down the first branch that accepts it."""

from __future__ import annotations

from typing import Any

from npipeline._errors import UnmatchedRouteError
from npipeline._graph.code import adapt
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.drivers.wiring import Driver, Wiring
from npipeline._runtime.nodes.node import Node, is_awaitable
from npipeline._runtime.nodes.recovery import Classifier


def route_driver(node: Node) -> Driver:
    edges = node.plan.level.outgoing[node.id]
    conditions = [
        (n, adapt(edge.predicate, 1)) for n, edge in enumerate(edges) if edge.predicate is not None
    ]
    otherwise = next((n for n, edge in enumerate(edges) if edge.otherwise), None)
    meter = Meter(node.run.pacer)
    if node.run.activity is not None and not node.plan.per_item:
        meter.gate = node.run.activity.pass_gate

    async def drive(wiring: Wiring) -> None:
        async def choose(_: None, item: Any) -> int:
            for branch, condition in conditions:
                verdict = condition.call(wiring.context, item)
                if is_awaitable(verdict):
                    verdict = await verdict
                    # The user's function may have swallowed a cancellation.
                    node.run.raise_if_cancelling()
                if verdict:
                    return branch
            if otherwise is None:
                raise UnmatchedRouteError(
                    f"No branch of the route {node.id!r} accepts the item. Add connect_otherwise(), "
                    "or a rule that skips or dead-letters UnmatchedRouteError."
                )
            return otherwise

        classify, inbox = Classifier(node, wiring.context, choose), wiring.inbox
        while inbox.entries or await inbox.ready():
            item, ticket = node.receive(inbox.take())
            if classified := await classify(None, item, ticket):
                pause = wiring.outlet.emit_to(classified[1], node.emit(classified[0], ticket))
                if pause is not None:
                    await pause
            meter.count += 1
            if meter.count >= meter.limit:
                await meter.pace()

    return drive
