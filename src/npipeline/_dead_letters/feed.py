"""Gives the chosen letters to a replay's run, and keeps the journal of what becomes of them."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator

from npipeline._dead_letters.rewrite import Parcel
from npipeline._dead_letters.store import JournalWriter, LetterStore
from npipeline._durable.classes import KnownClasses
from npipeline._report import Fate


class Feed:
    """A letter is in the journal before a node with effects gets it, and again once it settles."""

    def __init__(
        self,
        store: LetterStore,
        journal: JournalWriter,
        letter_ids: Collection[str],
        known: KnownClasses,
    ) -> None:
        self.fates = Counter({Fate.UNFINISHED: len(letter_ids)})
        self._store = store
        self._journal = journal
        self._letter_ids = letter_ids
        self._known = known
        self._sent: list[str] = []
        self._begun: dict[str, set[str]] = {}
        self._unnoted: dict[str, Exception] = {}
        self._writing = asyncio.Lock()

    async def parcels(self) -> AsyncIterator[Parcel]:
        parcels = self._read()
        while parcel := await self._store._from_loop(next, parcels, None):
            self._sent.append(parcel.letter_id)
            yield parcel

    def _read(self) -> Iterator[Parcel]:
        # Letters that fail again may be added to this very store, under new ids.
        for record in self._store._records(warn=False):
            if record.id in self._letter_ids:
                yield Parcel(record.id, record.letter.decision_node_id, record.item(self._known))

    async def note_call(self, index: int, node_id: str) -> None:
        letter_id = self._sent[index]
        async with self._writing:
            begun = self._begun.setdefault(letter_id, set())
            if node_id in begun:
                return
            try:
                await self._store._from_loop(self._journal.begin, letter_id, node_id)
            except Exception as error:
                self._unnoted[letter_id] = error
                raise
            begun.add(node_id)
            self._unnoted.pop(letter_id, None)

    async def on_settled(self, parcel: Parcel, fate: Fate) -> None:
        if fate is Fate.SKIPPED and parcel.letter_id in self._unnoted:
            # The node's policy took the journal's error for the node's own. The letter must stay.
            raise self._unnoted[parcel.letter_id]
        async with self._writing:
            await self._store._from_loop(self._journal.settle, parcel.letter_id, fate)
        self._begun.pop(parcel.letter_id, None)
        self.fates[Fate.UNFINISHED] -= 1
        self.fates[fate] += 1
