"""What the file sink and the SQL sink share: the encoding of a letter.

The format is imported on first use, so that `import npipeline` does not pay for it.
"""

from __future__ import annotations

from npipeline._context.context import PipelineContext, root_of
from npipeline._dead_letters.errors import DeadLetterFileError
from npipeline._dead_letters.store import LetterStore
from npipeline._durable.errors import CodecError
from npipeline._resilience.dead_letters import DeadLetter


class DurableSink(LetterStore):
    """Keeps each letter as a line of JSON, in the documented format."""

    def _line(self, letter: DeadLetter, pipeline: str) -> bytes:
        from npipeline._dead_letters import records

        try:
            return records.to_line(letter, pipeline)
        except CodecError as error:
            raise DeadLetterFileError(
                f"The dead letter of node {letter.decision_node_id!r} cannot be stored in "
                f"{self._name}: {error.describe('item')} Or use a dead-letter sink of your own."
            ) from letter.error

    def _to_write(self, letter: DeadLetter, context: PipelineContext) -> bytes:
        return self._line(letter, root_of(context).run_identity.pipeline_name)


def check_storable(sink: object, letter: DeadLetter) -> None:
    """Raise the `DeadLetterFileError` that `sink` would if it cannot encode `letter`.

    Nothing is written. Only the shipped file and SQL sinks are known; any other passes.
    """
    if isinstance(sink, DurableSink):
        sink._line(letter, "")
