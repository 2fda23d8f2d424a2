"""Defers a sub-pipeline's effects until the attempts of the composites around it have succeeded.

Each attempt of a composite has a *scope*, which collects the skips, dead letters and fates from inside it.
If the attempt fails, its scope is thrown away, so that a retry does not record them twice.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._context.members import Scope
from npipeline._graph.code import awaited
from npipeline._report import Fate
from npipeline._runtime.core import tickets
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.tickets import ScopeTicket, Ticket
from npipeline._runtime.nodes.node import Node


async def when_committed(context: PipelineContext, action: Callable[[], object]) -> None:
    """Run `action`, sync or async, once every composite around `context` has succeeded.

    Outside a composite that could be undone, it runs at once. If an attempt fails, it never runs.
    Actions run in order, and an error in a deferred one fails the run, past every policy.
    """
    while isinstance(context, ChildContext):
        scope = scope_of(context)
        if scope.can_be_undone:
            scope.deferred.append(action)
            return
        context = context._parent
    await awaited(action())


def scope_of(child: ChildContext) -> Scope:
    """Return the child's scope. Most children never need one, so it is made on first use."""
    if child._scope is None:
        child._scope = Scope()
    return child._scope


async def commit(composite: Node, child: ChildContext) -> None:
    """Pass the deferred actions of a child that succeeded to the enclosing scope, or run them."""
    if child._scope is None:
        return
    deferred, child._scope.deferred = child._scope.deferred, []
    try:
        for action in deferred:
            await composite.calling(when_committed(child._parent, action), "item")
    except Exception as error:
        note = "Its child had succeeded, and was saving its work, so no policy applies."
        raise fatal(composite.plan, error, note, "node") from None


def scope_ticket(context: PipelineContext) -> ScopeTicket | None:
    """Return the ticket of the innermost composite attempt that may still be undone, if there is one."""
    while isinstance(context, ChildContext):
        if context._scope is not None and context._scope.ticket is not None:
            return context._scope.ticket
        context = context._parent
    return None


def scope_key(context: PipelineContext) -> Hashable:
    """Return a key that tells apart the tickets which one node makes in different children."""
    ticket = scope_ticket(context)
    return ticket and ticket.key


async def settle(ticket: Ticket | None, fate: Fate | None, context: PipelineContext) -> None:
    """Release a ticket, and settle the source items it completes. `fate` is None if its outputs go on."""
    if ticket is not None:
        if fate is not None and (scope := scope_ticket(context)) is not None:
            scope.mark(fate)
        for origin in ticket.release(fate):
            await origin.on_complete(origin)


def settle_on_exit(node: Node, ticket: Ticket, context: PipelineContext) -> None:
    """Settle a ticket only after its stream sink has exited, because only then are its items saved."""
    scope = scope_ticket(context)
    ticket.drop_holds()
    if scope is not None:
        scope.saves_on_exit = True
    elif node.run.settles:
        node.run.saved_on_exit.append(ticket)


async def settle_as_child_did(
    composite: Node, ticket: Ticket, child: ChildContext, context: PipelineContext
) -> None:
    """Settle a composite's input with the fate that the item met inside the child that succeeded."""
    scope = scope_of(child).ticket
    assert scope is not None
    if scope.saves_on_exit:
        settle_on_exit(composite, tickets.derive(ticket.key, [ticket]), context)
    await settle(ticket, scope.fate, context)
