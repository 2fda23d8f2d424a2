"""The errors of storing, reading and replaying dead letters."""

from __future__ import annotations

from npipeline._errors import CheckpointError, NPipelineError


class DeadLetterFileError(NPipelineError):
    """A dead-letter file or table cannot be written or read."""


class ReplayRefusedError(NPipelineError):
    """Replaying these letters could lose, repeat or spoil data, so nothing was run."""


class JobUnfinishedError(ReplayRefusedError, CheckpointError):
    """A replay was refused because of its context's checkpoint."""


class RecordedError(NPipelineError):
    """The `error` of a letter that was read from a file. `str()` gives the stored message."""

    def __init__(self, type_name: str, module: str, message: str) -> None:
        super().__init__(message)
        self.type_name = type_name
        self.module = module

    def __repr__(self) -> str:
        return f"RecordedError({self.type_name!r}, {self.module!r}, {str(self)!r})"
