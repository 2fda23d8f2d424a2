"""For incremental loads: the highest value of the cursor field, and the records that have it.

The server gives the records at the last job's highest value again, and new ones may have that
value too. So those records are remembered by digest, and each is left out once.
"""

from __future__ import annotations

import re
from collections import Counter
from datetime import datetime
from decimal import Decimal
from typing import Any

from npipeline import StateLimitError
from npipeline.connectors._errors import Unfit
from npipeline.connectors._http.page import DIGEST_SIZE, MISSING, digest, value_at

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_SORTABLE_ID = re.compile(r"\w+", re.ASCII)
_FIX = "Correct it, or name another field in cursor=."


class Increment:
    """What one job reads. Values are kept as the server spelled them."""

    def __init__(self, field: str, most: int | None, position: dict[str, Any]) -> None:
        self._field, self._most = field, most
        self.since: str | None = position.get("since")
        self._highest: str | None = position.get("highest", self.since)
        self._since_rank = None if self.since is None else _rank(self.since)
        self._highest_rank = None if self._highest is None else _rank(self._highest)
        self._known: bytes = position.get("known", b"")
        self._left_out = bytearray(position.get("left_out", b""))
        self._at_highest = bytearray(position.get("at_highest", self._known))
        self._to_leave_out = _counted(self._known) - _counted(bytes(self._left_out))

    def state(self) -> dict[str, Any]:
        return {
            "since": self.since,
            "highest": self._highest,
            "known": self._known,
            "left_out": bytes(self._left_out),
            "at_highest": bytes(self._at_highest),
        }

    def is_new(self, record: Any) -> bool:
        """Whether no earlier job gave it. Raises `Unfit` if its value cannot be ordered."""
        value = value_at(record, self._field)
        rank = self._checked_rank(value)
        if self._since_rank is not None and rank < self._since_rank:
            return False  # a server may round the parameter down, or ignore it
        if rank == self._since_rank and self._to_leave_out[mark := digest(record)]:
            self._to_leave_out[mark] -= 1
            self._left_out += mark
            return False
        if self._highest_rank is None or rank > self._highest_rank:
            self._highest, self._highest_rank = value, rank
            self._at_highest.clear()
        if rank == self._highest_rank and self._most is not None:
            self._at_highest += digest(record)
            if len(self._at_highest) > self._most * DIGEST_SIZE:
                raise StateLimitError(
                    f"Over {self._most:,} records have the same {self._field!r}, and each must be "
                    "remembered for the next job. Name a finer field in cursor=, or raise "
                    "HttpSource's max_state_items=."
                )
        return True

    def _checked_rank(self, value: Any) -> tuple[str, Any]:
        if value is MISSING or value is None:
            raise Unfit(f"the record has no value here, which cursor= needs. {_FIX}", self._field)
        rank = _rank(value) if isinstance(value, str) else None
        if rank is None:
            raise Unfit(
                "the value cannot be ordered: it is no number, ISO 8601 time, or id of letters and "
                f"digits. {_FIX}",
                self._field,
            )
        if self._highest_rank is not None and rank[0] != self._highest_rank[0]:
            raise Unfit(
                f"the value is {rank[0]}, where earlier records had {self._highest_rank[0]}. {_FIX}",
                self._field,
            )
        return rank


def carried(position: dict[str, Any]) -> dict[str, Any] | None:
    """The position that the next job starts from."""
    if position.get("highest") is None:
        return None
    return {"since": position["highest"], "known": position["at_highest"]}


def _rank(value: str) -> tuple[str, Any] | None:
    """The kind of a value, and what orders it. As text, "9" would follow "10", and "1Z" "1.5Z"."""
    if _NUMBER.fullmatch(value):
        return "a number", Decimal(value)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return ("an id", (len(value), value)) if _SORTABLE_ID.fullmatch(value) else None
    return "a time with an offset" if moment.tzinfo else "a time with no offset", moment


def _counted(digests: bytes) -> Counter[bytes]:
    return Counter(digests[at : at + DIGEST_SIZE] for at in range(0, len(digests), DIGEST_SIZE))
