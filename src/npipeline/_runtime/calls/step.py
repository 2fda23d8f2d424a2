"""Defines `Step`, which holds all that is needed to call a node, and makes the call of the user's code.

A *segment* is the generated loop over a line of steps. It may make a first attempt itself, which is
quicker.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
)
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from npipeline._errors import ConfigurationError, StateLimitError
from npipeline._graph.specs import NodeKind
from npipeline._runtime.acknowledgement import Settlement
from npipeline._runtime.core.failure import CarriedError, fatal
from npipeline._runtime.core.tasks import GRACE_SECONDS, in_thread
from npipeline._runtime.nodes.invocation import Call, Invocation
from npipeline._runtime.nodes.node import Node, is_awaitable

Wait: TypeAlias = Callable[[Awaitable[Any]], Awaitable[Any]]
"""A wrapper for a call that has not begun. It adds a timeout, or lets the call finish in a failure."""

EXPANDING_KINDS = frozenset({NodeKind.FLAT_MAP, NodeKind.UNBATCH})


class Shortcut(Protocol):
    """An option that has little to do for most calls, and so lets a segment make those calls directly."""

    def permit(self) -> int | None:
        """Return a permit for a direct call, or None if this attempt must go through `Step.call`."""

    def succeeded(self, permit: int) -> None: ...

    def failed(self, permit: int, error: BaseException) -> None: ...


@dataclass(frozen=True, slots=True)
class Step:
    """A node that is ready to be called. All the children of a composite share the same steps."""

    node: Node
    call: Call
    """This function makes one attempt, with all the node's options around it."""
    is_general: bool = True
    """Whether each item goes through `process`, which counts it and handles its ticket."""
    function: Callable[..., Any] | None = None
    """A segment may call this function in place of `call`, for a first attempt."""
    wait: Wait | None = None
    """This wraps the result of `function`, if that is awaitable."""
    shortcut: Shortcut | None = None
    slots: Callable[[], int] = lambda: 1
    """This returns how many items may be under way at once. On an executor the number varies."""
    settlement: Settlement | None = None
    """For a source, the object that acknowledges its items."""
    needs_child_context: bool = False
    """For a composite, whether any node, policy or plugin could look at a child's context."""
    child_takes_one: bool = False
    """For a composite, whether its child gives at most one output, which `function` returns."""
    emits_in_order: bool = True
    """False for a concurrent node, whose driver sorts the outputs before it tells the watchers."""

    @property
    def may_expand(self) -> bool:
        """Whether one input can give several outputs."""
        kind = self.node.spec.kind
        if self.node.plan.may_split:
            return kind is not NodeKind.SINK
        return kind in EXPANDING_KINDS or (kind is NodeKind.COMPOSITE and not self.child_takes_one)


def threads_for(node: Node) -> Executor | None:
    """Return the threads in which the node's sync code runs, or None for the event loop."""
    code, concurrency = node.spec.code, node.spec.concurrency or 1
    if code is None or code.is_async or concurrency == 1 or node.spec.timeout is not None:
        return node.thread
    return node.run.new_threads(node.id, concurrency)


def own_call(node: Node, threads: Executor | None) -> Call:
    """Return a call of the user's code. It gives a bool for a filter, and a list for a flat map."""
    code, kind = node.plan.code, node.spec.kind
    expands = kind in EXPANDING_KINDS
    is_filter = kind is NodeKind.FILTER
    must_wait = node.spec.timeout is not None and not code.is_async
    function, takes_context = code.function, code.takes_context

    def call_now(invocation: Invocation) -> Any:
        try:
            if takes_context:
                return function(invocation.item, invocation.context)
            return function(invocation.item)
        except StopIteration as error:
            raise CarriedError(error) from None

    def in_a_thread(invocation: Invocation) -> Any:
        result = call_now(invocation)
        return _first_outputs(node, result) if expands and isinstance(result, Iterable) else result

    def protected(awaitable: Awaitable[Any]) -> Awaitable[Any]:
        if not node.plan.protects_awaits:
            return awaitable
        seconds = node.spec.timeout or GRACE_SECONDS
        return node.run.canceller.protecting(awaitable, seconds, is_last=False)

    async def call(invocation: Invocation) -> Any:
        if threads is None:
            result = call_now(invocation)
        else:
            result = await in_thread(threads, in_a_thread, invocation)
        if is_awaitable(result):
            if not expands:  # `collect` awaits it, so that one protection covers all of the call
                result = await protected(result)
        elif must_wait and not isinstance(result, AsyncIterable):
            error = ConfigurationError(
                f"timeout= cannot interrupt a sync call, and this one gave a {type(result).__name__}, "
                "not a coroutine. Call an async function, or use the timeout of the client."
            )
            raise fatal(node.plan, error)
        if expands:
            return await protected(collect(node, result))
        return bool(result) if is_filter else result

    return call


async def collect(node: Node, outputs: Any) -> list[Any]:
    """Collect all the outputs of one call, so that a call that fails half-way delivers none."""
    if is_awaitable(outputs):
        outputs = await outputs
    limit = node.spec.max_state_items
    if isinstance(outputs, Iterable):
        collected = _first_outputs(node, outputs)
    elif isinstance(outputs, AsyncIterable):
        collected = []
        async for output in outputs:
            collected.append(output)
            if len(collected) > limit:
                break
    else:
        raise TypeError(f"A {node.spec.kind} needs an iterable, but got {type(outputs).__name__}.")
    if len(collected) > limit:
        await close_iterator(outputs)
        error = StateLimitError(
            f"One item gave over {limit:,} outputs, which are held until the call ends. Raise "
            "max_state_items=, or use add_stream_transform()."
        )
        raise fatal(node.plan, error)
    return collected


async def close_iterator(iterator: object) -> None:
    """Close an iterator, so that a generator's `finally` runs now and not when it is collected."""
    if isinstance(iterator, AsyncGenerator):
        await iterator.aclose()
    elif isinstance(iterator, Generator | io.IOBase):
        iterator.close()


def pieces_of_one_value(value: object) -> str | None:
    """If `value` is a single value that happens to be iterable, name what iterating it would give."""
    cls = type(value)
    if cls is list or cls is tuple:
        return None
    if isinstance(value, str):
        return "characters"
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes"
    if isinstance(value, Mapping):
        return "keys"
    if getattr(getattr(cls, "__iter__", None), "__module__", "") == "pydantic.main":
        return "fields"
    return "columns" if cls.__name__ == "DataFrame" else None


def _first_outputs(node: Node, outputs: Iterable[Any]) -> list[Any]:
    if pieces := pieces_of_one_value(outputs):
        name = type(outputs).__name__
        if node.spec.kind is NodeKind.UNBATCH:
            fix = "Give it lists, or remove it."
        else:
            fix = f"For one output, return [value]; if you mean the {pieces}, return list(value)."
        error = TypeError(
            f"The {node.spec.kind} gives each element of a list, but got a {name}, which it would "
            f"take apart into its {pieces}. {fix}"
        )
        raise fatal(node.plan, error)
    return list(itertools.islice(outputs, node.spec.max_state_items + 1))
