"""How the engine calls its plugins, without knowing their hooks or how they are registered."""

from __future__ import annotations

from typing import Any


class Observer:
    """The plugins that hear a pipeline's events. This base has none; `ExecutionObserver` has any."""

    plugins: tuple[object, ...] = ()

    def implements(self, hook: str) -> bool:
        """Whether some plugin implements the hook of this name."""
        return False

    def call(self, hook: str, **arguments: object) -> list[Any]:
        """Call a hook, and return the results that are not None. A plugin's error is raised."""
        return []

    def isolated(self) -> Observer:
        """The observer of a child that does not inherit this one."""
        return self
