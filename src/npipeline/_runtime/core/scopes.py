"""Defers what a child does until the attempts of the composites around it have succeeded."""

from __future__ import annotations

from collections.abc import Callable

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._context.scope import Scope
from npipeline._graph.code import awaited


async def when_committed(context: PipelineContext, action: Callable[[], object]) -> None:
    """Run `action`, sync or async, once every composite around `context` has succeeded.

    Outside a composite that could be undone, it runs at once. If an attempt fails, it never runs.
    Actions run in order, and an error in a deferred one fails the run, past every policy.
    """
    while isinstance(context, ChildContext):
        scope = context._scope = context._scope or Scope()
        if scope.can_be_undone:
            scope.deferred.append(action)
            return
        context = context._parent
    await awaited(action())
