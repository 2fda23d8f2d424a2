"""Filters out the records that an earlier job of an incremental load has already read.

A job asks for the records from the previous job's highest cursor value onwards. The server sends
the records with that value again, and new records may have it too. So we store a digest of each
record with the highest value, and the next job skips one record for each stored digest.
"""

from __future__ import annotations

import re
from collections import Counter
from datetime import datetime
from decimal import Decimal
from typing import Any

from npipeline import StateLimitError
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._http.page import DIGEST_SIZE, MISSING, Number, digest, value_at

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_SORTABLE_ID = re.compile(r"\w+", re.ASCII)
_HEX = re.compile(r"[0-9a-f]+", re.IGNORECASE)
_LONG_ID = re.compile(r"(?=.*[0-9])\w{8,}", re.ASCII)
_FIX = "Correct it, or name another field in cursor=."


class IncrementalFilter:
    """Tracks the highest cursor value of one job. Values are kept as the server's text."""

    def __init__(self, field: str, max_records: int | None, position: dict[str, Any]) -> None:
        self._field, self._max_records = field, max_records
        self.since: str | None = position.get("since")
        self._highest: str | None = position.get("highest", self.since)
        self._known: bytes = position.get("known", b"")
        self._left_out = bytearray(position.get("left_out", b""))
        self._at_highest = bytearray(position.get("at_highest", self._known))
        self._to_leave_out = _count_digests(self._known) - _count_digests(bytes(self._left_out))

    def state(self) -> dict[str, Any]:
        return {
            "since": self.since,
            "highest": self._highest,
            "known": self._known,
            "left_out": bytes(self._left_out),
            "at_highest": bytes(self._at_highest),
        }

    def is_new(self, record: Any) -> bool:
        """Return whether no earlier job read `record`. Refuse a cursor that cannot be ordered."""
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
        if to_highest >= 0 and self._max_records is not None:
            self._at_highest += digest(record)
            if len(self._at_highest) > self._max_records * DIGEST_SIZE:
                raise StateLimitError(
                    f"Over {self._max_records:,} records have the same {self._field!r}, and each must be "
                    "remembered for the next job. Name a finer field in cursor=, or raise "
                    "HttpSource's max_state_items=."
                )
        return True

    def _check(self, value: Any) -> None:
        if value is MISSING or value is None:
            raise InvalidValue(
                f"the record has no value here, which cursor= needs. {_FIX}", self._field
            )
        if not isinstance(value, str) or _rank(value) is None:
            raise InvalidValue(
                "the value cannot be ordered: it is no number, ISO 8601 time, or id of letters and "
                f"digits. {_FIX}",
                self._field,
            )
        for earlier in filter(None, (self._highest, self.since)):
            (kind, _), (earlier_kind, _) = _ranks(value, earlier)
            if kind != earlier_kind:
                raise InvalidValue(
                    f"the value is {kind}, where earlier records had {earlier_kind}. {_FIX}",
                    self._field,
                )


def next_job_position(position: dict[str, Any]) -> dict[str, Any] | None:
    """Return the position that the next job starts from, given this job's last position."""
    if position.get("highest") is None:
        return None
    return {"since": position["highest"], "known": position["at_highest"]}


def _compare(value: str, earlier: str | None) -> int:
    """Return -1, 0 or 1 if `value` is below, equal to or above `earlier`. None is the lowest."""
    if earlier is None:
        return 1
    rank, earlier_rank = _ranks(value, earlier)
    return (rank > earlier_rank) - (rank < earlier_rank)


def _ranks(value: str, earlier: str) -> tuple[tuple[str, Any], tuple[str, Any]]:
    """Return sort keys for both values. Seen alone, an id such as "66e5" would look like a number."""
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
    """Return the value's kind and sort key, or None. Text order is wrong: "9" would follow "10"."""
    if _NUMBER.fullmatch(value):
        return "a number", Decimal(value)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return _as_id(value) if _SORTABLE_ID.fullmatch(value) else None
    return "a time with an offset" if moment.tzinfo else "a time with no offset", moment


def _count_digests(digests: bytes) -> Counter[bytes]:
    return Counter(digests[at : at + DIGEST_SIZE] for at in range(0, len(digests), DIGEST_SIZE))
