"""The output for a path with `{part}`: a new file at each checkpoint, and at the end of a run."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

from npipeline import CheckpointError, PipelineContext
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.drafts import Sealed, job_naming
from npipeline.connectors._files.formats import Format
from npipeline.connectors._files.marks import Mark
from npipeline.connectors._files.storage import Storage
from npipeline.connectors._files.whole_file import DraftOutput
from npipeline.extend import Job

PART = "{part}"
_DIGITS = 13


class _Part(NamedTuple):
    number: int
    sealed: Sealed


class Parts(DraftOutput):
    """Numbers only rise. They follow the clock, so they do not repeat once old parts are gone.

    A snapshot holds the last number, the parts that are sealed but perhaps not published, and the
    number that the mark had reached.
    """

    def __init__(self, storage: Storage, format: Format, state: Any, job: Job | None) -> None:
        super().__init__(storage, format, state)
        self._mark = None if job is None else Mark(storage, job)
        if job is not None:
            # With the job's id, as several jobs may be filling one folder.
            self._naming = job_naming(job.id, job.node_id, storage.file_name)
        self._last: int = state["last"] if state else 0
        self._waiting = [
            _Part(number, Sealed(*sealed)) for number, sealed in (state["waiting"] if state else ())
        ]
        self._marked: int = state.get("marked", 0) if state else 0
        self._has_swept = False

    async def check(self) -> None:
        assert self._mark is not None
        await self._in_thread(self._mark.check, self._last)
        if self._marked and not self._mark.has_reached(self._marked):
            raise self._missing()
        sizes = await self._in_thread(self._storage.folder.sizes, self._naming.prefix)
        for part in self._waiting:
            if sizes.get(part.sealed.name) != part.sealed.size:
                await self._in_thread(self._require_published, part)

    async def open(self, context: PipelineContext | None) -> None:
        self._last = max(self._last, await self._in_thread(self._highest_number))
        await super().open(context)

    def _highest_number(self) -> int:
        before, *rest = self._storage.file_name.split(PART)
        pattern = re.compile(f"([0-9]{{{_DIGITS}}})".join(map(re.escape, [before, *rest])))
        matches = map(pattern.fullmatch, self._storage.folder.sizes(before))
        return max((int(match[1]) for match in matches if match), default=0)

    async def snapshot(self) -> Any:
        await self._end_part()
        waiting = [[part.number, list(part.sealed)] for part in self._waiting]
        return {"last": self._last, "waiting": waiting, "marked": self._marked}

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        await self._end_part()

    async def _end_part(self) -> None:
        async with self._step():
            if not self.rows:
                return
            sealed, draft = await self._seal(), self._draft
            self._last = max(self._last + 1, time.time_ns() // 10**6)
            self._waiting.append(_Part(self._last, sealed))
            self._begin()
            if draft.names() != [sealed.name]:
                await self._in_thread(draft.discard)

    async def commit(self, finished: bool) -> None:
        async with self._step():
            await self._in_thread(self._commit)

    def _commit(self) -> None:
        parts, self._waiting = self._waiting, []
        for part in parts:
            self._publish(part)
        if not self._has_swept:  # the first commit also clears away what earlier runs left
            self._has_swept = True
            self._remove_drafts(keep=lambda name: name.startswith(self._draft.stem))

    async def clean_up(self) -> None:
        if self._mark is not None:
            await self._in_thread(self._mark.clean_up)

    def _publish(self, part: _Part) -> None:
        storage, folder, name = self._storage, self._storage.folder, self._name_of(part)
        has_draft = folder.size(part.sealed.name) is not None
        if not has_draft:
            self._require_published(part)
        elif folder.size(name) is not None and not part.sealed.is_at(storage, name):
            raise ConnectorError(
                f"Something else has written {name}, the next part of {storage.name}. Give each "
                "writer its own file name, move that file away, and run the job again."
            )
        if self._mark is not None:
            self._mark.advance(part.number)
            self._marked = part.number
        if has_draft:
            folder.rename(part.sealed.name, name)

    def _require_published(self, part: _Part) -> None:
        storage = self._storage
        if self._mark is None:
            raise ConnectorError(f"A draft of {storage.name} was deleted while the run went on.")
        if self._mark.has_reached(part.number):
            return
        # Version 0.2.0 made no mark, but an empty file for each part, named after its draft.
        if self._saved and "marked" not in self._saved:
            has_receipt = storage.folder.size(f"{part.sealed.name}.published") is not None
            if has_receipt or part.sealed.is_at(storage, self._name_of(part)):
                return
        raise self._missing()

    def _missing(self) -> CheckpointError:
        return CheckpointError(
            f"A draft of {self._storage.name}, or the mark of its last part, is missing or cut "
            "short. Either files named .npipeline-* were removed from that folder, or the store is "
            "an older copy and the job has finished since. Put back those files or the latest "
            "store, or start over with npipeline checkpoint reset."
        )

    def _name_of(self, part: _Part) -> str:
        return self._storage.file_name.replace(PART, f"{part.number:0{_DIGITS}}")

    def _close(self, succeeded: bool) -> None:
        self._draft.discard()
        if self._mark is not None:
            return
        for part in self._waiting:
            try:
                if succeeded:
                    self._publish(part)
            finally:
                with suppress(Exception):  # the error that led here is the one to report
                    self._storage.folder.remove(part.sealed.name)
