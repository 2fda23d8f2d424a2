"""Drives a join. Each side is kept only while the other side can still bring a match."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._graph.code import adapt, awaited
from npipeline._graph.settings import JoinSettings
from npipeline._report import Fate
from npipeline._runtime.attempt import Attempt, Call, watched
from npipeline._runtime.failure import blame
from npipeline._runtime.items import examine
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Ticket, settle
from npipeline._runtime.wiring import SIDE_ENDED, Driver, Wiring


@dataclass(slots=True)
class _Row:
    item: Any
    ticket: Ticket | None
    matched: bool = False


@dataclass(slots=True)
class _Side:
    name: str
    key_of: Call
    rows: dict[Hashable, list[_Row]] = field(default_factory=dict)
    size: int = 0
    ended: bool = False


def join_driver(node: Node) -> Driver:
    settings: JoinSettings = node.spec.target
    left_key, right_key = _key_call(node, settings.left_key), _key_call(node, settings.right_key)

    async def drive(wiring: Wiring) -> None:
        await _Join(node, wiring).run(_Side("left", left_key), _Side("right", right_key))

    return drive


def _key_call(node: Node, function: Callable[..., Any]) -> Call:
    code = adapt(function, 1)

    async def key_of(attempt: Attempt) -> Any:
        key = await awaited(code.call(attempt.context, attempt.item))
        hash(key)  # an unhashable key is this item's error
        return key

    return watched(node, key_of)


class _Join:
    def __init__(self, node: Node, wiring: Wiring) -> None:
        self._node = node
        self._wiring = wiring

    async def run(self, left: _Side, right: _Side) -> None:
        node, inbox = self._node, self._wiring.inbox
        while await inbox.ready():
            name, entry = inbox.take()
            own, other = (left, right) if name == "left" else (right, left)
            if entry is SIDE_ENDED:
                own.ended = True
                kept, other.rows, other.size = other.rows, {}, 0
                for rows in kept.values():
                    for row in rows:
                        await self._retire(other, row)
            elif attempt := await examine(node, own.key_of, entry, self._wiring.context):
                await self._add(own, other, attempt.result, _Row(attempt.item, attempt.provenance))

    async def _add(self, own: _Side, other: _Side, key: Hashable, row: _Row) -> None:
        node = self._node
        for match in other.rows.get(key, ()):
            row.matched = match.matched = True
            await self._emit(own, row, match)
        if other.ended:
            await self._retire(own, row)
            return
        own.rows.setdefault(key, []).append(row)
        own.size += 1
        if own.size + other.size > node.spec.max_state_items:
            error = StateLimitError(
                f"The join holds over {node.spec.max_state_items:,} items, waiting for matches. "
                "Raise max_state_items=, or filter its inputs first."
            )
            raise blame(node, error)

    async def _retire(self, side: _Side, row: _Row) -> None:
        fate = None
        if not row.matched:
            if self._node.spec.target.how in (side.name, "outer"):
                await self._emit(side, row, _Row(None, None))
            else:
                self._node.filtered += 1
                fate = Fate.FILTERED
        await settle(row.ticket, fate, self._wiring.context)

    async def _emit(self, side: _Side, row: _Row, match: _Row) -> None:
        node = self._node
        rows = (row, match) if side.name == "left" else (match, row)
        ticket = None
        if row.ticket is not None:
            key = (node.id, *(each.ticket and each.ticket.key for each in rows))
            ticket = Ticket(None, key, [each.ticket for each in rows if each.ticket])
        # Copies, since a row can be in many pairs and a later node may change one.
        pair = tuple(node.copy(each.item) for each in rows)
        await self._wiring.feed((node.emit(pair, ticket),))
