"""Fails a run that skips or dead-letters more than `set_error_budget()` allows."""

from __future__ import annotations

from collections import deque

from npipeline._errors import ErrorBudgetError
from npipeline._graph.settings import ErrorBudget
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.plan import NodePlan
from npipeline._runtime.core.run import Run

_ANY_STRIDE = 1 << 30


class Budget:
    """Counts the drops of one pipeline, and of those inside it. The drop that breaks it is stored."""

    def __init__(
        self, run: Run, budget: ErrorBudget, node_ids: set[str], spent: int, read: int
    ) -> None:
        """Earlier runs of the job have dropped `spent` items, and `read` so many."""
        self._read_before = read
        self._run = run
        self._budget = budget
        self._node_ids = node_ids
        self._spent = spent
        self._recent: deque[int] = deque()
        """For each recent drop, the number of the source item at which it happened."""
        self._upstream: dict[str, list[str]] = {}
        self._last_dropper: NodePlan | None = None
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
        """Drops among the first items are judged once there are `min_items`."""
        if self._has_enough_items:
            return _ANY_STRIDE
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

    def _items_read(self) -> int:
        return self._read_before + sum(meter.total for meter in self._run.source_meters)

    def _items_on_the_way(self, plan: NodePlan) -> int:
        """About how far the sources are ahead of the node. A list in a channel is taken for a batch."""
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
        error = ErrorBudgetError(
            f"{reason}. Look in the log or the dead letters for the cause, or allow more in "
            "set_error_budget()."
        )
        raise fatal(self._last_dropper, error)
