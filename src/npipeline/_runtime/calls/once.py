"""Carries out `once=`: it saves the result of each call, and gives it to later items with the same key.

There are two wrappers. `reusing` goes around all the other options, so that a saved result waits for no
rate limit or breaker. `saving` goes straight around the timeout, so that the save is not timed, and a
failing run that waits for the call also waits for the save.
"""

from __future__ import annotations

import asyncio
import json
import weakref
import zlib
from typing import Any

import npipeline._storage.codec as codec
from npipeline._errors import CheckpointError, CodecError
from npipeline._graph.code import adapt
from npipeline._graph.specs import NodeKind
from npipeline._runtime.core.failure import CarriedError, NodeFailure, fatal
from npipeline._runtime.nodes.invocation import Call, Invocation, Subject
from npipeline._runtime.nodes.node import Node
from npipeline._storage.classes import KnownClasses
from npipeline._storage.results import SavedResult

_CHECKSUM_BYTES = 4


class Once:
    """The `once=` of one node."""

    def __init__(self, node: Node) -> None:
        assert node.spec.once is not None
        assert node.run.results is not None
        self._node = node
        self._key_of = adapt(node.spec.once, 1)
        self._results = node.run.results
        self._is_sink = node.spec.kind is NodeKind.SINK
        self._known = KnownClasses((), getattr(node.plan.root_graph.definition, "__module__", ""))
        self._locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        """An attempt holds the lock of its digest, so that a twin waits for its result."""

    def reusing(self, call: Call) -> Call:
        async def reusing_call(invocation: Invocation) -> Any:
            # A failed attempt may have changed the item, so the first one's digest is kept.
            digest = invocation.digest = invocation.digest or self._digest(invocation)
            lock = self._locks.setdefault(digest, asyncio.Lock())
            await invocation.acquire(lock)
            try:
                saved = await self._find(digest)
                if saved is None:
                    return await call(invocation)
            finally:
                lock.release()
            result = self._result_in(saved)
            self._node.counts.reused += 1
            return result

        return reusing_call

    def saving(self, call: Call) -> Call:
        node, results = self._node, self._results

        async def saving_call(invocation: Invocation) -> Any:
            result = await call(invocation)
            text = codec.to_json(None if self._is_sink else self._encoded(result, "result"))
            now, data = results.now(), _checksum(text) + text
            try:
                await results.save(
                    SavedResult(invocation.digest, node.id, now, now + node.spec.once_for, data)
                )
            except Exception as error:
                raise self._store_failure(error) from None
            return result

        return saving_call

    def _digest(self, invocation: Invocation) -> bytes:
        invocation.subject = Subject.REPORTED_ITEM  # no restart can mend an error in the key
        try:
            key = self._key_of.call(invocation.context, invocation.item)
        except StopIteration as error:
            raise CarriedError(error) from None
        if key is None:
            raise ValueError("once= gave None for an item. Give each item a key.")
        invocation.subject = Subject.ITEM
        parts = [self._results.name, self._node.id, self._encoded(key, "key")]
        if not self._is_sink:
            # A filter's results would be wrong for a transform that takes over its name.
            parts += [str(self._node.spec.kind), self._encoded(invocation.item, "item")]
        return bytes.fromhex(codec.digest(parts))

    async def _find(self, digest: bytes) -> SavedResult | None:
        try:
            saved = await self._results.find(digest)
            if saved is None or self._results.now() - saved.saved_at >= self._node.spec.once_for:
                return None
            return saved
        except Exception as error:
            raise self._store_failure(error) from None

    def _encoded(self, value: Any, what: str) -> Any:
        try:
            return codec.encode(value)
        except CodecError as error:
            problem = CheckpointError(f"once= cannot store it: the {error.describe(what)}")
            raise fatal(self._node.plan, problem) from None

    def _result_in(self, saved: SavedResult) -> Any:
        data = bytes(saved.data) if isinstance(saved.data, bytes | memoryview) else b""
        checksum, text = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        reason = "it is damaged. Put back a copy of the store."
        try:
            if text and checksum == _checksum(text):
                return codec.decode(json.loads(text), self._known)
        except CodecError as error:
            reason = f"the {error.describe('result')}"
        problem = CheckpointError(
            f"once= cannot read a saved result: {reason} Or put a new version in the key, which "
            "makes every call again."
        )
        raise fatal(self._node.plan, problem)

    def _store_failure(self, error: Exception) -> NodeFailure:
        return fatal(self._node.plan, error, "once= was using the store, so no policy applies.")


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES)
