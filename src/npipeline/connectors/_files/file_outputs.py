"""Defines the outputs for a path. Each writes a hidden draft, and publishes it with one rename."""

from __future__ import annotations

import re
import secrets
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from npipeline import CheckpointError, PipelineContext
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.drafts import (
    Draft,
    DraftNaming,
    PublishMarker,
    SealedFile,
    job_naming,
)
from npipeline.connectors._files.outputs import Output
from npipeline.connectors._files.source import is_unread_input
from npipeline.connectors._files.storage import Storage
from npipeline.extend import Job, require_lock

if TYPE_CHECKING:
    from npipeline.connectors._files.sink import FileSink

PART = "{part}"
_PART_DIGITS = 13

_being_written: set[str] = set()
_being_written_lock = threading.Lock()


class DraftOutput(Output):
    """The base of these outputs. While one is open, no other sink may write to its path."""

    _naming = DraftNaming()
    _draft: Draft
    _removed_old_drafts = False

    async def open(self, context: PipelineContext | None) -> None:
        storage = self._storage
        await self._in_thread(storage.folder.require_writable, storage.file_name)
        self._begin()
        with _being_written_lock:
            if storage.identity in _being_written:
                raise ConnectorError(
                    f"Two sinks are writing {storage.name}, and one would replace the other's "
                    "rows. Connect both branches to one sink, or give each its own file."
                )
            _being_written.add(storage.identity)

    def _begin(self) -> None:
        self._draft = Draft(self._storage, self._naming)
        self._start_writer()

    def _state_to_append(self) -> Any:
        """Return the state for a writer that adds to the old file, or None if that has no content."""
        with self._storage.reading() as file:
            has_content = bool(file.read(1))
            file.seek(0)
            return self._sink._state_after(file) if has_content else None

    async def drain(self) -> None:
        async with self._exclusive():
            await self._write_out()

    async def close(self, succeeded: bool) -> None:
        try:
            await self._in_thread(self._close, succeeded)
        finally:
            _being_written.discard(self._storage.identity)

    @abstractmethod
    def _close(self, succeeded: bool) -> None: ...

    def _remove_drafts(self, keep: Callable[[str], bool] = lambda name: False) -> None:
        """Remove the drafts of all the job's runs, except those for which `keep(name)` is true."""
        names = self._storage.folder.sizes(self._naming.prefix)
        require_lock()  # checking after the listing proves that it has no draft of a later run
        for name in names:
            if not keep(name):
                self._storage.folder.remove(name)

    async def _write_out(self) -> None:
        if data := self._take_bytes():
            await self._in_thread(self._draft.write, data)

    async def _seal(self, after: str | None = None) -> SealedFile:
        self._ask_writer(self._writer.finish)
        await self._write_out()
        if conversion := self._sink._conversion(self._writer):
            return await self._in_thread(self._draft.convert, conversion)
        return await self._in_thread(self._draft.seal, after)


class WholeFile(DraftOutput):
    """Replaces the file in a run with no checkpoint. A stopped run writes a `.partial-` file."""

    _sealed: SealedFile | None = None

    async def snapshot(self) -> None:
        return None

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        self._context, self._name = context, self._storage.file_name
        if is_whole:
            _refuse_to_replace_unread_input(self._storage, context)
        else:
            stem, dot, ending = self._name.partition(".")
            self._name = f"{stem}.partial-{secrets.token_hex(4)}{dot}{ending}"
        async with self._exclusive():
            self._sealed = await self._seal()

    async def keep_old_file(self) -> None:
        """Keep the old file. This replaces `prepare`, so `close` discards the unsealed draft."""

    def _close(self, succeeded: bool) -> None:
        storage, sealed = self._storage, self._sealed
        published = None
        try:
            if succeeded and sealed:
                storage.folder.rename(sealed.name, self._name)
                published = sealed.name
        finally:
            if [published] != self._draft.names():
                self._draft.discard()
            if sealed and not published:
                with suppress(Exception):  # the error that led here is the one to report
                    storage.folder.remove(sealed.name)
        if published and self._name != storage.file_name and self._context:
            self._context.observability.logger.warning(
                "%s was left as it was, as the run was stopped before the end of its input. "
                "This run's rows are beside it, in %s.",
                *(storage.name, self._name),
            )


