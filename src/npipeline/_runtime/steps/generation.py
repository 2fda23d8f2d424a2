"""Writes the source of the loop over a line of item nodes.

The loop only calls, branches and counts: every decision is made by a function of `items` or
`recovery`. The text comes from the line's shape alone, so nothing of the user's ever becomes code.
For a source, a transform and a sink it is, in short:

    for item in entries:
        meter0.count += 1
        try:
            result1 = call1(item)
        except BaseException as error:
            invocation = await after_error(step1, error, item, context)
            ...
        item = result1
        ...
        if meter0.count >= meter0.limit:
            await meter0.pace()
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from npipeline._graph.specs import NodeKind

_PASSING = frozenset({NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT})


class StepShape(NamedTuple):
    kind: NodeKind
    is_general: bool
    expands: bool
    has_function: bool = False
    is_async: bool = False
    takes_context: bool = False
    keeps_items: bool = False
    has_wait: bool = False
    has_shortcut: bool = False
    is_range: bool = False


class LineShape(NamedTuple):
    steps: tuple[StepShape, ...]
    in_slices: bool
    """Whether the caller counts and paces the entries."""
    continues: bool
    """Whether the line goes on in another loop, `rest`."""
    lists_outputs: bool
    """Whether a checkpoint must be able to see the outputs of an item that have not gone on yet."""
    acknowledges: bool
    """Whether the loop works out each source item's fate, and calls `on_settled`."""


def source_of(line: LineShape) -> str:
    """Defines `bind`, which gives the loop and a function that makes it forget the classes it saw."""
    numbers = range(len(line.steps))
    depths = range(1 + sum(step.expands for step in line.steps))
    shared = [f"nonlocal plain{n}" for n in numbers]
    lines = [
        "def bind(steps, meters, pacer, rest, settlement, on_settled):",
        *(f"    step{n}, plain{n} = steps[{n}], None" for n in numbers),
        *(f"    node{n}, call{n} = step{n}.node, step{n}.function" for n in numbers),
        *(f"    wait{n}, shortcut{n} = step{n}.wait, step{n}.shortcut" for n in numbers),
        *(f"    meter{depth} = meters[{depth}]" for depth in depths),
        "    def forget():",
        *_indent(_indent([*shared, *(f"plain{n} = None" for n in numbers), "return"])),
        "    async def segment(entries, context, emit):",
        "        __tracebackhide__ = True",
        *_indent(_indent([*shared, *_Writer(line).loop(0, 0, "entries")])),
        "    return segment, forget",
    ]
    return "\n".join(lines) + "\n"


class _Writer:
    def __init__(self, line: LineShape) -> None:
        self._line = line

    def loop(self, first: int, depth: int, entries: str) -> list[str]:
        """The loop over `entries`, through the steps from `first` on."""
        line, meter = self._line, f"meter{depth}"
        body = [f"{meter}.count += 1"]
        ending = [f"if {meter}.count >= {meter}.limit:", f"    await {meter}.pace()"]
        if depth == 0 and line.in_slices:
            body, ending = [], []
        if depth == 0 and line.acknowledges:
            body.append("given, fate = item, FILTERED")
            ending = [*_ACKNOWLEDGE, *ending]
        next_item = [*ending, "continue"]
        for n in range(first, len(line.steps)):
            step = line.steps[n]
            write = self._general if step.is_general else self._counted_later
            body += write(step, n, meter, next_item)
            if step.expands:
                body += self._loop_over_outputs(n, depth + 1)
                break
        else:
            body += self._hand_on()
        return [f"for item in {entries}:", *_indent([*body, *ending])]

    def _loop_over_outputs(self, n: int, depth: int) -> list[str]:
        if not self._line.lists_outputs:
            return self.loop(n + 1, depth, f"result{n}")
        return [
            f"with Leaving(node{n}, result{n}) as outputs{n}:",
            *_indent(self.loop(n + 1, depth, f"outputs{n}")),
        ]

    def _hand_on(self) -> list[str]:
        line = self._line
        if line.continues:
            return ["await rest((item,), context, emit)"]
        if not line.steps or line.steps[-1].kind is not NodeKind.SINK:
            return ["pause = emit(item)", "if pause is not None:", "    await pause"]
        return ["if fate is FILTERED:", "    fate = SAVED"] if line.acknowledges else []

    def _general(self, step: StepShape, n: int, meter: str, next_item: list[str]) -> list[str]:
        call = [f"result{n} = await process(step{n}, item, context)"]
        if step.expands or step.kind is NodeKind.SINK:
            return call
        return [*call, f"if not result{n}:", *_indent(next_item), f"[item] = result{n}"]

    def _counted_later(
        self, step: StepShape, n: int, meter: str, next_item: list[str]
    ) -> list[str]:
        kind = step.kind
        if kind in _PASSING or step.is_range:
            return []
        if kind is NodeKind.SOURCE:
            report = [
                f"fate = await after_failed_item(node{n}, item, context)",
                "given = item.item",
            ]
            return ["if type(item) is FailedItem:", *_indent([*report, *next_item])]
        taken_up = self._take_up(step, n, next_item)
        in_full = [f"invocation = await call_in_full(step{n}, item, context)", *taken_up]
        if not step.has_function:
            lines = in_full
        elif step.has_shortcut:
            lines = [
                f"permit = shortcut{n}.permit()",
                "if permit is None:",
                *_indent(in_full),
                "else:",
                *_indent(_own_attempt(step, n, meter, taken_up)),
            ]
        else:
            lines = _own_attempt(step, n, meter, taken_up)
        if kind is NodeKind.TRANSFORM:
            lines.append(f"item = result{n}")
        elif kind is NodeKind.FILTER:
            lines += [
                f"if not result{n}:",
                f"    node{n}.counts.filtered += 1",
                *_indent(next_item),
            ]
        elif kind is NodeKind.COMPOSITE and step.takes_context:
            lines += ["if child._scope is not None:", f"    await commit(node{n}, child)"]
        return lines

    def _take_up(self, step: StepShape, n: int, next_item: list[str]) -> list[str]:
        """Go on from an invocation that the policy has finished with."""
        dropped = next_item
        if self._line.acknowledges:
            dropped = ["if fate is not DEAD_LETTERED:", "    fate = invocation.fate", *next_item]
        target = f"child, result{n}" if step.kind is NodeKind.COMPOSITE else f"result{n}"
        lines = ["if invocation.fate is not None:", *_indent(dropped)]
        lines.append(f"{target} = invocation.result")
        return [*lines, "item = invocation.item"] if step.kind is NodeKind.FILTER else lines


