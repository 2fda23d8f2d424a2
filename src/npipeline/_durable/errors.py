"""The codec's error, apart from the codec so that catching it imports nothing heavy."""

from __future__ import annotations

from npipeline._errors import NPipelineError

_STEPS_SHOWN = 8


class CodecError(NPipelineError):
    """A value cannot be stored, or what was stored cannot be made a value again."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.steps: list[str] = []
        """The indexes and attributes that lead to the faulty part, innermost first."""

    def describe(self, name: str) -> str:
        """The problem and its place, where the whole value is called `name`."""
        return f"{name}{''.join(self.steps[::-1][:_STEPS_SHOWN])} {self.args[0]}"

    def __str__(self) -> str:
        return self.describe("value")
