"""The errors that the harness adds to the engine's."""

from __future__ import annotations

from npipeline import NPipelineError


class InjectedFault(NPipelineError):
    """What a fault raises when it is given no `error=`."""


class ExplorationError(NPipelineError):
    """A sweep cannot be made, or would show nothing."""


class PipelineHangError(NPipelineError):
    """The harness ended a run that was stuck in `node_ids`."""

    def __init__(self, reason: str, node_ids: tuple[str, ...]) -> None:
        place = f" in {', '.join(map(repr, node_ids))}" if node_ids else ""
        super().__init__(f"The run is stuck{place}: {reason}")
        self.node_ids = node_ids
