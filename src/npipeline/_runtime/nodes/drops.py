"""Records *drops*, the items that a policy skipped or dead-lettered, and judges how many there are.

`Budget` fails a run that drops more than `set_error_budget()` allows. `emptied_by_drops` finds the nodes
that got no items because all were dropped. An empty source, or a filter that passes nothing, gives a real
result, but dropping every item does not.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from npipeline._context.context import PipelineContext
from npipeline._errors import ErrorBudgetError
from npipeline._graph.reach import flat_edges
from npipeline._graph.settings import ErrorBudget
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._report import NodeReport
from npipeline._resilience.decisions import DeadLetter
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.pacing import ANY_STRIDE
from npipeline._runtime.core.plan import NodePlan
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.run import Run


@dataclass(frozen=True, slots=True)
class Drop:
    """One skip or dead letter. Calling it stores the dead letter, if there is one, and counts the drop."""

    node: Node
    context: PipelineContext
    dead_letter: DeadLetter | None
    behind: int = 0
    """If the item is part of a split batch, how many of the batch's elements come after it."""

    async def __call__(self) -> None:
        node, dead_letter = self.node, self.dead_letter
        if dead_letter is None:
            node.counts.skipped += 1
        else:
            sink = node.services.dead_letter_sink
            assert sink is not None
            try:
                await node.run.canceller.finishing_first(
                    node.invoke("dead_letter", sink.handle, dead_letter, self.context, is_own=False)
                )
            except Exception as error:
                note = "Its dead letter could not be stored, so the run ends rather than lose the item."
                raise fatal(node.plan, error, note, "dead_letter_sink") from None
            node.counts.dead_lettered += 1
            node.announce("npipeline_dead_lettered", letter=dead_letter)
        for listener in node.run.on_drop:
            listener(node.plan, self.behind)


class Budget:
    """Counts the drops of a pipeline and its sub-pipelines. The drop that exceeds it is still stored."""

    def __init__(
        self,
        run: Run,
        budget: ErrorBudget,
        node_ids: set[str],
        spent: Mapping[NodePlan, int],
        read: int,
    ) -> None:
        """`spent` is how many items each node dropped in the job's earlier runs, which read `read`."""
        self._read_before = read
        self._run = run
        self._budget = budget
        self._node_ids = node_ids
        self._spent = sum(spent.values())
        # Drops that were too early to be judged still count, or a resume would get round the rate.
        self._recent = deque([1] * self._spent if read < budget.min_items else [])
        """For each recent drop, the number of the source item at which it happened."""
        self._upstream: dict[str, list[str]] = {}
        self._last_dropper = max(spent, key=spent.__getitem__, default=None)
        self._has_enough_items = False
        run.on_drop.append(self._count)
        if budget.rate is not None:
            run.pacer.source_hooks.append(self._wait_for_enough_items)

    def _count(self, plan: NodePlan, behind: int) -> None:
        if plan.id not in self._node_ids:
            return
        self._spent += 1
        self._last_dropper = plan
        count, recent = self._budget.count, self._recent
        if count is not None and self._spent > count:
            self._fail(f"{self._spent:,} items were skipped or dead-lettered, over count={count}")
        if self._budget.rate is not None:
            number = self._items_read() - self._items_on_the_way(plan) - behind
            recent.append(max(number, recent[-1]) if recent else number)
            while recent[0] <= recent[-1] - self._budget.min_items:
                recent.popleft()
            self._judge_rate()

    async def _wait_for_enough_items(self, _: int) -> int:
        """Check the early drops against the budget, as soon as `min_items` items have been read."""
        if self._has_enough_items:
            return ANY_STRIDE
        self._judge_rate()
        return self._budget.min_items - self._items_read()

    def _judge_rate(self) -> None:
        rate, least = self._budget.rate, self._budget.min_items
        self._has_enough_items = self._has_enough_items or self._items_read() >= least
        if self._has_enough_items and rate is not None and len(self._recent) / least > rate:
            self._fail(
                f"{len(self._recent):,} of the last {least:,} source items were skipped or "
                f"dead-lettered, over rate={rate:g}"
            )

    def judge_whole_input(self) -> None:
        """Check the rate at the end of the input. Fewer items than `min_items` count as that many."""
        self._judge_rate()
        rate, least = self._budget.rate, self._budget.min_items
        if rate is not None and len(self._recent) / least > rate:
            self._fail(
                f"{len(self._recent):,} of the {self._items_read():,} source items were skipped or "
                f"dead-lettered, over rate={rate:g} of min_items={least}"
            )

    def _items_read(self) -> int:
        return self._read_before + sum(meter.total for meter in self._run.source_meters)

    def _items_on_the_way(self, plan: NodePlan) -> int:
        """Estimate how many items are queued before the node. A list in a channel counts as a batch."""
        if plan.id not in self._upstream:
            self._upstream[plan.id] = [spec.id for spec in plan.upstream()]
        count, run = 0, self._run
        for inbox in filter(None, map(run.inboxes.get, self._upstream[plan.id])):
            for entry in inbox.entries:
                item = entry.item if run.tracked and not inbox.by_port else entry
                count += len(item) if type(item) is list else 1
        return count

    def _fail(self, reason: str) -> None:
        assert self._last_dropper is not None
        message = (
            f"{reason}. Look in the log or the dead letters for the cause, or allow more in "
            "set_error_budget()."
        )
        if self._run.job_state is not None:
            message += (
                " Those that a checkpoint has saved still count in a resume, even if the cause is "
                "mended. To start the job over, use npipeline checkpoint reset."
            )
        raise fatal(self._last_dropper, ErrorBudgetError(message))


