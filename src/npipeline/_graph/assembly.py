"""Collects nodes and edges under unique names: the part of the builder that has no typing to do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, TypeVar

from npipeline._errors import ConfigurationError
from npipeline._graph.options import checked_option
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft
from npipeline._naming import CompositeNaming, caller_location

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)


class NodeHandle(Generic[In_contra, Out_co]):
    """Stands for a node in `connect`. Its type parameters are what the node takes and gives."""

    def __init__(self, spec: NodeSpec, *, named: bool) -> None:
        self._spec = spec
        self._named = named

    @property
    def id(self) -> str:
        """The node's full id. An automatic one gets a number if a later node is given its name."""
        return self._spec.id

    def __repr__(self) -> str:
        return f"<{self._spec.kind} {self.id!r}>"


Handle = NodeHandle[Any, Any]
_BLANK = NodeSpec(id="", kind=NodeKind.SOURCE)


class _Noting:
    """A block whose `ConfigurationError` becomes one of the problems."""

    def __init__(self, problems: list[str], place: str) -> None:
        self._problems = problems
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, ConfigurationError):
            self._problems.append(f"{self._place}: {error}")
        return isinstance(error, ConfigurationError)


class Assembly:
    """One builder's nodes and edges. Mistakes go into `problems`, so that one error lists them all."""

    def __init__(self, prefix: str) -> None:
        self.problems: list[str] = []
        self._prefix = prefix
        self._handles: dict[str, Handle] = {}
        self._order: list[Handle] = []
        self._last_suffix: dict[str, int] = {}
        # Kept by handle, since a node's id changes when a later node takes its name.
        self._edges: list[tuple[Handle, Handle, tuple[Any, ...]]] = []

    def add(
        self,
        kind: NodeKind,
        target: object,
        name: str | None,
        default_name: str,
        options: Mapping[str, Any],
    ) -> Handle:
        plain_id = self._plain_id(default_name)
        node_id = self._claim(name, plain_id)
        fields: dict[str, Any] = {}
        for option, value in options.items():
            with self.noting(f"Node {node_id!r}"):
                if (checked := checked_option(kind, option, value)) is not None:
                    fields[option] = checked
        spec = _BLANK._with(
            id=node_id,
            kind=kind,
            target=target,
            location=caller_location(own_frames=3),  # this, the builder's `_add`, and its caller
            named_by_order=name is None and node_id != plain_id,
            given_options=frozenset(fields),
            **{"idempotent": kind is not NodeKind.SINK, **fields},
        )
        handle: Handle = NodeHandle(spec, named=name is not None)
        self._handles[node_id] = handle
        self._order.append(handle)
        return handle

    def noting(self, place: str) -> _Noting:
        """A block whose `ConfigurationError` is noted as a problem at `place`."""
        return _Noting(self.problems, place)

    def link(
        self,
        source: Handle,
        target: Handle,
        *,
        predicate: Callable[..., object] | None = None,
        otherwise: bool = False,
        side: Literal["left", "right"] | None = None,
    ) -> None:
        for handle in (source, target):
            if (
                not isinstance(handle, NodeHandle)
                or self._handles.get(handle._spec.id) is not handle
            ):
                self.problems.append(
                    f"{handle!r}, connected at {caller_location()}, is not a node of this builder. "
                    "Pass what its add_ methods return."
                )
                return
        self._edges.append((source, target, (predicate, otherwise, side)))

    def draft(self, name: str) -> PipelineDraft:
        return PipelineDraft(
            name=name,
            composite_id=self._prefix,
            nodes={handle._spec.id: handle._spec for handle in self._order},
            edges=[Edge(a._spec.id, b._spec.id, *branch) for a, b, branch in self._edges],
            problems=list(self.problems),
        )

    def _claim(self, name: str | None, plain_id: str) -> str:
        if name is None:
            return self._unique(plain_id) if plain_id in self._handles else plain_id
        if not isinstance(name, str) or not name or "::" in name or name.strip(":") != name:
            self.problems.append(
                f"{name!r}, at {caller_location()}, cannot be a node's name. Use text that has no "
                "'::' and neither starts nor ends with ':'."
            )
            return self._claim(None, plain_id)
        node_id = CompositeNaming.join(self._prefix, name)
        holder = self._handles.get(node_id)
        if holder is None:
            return node_id
        if holder._named:
            self.problems.append(
                f"Node {node_id!r}: the name is a duplicate, used at {holder._spec.location} and "
                f"{caller_location()}. Rename one."
            )
            return self._unique(node_id)
        # A derived name gives way to a chosen one.
        holder._spec = holder._spec._with(id=self._unique(node_id), named_by_order=True)
        self._handles[holder.id] = holder
        return node_id

    def _plain_id(self, default_name: str) -> str:
        plain = default_name.replace(CompositeNaming.SEPARATOR, "_").strip(":")
        return CompositeNaming.join(self._prefix, plain) if self._prefix else plain

    def _unique(self, stem: str) -> str:
        node_id = stem
        suffixes = itertools.count(self._last_suffix.get(stem, 1) + 1)
        while node_id in self._handles:
            self._last_suffix[stem] = suffix = next(suffixes)
            node_id = f"{stem}_{suffix}"
        return node_id
