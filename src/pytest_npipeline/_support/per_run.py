"""The base of the engine plugins that the harness makes anew for every run."""

from __future__ import annotations


class PerRunPlugin:
    def __dir__(self) -> list[str]:
        # pluggy inspects every name that this gives, which took a quarter of a short run.
        return [name for name in vars(type(self)) if name.startswith("npipeline_")]
