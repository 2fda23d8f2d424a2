"""Compiles a line of item nodes into one generated loop, a *segment*, and works out their counts."""

from __future__ import annotations

import copy
import functools
import itertools
import linecache
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import GeneratorType
from typing import Any

from npipeline._context.context import ChildContext
from npipeline._copying import IMMUTABLE_TYPES
from npipeline._report import Fate
from npipeline._runtime.calls import items
from npipeline._runtime.calls.generation import LineShape, StepShape, protected_lines, source_of
from npipeline._runtime.calls.step import Step, collect
from npipeline._runtime.core.activity import LEAVING, Holding, Waiting
from npipeline._runtime.core.pacing import Meter, SliceMeter
from npipeline._runtime.core.tasks import PROTECTED_LINES
from npipeline._runtime.nodes.node import Entry, Loop, Node, is_awaitable
from npipeline._runtime.nodes.run import Run
from npipeline._runtime.nodes.scopes import commit

# Python allows 20 nested blocks. A longer line goes on in a second segment.
MAX_INNER_LOOPS = 6
_serial_numbers = itertools.count(1)
_Bind = Callable[..., tuple[Loop, Callable[[], None], Callable[[], None]]]


class Segment:
    """`loop(entries, context, emit)` takes each entry through the steps. Its calls may overlap."""

    def __init__(
        self,
        run: Run,
        steps: Sequence[Step],
        meter: Meter | None = None,
        *,
        gated: bool = False,
        takes_one: bool = False,
    ) -> None:
        """Compile the loop. `meter` counts its entries.

        With `gated`, a checkpoint may keep the loop waiting between two entries. `takes_one` is for steps
        that never give two outputs: `loop(entry, context)` then returns the output or `NOTHING`.
        """
        expanding = [index for index, step in enumerate(steps) if step.may_expand]
        cut = expanding[MAX_INNER_LOOPS] if len(expanding) > MAX_INNER_LOOPS else len(steps)
        rest = Segment(run, steps[cut:], gated=gated).loop if cut < len(steps) else None
        self._steps = steps = steps[:cut]
        self._meters = [meter or Meter(run.pacer)]
        self._meters += [Meter(run.pacer) for _ in expanding[:MAX_INNER_LOOPS]]
        settlement = steps[0].settlement if steps and not run.tracked else None
        on_settled = None if settlement is None else settlement.direct_call()
        line = LineShape(
            tuple(map(_shape, steps)),
            in_slices=isinstance(meter, SliceMeter),
            continues=rest is not None,
            lists_outputs=bool(steps and steps[0].node.job_state),
            acknowledges=on_settled is not None,
            takes_one=takes_one,
        )
        bind = _compile(line)
        loop, forget, on_grace = bind(steps, self._meters, run.pacer, rest, settlement, on_settled)
        run.canceller.on_grace.append(on_grace)
        self.loop: Callable[..., Awaitable[Any]] = loop
        for each in self._meters:
            each.on_interrupt = forget
            if gated and run.activity is not None:
                each.gate = run.activity.pass_gate
        run.tallies.append(self.tally)

    def tally(self) -> None:
        """Work out the steps' counts from the loops' counts and the items that left early."""
        meters = iter(self._meters)
        flow = next(meters).total
        for step in self._steps:
            counts = step.node.counts
            onward = next(meters).total if step.may_expand else None
            if not step.is_general:
                passed = flow - counts.filtered - counts.not_passed_on
                counts.received, counts.emitted = flow, passed if onward is None else onward
            flow = counts.emitted if onward is None else onward


class Leaving(Holding):
    """A `with` block that gives an iterator over a node's outputs. A checkpoint saves those not taken."""

    __slots__ = ("_node", "_rest")

    def __init__(self, node: Node, outputs: list[Entry]) -> None:
        super().__init__(self._list_rest, applies=not node.plan.per_item)
        self._node = node
        self._rest = iter(outputs)

    def __enter__(self) -> Iterator[Entry]:  # type: ignore[override]
        super().__enter__()
        return self._rest

    def _list_rest(self) -> list[Waiting]:
        node = self._node
        return [Waiting(node.id, node.unwrap(entry)[0], LEAVING) for entry in copy.copy(self._rest)]


def _shape(step: Step) -> StepShape:
    node = step.node
    if step.is_general:
        return StepShape(node.spec.kind, True, step.may_expand)
    code = node.plan.code
    return StepShape(
        node.spec.kind,
        False,
        step.may_expand,
        has_function=step.function is not None,
        is_async=code.is_async,
        takes_context=code.takes_context or step.needs_child_context,
        keeps_items=node.keeps_items,
        has_wait=step.wait is not None,
        has_shortcut=step.shortcut is not None,
        is_range=type(code.instance) is range,
        protects_awaits=node.plan.protects_awaits,
    )


@functools.lru_cache(maxsize=1024)
def _compile(line: LineShape) -> _Bind:
    source = source_of(line)
    filename = f"<npipeline segment {next(_serial_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {
        "ChildContext": ChildContext,
        "NOTHING": items.NOTHING,
        "NOT_ITEMS": items.NOT_ITEMS,
        "GeneratorType": GeneratorType,
        "IMMUTABLE_TYPES": IMMUTABLE_TYPES,
        "Leaving": Leaving,
        "after_error": items.after_error,
        "after_failed_item": items.after_failed_item,
        "call_in_full": items.call_in_full,
        "collect": collect,
        "commit": commit,
        "handed_to_child": items.handed_to_child,
        "is_awaitable": is_awaitable,
        "process": items.process,
        PROTECTED_LINES: protected_lines(source),
        **Fate.__members__,
    }
    exec(compile(source, filename, "exec"), namespace)
    bind: _Bind = namespace["bind"]
    return bind
