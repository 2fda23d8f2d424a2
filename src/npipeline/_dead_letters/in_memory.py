"""The dead-letter sink that keeps its letters in a list."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace

from npipeline._context.context import PipelineContext
from npipeline._dead_letters.sinks import OnceSink
from npipeline._errors import DeadLetterSinkFullError, require_count
from npipeline._resilience.dead_letters import DeadLetter

# The ids of the latest letters that a commit gave to any such sink, oldest first. A resumed run
# often has a new sink object, which must not get again what the old one has.
_published: OrderedDict[str, None] = OrderedDict()
_MOST_REMEMBERED = 100_000


class InMemoryDeadLetterSink(OnceSink):
    """Keeps up to `capacity` letters in `letters`, and fails the run rather than drop one.

    Under a checkpoint, a letter appears when a checkpoint holds it, and only once, so its item must
    be a value that can be stored. One that another sink object took has a `RecordedError`.
    """

    _name = "a checkpoint"

    def __init__(self, capacity: int = 1000) -> None:
        require_count("capacity", capacity)
        self.capacity = capacity
        self.letters: list[DeadLetter] = []
        self._originals: dict[bytes, DeadLetter] = {}

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Keep one letter. Raises `DeadLetterSinkFullError` if there is no room for it."""
        held = self._held()
        coming = held.lines if held is not None else []
        if len(self.letters) + len(coming) >= self.capacity:
            raise DeadLetterSinkFullError(
                f"The dead-letter sink already holds {self.capacity} letters, and node "
                f"{letter.decision_node_id!r} has another. Raise capacity=, or use "
                "JsonLinesDeadLetterSink."
            )
        if held is None:
            self.letters.append(letter)
        else:
            self._line_to_write(letter, context)
            self._originals[held.lines[-1]] = letter

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        from npipeline._dead_letters.records import id_in

        for line in lines:
            if (letter_id := id_in(line)) not in _published:
                original = self._originals.pop(line, None)
                self.letters.append(original or _letter_in(line))
                _published[letter_id] = None
                if len(_published) > _MOST_REMEMBERED:
                    _published.popitem(last=False)

    def __deepcopy__(self, memo: object) -> InMemoryDeadLetterSink:
        # A child that inherits it in a mapping must not fill a copy that nobody reads.
        return self


def _letter_in(line: bytes) -> DeadLetter:
    import json

    import npipeline._dead_letters.records as records
    from npipeline._durable.classes import KnownClasses

    record = records.from_json("A letter in the checkpoint", json.loads(line))
    return replace(record.letter, item=record.item(KnownClasses()))
