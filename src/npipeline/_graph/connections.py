"""The builder's methods that connect nodes. Their overloads let a type checker match each edge."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, overload

from npipeline._context.context import PipelineContext
from npipeline._graph.assembly import Assembly, Handle, NodeHandle

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
G = TypeVar("G")

Function: TypeAlias = Callable[[A], B] | Callable[[A, PipelineContext], B]


class Connections:
    """The part of `PipelineBuilder` that adds edges."""

    _assembly: Assembly

    @overload
    def connect(self, a: NodeHandle[Any, A], b: NodeHandle[A, Any], /) -> None: ...
    @overload
    def connect(
        self, a: NodeHandle[Any, A], b: NodeHandle[A, B], c: NodeHandle[B, Any], /
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, F],
        g: NodeHandle[F, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, F],
        g: NodeHandle[F, G],
        h: NodeHandle[G, Any],
        /,
        *rest: Handle,
    ) -> None: ...
    def connect(self, *handles: Handle) -> None:
        """Add an edge from each handle to the next.

        Several edges out of a node broadcast: each branch gets its own copy of every item. Several
        edges into a node merge: the items of each edge stay in order, and the edges interleave.
        Every edge is bounded, so a slow node slows those before it.
        """
        if len(handles) < 2:
            self._assembly.problems.append(
                "connect() takes two handles or more, as separate arguments."
            )
        for source, target in itertools.pairwise(handles):
            self._assembly.link(source, target)

    def connect_when(self, route: Handle, to: Handle, predicate: Function[Any, object]) -> None:
        """Add a branch to a route, for the items that `predicate` accepts.

        Branches are tried in the order in which they were added. An error in `predicate` goes to
        the route's policy.
        """
        self._assembly.link(route, to, predicate=predicate)

    def connect_otherwise(self, route: Handle, to: Handle) -> None:
        """Add the branch for items that no other branch accepts. A route has at most one."""
        self._assembly.link(route, to, otherwise=True)