class ExtendedFile(WholeFile):
    """Adds the rows of a replay of dead letters to a copy of the file, and renames that copy."""

    async def open(self, context: PipelineContext | None) -> None:
        self._old_size = self._storage.folder.size(self._storage.file_name)
        self._saved = await self._in_thread(self._state_to_append)
        await super().open(context)

    def _begin(self) -> None:
        self._draft = Draft(self._storage, self._naming)
        self._start_writer(self._saved)

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        """Add the rows after a stop too, since their dead letters will count as replayed."""
        self._context, self._name = context, self._storage.file_name
        async with self._exclusive():
            self._sealed = await self._seal(None if self._saved is None else self._name)

    def _close(self, succeeded: bool) -> None:
        storage = self._storage
        has_changed = succeeded and storage.folder.size(storage.file_name) != self._old_size
        super()._close(succeeded and not has_changed)
        if has_changed:
            raise ConnectorError(
                f"Something else changed {storage.name} during the replay, so no row was added to "
                "it. Let that writer finish, and replay again with interrupted='repeat'."
            )


class ResumableFile(DraftOutput):
    """Replaces or extends the file under a checkpoint. The draft is kept until the job finishes.

    A snapshot holds the draft's segments, the writer's state, the number of rows, the size of the
    old file, whether rows are appended to it, and finally the complete file that awaits its rename.
    """

    def __init__(self, sink: FileSink, state: Any, job: Job) -> None:
        super().__init__(sink, state)
        self._job = job
        # The names leave out the job's id, so the next job removes the drafts of one that was reset.
        self._naming = job_naming(job.name, job.node_id, self._storage.file_name)
        # Only a file that is appended to can get a row twice, so only it needs a marker.
        self._marker = PublishMarker(self._storage, job) if job.carried_over else None

    async def check(self) -> None:
        if self._marker is not None:
            await self._in_thread(self._marker.check, 0 if self._saved is None else 1)
        await self._in_thread(self._check_new_job if self._saved is None else self._check_drafts)
        self._start_writer(self._saved["writer"])  # this raises if the sink's options have changed

    def _check_new_job(self) -> None:
        storage, state, size = self._storage, None, None
        if self._job.carried_over and (size := storage.folder.size(storage.file_name)):
            if not self._sink.can_append():
                raise CheckpointError(
                    f"The job {self._job.name!r} goes on from where an earlier one ended, and "
                    f"would replace the rows in {storage.name}. Only a local CSV or JSON Lines "
                    "file can be added to. Put {part} in the file's name, or give a new path."
                )
            state = self._state_to_append()
        self._saved = {
            "draft": [],
            "writer": state,
            "rows": 0,
            "old_size": size or 0,
            "appends": state is not None,
            "sealed": None,
        }

    def _check_drafts(self) -> None:
        storage, saved = self._storage, self._saved
        sizes = storage.folder.sizes(self._naming.prefix)
        sealed = saved["sealed"] and SealedFile(*saved["sealed"])
        if sealed and sealed.is_at(storage, storage.file_name):
            return  # it was published just before the crash
        if sealed and sizes.get(sealed.name) != sealed.size:
            raise _missing_draft_error(storage, self._job, self._naming)
        if not Draft(storage, self._naming, saved["draft"]).is_whole(sizes):
            raise _missing_draft_error(storage, self._job, self._naming)
        self._check_old_file()

    def _check_old_file(self) -> None:
        storage, size = self._storage, self._saved["old_size"]
        if self._job.carried_over and (storage.folder.size(storage.file_name) or 0) != size:
            raise CheckpointError(
                f"{storage.name} has changed since the job {self._job.name!r} began to add to it, "
                f"when it had {size:,} bytes. Put it back as it was, and run the job again."
            )

    def _begin(self) -> None:
        self._draft = Draft(self._storage, self._naming, self._saved["draft"])
        self._start_writer(self._saved["writer"], self._saved["rows"])

    async def snapshot(self) -> Any:
        async with self._exclusive():
            await self._save()
        return self._saved

    async def _save(self) -> None:
        if self._saved["sealed"] and self.rows == self._saved["rows"]:
            return
        state = {"writer": self._ask_writer(self._writer.state), "rows": self.rows, "sealed": None}
        await self._write_out()
        self._saved = {**self._saved, **state, "draft": await self._in_thread(self._draft.save)}

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        async with self._exclusive():
            await self._save()
            if is_whole and not self._saved["sealed"]:
                _refuse_to_replace_unread_input(self._storage, context)
                await self._seal_and_remember()

    async def keep_old_file(self) -> None:
        """Record the old file as the job's published result. This is called instead of `prepare`."""
        async with self._exclusive():
            await self._save()
            old = await self._in_thread(SealedFile.of, self._storage, self._storage.file_name)
            self._saved = {**self._saved, "sealed": list(old._replace(name=self._draft.stem))}

    async def _seal_and_remember(self) -> None:
        await self._in_thread(self._check_old_file)
        sealed = await self._seal(self._storage.file_name if self._saved["appends"] else None)
        self._saved = {**self._saved, "sealed": list(sealed)}

    async def commit(self, finished: bool) -> None:
        async with self._exclusive():
            if finished:
                await self._in_thread(self._publish)
            elif not self._removed_old_drafts:
                await self._in_thread(self._remove_unsaved_drafts)

    def _publish(self) -> None:
        storage, folder = self._storage, self._storage.folder
        if not self._saved["sealed"]:
            raise ConnectorError(
                f"{storage.name} was left as it was, as its sink did not get all of its input. "
                "Start the job over with npipeline checkpoint reset."
            )
        sealed = SealedFile(*self._saved["sealed"])
        if folder.size(sealed.name) is not None:
            if self._marker is not None and self._saved["rows"]:
                self._marker.advance(1)
            folder.rename(sealed.name, storage.file_name)
        elif not sealed.is_at(storage, storage.file_name):
            raise _missing_draft_error(storage, self._job, self._naming)
        self._remove_drafts()

    def _remove_unsaved_drafts(self) -> None:
        """Remove the draft files that earlier runs wrote after their last checkpoint."""
        self._removed_old_drafts = True
        needed = {*self._draft.names(), *(self._saved["sealed"] or ())[:1]}
        self._remove_drafts(keep=needed.__contains__)

    def _close(self, succeeded: bool) -> None:
        self._draft.abandon()


