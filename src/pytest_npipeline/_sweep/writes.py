"""Tells from a trial's calls which writes took effect twice, and whether any are missing.

A call does not say whether it writes, so its name and its SQL decide. The answer only chooses the
words of a finding. It never decides whether a trial has failed.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from npipeline._text import brief
from pytest_npipeline._interception.adapters.sql_commands import Command
from pytest_npipeline._interception.call import FRAMEWORK, Call
from pytest_npipeline._interception.stack import Lines
from pytest_npipeline._sweep.fresh_values import without_fresh_text
from pytest_npipeline._sweep.job import JobRun

_READS = re.compile(
    r"(?i:get|head|options|list|read|fetch|find|search|query|select|scan|describe|exists|count|load"
    r"|lookup|receive|poll|peek|download|iter|pages?|check|is|has|login|connect|open|begin|token)"
    r"(?![a-z])|__(getitem|contains)__|[A-Z]*(GET|RANGE|MEMBER|EXISTS|SCAN|READ|LEN|CARD|PING|TTL)"
)
_HARMLESS_METHODS = re.compile(
    r"(?i:upsert|set|delete|remove|replace|commit|flush|ack)(?![a-z])"
    r"|(PUT|PutObject|PutItem|[HM]SET|[SZ]ADD|X?DEL|XACK|__setitem__)$"
)
_HARMLESS_SQL = re.compile(
    r"\A\s*(delete|merge|replace|create|drop)\b|\bon (conflict|duplicate)\b|\bignore\b|\bor replace\b",
    re.IGNORECASE,
)


class Write(NamedTuple):
    """A write that took effect. Its `lines` and `work` are equal in two executions of a test."""

    name: str
    lines: Lines
    work: str
    call: Call | None = None
    is_harmless_to_repeat: bool = False


class WriteDifference(NamedTuple):
    """The writes that a trial made twice, and those that it lacks, each as its name and its lines."""

    repeated: tuple[tuple[str, Lines], ...] = ()
    missing: tuple[tuple[str, Lines], ...] = ()

    @classmethod
    def of(cls, baseline: Iterable[Write], trial: Iterable[Write]) -> WriteDifference:
        expected = Counter(each[:3] for each in baseline)
        made: dict[tuple[str, Lines, str], list[Write]] = defaultdict(list)
        for write in trial:
            made[write[:3]].append(write)
        repeated = (
            key for key, each in made.items() if len(each) > expected[key] and _repeat(each)
        )
        missing = (key for key, count in expected.items() if len(made.get(key, ())) < count)
        return cls(*(tuple(dict.fromkeys(key[:2] for key in keys)) for keys in (repeated, missing)))


def work_of(item: object) -> str:
    return without_fresh_text(brief(item))


def writes_of(run: JobRun, baseline: JobRun) -> Iterator[Write]:
    """Yield a run's writes. If the baseline commits, a statement counts only once it is committed."""
    commits = any(call.name == "sql.commit" for call in baseline.calls)
    uncommitted: dict[Hashable, Write] = {}
    for call in run.calls:
        if call.details.purpose == FRAMEWORK or call.details.operation.reliable:
            continue
        if call.name == "sql.commit" and call.took_effect:
            yield from uncommitted.values()
        if call.name == "sql.commit" or (call.dependency == "sql" and call.error is not None):
            uncommitted.clear()
            if commits:
                continue
        if took_effect(call) and _is_write(call):
            is_harmless = _is_harmless_to_repeat(call)
            write = Write(call.name, call.details.lines, work_of(call.item), call, is_harmless)
            if commits and call.dependency == "sql":
                # A rollback is not a call, so a statement that comes again replaces the first.
                uncommitted[write[:3], brief(call.args)] = write
            else:
                yield write


def took_effect(call: Call) -> bool:
    """Return whether a call reached its service, and was not answered with an error status."""
    was_turned_away = not call.injected and call.outcome[:1] in ("4", "5")
    return call.took_effect and not was_turned_away


def _is_write(call: Call) -> bool:
    if call.name == "sql.execute":
        return Command.of(call.args[0]).writes
    return _READS.match(call.method) is None


def _is_harmless_to_repeat(call: Call) -> bool:
    if call.name == "sql.execute":
        return _HARMLESS_SQL.search(call.args[0]) is not None
    return call.dependency == "file" or _HARMLESS_METHODS.match(call.method) is not None


def _repeat(writes: list[Write]) -> bool:
    """Return whether two of these writes are the same request, and do not share an idempotency key."""
    requests: dict[str, list[str | None]] = defaultdict(list)
    for write in writes:
        if not write.is_harmless_to_repeat:
            call = write.call
            request = "" if call is None else without_fresh_text(request_of(call))
            requests[request].append(None if call is None else _idempotency_key(call))
    return any(len(keys) > 1 and (None in keys or len(set(keys)) > 1) for keys in requests.values())


def request_of(call: Call) -> str:
    operation = call.details.operation
    if call.dependency == "http":
        return repr(operation.keyed_write[0] if operation.keyed_write else operation.repeat_key)
    return ", ".join(
        map(brief, [*call.args, *(v for k, v in call.kwargs.items() if not _is_key(k))])
    )


def _idempotency_key(call: Call) -> str | None:
    if (keyed := call.details.operation.keyed_write) is not None:
        return keyed[1]
    keys = (
        repr(value) for name, value in call.kwargs.items() if _is_key(name) and value is not None
    )
    return next(keys, None)


def _is_key(keyword: str) -> bool:
    return keyword == "key" or "idempoten" in keyword.lower()
