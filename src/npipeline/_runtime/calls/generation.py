"""Writes the Python source of the loop over a line of item nodes.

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
        try:
            result2 = call2(result1)
        ...
        if meter0.count >= meter0.limit:
            await meter0.pace()

A child that gives at most one output for its item needs no loop. It is the body alone, and returns
that output or `NOTHING`.

A line that awaits a call which a failing run must let finish ends with a comment that says so. The
canceller finds out from the line's number that a task is in such a call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from npipeline._graph.specs import NodeKind

_PASSING = frozenset({NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT})
_REPLACING = frozenset({NodeKind.TRANSFORM, NodeKind.COMPOSITE})
_CALLING = frozenset({NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.SINK})
_PROTECTS = "  # protects "
_ACKNOWLEDGE = [
    "try:",
    "    reply = on_settled(given, fate)",
    "    if reply is not None and is_awaitable(reply):",
    "        await reply",
    "except BaseException as error:",
    "    await settlement.after_error(error, given, fate)",
]


class StepShape(NamedTuple):
    """Everything about a step that affects the loop's source. Equal shapes share one compiled loop."""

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
    protects_awaits: bool = False


class LineShape(NamedTuple):
    """Everything about a line of steps that affects the loop's source."""

    steps: tuple[StepShape, ...]
    in_slices: bool
    """Whether a `SliceMeter` counts and paces the entries, outside the loop."""
    continues: bool
    """Whether the line goes on in another loop, `rest`."""
    lists_outputs: bool
    """Whether a checkpoint must be able to see the outputs of an item that have not gone on yet."""
    acknowledges: bool
    """Whether the loop works out each source item's fate, and calls `on_settled`."""
    takes_one: bool
    """Whether the code is a function of one item, and not a loop."""


def source_of(line: LineShape) -> str:
    """Return the source of a function `bind`, which returns the loop, `forget` and `on_grace`.

    `forget` clears the result classes that the loop has cached. `on_grace` tells the loop that some task is
    waiting to be cancelled.
    """
    numbers = range(len(line.steps))
    depths = range(1 + sum(step.expands for step in line.steps))
    checked = [n for n in numbers if _checks_result(line.steps[n])]
    shared = [f"nonlocal plain{n}" for n in checked]
    guarded = [n for n in numbers if _guards_call(line, n)]
    parameters = "item, context" if line.takes_one else "entries, context, emit"
    lines = [
        "def bind(steps, meters, pacer, rest, settlement, on_settled):",
        *(f"    step{n}, plain{n} = steps[{n}], None" for n in numbers),
        *(f"    call{n}, wait{n} = step{n}.function, step{n}.wait" for n in numbers),
        *(f"    meter{depth} = meters[{depth}]" for depth in depths),
        "    has_grace_begun = False",
        "    def on_grace():",
        "        nonlocal has_grace_begun",
        *(f"        nonlocal call{n}" for n in guarded),
        *(f"        call{n} = pacer.canceller.after_end_of_call(call{n})" for n in guarded),
        "        has_grace_begun = True",
        "    def forget():",
        *_indent(_indent([*shared, *(f"plain{n} = None" for n in checked), "return"])),
        f"    async def segment({parameters}):",
        "        __tracebackhide__ = True",
        *_indent(_indent([*shared, *_loop(line, 0, 0, "entries")])),
        "    return segment, forget, on_grace",
    ]
    return "\n".join(lines) + "\n"


def protected_lines(source: str) -> dict[int, str]:
    """Map the number of each line that awaits a protected call to the variable that holds its step."""
    steps = (line.partition(_PROTECTS)[2] for line in source.splitlines())
    return {number: step for number, step in enumerate(steps, 1) if step}


def _loop(line: LineShape, first: int, depth: int, entries: str) -> list[str]:
    """Return the lines of the loop over `entries`, through the steps from `first` on."""
    meter, item = f"meter{depth}", "item"
    body = [f"{meter}.count += 1"]
    ending = [f"if {meter}.count >= {meter}.limit:", f"    await {meter}.pace()"]
    if depth == 0 and line.in_slices:
        body, ending = [], []
    if depth == 0 and line.acknowledges:
        body.append("given, fate = item, FILTERED")
        ending = [*_ACKNOWLEDGE, *ending]
    next_item = [*ending, "return NOTHING" if line.takes_one else "continue"]
    for n in range(first, len(line.steps)):
        shape = line.steps[n]
        body += _StepWriter(line, n, item, meter, next_item).lines()
        if shape.kind in _REPLACING and not (shape.is_general or shape.expands):
            item = f"result{n}"
        if shape.expands:
            body += _loop_over_outputs(line, n, depth + 1)
            break
    else:
        if line.takes_one:
            return [*body, *ending, f"return {item}"]
        body += _hand_on(line, item)
    return [f"for item in {entries}:", *_indent([*body, *ending])]