_MAY_GIVE_NOTHING = (NodeKind.FLAT_MAP, NodeKind.STREAM_TRANSFORM, NodeKind.COMPOSITE)


def emptied_by_drops(graph: PipelineGraph, counts: Mapping[str, NodeReport]) -> set[str]:
    """Return the nodes that dropped all their items, and those that got nothing as a result."""
    specs = {spec.id: spec for spec in graph.walk()}
    emptied: set[str] = set()
    offered: Counter[str] = Counter()
    for level in (graph, *(spec.child for spec in specs.values() if spec.child)):
        for edge in level.edges:
            offered[edge.target] += counts[edge.source].emitted
    for spec in specs.values():
        if _dropped_all(spec, counts[spec.id], offered[spec.id]):
            emptied.add(spec.id)
            emptied.update(inner.id for inner in (spec.child.walk() if spec.child else ()))
    if not emptied:
        return emptied
    owners = {
        inner.id: spec.id
        for spec in specs.values()
        if spec.child is not None and not spec.whole_stream
        for inner in spec.child.walk()
    }
    feeders = defaultdict(set)
    for edge in flat_edges(graph):
        feeders[edge.target].add(edge.source)
    for node_id in TopologicalSorter(feeders).static_order():
        own, operator = counts[node_id], specs[node_id].operator
        has_nothing = not (own.emitted if operator and operator.has_sides else own.received)
        # A stream node may emit a total over no items, which is not a real result. But inside a per-item
        # composite, its output is a deliberate replacement for the dropped item.
        may_be_stand_in = node_id in owners and owners[node_id] not in emptied
        is_from_nothing = feeders[node_id] <= emptied and not may_be_stand_in
        if feeders[node_id] & emptied and (has_nothing or is_from_nothing):
            emptied.add(node_id)
    return emptied


def _dropped_all(spec: NodeSpec, own: NodeReport, offered: int) -> bool:
    drops = own.skipped + own.dead_lettered
    if not drops or own.emitted or own.filtered:
        return False
    # An item that a checkpoint saved during a backoff is received again after the resume.
    items = min(own.received, offered)
    # Each split makes two parts of one batch, and each part can be dropped.
    return spec.kind not in _MAY_GIVE_NOTHING or drops >= items + own.splits