def _missing_draft_error(storage: Storage, job: Job, naming: DraftNaming) -> CheckpointError:
    return CheckpointError(
        f"A draft of {storage.name} is missing or cut short. It holds rows that the job "
        f"{job.name!r} has saved. Put the files {naming.prefix}* back in that folder, or start "
        "over with npipeline checkpoint reset."
    )


def _refuse_to_replace_unread_input(storage: Storage, context: PipelineContext | None) -> None:
    if is_unread_input(storage, context):
        raise ConnectorError(
            f"{storage.name} is also this run's input, and was not read to its end, so it was "
            "left as it was. To keep a partial result, write to another path."
        )


class _Part(NamedTuple):
    number: int
    sealed: SealedFile


class PartFiles(DraftOutput):
    """For a path with `{part}`: publishes a new file at each checkpoint, and at the end of a run.

    Part numbers rise with the clock, so they do not repeat once old parts are removed. A snapshot
    holds the last number, the parts that may not be published yet, and the marker's number.
    """

    def __init__(self, sink: FileSink, state: Any, job: Job | None) -> None:
        super().__init__(sink, state)
        self._marker = None if job is None else PublishMarker(self._storage, job)
        if job is not None:
            # The names include the job's id, as several jobs may be filling one folder.
            self._naming = job_naming(job.id, job.node_id, self._storage.file_name)
        self._last: int = state["last"] if state else 0
        self._waiting = [
            _Part(number, SealedFile(*sealed))
            for number, sealed in (state["waiting"] if state else ())
        ]
        self._marked: int = state.get("marked", 0) if state else 0

    async def check(self) -> None:
        assert self._marker is not None
        await self._in_thread(self._marker.check, self._last)
        if self._marked and not self._marker.has_reached(self._marked):
            raise self._missing_part_error()
        sizes = await self._in_thread(self._storage.folder.sizes, self._naming.prefix)
        for part in self._waiting:
            if sizes.get(part.sealed.name) != part.sealed.size:
                await self._in_thread(self._require_published, part)

    async def open(self, context: PipelineContext | None) -> None:
        self._last = max(self._last, await self._in_thread(self._highest_number))
        await super().open(context)

    def _highest_number(self) -> int:
        before, *rest = self._storage.file_name.split(PART)
        pattern = re.compile(f"([0-9]{{{_PART_DIGITS}}})".join(map(re.escape, [before, *rest])))
        matches = map(pattern.fullmatch, self._storage.folder.sizes(before))
        return max((int(match[1]) for match in matches if match), default=0)

    async def snapshot(self) -> Any:
        await self._end_part()
        waiting = [[part.number, list(part.sealed)] for part in self._waiting]
        return {"last": self._last, "waiting": waiting, "marked": self._marked}

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        await self._end_part()

    async def _end_part(self) -> None:
        async with self._exclusive():
            if not self.rows:
                return
            sealed, draft = await self._seal(), self._draft
            self._last = max(self._last + 1, time.time_ns() // 10**6)
            self._waiting.append(_Part(self._last, sealed))
            self._begin()
            if draft.names() != [sealed.name]:
                await self._in_thread(draft.discard)

    async def commit(self, finished: bool) -> None:
        async with self._exclusive():
            await self._in_thread(self._commit)

    def _commit(self) -> None:
        parts, self._waiting = self._waiting, []
        for part in parts:
            self._publish(part)
        if not self._removed_old_drafts:  # the first commit removes what earlier runs left
            self._removed_old_drafts = True
            self._remove_drafts(keep=lambda name: name.startswith(self._draft.stem))

    async def clean_up(self) -> None:
        if self._marker is not None:
            await self._in_thread(self._marker.clean_up)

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
        if self._marker is not None:
            self._marker.advance(part.number)
            self._marked = part.number
        if has_draft:
            folder.rename(part.sealed.name, name)

    def _require_published(self, part: _Part) -> None:
        storage = self._storage
        if self._marker is None:
            raise ConnectorError(f"A draft of {storage.name} was deleted while the run went on.")
        if self._marker.has_reached(part.number):
            return
        # Version 0.2.0 made no marker, but an empty file for each part, named after its draft.
        if self._saved and "marked" not in self._saved:
            has_receipt = storage.folder.size(f"{part.sealed.name}.published") is not None
            if has_receipt or part.sealed.is_at(storage, self._name_of(part)):
                return
        raise self._missing_part_error()

    def _missing_part_error(self) -> CheckpointError:
        return CheckpointError(
            f"A draft of {self._storage.name}, or the mark of its last part, is missing or cut "
            "short. Either files named .npipeline-* were removed from that folder, or the store is "
            "an older copy and the job has finished since. Put back those files or the latest "
            "store, or start over with npipeline checkpoint reset."
        )

    def _name_of(self, part: _Part) -> str:
        return self._storage.file_name.replace(PART, f"{part.number:0{_PART_DIGITS}}")

    def _close(self, succeeded: bool) -> None:
        self._draft.discard()
        if self._marker is not None:
            return
        for part in self._waiting:
            try:
                if succeeded:
                    self._publish(part)
            finally:
                with suppress(Exception):  # the error that led here is the one to report
                    self._storage.folder.remove(part.sealed.name)
