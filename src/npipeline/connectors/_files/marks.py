"""An empty file beside a sink's output, whose name says how far the sink has published.

It tells a part that its reader has taken away from a draft that was lost, and it shows when a store
is an older copy, from which rows would be published again. All calls block.
"""

from __future__ import annotations

import re

from npipeline import CheckpointError
from npipeline.connectors._files.drafts import job_naming
from npipeline.connectors._files.storage import Storage
from npipeline.extend import Job

# An incremental load keeps its mark for the next job. Any other removes it when it has finished.
_KEPT, _TEMPORARY = ".latest", ".published"


class Mark:
    """A `step` is a number that rises within a job, such as that of a part.

    A mark is only ever replaced by a higher one, so a run that has lost its lock cannot lower it.
    """

    def __init__(self, storage: Storage, job: Job) -> None:
        self._storage, self._job = storage, job
        self._prefix = job_naming(job.series, job.node_id, storage.file_name).prefix
        self._found: dict[str, tuple[int, int]] = {}
        """By file name, the job's number and the step."""

    def check(self, step: int) -> None:
        """Read the mark, and refuse the job if it is past `step`, the last that the store knows."""
        for name in self._storage.folder.sizes(self._prefix):
            if match := re.match(r"([0-9]+)-([0-9]+)\.", name.removeprefix(self._prefix)):
                self._found[name] = int(match[1]), int(match[2])
        if self.has_reached(step + 1):
            raise CheckpointError(
                f"{self._storage.name} has been given rows that the checkpoint {self._job.name!r} "
                "does not know of, so its store is an older copy, and they would be written twice. "
                "Put back the latest store. Or remove those rows and the files "
                f"{self._prefix}* in that folder, and start over with npipeline checkpoint reset."
            )

    def has_reached(self, step: int) -> bool:
        return any(place >= (self._job.number, step) for place in self._found.values())

    def advance(self, step: int) -> None:
        """Call this just before the rename that publishes `step`."""
        folder, place = self._storage.folder, (self._job.number, step)
        if not self.has_reached(step):
            ending = _KEPT if self._job.carried_over else _TEMPORARY
            name = f"{self._prefix}{self._job.number}-{step}{ending}"
            with folder.create(name, like=self._storage.file_name) as file:
                folder.sync(file)
            self._found[name] = place
        self._remove([name for name, other in self._found.items() if other < place])

    def clean_up(self) -> None:
        self._remove([name for name in self._found if name.endswith(_TEMPORARY)])

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._storage.folder.remove(name)
            del self._found[name]
