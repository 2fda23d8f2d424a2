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
from npipeline.connectors._http.page import DIGEST_SIZE, MISSING, Number, digest, value_at

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_SORTABLE_ID = re.compile(r"\w+", re.ASCII)
_HEX = re.compile(r"[0-9a-f]+", re.IGNORECASE)
_LONG_ID = re.compile(r"(?=.*[0-9])\w{8,}", re.ASCII)
_FIX = "Correct it, or name another field in cursor=."


class Increment:
    """What one job reads. Values are kept as the server spelled them."""

    def __init__(self, field: str, most: int | None, position: dict[str, Any]) -> None:
        self._field, self._most = field, most
        self.since: str | None = position.get("since")
        self._highest: str | None = position.get("highest", self.since)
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
        self._check(value)
        to_since, to_highest = _compare(value, self.since), _compare(value, self._highest)
        if to_since < 0:
            return False  # a server may round the parameter down, or ignore it
        if to_since == 0 and self._to_leave_out[mark := digest(record)]:
            self._to_leave_out[mark] -= 1
            self._left_out += mark
            return False
        if to_highest > 0:
            self._highest = str(value)
            self._at_highest.clear()
        if to_highest >= 0 and self._most is not None:
            self._at_highest += digest(record)
            if len(self._at_highest) > self._most * DIGEST_SIZE:
                raise StateLimitError(
                    f"Over {self._most:,} records have the same {self._field!r}, and each must be "
                    "remembered for the next job. Name a finer field in cursor=, or raise "
                    "HttpSource's max_state_items=."
                )
        return True

    def _check(self, value: Any) -> None:
        if value is MISSING or value is None:
            raise Unfit(f"the record has no value here, which cursor= needs. {_FIX}", self._field)
        if not isinstance(value, str) or _rank(value) is None:
            raise Unfit(
                "the value cannot be ordered: it is no number, ISO 8601 time, or id of letters and "
                f"digits. {_FIX}",
                self._field,
            )
        for earlier in filter(None, (self._highest, self.since)):
            (kind, _), (earlier_kind, _) = _ranks(value, earlier)
            if kind != earlier_kind:
                raise Unfit(
                    f"the value is {kind}, where earlier records had {earlier_kind}. {_FIX}",
                    self._field,
                )


def carried(position: dict[str, Any]) -> dict[str, Any] | None:
    """The position that the next job starts from."""
    if position.get("highest") is None:
        return None
    return {"since": position["highest"], "known": position["at_highest"]}


def _compare(value: str, earlier: str | None) -> int:
    """-1, 0 or 1 if `value` is below, equal to or above `earlier`. Any value is above None."""
    if earlier is None:
        return 1
    rank, earlier_rank = _ranks(value, earlier)
    return (rank > earlier_rank) - (rank < earlier_rank)


def _ranks(value: str, earlier: str) -> tuple[tuple[str, Any], tuple[str, Any]]:
    """Rank two values together, since an id such as "6600" or "66e5" looks like a number alone."""
    pair = value, earlier
    if not isinstance(value, Number) and not (value + earlier).isdigit():
        is_fixed_width = len(value) == len(earlier) and all(map(_LONG_ID.fullmatch, pair))
        if _HEX.fullmatch(value + earlier) or is_fixed_width:
            return _as_id(value), _as_id(earlier)
    rank, earlier_rank = map(_rank, pair)
    assert rank is not None
    assert earlier_rank is not None
    return rank, earlier_rank


def _as_id(value: str) -> tuple[str, Any]:
    return "an id", (len(value), value)


def _rank(value: str) -> tuple[str, Any] | None:
    """The kind of a value, and what orders it. As text, "9" would follow "10", and "1Z" "1.5Z"."""
    if _NUMBER.fullmatch(value):
        return "a number", Decimal(value)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return _as_id(value) if _SORTABLE_ID.fullmatch(value) else None
    return "a time with an offset" if moment.tzinfo else "a time with no offset", moment


def _counted(digests: bytes) -> Counter[bytes]:
    return Counter(digests[at : at + DIGEST_SIZE] for at in range(0, len(digests), DIGEST_SIZE))
