"""Collects the nodes and edges that a builder is given, and gives each node a unique id."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar

from npipeline._errors import ConfigurationError
from npipeline._graph.options import (
    OPTIONS_BY_KIND,
    NodeOptions,
    StateOptions,
    checked_option,
    unknown_option,
)
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft
from npipeline._naming import CompositeNaming, caller_location
from npipeline._operators.base import OperatorSettings

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)


class NodeHandle(Generic[In_contra, Out_co]):
    """A reference to a node, for `connect`. Its type parameters are the node's input and output."""

    def __init__(self, spec: NodeSpec, *, named: bool) -> None:
        self._spec = spec
        self._named = named

    @property
    def id(self) -> str:
        """The node's full id. An automatic id gets a number if the user gives that name to a later node."""
        return self._spec.id

    def __repr__(self) -> str:
        return f"<{self._spec.kind_name} {self.id!r}>"


Handle = NodeHandle[Any, Any]


class Assembly:
    """The nodes and edges of one builder. It collects mistakes in `problems`, and raises none."""

    def __init__(self, prefix: str) -> None:
        self.problems: list[str] = []
        self._prefix = prefix
        self._handles: dict[str, Handle] = {}
        self._order: list[Handle] = []
        self._last_suffix: dict[str, int] = {}
        # Edges hold handles, since a node's id changes when a later node takes its name.
        self._edges: list[tuple[Handle, Handle, tuple[Any, ...]]] = []

    def add(
        self,
        kind: NodeKind,
        target: object,
        name: str | None,
        default_name: str,
        options: Mapping[str, Any],
        operator: type[OperatorSettings] | None = None,
        keywords: Collection[str] = (),
    ) -> Handle:
        """Add a node. For an operator, `keywords` are the other arguments of its builder method."""
        plain = default_name.replace(CompositeNaming.SEPARATOR, "_").strip(":")
        plain_id = CompositeNaming.join(self._prefix, plain)
        node_id = self._choose_id(name, plain_id)
        allowed = OPTIONS_BY_KIND.get(kind, NodeOptions).__optional_keys__
        if operator is not None and operator.takes_max_state_items:
            allowed = StateOptions.__optional_keys__
        word, hints = (operator.name, operator.option_hints) if operator else (str(kind), {})
        fields: dict[str, Any] = {}
        for option, value in options.items():
            with self.noting(f"Node {node_id!r}"):
                if option not in allowed:
                    known = {*allowed, *keywords}
                    raise ConfigurationError(unknown_option(option, word, known, hints))
                if value is not None:
                    fields[option] = checked_option(option, value)
        spec = NodeSpec(
            id=node_id,
            kind=kind,
            target=target,
            named_by_order=name is None and node_id != plain_id,
            given_options=frozenset(fields),
            **{"idempotent": kind is not NodeKind.SINK, **fields},
        )
        handle: Handle = NodeHandle(spec, named=name is not None)
        self._handles[node_id] = handle
        self._order.append(handle)
        return handle

    @contextlib.contextmanager
    def noting(self, place: str) -> Iterator[None]:
        """Catch a `ConfigurationError` in the block, and add it to `problems` under `place`."""
        try:
            yield
        except ConfigurationError as error:
            self.problems.append(f"{place}: {error}")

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
            if not isinstance(handle, NodeHandle) or self._handles.get(handle.id) is not handle:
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
            nodes={handle.id: handle._spec for handle in self._order},
            edges=[Edge(a.id, b.id, *branch) for a, b, branch in self._edges],
            problems=list(self.problems),
        )

    def _choose_id(self, name: str | None, plain_id: str) -> str:
        if name is None:
            return self._unique(plain_id)
        if not isinstance(name, str) or not name or "::" in name or name.strip(":") != name:
            self.problems.append(
                f"{name!r}, at {caller_location()}, cannot be a node's name. Use text that has no "
                "'::' and neither starts nor ends with ':'."
            )
            return self._choose_id(None, plain_id)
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
        # The earlier node's name was automatic, so that node is renamed.
        holder._spec = replace(holder._spec, id=self._unique(node_id), named_by_order=True)
        self._handles[holder.id] = holder
        return node_id

    def _unique(self, stem: str) -> str:
        node_id = stem
        suffixes = itertools.count(self._last_suffix.get(stem, 1) + 1)
        while node_id in self._handles:
            self._last_suffix[stem] = suffix = next(suffixes)
            node_id = f"{stem}_{suffix}"
        return node_id
