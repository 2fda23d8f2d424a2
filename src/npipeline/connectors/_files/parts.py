"""The output for a path with `{part}`: a new file at each checkpoint, and at the end of a run."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

from npipeline import PipelineContext
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.drafts import Sealed
from npipeline.connectors._files.formats import Format
from npipeline.connectors._files.storage import Storage
from npipeline.connectors._files.whole_file import DraftOutput, job_naming, missing_draft
from npipeline.extend import Job

PART = "{part}"
_DIGITS = 13


class _Part(NamedTuple):
    number: int
    sealed: Sealed

    @property
    def receipt(self) -> str:
        """An empty file, made just before the draft is renamed.

        It tells a part that its reader has already taken away from a draft that was lost.
        """
        return f"{self.sealed.name}.published"


class Parts(DraftOutput):
    """Numbers only rise. They follow the clock, so they do not repeat once old parts are gone.

    A snapshot holds the last number, and the parts that are sealed but perhaps not published.
    """

    def __init__(self, storage: Storage, format: Format, state: Any, job: Job | None) -> None:
        super().__init__(storage, format, state)
        self._job = job
        if job is not None:
            # With the job's id, as several jobs may be filling one folder.
            self._naming = job_naming(job.id, job.node_id, storage.file_name)
        self._last: int = state["last"] if state else 0
        self._waiting = [
            _Part(number, Sealed(*sealed)) for number, sealed in (state["waiting"] if state else ())
        ]
        self._receipts: list[str] | None = None

    async def check(self) -> None:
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
        return {"last": self._last, "waiting": waiting}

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
            await self._in_thread(self._commit, finished)

    def _commit(self, finished: bool) -> None:
        folder = self._storage.folder
        parts, self._waiting = self._waiting, []
        for part in parts:
            self._publish(part)
        receipts = [] if finished else [part.receipt for part in parts]
        old = self._receipts
        if old is None:  # the first commit also clears away what earlier runs left
            old = [*folder.sizes(self._naming.prefix)]
        for name in {*old, *(part.receipt for part in parts)} - {*receipts}:
            if not name.startswith(self._draft.stem):
                folder.remove(name)
        self._receipts = receipts

    def _publish(self, part: _Part) -> None:
        storage, folder, name = self._storage, self._storage.folder, self._name_of(part)
        if folder.size(part.sealed.name) is None:
            self._require_published(part)
            return
        if folder.size(name) is not None and not part.sealed.is_at(storage, name):
            raise ConnectorError(
                f"Something else has written {name}, the next part of {storage.name}. Give each "
                "writer its own file name, move that file away, and run the job again."
            )
        if self._job is not None and folder.size(part.receipt) is None:
            with folder.create(part.receipt, like=name) as receipt:
                folder.sync(receipt)
        folder.rename(part.sealed.name, name)

    def _require_published(self, part: _Part) -> None:
        storage = self._storage
        has_receipt = storage.folder.size(part.receipt) is not None
        if not has_receipt and not part.sealed.is_at(storage, self._name_of(part)):
            if self._job is None:
                raise ConnectorError(
                    f"A draft of {storage.name} was deleted while the run went on."
                )
            raise missing_draft(storage, self._job, self._naming)

    def _name_of(self, part: _Part) -> str:
        return self._storage.file_name.replace(PART, f"{part.number:0{_DIGITS}}")

    def _close(self, succeeded: bool) -> None:
        self._draft.discard()
        if self._job is not None:
            return
        for part in self._waiting:
            try:
                if succeeded:
                    self._publish(part)
            finally:
                with suppress(Exception):  # the error that led here is the one to report
                    self._storage.folder.remove(part.sealed.name)
