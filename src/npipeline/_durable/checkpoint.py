"""The options of a run that keeps checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from npipeline._clock import Duration, to_seconds
from npipeline._errors import require_count


class Checkpoint:
    """Where and how often a run saves its progress, so that another run can resume it."""

    def __init__(
        self,
        store: Any,
        name: str | None = None,
        every: Duration = 5,
        every_items: int | None = None,
        job: str | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        if every_items is not None:
            require_count("every_items", every_items)
        self.store = store
        self.name = name
        self.every = to_seconds(every, "every", positive=True)
        self.every_items = every_items
        self.job = job
        self.ignore = tuple(ignore)
