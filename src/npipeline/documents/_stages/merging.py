"""Merges the outputs of parallel branches into one stream.

Checkpoints store `Gap` by module and name, so it must not be moved or renamed.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from npipeline.documents._errors import Refusal
from npipeline.documents._limits import StateBudget
from npipeline.documents._values import Document


class Gap(Enum):
    """A branch sends one of these markers to `Zip` when it skips, so that the rows stay aligned."""

    ONE_DOCUMENT = auto()
    WHOLE_BRANCH = auto()
    UNEVEN = auto()
    """The branch gave no or several outputs for a document, so a skip in it cannot be aligned."""


class Facet:
    """Merges the branches into one document that has an array of each branch's outputs."""

    def __init__(self, names: list[str], limit: int) -> None:
        self._names = names
        self._budget = StateBudget(limit)
        self._held: list[list[Document]] = [[] for _ in names]

    def add(self, branch: int, document: Any) -> Iterable[Document]:
        self._budget.take(document)
        self._held[branch].append(document)
        return ()

    def finish(self) -> Iterable[Document]:
        return [dict(zip(self._names, self._held, strict=True))]

    def snapshot(self) -> Any:
        return [list(documents) for documents in self._held]

    def restore(self, state: Any) -> None:
        for document in itertools.chain(*state):
            self._budget.take(document)
        self._held = [list(documents) for documents in state]


class Concat(Facet):
    """Passes on the first branch's documents at once, and those of the other branches at the end."""

    def add(self, branch: int, document: Any) -> Iterable[Document]:
        return super().add(branch, document) if branch else (document,)

    def finish(self) -> Iterable[Document]:
        return itertools.chain(*self._held)


class Zip:
    """Merges the n-th documents of all branches, as soon as each has given one."""

    def __init__(self, names: list[str], limit: int) -> None:
        self._names = names
        self._budget = StateBudget(limit)
        self._waiting: dict[int, deque[Any]] = {branch: deque() for branch in range(len(names))}
        self._rows = 0
        self._gaps: list[set[Gap]] = [set() for _ in names]

    def add(self, branch: int, document: Any) -> Iterable[Document]:
        if type(document) is Gap:
            self._gaps[branch].add(document)
            if self._gaps[branch] >= {Gap.ONE_DOCUMENT, Gap.UNEVEN}:
                raise Refusal(
                    f"{self._names[branch]} skipped a document, and does not give exactly one for "
                    "each, so zip cannot keep the branches in step. Put $unwind or $match before "
                    "the parallel step, or merge with concat or facet."
                )
        if document is Gap.WHOLE_BRANCH:
            del self._waiting[branch]
        elif document is not Gap.UNEVEN:
            self._budget.take(document)
            self._waiting[branch].append(document)
        merged = []
        while self._waiting and all(self._waiting.values()):
            row = [queue.popleft() for queue in self._waiting.values()]
            for part in row:
                self._budget.release(part)
            self._rows += 1
            if parts := [part for part in row if part is not Gap.ONE_DOCUMENT]:
                merged.append({name: value for part in parts for name, value in part.items()})
        return merged

    def finish(self) -> Iterable[Document]:
        if any(self._waiting.values()):
            counts = ", ".join(
                f"{self._names[branch]} gave {self._rows + len(queue):,}"
                for branch, queue in self._waiting.items()
            )
            raise Refusal(
                f"zip needs as many documents from each branch, but {counts}. Make each branch "
                "give one for each input, or merge with concat or facet."
            )
        return ()

    def snapshot(self) -> Any:
        return {
            "waiting": [[branch, list(queue)] for branch, queue in self._waiting.items()],
            "rows": self._rows,
            "gaps": [list(gaps) for gaps in self._gaps],
        }

    def restore(self, state: Any) -> None:
        self._waiting = {branch: deque(queue) for branch, queue in state["waiting"]}
        for document in itertools.chain(*self._waiting.values()):
            self._budget.take(document)
        self._rows = state["rows"]
        self._gaps = [set(gaps) for gaps in state["gaps"]]
