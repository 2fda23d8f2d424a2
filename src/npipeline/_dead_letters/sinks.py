"""What the shipped dead-letter sinks share: encoding a letter, and writing it once in a job.

Under a checkpoint, a letter is held until a checkpoint has it, and written at the commit. If the
run ends before that checkpoint, the item comes again and so does its letter. If it ends between
the two, the resumed run writes those of the saved letters whose ids are missing.

The format is imported on first use, so that `import npipeline` does not pay for it.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from npipeline._context.context import PipelineContext, root_of
from npipeline._dead_letters.errors import DeadLetterFileError
from npipeline._dead_letters.store import LetterStore
from npipeline._durable.errors import CodecError
from npipeline._graph.participant import Job, Participant
from npipeline._resilience.dead_letters import DeadLetter


@dataclass(slots=True)
class Held:
    """The letters that one sink has taken in one run, and has not written."""

    run_id: str
    job_id: str
    lines: list[bytes]
    saved: int
    """How many of the first `lines` are in the last snapshot."""
    may_be_written: bool
    """Whether some of them come from an earlier run, which may have written them."""


# By run and then by sink, since runs that go on at the same time may share a sink.
_held: WeakKeyDictionary[PipelineContext, dict[int, Held]] = WeakKeyDictionary()


class OnceSink(Participant):
    """A dead-letter sink that gets each letter once, however often the job is resumed."""

    _name: str

    def join_job(self, job: Job | None, state: list[str] | None) -> None:
        """Under a checkpoint, start holding letters, after those that the checkpoint has."""
        context = PipelineContext.current()
        if job is not None and context is not None:
            lines = [line.encode() for line in state or ()]
            held = Held(context.run_identity.run_id, job.id, lines, len(lines), bool(lines))
            _held.setdefault(context, {})[id(self)] = held

    def snapshot(self) -> list[str] | None:
        """The letters that are not written yet."""
        if (held := self._held()) is None:
            return None
        held.saved = len(held.lines)
        return [line.decode() for line in held.lines] or None

    async def commit(self, finished: bool) -> None:
        """Write the letters of the last snapshot."""
        if (held := self._held()) is not None and (count := held.saved):
            await self._publish(held.lines[:count], held.may_be_written)
            del held.lines[:count]
            held.saved, held.may_be_written = 0, False

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        raise NotImplementedError

    def _held(self) -> Held | None:
        """None unless the calling run has a checkpoint, and this sink has joined its job."""
        context = PipelineContext.current()
        if context is None or (held := _held.get(context, {}).get(id(self))) is None:
            return None
        return held if held.run_id == context.run_identity.run_id else None

    def _line_to_write(self, letter: DeadLetter, context: PipelineContext) -> bytes | None:
        """Encode the letter. None if it is now held for a checkpoint."""
        held, pipeline = self._held(), root_of(context).run_identity.pipeline_name
        if held is None:
            return self._line(letter, pipeline, None)
        held.lines.append(self._line(letter, pipeline, held.job_id))
        return None

    def _line(self, letter: DeadLetter, pipeline: str, job_id: str | None) -> bytes:
        import npipeline._dead_letters.records as records

        try:
            return records.to_line(letter, pipeline, job_id)
        except CodecError as error:
            raise DeadLetterFileError(
                f"The dead letter of node {letter.decision_node_id!r} cannot be stored in "
                f"{self._name}: {error.describe('item')} Or use a dead-letter sink of your own."
            ) from letter.error


class DurableSink(OnceSink, LetterStore):
    """Keeps each letter in the documented format, where it can be read back and replayed."""

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        await self._from_loop(self._write, lines, once_by_id)

    @abstractmethod
    def _write(self, lines: list[bytes], once_by_id: bool) -> None:
        """Return once they are durable. With `once_by_id`, leave out those already there."""


def check_storable(sink: object, letter: DeadLetter) -> None:
    """Raise the `DeadLetterFileError` that `sink` would if it cannot encode `letter`.

    Nothing is written. Only the shipped file and SQL sinks are known; any other passes.
    """
    if isinstance(sink, DurableSink):
        sink._line(letter, "", None)
