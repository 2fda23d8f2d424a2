"""Defines what a checkpoint records about a job's nodes and parameters, so that a resume notices changes.

A node's shape is its kind, its inputs, the form of its state, and a digest of what it reads or
writes. Parameters are stored only as digests, which are the same in every process. Functions,
shared objects and clients do not count in a digest, since they are new objects in each run.
"""

from __future__ import annotations

import enum
import io
import os
import re
import shlex
import types
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import npipeline._storage.classes as classes
import npipeline._storage.codec as codec
from npipeline._copying import copy_value, reduce_value
from npipeline._errors import CheckpointError, CodecError, NestingLimitError
from npipeline._graph.reach import flat_edges
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._graph.validation import saves_state

Shapes = Mapping[str, Mapping[str, Any]]


def job_nodes(graph: PipelineGraph) -> Iterator[NodeSpec]:
    """Yield the nodes that last for the whole job, but none inside a composite that runs per item."""
    for node in graph.nodes:
        yield node
        if node.child is not None and node.whole_stream:
            yield from job_nodes(node.child)


def shapes_of(graph: PipelineGraph, salt: str) -> dict[str, dict[str, Any]]:
    """Return each node's shape as JSON data, by its id. Keys with no value are left out."""
    nodes = {node.id: node for node in job_nodes(graph)}
    for node in graph.walk():  # a file sink keeps one draft, even in a composite that runs per item
        if node.is_stream_node and node.code is not None and node.code.participant is not None:
            nodes.setdefault(node.id, node)
    namesakes = Counter(map(_base_name, nodes.values()))
    inputs = _inputs(graph)
    shapes = {}
    for node in nodes.values():
        participant = node.code.participant if node.code is not None else None
        target = participant.checkpoint_target() if participant is not None else None
        shape = {
            "kind": node.kind_name,
            "state": _form_of_state(node),
            "window": node.operator and dict(node.operator.window_form),
            "target": target and salted(salt, target),
            "namesakes": namesakes[_base_name(node)] - 1,
            "inputs": inputs[node.id],
        }
        shapes[node.id] = {key: value for key, value in shape.items() if value}
    return shapes


def _inputs(graph: PipelineGraph) -> defaultdict[str, list[list[Any]]]:
    """List the edges into each node, as `[source id, side of a join, number of a route's branch]`."""
    # A composite that runs per item stands for all the nodes in it.
    owners = {
        inner.id: node.id
        for node in job_nodes(graph)
        if node.child is not None and not node.whole_stream
        for inner in node.child.walk()
    }
    inputs: defaultdict[str, list[list[Any]]] = defaultdict(list)
    branches: Counter[str] = Counter()
    for edge in sorted(flat_edges(graph), key=lambda edge: edge.otherwise):
        feeder, branch = owners.get(edge.source, edge.source), None
        if edge.source not in owners and (edge.otherwise or edge.predicate is not None):
            branch = branches[feeder]
            branches[feeder] += 1
        inputs[edge.target].append([feeder, edge.side, branch])
    return inputs


def _base_name(node: NodeSpec) -> str:
    """Return a node's id without the number of an automatic name, so `parse_2` gives `parse`."""
    return node.id.rpartition("_")[0] if node.named_by_order else node.id


def _form_of_state(node: NodeSpec) -> str | None:
    if node.operator is not None:
        return node.operator.state_form
    if node.code is None or not saves_state(node):
        return None
    if node.code.participant is not None and node.resume_kind in (None, "snapshot"):
        return "connector"
    return node.resume_kind or "snapshot"


_REFERENCE = {"$type": "reference"}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_CLOSERS = ("close", "aclose", "dispose", "__exit__", "__aexit__")


def salted(salt: str, node: Any) -> str:
    """Return the digest of JSON data, mixed with the job's salt."""
    return codec.digest([salt, node])


def how_to_ignore(name: str) -> str:
    """Return the end of an error's sentence, which tells the user how to ignore a parameter."""
    return f"pass Checkpoint(ignore=[{name!r}]), or give the command --ignore {shlex.quote(name)}"


