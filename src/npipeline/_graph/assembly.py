"""Collects nodes and edges under unique names: the part of the builder that has no typing to do."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, Literal, get_args

from npipeline._clock import to_seconds
from npipeline._context.configuration import CompositeContextConfiguration
from npipeline._errors import ConfigurationError, require_choice, require_count, require_instance
from npipeline._graph.nodes import In_contra, OnRestart, Out_co
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft
from npipeline._location import caller_location
from npipeline._naming import CompositeNaming
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.rate_limit import RateLimit


class NodeHandle(Generic[In_contra, Out_co]):
    """Stands for a node in `connect`. Its type parameters are what the node takes and gives."""

    def __init__(self, spec: NodeSpec, *, named: bool) -> None:
        self._spec = spec
        self._named = named

    @property
    def id(self) -> str:
        return self._spec.id

    def __repr__(self) -> str:
        return f"<{self._spec.kind} {self.id!r}>"


Handle = NodeHandle[Any, Any]

_OPTION_TYPES: dict[str, type] = {
    "circuit_breaker": CircuitBreakerOptions,
    "rate_limit": RateLimit,
    "executor": Executor,
    "context_configuration": CompositeContextConfiguration,
    "ordered": bool,
    "idempotent": bool,
    "blocking": bool,
    "stateless": bool,
    "internal": bool,
}
_LEAST = {"concurrency": 1, "max_in_flight": 1, "max_state_items": 1, "max_materialized_items": 0}


class Assembly:
    """Mistakes are noted in `problems`, so that one error can list them all."""

    def __init__(self, prefix: str) -> None:
        self.problems: list[str] = []
        self._prefix = prefix
        self._handles: dict[str, Handle] = {}
        self._order: list[Handle] = []
        self._last_suffix: dict[str, int] = {}
        self._edges: list[tuple[Handle, Handle, Edge]] = []

    def add(
        self,
        kind: NodeKind,
        target: object,
        name: str | None,
        default_name: str,
        options: Mapping[str, Any],
        allowed: frozenset[str],
    ) -> Handle:
        node_id = self._claim(name, default_name)
        fields: dict[str, Any] = {"idempotent": kind is not NodeKind.SINK}
        for option, value in options.items():
            with self.noting(node_id):
                if option not in allowed:
                    raise ConfigurationError(_unknown_option(option, kind, allowed))
                if value is not None:
                    fields[option] = _checked(option, value)
        spec = NodeSpec(
            id=node_id,
            kind=kind,
            target=target,
            named_by_order=name is None and not node_id.endswith(default_name),
            given_options=frozenset(option for option in options if options[option] is not None),
            **fields,
        )
        handle: Handle = NodeHandle(spec, named=name is not None)
        self._handles[node_id] = handle
        self._order.append(handle)
        return handle

    @contextmanager
    def noting(self, node_id: str) -> Iterator[None]:
        try:
            yield
        except ConfigurationError as error:
            self.problems.append(f"Node {node_id!r}: {error}")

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
        self._edges.append((source, target, Edge("", "", predicate, otherwise, side)))

    def draft(self, name: str) -> PipelineDraft:
        return PipelineDraft(
            name=name,
            composite_id=self._prefix,
            nodes={handle.id: handle._spec for handle in self._order},
            edges=[replace(edge, source=a.id, target=b.id) for a, b, edge in self._edges],
            problems=list(self.problems),
        )

    def _claim(self, name: str | None, default_name: str) -> str:
        if name is None:
            plain = default_name.replace(CompositeNaming.SEPARATOR, "_").strip(":")
            return self._unique(CompositeNaming.join(self._prefix, plain))
        if not isinstance(name, str) or not name or "::" in name or name.strip(":") != name:
            self.problems.append(
                f"{name!r}, at {caller_location()}, cannot be a node's name. Use text that has no "
                "'::' and neither starts nor ends with ':'."
            )
            return self._claim(None, default_name)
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


def _checked(option: str, value: Any) -> Any:
    if option == "timeout":
        return to_seconds(value, option, positive=True)
    if option in _LEAST:
        require_count(option, value, _LEAST[option])
    elif option == "on_restart":
        require_choice(option, value, get_args(OnRestart))
    elif option in _OPTION_TYPES:
        require_instance(option, value, _OPTION_TYPES[option])
    return value


def _unknown_option(option: str, kind: NodeKind, allowed: frozenset[str]) -> str:
    nearest = difflib.get_close_matches(option, allowed, n=1)
    hint = f"Did you mean {nearest[0]}=?" if nearest else f"It takes {', '.join(sorted(allowed))}."
    return f"a {kind} has no option {option}=. {hint}"
