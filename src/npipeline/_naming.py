"""Ids of nested nodes."""

from __future__ import annotations


class CompositeNaming:
    """Joins and splits ids such as `process::validate::check`."""

    SEPARATOR = "::"

    @classmethod
    def join(cls, *names: str) -> str:
        """The id of a nested node. Empty names are left out."""
        return cls.SEPARATOR.join(filter(None, names))

    @classmethod
    def split(cls, node_id: str) -> tuple[str, ...]:
        """The names in an id, outermost first."""
        return tuple(node_id.split(cls.SEPARATOR))