_ACKNOWLEDGE = [
    "try:",
    "    reply = on_settled(given, fate)",
    "    if reply is not None and is_awaitable(reply):",
    "        await reply",
    "except BaseException as error:",
    "    await settlement.after_error(error, given, fate)",
]


def _own_attempt(step: StepShape, n: int, meter: str, taken_up: list[str]) -> list[str]:
    call = _child_call(step, n) if step.kind is NodeKind.COMPOSITE else _own_call(step, n, meter)
    if step.keeps_items:
        call = ["arrived = item", *_if_mutable(f"arrived = node{n}.copy(item)"), *call]
    arguments = f"step{n}, error, {'arrived' if step.keeps_items else 'item'}, context"
    lines = [
        "try:",
        *_indent(call),
        "except BaseException as error:",
        f"    invocation = await after_error({arguments}{', permit' * step.has_shortcut})",
        *_indent(taken_up),
    ]
    return [*lines, "else:", f"    shortcut{n}.succeeded(permit)"] if step.has_shortcut else lines


def _child_call(step: StepShape, n: int) -> list[str]:
    services = f"node{n}.spec.child._services"
    child = f"ChildContext(context, {services})" if step.takes_context else "context"
    return [
        f"child, result{n}, handed = {child}, [], item",
        *_if_mutable(f"handed = handed_to_child(node{n}, item, context)"),
        _awaiting(step, n, f"call{n}((handed,), child, result{n}.append)"),
    ]


def _own_call(step: StepShape, n: int, meter: str) -> list[str]:
    result, call = f"result{n}", f"call{n}(item{', context' * step.takes_context})"
    lines = [f"{result} = {_awaiting(step, n, call) if step.is_async else call}"]
    if step.expands:
        too_long = f"len({result}) > node{n}.spec.max_state_items"
        lines.append(f"if type({result}) is not list or {too_long}:")
        lines.append(f"    {result} = {_awaiting(step, n, f'collect(node{n}, {result})')}")
    elif not step.is_async:
        lines += _await_if_needed(step, n, meter)
    if step.kind is NodeKind.FILTER:
        lines.append(f"{result} = not not {result}")
    return lines


def _await_if_needed(step: StepShape, n: int, meter: str) -> list[str]:
    """Any sync function may return a coroutine. `plain` is a class that was seen not to be one.

    It is remembered only in mid-stride. So when items are slow, the same test lets other tasks have
    the event loop between two nodes.
    """
    result, is_sink = f"result{n}", step.kind is NodeKind.SINK
    lines = [
        f"if {f'{result} is not None and ' * is_sink}type({result}) is not plain{n}:",
        f"    if is_awaitable({result}):",
        f"        {result} = {_awaiting(step, n, result)}",
        f"    elif {meter}.limit > 1 and type({result}) is not GeneratorType:",
        f"        plain{n} = type({result})",
    ]
    return (
        lines
        if is_sink
        else [*lines, "    elif pacer.is_overdue():", "        await pacer.share_loop()"]
    )


def _awaiting(step: StepShape, n: int, call: str) -> str:
    return f"await wait{n}({call})" if step.has_wait else f"await {call}"


def _if_mutable(line: str) -> list[str]:
    return ["if type(item) not in IMMUTABLE_TYPES:", f"    {line}"]


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
