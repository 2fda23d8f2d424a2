"""Skips and dead letters. Inside a child they are withheld until the child has succeeded."""

from __future__ import annotations

from typing import NamedTuple

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._graph.code import awaited
from npipeline._resilience.dead_letters import DeadLetter
from npipeline._runtime.failure import blame
from npipeline._runtime.node import Node


class Drop(NamedTuple):
    """A skip has no letter."""

    node: Node
    context: PipelineContext
    letter: DeadLetter | None


async def record_drop(drop: Drop, context: PipelineContext) -> None:
    while isinstance(context, ChildContext):
        if context._withholds:
            if context._withheld is None:
                context._withheld = []
            context._withheld.append(drop)
            return
        context = context._parent
    node, letter = drop.node, drop.letter
    if letter is None:
        node.skipped += 1
        return
    sink = node.services.dead_letter_sink
    assert sink is not None
    try:
        await node.calling(awaited(sink.handle(letter, drop.context)))
    except Exception as error:
        note = "Its dead letter could not be stored, so the run ends rather than lose the item."
        raise blame(node, error, note) from None
    node.dead_lettered += 1
    node.announce("npipeline_dead_lettered", letter=letter)


async def commit_drops(child: ChildContext) -> None:
    drops, child._withheld = child._withheld, None
    for drop in drops or ():
        await record_drop(drop, child._parent)