def _loop_over_outputs(line: LineShape, n: int, depth: int) -> list[str]:
    if not line.lists_outputs:
        return _loop(line, n + 1, depth, f"result{n}")
    return [
        f"with Leaving(step{n}.node, result{n}) as outputs{n}:",
        *_indent(_loop(line, n + 1, depth, f"outputs{n}")),
    ]


def _hand_on(line: LineShape, item: str) -> list[str]:
    if line.continues:
        return [f"await rest(({item},), context, emit)"]
    if not line.steps or line.steps[-1].kind is not NodeKind.SINK:
        return [f"pause = emit({item})", "if pause is not None:", "    await pause"]
    return ["if fate is FILTERED:", "    fate = SAVED"] if line.acknowledges else []


def _checks_result(shape: StepShape) -> bool:
    """Whether the step calls a sync function, which may return a coroutine."""
    return shape.kind in _CALLING and shape.has_function and not shape.is_async


def _guards_call(line: LineShape, n: int) -> bool:
    """Whether step `n` always makes its own call straight after a protected async transform.

    The loop then need not test for a cancellation between the two, as `on_grace` adds the test to that
    call.
    """
    if not 0 < n < len(line.steps):
        return False
    before, step = line.steps[n - 1 : n + 1]
    follows = before.protects_awaits and before.is_async and before.kind is NodeKind.TRANSFORM
    is_call = step.kind in _CALLING and step.has_function and not step.has_shortcut
    return follows and is_call


