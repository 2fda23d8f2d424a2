"""Closes nodes, at the end of a run or for a restart. A node is exited once for each time it is entered."""

from __future__ import annotations

from collections.abc import Iterator

from npipeline._plugins import NO_ITEM
from npipeline._report import Phase
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.tasks import error_of, start_task, wait_through_cancellation
from npipeline._runtime.nodes.invocation import Call, Invocation, watched
from npipeline._runtime.nodes.node import Node


def closing_order(nodes: list[Node]) -> Iterator[Node]:
    """Yield the nodes upstream first, so that a sink commits only after all before it have closed."""
    return reversed(list(_opening_order(nodes)))


def _opening_order(nodes: list[Node]) -> Iterator[Node]:
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        stack += node.children


async def close(node: Node, error: BaseException | None) -> None:
    """Exit this node, but not its children. An error here is fatal, as buffered work may be lost."""
    entered = node.lifecycle.entered
    if not entered.is_entered:
        return
    leave = watched(node, lambda _: entered.exit(error), "close")
    try:
        try:
            await leave(lifecycle_invocation(node, leave, "close"))
        except BaseException as closing_error:
            # A watcher may have raised before the node was exited.
            await entered.exit(closing_error if error is None else error)
            raise
    except Exception as closing_error:
        note = "It was being closed, and may hold unsaved work, so no policy applies."
        raise fatal(node.plan, closing_error, note, "node") from None


async def restart(invocation: Invocation, delay: float) -> None:
    """Close the node and wait. The next attempt opens it, so that an error there reaches the policy."""
    node = invocation.node
    lifecycle = node.lifecycle
    if invocation.before_restart is not None:
        invocation.before_restart()
    if not lifecycle.matters:
        node.counts.restarts += 1
        await invocation.back_off(delay)
        return
    await invocation.acquire(lifecycle.changing)
    try:
        if invocation.generation != lifecycle.generation:
            return  # another call has already restarted the node
        lifecycle.is_open = False
        await lifecycle.until_unused()
        lifecycle.generation += 1
        node.counts.restarts += 1
        closing = list(closing_order([node]))
        for inner in closing:
            inner.lifecycle.is_open = False
        for inner in closing:
            await _close_fully(inner)
        await invocation.back_off(delay)
    finally:
        lifecycle.changing.release()


def lifecycle_invocation(node: Node, call: Call, phase: Phase) -> Invocation:
    invocation = Invocation(node, call, node.run.context, NO_ITEM)
    invocation.phase = phase
    return invocation


async def _close_fully(node: Node) -> None:
    """Close the node in a task of its own, so that no cancellation interrupts its last writes."""
    if node.lifecycle.entered.is_entered:
        closing = start_task(lambda: error_of(close(node, None)), node.id)
        cancelled = await wait_through_cancellation(closing, lambda: node.run.canceller.is_forced)
        for error in (closing.result(), cancelled):
            if error is not None:
                raise error
