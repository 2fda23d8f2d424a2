"""Runs, under a node's policy, the part of a route or an operator that changes no state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from npipeline._context.context import PipelineContext
from npipeline._operators.base import Port
from npipeline._runtime.core.invocation import Invocation, watched
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.recovery import attempt, follow_policy
from npipeline._runtime.tracking.tickets import Ticket

Question: TypeAlias = Callable[[Any, Any], Awaitable[Any]]
"""Takes a port, or None, and an item."""


class Examiner:
    def __init__(self, node: Node, context: PipelineContext, question: Question) -> None:
        self._node = node
        self._context = context
        self._question = question
        self._call = watched(node, lambda each: question(each.port, each.item))

    async def __call__(
        self, port: Port | None, item: Any, ticket: Ticket | None
    ) -> tuple[Any, Any] | None:
        """The item and the answer, or None if the policy dropped the item."""
        node, error = self._node, None
        arrived = node.copy(item) if node.keeps_items else item
        if not node.watchers:
            try:
                return item, await self._question(port, item)
            except BaseException as raised:
                error = raised
        invocation = Invocation(node, self._call, self._context, item, ticket)
        invocation.arrived, invocation.port = arrived, port
        await (attempt(invocation) if error is None else follow_policy(invocation, error))
        return None if invocation.fate is not None else (invocation.item, invocation.result)
