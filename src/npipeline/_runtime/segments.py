"""Turns a linear stretch of item nodes into one generated loop.

The loop only calls, branches and counts. A node with no options is called directly, and an error
there goes to `rescue`; any other node goes through `process`. The source text is made from the
shape alone, so nothing of the user's ever becomes code.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import linecache
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._copying import IMMUTABLE_TYPES
from npipeline._graph.nodes import FailedItem
from npipeline._graph.specs import NodeKind
from npipeline._resilience.decisions import Action
from npipeline._runtime.bytecode import may_return_awaitable
from npipeline._runtime.calls import code_of, collect
from npipeline._runtime.drops import commit_drops
from npipeline._runtime.items import handed_to_child, process, reject_failed_item, rescue
from npipeline._runtime.node import Emit, Entry, Node
from npipeline._runtime.pacing import Meter
from npipeline._runtime.run import Run

Loop: TypeAlias = Callable[[Iterable[Entry], PipelineContext, Emit], Awaitable[None]]

_EXPANDING = frozenset({NodeKind.FLAT_MAP, NodeKind.UNBATCH, NodeKind.COMPOSITE})
_PASSING = frozenset({NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT})
# Python allows 20 nested blocks. A longer stretch goes on in a second segment.
_MAX_INNER_LOOPS = 12
_serial_numbers = itertools.count(1)


class _Step(NamedTuple):
    kind: NodeKind
    direct: bool
    expands: bool
    is_async: bool = False
    takes_context: bool = False
    keeps_items: bool = False
    may_return_awaitable: bool = True
    in_slices: bool = False
    is_range: bool = False


def may_expand(node: Node) -> bool:
    """Whether one input can give several outputs."""
    kind = node.spec.kind
    splits = Action.SPLIT in node.actions and node.spec.is_item_node
    return kind in _EXPANDING or (splits and kind is not NodeKind.SINK)


class Segment:
    """`loop(entries, context, emit)` takes each entry through the nodes. Calls may overlap."""

    def __init__(self, run: Run, nodes: Sequence[Node]) -> None:
        expanding = [index for index, node in enumerate(nodes) if may_expand(node)]
        cut = expanding[_MAX_INNER_LOOPS] if len(expanding) > _MAX_INNER_LOOPS else len(nodes)
        rest = Segment(run, nodes[cut:]).loop if nodes[cut:] else None
        self._nodes = nodes = nodes[:cut]
        stoppable = bool(nodes) and nodes[0].spec.kind is NodeKind.SOURCE and not nodes[0].per_item
        self._meters = [
            (nodes[0].slices if nodes else None) or Meter(run, stoppable=stoppable),
            *(Meter(run) for _ in expanding[:_MAX_INNER_LOOPS]),
        ]
        calls = [_direct_function(node) if node.direct else None for node in nodes]
        bind = _compile(tuple(map(_step, nodes)), continues=rest is not None)
        self.loop: Loop = bind(nodes, calls, self._meters, rest)
        run.segments.append(self)

    def tally(self) -> None:
        """Work out the direct nodes' counts from the loops' counts and the items that left early."""
        meters = iter(self._meters)
        flow = next(meters).total
        for node in self._nodes:
            onward = next(meters).total if may_expand(node) else None
            if node.direct:
                node.received = flow
                node.emitted = flow - node.filtered - node.withheld if onward is None else onward
            flow = node.emitted if onward is None else onward


def _direct_function(node: Node) -> Callable[..., Any]:
    return node.flow.loop if node.spec.child else code_of(node).function


def _step(node: Node) -> _Step:
    step = _Step(node.spec.kind, node.direct, may_expand(node))
    if not node.direct:
        return step
    code = code_of(node)
    return step._replace(
        is_async=code.is_async,
        takes_context=_child_is_seen(node) if node.spec.child else code.takes_context,
        keeps_items=node.keeps_items,
        in_slices=node.slices is not None,
        is_range=type(code.instance) is range,
        # Nobody sees a sink's result, so a coroutine from `queue << item` would be a silent loss.
        may_return_awaitable=step.kind is NodeKind.SINK or may_return_awaitable(code.function),
    )


def _child_is_seen(composite: Node) -> bool:
    """Whether any node, policy or plugin could look at a child's context. If not, none is made."""
    return bool(composite.run.plugins.plugins) or any(
        not inner.direct or inner.spec.effective_policy is not None or code_of(inner).takes_context
        for inner in composite.subtree()
        if inner is not composite
    )


@functools.lru_cache(maxsize=1024)
def _compile(steps: tuple[_Step, ...], *, continues: bool) -> Callable[..., Loop]:
    numbers = range(len(steps))
    lines = [
        "def bind(nodes, calls, meters, rest):",
        *(f"    node{n}, call{n}, plain{n} = nodes[{n}], calls[{n}], None" for n in numbers),
        *(f"    meter{n} = meters[{n}]" for n in range(1 + sum(step.expands for step in steps))),
        "    async def segment(entries, context, emit):",
        "        __tracebackhide__ = True",
        *(f"        nonlocal plain{n}" for n in numbers),
        *_indent(_indent(_loop(steps, 0, 0, "entries", continues))),
        "    return segment",
    ]
    source = "\n".join(lines) + "\n"
    filename = f"<npipeline segment {next(_serial_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {
        "ChildContext": ChildContext,
        "FailedItem": FailedItem,
        "IMMUTABLE_TYPES": IMMUTABLE_TYPES,
        "collect": collect,
        "commit_drops": commit_drops,
        "handed_to_child": handed_to_child,
        "isawaitable": inspect.isawaitable,
        "process": process,
        "reject_failed_item": reject_failed_item,
        "rescue": rescue,
    }
    exec(compile(source, filename, "exec"), namespace)
    bind: Callable[..., Loop] = namespace["bind"]
    return bind


