"""Where an item came from, and in which part of a node's life an attempt is made."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, Protocol

Phase = Literal["item", "open", "close"]


class Provenance(Protocol):
    """Where an item came from. Known only in runs that track their items."""

    @property
    def key(self) -> Hashable:
        """Identifies the item, and stays the same when a retry or replay makes it again."""

    def origins(self) -> frozenset[tuple[str, int]]:
        """The `(source id, index)` of each source item that went into it."""
