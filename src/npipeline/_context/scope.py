"""What one attempt of a composite has done that must not count unless the attempt succeeds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npipeline._runtime.core.tickets import ScopeTicket


@dataclass(slots=True)
class Scope:
    """A child's transaction. If the attempt fails, the scope is forgotten with all that it holds."""

    deferred: list[Callable[[], object]] = field(default_factory=list)
    """Skips, dead letters and file sinks' rows, in order."""
    can_be_undone: bool = True
    """False for a whole-stream child that will not be restarted, which therefore defers nothing."""
    ticket: ScopeTicket | None = None
    """In a tracked run, what the child's tickets derive from."""