def _loop(
    steps: tuple[_Step, ...], first: int, depth: int, entries: str, continues: bool
) -> list[str]:
    meter = f"meter{depth}"
    checkpoint = [f"if {meter}.count >= {meter}.limit:", f"    await {meter}.checkpoint()"]
    body = [f"{meter}.count += 1"]
    if steps and depth == 0 and steps[0].in_slices:
        body, checkpoint = [], []
    next_item = [*checkpoint, "continue"]
    for n in range(first, len(steps)):
        step = steps[n]
        body += (
            _direct_step(step, n, next_item) if step.direct else _general_step(step, n, next_item)
        )
        if step.expands:
            body += _loop(steps, n + 1, depth + 1, f"result{n}", continues)
            break
    else:
        if continues:
            body.append("await rest((item,), context, emit)")
        elif not steps or steps[-1].kind is not NodeKind.SINK:
            body += ["pause = emit(item)", "if pause is not None:", "    await pause"]
    return [f"for item in {entries}:", *_indent([*body, *checkpoint])]


def _general_step(step: _Step, n: int, next_item: list[str]) -> list[str]:
    call = [f"result{n} = await process(node{n}, item, context)"]
    if step.expands or step.kind is NodeKind.SINK:
        return call
    return [*call, f"if not result{n}:", *_indent(next_item), f"[item] = result{n}"]


def _direct_step(step: _Step, n: int, next_item: list[str]) -> list[str]:
    kind = step.kind
    if kind in _PASSING or step.is_range:
        return []
    if kind is NodeKind.SOURCE:
        rejection = [f"await reject_failed_item(node{n}, item, context)", *next_item]
        return ["if item.__class__ is FailedItem:", *_indent(rejection)]
    # A transform's result replaces the item, unless a failed await could still need the item.
    awaits_later = step.may_return_awaitable and not step.is_async
    result = "item" if kind is NodeKind.TRANSFORM and not awaits_later else f"result{n}"
    attempt = _child_call(step, n) if kind is NodeKind.COMPOSITE else _own_call(step, n, result)
    if step.keeps_items:
        attempt = ["arrived = item", *_if_mutable(f"arrived = node{n}.copy(item)"), *attempt]
    recovered, after = [f"{result} = attempt.result"], []
    if kind is NodeKind.TRANSFORM and awaits_later:
        after = [f"item = {result}"]
    elif kind is NodeKind.FILTER:
        recovered.append("item = attempt.item")
        after = [f"if not {result}:", f"    node{n}.filtered += 1", *_indent(next_item)]
    elif kind is NodeKind.COMPOSITE:
        recovered = [f"child, {result} = attempt.result"]
        if step.takes_context:
            after = ["if child._withheld is not None:", "    await commit_drops(child)"]
    arrived = "arrived" if step.keeps_items else "item"
    return [
        "try:",
        *_indent(attempt),
        "except BaseException as error:",
        f"    attempt = await rescue(node{n}, error, {arrived}, context)",
        "    if attempt is None:",
        *_indent(_indent(next_item)),
        *_indent(recovered),
        *after,
    ]


def _child_call(step: _Step, n: int) -> list[str]:
    child = f"ChildContext(context, node{n}.flow.services)" if step.takes_context else "context"
    return [
        f"child, result{n}, handed = {child}, [], item",
        *_if_mutable(f"handed = handed_to_child(node{n}, item, context)"),
        f"await call{n}((handed,), child, result{n}.append)",
    ]


def _own_call(step: _Step, n: int, result: str) -> list[str]:
    call = f"call{n}(item{', context' if step.takes_context else ''})"
    lines = [f"{result} = {'await ' if step.is_async else ''}{call}"]
    if step.expands:
        too_long = f"len({result}) > node{n}.spec.max_state_items"
        lines.append(f"if {result}.__class__ is not list or {too_long}:")
        lines.append(f"    {result} = await collect(node{n}, {result})")
    elif step.may_return_awaitable and not step.is_async:
        # A lambda may return a coroutine. `plain` remembers a class that is known not to be one.
        shortcut = f"{result} is not None and " if step.kind is NodeKind.SINK else ""
        lines += [
            f"if {shortcut}{result}.__class__ is not plain{n}:",
            f"    if isawaitable({result}):",
            f"        {result} = await {result}",
            "    else:",
            f"        plain{n} = {result}.__class__",
        ]
    if step.kind is NodeKind.FILTER:
        lines.append(f"{result} = not not {result}")
    return lines


def _if_mutable(line: str) -> list[str]:
    return ["if item.__class__ not in IMMUTABLE_TYPES:", f"    {line}"]


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
