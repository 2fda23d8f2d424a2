"""Finds the work that a trial of `explore()` did twice, or would do twice in a replay."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_npipeline._jobs.job import Job, Repeat
from pytest_npipeline._jobs.symptoms import Symptom
from pytest_npipeline._support.ids import is_within
from pytest_npipeline._support.text import brief
from pytest_npipeline._watching.call import Call
from pytest_npipeline._watching.finished import FinishedRun
from pytest_npipeline._watching.recording import NodeRecord

_ADVICE = (
    "Make that harmless, for example with an idempotency key, and say so with idempotent=True; "
    "or do not retry over it."
)
_ADVICE_FOR_HTTP = "Send one that comes from the item, so that it is the same in every attempt."


class RepeatJudge:
    """At the `judged` nodes a check or a fake's state says what harms, and not `idempotent=`."""

    def __init__(self, usual: Job, judged: set[str]) -> None:
        self._usual = usual.first
        self._judged = judged
        self._excused = {
            (each.node_id, each.key) for each in (*usual.repeated_calls(), *usual.repeated_work())
        }

    def symptoms(self, job: Job) -> list[Symptom]:
        """At most one for each node."""
        found: dict[str, str] = {}
        for repeat in filter(self._is_new, job.repeated_calls()):
            found.setdefault(repeat.node_id, f"{repeat} {_ADVICE_FOR_HTTP}")
        for repeat in filter(self._is_new, [*job.repeated_work(), *self._after_lost_reply(job)]):
            # A rerun passes every node again, so only what can be seen outside counts then.
            is_judged = repeat.node_id in self._judged or (repeat.key is None and self._judged)
            if not is_judged:
                found.setdefault(repeat.node_id, f"{repeat} {_ADVICE}")
        for repeat in self._done_and_dead_lettered(job):
            found.setdefault(
                repeat.node_id,
                f"{repeat.node_id!r} did its work for {brief(repeat.item)}, which was then "
                f"dead-lettered, so a replay would do it again. {_ADVICE}",
            )
        return [Symptom("repeated", node_id, text, node_id) for node_id, text in found.items()]

    def _is_new(self, repeat: Repeat) -> bool:
        return (repeat.node_id, repeat.key) not in self._excused

    def _at_risk(self, run: FinishedRun) -> Iterator[NodeRecord]:
        for node_id, record in run.recording.nodes.items():
            if not (record.spec.idempotent or node_id in self._judged or node_id in run.drafting):
                yield record

    def _finished_by_lost_reply(self, job: Job) -> Iterator[Call]:
        """Struck calls that were a node's last for their item, and took effect."""
        at_risk = {record.spec.id for record in self._at_risk(job.first)}
        for strike in job.first.strikes_of(job.faults or ()):
            call = strike.call
            if (
                call is None
                or call.node_id not in at_risk
                or not (call.took_effect and call.injected)
            ):
                continue
            same_item = [
                each
                for each in self._usual.calls_within(call.node_id)
                if each.details.key == call.details.key
            ]
            # HTTP says for itself which requests are safe to repeat.
            is_http = bool(call.details.operation.statuses)
            if same_item and same_item[-1].details.lines == call.details.lines and not is_http:
                yield from [call] if same_item[-1].name == call.name else []

    def _after_lost_reply(self, job: Job) -> Iterator[Repeat]:
        for call in self._finished_by_lost_reply(job):
            later = job.first.calls_within(call.node_id)
            if any(
                (each.name, each.details.key) == (call.name, call.details.key)
                and each.details.order > call.details.order
                and each.took_effect
                for each in later
            ):
                yield Repeat(call.node_id, call.details.key, call.item)

    def _done_and_dead_lettered(self, job: Job) -> Iterator[Repeat]:
        run = job.first
        done = [
            (record.spec.id, each.provenance.key, each.origins, each.item)
            for record in self._at_risk(run)
            for each in record.completions
            if each.provenance is not None
        ]
        done += [
            (call.node_id, call.details.key, call.details.origins, call.item)
            for call in self._finished_by_lost_reply(job)
        ]
        for letter in run.recording.decisions("dead_letter"):
            if letter.provenance is None or letter.error is None:
                continue
            if not run.is_caused_by(letter.error, job.faults or ()):
                continue
            for node_id, key, origins, item in done:
                is_own = node_id == letter.node_id and key == letter.provenance.key
                is_inner = node_id != letter.node_id and is_within(node_id, letter.node_id)
                if is_own or (is_inner and origins & letter.provenance.origins()):
                    yield Repeat(node_id, key, item)
