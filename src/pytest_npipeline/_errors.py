"""Defines the errors that the harness adds to the engine's."""

from __future__ import annotations

from collections.abc import Iterator

from npipeline import NPipelineError


class InjectedFault(NPipelineError):
    """The error that a fault raises when it has no `error=`, except in a watched client library."""


class InjectedCrash(BaseException):
    """A fault with `crash=True` raises this to simulate the death of the process.

    It is not an `Exception`, so no policy sees it. Every later call of the run raises it too.
    """


class ExplorationError(NPipelineError):
    """A sweep cannot be made, or would show nothing."""


class SharedItemError(NPipelineError):
    """Under `HIGH_THROUGHPUT`, a node changed an item that another branch or attempt also gets.

    The engine does not notice that, so the harness fails the run with this error.
    """


class PipelineHangError(NPipelineError):
    """The harness ended a run that was stuck in `node_ids`."""

    def __init__(self, reason: str, node_ids: tuple[str, ...]) -> None:
        place = f" in {', '.join(map(repr, node_ids))}" if node_ids else ""
        super().__init__(f"The run is stuck{place}: {reason}")
        self.node_ids = node_ids


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, the errors that it was raised from, and the members of any group among them."""
    waiting, seen = [error], set()
    while waiting:
        link = waiting.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting.append(link.__context__ if link.__cause__ is None else link.__cause__)
            if isinstance(link, BaseExceptionGroup):
                waiting += link.exceptions
