"""The base of the engine plugins that the harness makes anew for every run."""

from __future__ import annotations


class PerRunPlugin:
    def release(self) -> None:
        """Let go of the run, which has ended.

        Its context keeps its plugins. Were they to keep it too, the garbage collector would have to
        free every run, which takes a tenth of a short one.
        """
        vars(self).clear()

    def __dir__(self) -> list[str]:
        # pluggy inspects every name that this gives, which took a quarter of a short run.
        return [name for name in dir(type(self)) if name.startswith("npipeline_")]
