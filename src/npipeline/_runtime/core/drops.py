"""Skips and dead letters. Inside a child, they count only once the child has succeeded."""

from __future__ import annotations

from dataclasses import dataclass

from npipeline._context.context import PipelineContext
from npipeline._resilience.dead_letters import DeadLetter
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.node import Node


@dataclass(frozen=True, slots=True)
class Drop:
    """Call it to store the letter and count the drop. A skip has no letter."""

    node: Node
    context: PipelineContext
    letter: DeadLetter | None
    behind: int = 0
    """As `Invocation.behind`."""

    async def __call__(self) -> None:
        node, letter = self.node, self.letter
        if letter is None:
            node.counts.skipped += 1
        else:
            sink = node.services.dead_letter_sink
            assert sink is not None
            try:
                await node.run.canceller.finishing_first(
                    node.invoke("dead_letter", sink.handle, letter, self.context, is_own=False)
                )
            except Exception as error:
                note = "Its dead letter could not be stored, so the run ends rather than lose the item."
                raise fatal(node.plan, error, note, "dead_letter_sink") from None
            node.counts.dead_lettered += 1
            node.announce("npipeline_dead_lettered", letter=letter)
        for listener in node.run.on_drop:
            listener(node.plan, self.behind)
