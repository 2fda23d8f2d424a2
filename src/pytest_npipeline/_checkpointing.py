"""The checkpoints of `with_checkpoint`, and how long their store lasts."""

from __future__ import annotations

from typing import Any

from npipeline import Checkpoint
from npipeline.extend.checkpoints import MemoryStore
from pytest_npipeline._current import current_test


class _Stores(dict["Checkpointing", MemoryStore]):
    """Those of one execution of a test."""


class Checkpointing:
    """A harness and those made from it share a store, which is new for each execution of a test."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._store = MemoryStore()
        Checkpoint(self._store, **options)  # refuses a bad option where it was written

    def anew(self) -> Checkpointing:
        """The same options, and an empty store."""
        return Checkpointing(self._options)

    def checkpoint(self) -> Checkpoint:
        test = current_test()
        if test is None:
            return Checkpoint(self._store, **self._options)
        store = test.state.get(_Stores).setdefault(self, MemoryStore())
        return Checkpoint(store, **self._options)
