"""The operations that need no adapter: a named dependency's, and the engine's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from npipeline.extend import NO_ITEM
from pytest_npipeline._dependencies import Dependency
from pytest_npipeline._support.text import brief, brief_arguments
from pytest_npipeline.adapters import CallPhase, Operation

DEAD_LETTERS = "dead_letters"
CHECKPOINT = "checkpoint"
ACKNOWLEDGE = "on_settled"


class NamedOperation(Operation):
    """A call of a method of a dependency that the test has named."""

    def __init__(
        self,
        named: Dependency,
        method: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        is_whole = named.function is not None or not method
        super().__init__(named.name, named.name if is_whole else method, args, kwargs)
        self.named = named
        self.reliable = named.is_reliable(method or named.name)
        answer = named.replies.get(method or named.name)
        self.bad_reply = answer and functools.partial(answer, *args, **kwargs)
        self._function = function

    def keep_copies(self, copy: Callable[[Any], Any]) -> None:
        """So that the record still shows a buffer's rows once the caller has cleared it."""
        self.args, self.kwargs = copy((self.args, self.kwargs))

    def describe(self) -> str:
        names: list[str] = []
        with suppress(TypeError, ValueError):  # some built-ins have no signature
            names = list(inspect.signature(self._function).parameters)
        return brief_arguments(self.args, self.kwargs, names)


class EngineOperation(Operation):
    """An acknowledgement, a dead-letter write or a step of a checkpoint.

    Watched calls that are made inside it are not part of it, but stand in its place.
    `can_fail` is False for a step that writes nothing, at which the process can only crash.
    """

    def __init__(
        self,
        dependency: str,
        method: str,
        args: Sequence[Any] = (),
        *,
        item: Any = NO_ITEM,
        node_id: str = "",
        can_fail: bool = True,
    ) -> None:
        super().__init__(dependency, method, args)
        self.item = item
        self.node_id = node_id
        self.can_fail = can_fail
        self.was_defeated = False
        """Whether a fault struck a call inside it, and no later call made up for that."""

    def describe(self) -> str:
        return "" if self.item is NO_ITEM else brief(self.item)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [ConnectionError] if self.can_fail else []