def digest_parameters(
    parameters: Mapping[str, Any],
    shared: Mapping[int, object],
    ignore: Collection[str],
    salt: str,
    saved: Mapping[str, str | None],
) -> dict[str, str | None]:
    """Return each parameter's digest, or None for one that is ignored or is not data.

    `saved` holds the digests of the job that is being resumed, if there is one.
    """
    digests: dict[str, str | None] = {}
    for name, value in parameters.items():
        try:
            contents = _REFERENCE if name in ignore else _Contents(shared).of(value)
            digests[str(name)] = None if contents is _REFERENCE else salted(salt, contents)
        except (RecursionError, NestingLimitError):
            raise CheckpointError(
                f"The parameter {name!r} is nested too deeply to be compared when the job is "
                f"resumed. To leave it out, {how_to_ignore(str(name))}."
            ) from None
        digest, before = digests[str(name)], saved.get(str(name))
        if digest and before and digest != before:
            # In a digest by release 0.2.0, the attributes of clients and SQL statements count.
            with suppress(RecursionError, NestingLimitError):
                if salted(salt, _Contents(shared, as_released=True).of(value)) == before:
                    digests[str(name)] = before
    return digests


def _is_client(cls: Any) -> bool:
    """Return whether the class's objects can be closed and, unlike data, equal only themselves."""
    is_data = cls.__eq__ is not object.__eq__ or issubclass(cls, io.BytesIO | io.StringIO)
    return not is_data and any(callable(getattr(cls, name, None)) for name in _CLOSERS)


def _is_sql(cls: type) -> bool:
    """Return whether this is a SQLAlchemy table or statement, without importing SQLAlchemy."""
    return any(
        (base.__module__, base.__name__) == ("sqlalchemy.sql.elements", "ClauseElement")
        for base in cls.__mro__
    )


class _Contents:
    """Turns any value into JSON data for `codec.digest`. The result cannot be decoded."""

    def __init__(self, shared: Mapping[int, object], *, as_released: bool = False) -> None:
        self._shared = shared
        self._as_released = as_released
        self._open: set[int] = set()

    def of(self, value: Any) -> Any:
        if value is None or type(value) in (str, bool, int, float):
            return codec.encode(value)
        if id(value) in self._shared or id(value) in self._open or isinstance(value, _CODE):
            return _REFERENCE
        if not self._as_released and _is_client(type(value)):
            return _REFERENCE
        if not self._as_released and _is_sql(type(value)):
            # Its attributes are caches, which change as it is used.
            return [str(value), self.of(value.compile().params)]
        self._open.add(id(value))
        try:
            return self._take_apart(value)
        finally:
            self._open.remove(id(value))

    def _take_apart(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is list or issubclass(cls, tuple):
            return list(map(self.of, value))
        if issubclass(cls, set | frozenset):
            return {"$type": "set", "value": list(map(self.of, value))}
        if issubclass(cls, dict | types.MappingProxyType):
            pairs = [[self.of(key), self.of(member)] for key, member in value.items()]
            return {"$type": "dict", "value": pairs}
        if issubclass(cls, os.PathLike):
            return [cls.__name__, str(os.fspath(value))]
        kind = classes.tag_of(cls)
        if kind is None or issubclass(cls, (enum.Enum, int, str, *codec.TIME_TYPES)):
            try:
                return codec.encode(value)
            except CodecError:
                pass
        # These are data, although `copy_value` returns them unchanged like live resources.
        is_constant = cls in (range, re.Pattern) or cls.__module__ in ("datetime", "zoneinfo")
        if not is_constant and copy_value(value, self._shared) is value:
            return _REFERENCE
        if kind is not None and kind != "nanoseconds":
            return [cls.__name__, self.of(classes.take_apart(value, kind)[0])]
        parts = reduce_value(value) or ()
        members = [list(part) for part in parts[3:5] if part is not None]
        return [cls.__name__, self.of([*parts[1:3], *members])]