class _StepWriter:
    """Writes the lines of step `n`, which reads the variable `item` and assigns `result{n}`."""

    def __init__(
        self, line: LineShape, n: int, item: str, meter: str, next_item: list[str]
    ) -> None:
        self._shape = line.steps[n]
        self._tests_for_grace = self._shape.protects_awaits and not _guards_call(line, n + 1)
        self._n = n
        self._item = item
        self._meter = meter
        self._next_item = next_item
        self._has_fate = line.acknowledges
        self._step, self._node, self._result = f"step{n}", f"step{n}.node", f"result{n}"

    def lines(self) -> list[str]:
        shape, node, result = self._shape, self._node, self._result
        if shape.is_general:
            return self._general()
        if shape.kind in _PASSING or shape.is_range:
            return []
        if shape.kind is NodeKind.SOURCE:
            report = [f"fate = await after_failed_item({node}, item, context)", "given = item.item"]
            return ["if item.__class__ in NOT_ITEMS:", *_indent([*report, *self._next_item])]
        lines = self._own_attempt() if shape.has_function else self._in_full()
        if shape.has_shortcut:
            asking = [f"permit = {self._step}.shortcut.permit()", "if permit is None:"]
            lines = [*asking, *_indent(self._in_full()), "else:", *_indent(lines)]
        if shape.kind is NodeKind.FILTER:
            lines += [
                f"if not {result}:",
                *_indent([f"{node}.counts.filtered += 1", *self._next_item]),
            ]
        elif shape.kind is NodeKind.COMPOSITE:
            lines += self._after_child()
        return lines

    def _after_child(self) -> list[str]:
        counter, lines = f"{self._node}.counts.not_passed_on", []
        if self._shape.takes_context:
            committing = [
                f"{counter} += 1",
                f"await commit({self._node}, child)",
                f"{counter} -= 1",
            ]
            lines += ["if child._scope is not None:", *_indent(committing)]
        if not self._shape.expands:
            dropped = [f"{counter} += 1", *self._next_item]
            lines += [f"if {self._result} is NOTHING:", *_indent(dropped)]
        return lines

    def _general(self) -> list[str]:
        item, result = self._item, self._result
        call = f"{result} = await process({self._step}, {item}, context)"
        if self._shape.expands or self._shape.kind is NodeKind.SINK:
            return [call]
        return [call, f"if not {result}:", *_indent(self._next_item), f"[{item}] = {result}"]

    def _in_full(self) -> list[str]:
        return [
            f"invocation = await call_in_full({self._step}, {self._item}, context)",
            *self._take_up(),
        ]

    def _take_up(self) -> list[str]:
        """Return the lines that go on with the result of an invocation, or skip an item that was dropped."""
        kind, dropped = self._shape.kind, self._next_item
        if self._has_fate:
            dropped = ["if fate is not DEAD_LETTERED:", "    fate = invocation.fate", *dropped]
        target = f"child, {self._result}" if kind is NodeKind.COMPOSITE else self._result
        lines = [
            "if invocation.fate is not None:",
            *_indent(dropped),
            f"{target} = invocation.result",
        ]
        if kind is NodeKind.FILTER:
            lines.append(f"{self._item} = invocation.item")
        elif kind is NodeKind.COMPOSITE and not self._shape.expands:
            lines.append(f"[{self._result}] = {self._result} or [NOTHING]")
        return lines

    def _own_attempt(self) -> list[str]:
        shape, arrived = self._shape, self._item
        call = self._child_call() if shape.kind is NodeKind.COMPOSITE else self._own_call()
        keeping = []
        if shape.keeps_items:
            keeping = self._if_mutable(f"kept = {self._node}.copy({self._item})")
            arrived = f"{self._item} if {self._item}.__class__ in IMMUTABLE_TYPES else kept"
        arguments = f"{self._step}, error, {arrived}, context{', permit' * shape.has_shortcut}"
        lines = [
            *keeping,
            "try:",
            *_indent(call),
            "except BaseException as error:",
            *_indent([f"invocation = await after_error({arguments})", *self._take_up()]),
        ]
        succeeded = ["else:", f"    {self._step}.shortcut.succeeded(permit)"]
        return [*lines, *succeeded] if shape.has_shortcut else lines

    def _child_call(self) -> list[str]:
        item, result, child = self._item, self._result, "context"
        lines = [f"handed = {item}"]
        if self._shape.takes_context:
            child = "child"
            lines.append(f"child = ChildContext(context, {self._node}.spec.child._services)")
        lines += self._if_mutable(f"handed = handed_to_child({self._node}, {item}, context)")
        if not self._shape.expands:
            return [*lines, f"{result} = {self._awaiting(f'call{self._n}(handed, {child})')}"]
        call = f"call{self._n}((handed,), {child}, {result}.append)"
        return [*lines, f"{result} = []", self._awaiting(call)]

    def _own_call(self) -> list[str]:
        shape, node, result = self._shape, self._node, self._result
        call = f"call{self._n}({self._item}{', context' * shape.takes_context})"
        lines = [f"{result} = {self._awaiting(call) if shape.is_async else call}"]
        if shape.is_async and not shape.expands:
            lines += self._end_of_call()
        if shape.expands:
            too_long = f"len({result}) > {node}.spec.max_state_items"
            lines.append(f"if {result}.__class__ is not list or {too_long}:")
            lines.append(f"    {result} = {self._awaiting(f'collect({node}, {result})')}")
            # An async flat map can return a list, but a sync one that does has awaited nothing.
            lines += self._end_of_call() if shape.is_async else _indent(self._end_of_call())
        if _checks_result(shape):
            lines += self._await_if_needed()
        if shape.kind is NodeKind.FILTER:
            lines.append(f"{result} = not not {result}")
        return lines

    def _await_if_needed(self) -> list[str]:
        """Return the lines that await the result of a sync function, if it turns out to be awaitable.

        `plain` caches a class of result that is not awaitable, but only while items are quick. When they
        are slow, the same test gives other tasks a turn on the event loop between two nodes.
        """
        result, plain = self._result, f"plain{self._n}"
        is_sink = self._shape.kind is NodeKind.SINK
        lines = [
            f"if {f'{result} is not None and ' * is_sink}{result}.__class__ is not {plain}:",
            f"    if is_awaitable({result}):",
            f"        {result} = {self._awaiting(result)}",
            *_indent(_indent(self._end_of_call())),
            f"    elif {self._meter}.limit > 1 and type({result}) is not GeneratorType:",
            f"        {plain} = type({result})",
        ]
        sharing = ["    elif pacer.is_overdue():", "        await pacer.share_loop()"]
        return lines if is_sink else [*lines, *sharing]

    def _awaiting(self, call: str) -> str:
        """Return the code that awaits `call`. It may end with a comment, so nothing may follow it."""
        code = f"await wait{self._n}({call})" if self._shape.has_wait else f"await {call}"
        return f"{code}{_PROTECTS}{self._step}" if self._shape.protects_awaits else code

    def _end_of_call(self) -> list[str]:
        lines = ["if has_grace_begun:", "    pacer.canceller.end_call()"]
        return lines if self._tests_for_grace else []

    def _if_mutable(self, line: str) -> list[str]:
        return [f"if {self._item}.__class__ not in IMMUTABLE_TYPES:", f"    {line}"]


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
