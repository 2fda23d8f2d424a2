"""Opens nodes. An open node is not entered again, and a composite opens the nodes inside it too."""

from __future__ import annotations

import functools
from typing import Any

from npipeline._runtime.nodes.closing import lifecycle_invocation
from npipeline._runtime.nodes.invocation import Call, Invocation, Subject, watched
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.recovery import attempt


async def start(node: Node) -> None:
    """Open the node. Its policy decides what happens if that fails."""
    lifecycle = node.lifecycle
    if not lifecycle.started:
        lifecycle.started = True
        node.announce("npipeline_node_started", node_id=node.id, context=node.run.context)
    invocation = lifecycle_invocation(node, ensure_open, "open")
    invocation.subject = Subject.OPENING
    await attempt(invocation)


async def ensure_open(invocation: Invocation) -> None:
    """Wait for any restart of the node to end, and then open the node if it is closed."""
    node = invocation.node
    lifecycle = node.lifecycle
    if lifecycle.is_open and not lifecycle.changing.locked():
        invocation.generation = lifecycle.generation
        return
    await invocation.acquire(lifecycle.changing)
    try:
        invocation.generation = lifecycle.generation
        if lifecycle.is_open:
            return
        if not lifecycle.entered.is_entered and _has_to_be_entered(node):
            enter = watched(node, lambda _: lifecycle.entered.enter(), "open")
            await enter(lifecycle_invocation(node, enter, "open"))
        for child in reversed(node.children):
            await start(child)
        lifecycle.is_open = True
    finally:
        lifecycle.changing.release()


def while_open(call: Call) -> Call:
    """Wrap `call` so that it runs only while its node is open, and a restart waits for it."""
    return functools.partial(_call_while_open, call)


async def _call_while_open(call: Call, invocation: Invocation) -> Any:
    await ensure_open(invocation)
    with invocation.node.lifecycle:
        return await call(invocation)


def _has_to_be_entered(node: Node) -> bool:
    """Whether opening and closing the node run any code, or a watcher wants to hear of them anyway."""
    has_code = node.lifecycle.entered.resource is not None
    return has_code or (node.is_watched and node.watcher.sees_empty_phases)
