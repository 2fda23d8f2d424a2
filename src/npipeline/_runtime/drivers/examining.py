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
    """Asks one node's question about each item. Only the node's policy sees an error in it."""

    def __init__(self, node: Node, context: PipelineContext, question: Question) -> None:
        self._node = node
        self._context = context
        self._question = question
        self._call = watched(node, lambda each: question(each.port, each.item))

    async def __call__(
        self, port: Port | None, item: Any, ticket: Ticket | None
    ) -> tuple[Any, Any] | None:
        """The item and the answer, or None if the policy dropped the item."""
        node = self._node
        arrived = node.copy(item) if node.keeps_items else item
        begun = None if node.is_watched else self._question(port, item)
        return await self.go_on(port, item, arrived, ticket, begun)

    async def go_on(
        self,
        port: Port | None,
        item: Any,
        arrived: Any,
        ticket: Ticket | None,
        begun: Awaitable[Any] | BaseException | None,
    ) -> tuple[Any, Any] | None:
        """The same, for a caller that has begun the first attempt, or seen it fail."""
        error = begun if isinstance(begun, BaseException) else None
        if begun is not None and not isinstance(begun, BaseException):
            try:
                return item, await begun
            except BaseException as raised:
                error = raised
        invocation = Invocation(self._node, self._call, self._context, item, ticket)
        invocation.arrived, invocation.port = arrived, port
        await (attempt(invocation) if error is None else follow_policy(invocation, error))
        return None if invocation.fate is not None else (invocation.item, invocation.result)
