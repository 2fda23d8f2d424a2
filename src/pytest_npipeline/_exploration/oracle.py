"""Judges a run with a fault against the run without one."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import pytest

from npipeline import NO_ITEM, Fate, NodeKind
from pytest_npipeline._errors import ExplorationError, PipelineHangError
from pytest_npipeline._exploration.documents import steps_that_pass_their_input_on
from pytest_npipeline._exploration.omission import Omission
from pytest_npipeline._exploration.outputs import Comparison, Origins, sinks_of
from pytest_npipeline._exploration.report import FindingKind
from pytest_npipeline._exploration.trial import Trial
from pytest_npipeline._faults import Fault
from pytest_npipeline._mocks import COLLECTOR_ID
from pytest_npipeline._recording import NodeRecord, TimelineEvent
from pytest_npipeline._rendering import brief, brief_error
from pytest_npipeline._result import PipelineTestResult
from pytest_npipeline._run import FinishedRun

__tracebackhide__ = True


class Symptom(NamedTuple):
    """Symptoms of one kind and one `cause` are one finding."""

    kind: FindingKind
    cause: Hashable
    node_id: str
    message: str


class Oracle:
    def __init__(
        self,
        trial: Trial,
        check: Callable[[PipelineTestResult], object] | None,
        normalize: Callable[[Any], Any] | None,
    ) -> None:
        self._trial = trial
        self._check = check
        self.baseline = baseline = self._checked_baseline()
        again = self._checked_baseline()
        self._comparison = Comparison(baseline, normalize)
        for sink in sinks_of(baseline):
            if difference := self._comparison.difference(sink, again.recording.nodes[sink.spec.id]):
                raise ExplorationError(
                    f"Two runs with no fault differ: {_name(sink)} got {difference}. Remove ids and "
                    "timestamps with normalize=, reset fakes with "
                    "before_each=, and give items an __eq__."
                )
        self._fates = {
            (record.source_id, record.index): record.fate for record in baseline.recording.settled
        }
        self._usual_drops = set(map(_place, _drops(baseline)))
        self._usual_repeats = {
            (record.spec.id, repeat.key)
            for record in baseline.recording.nodes.values()
            for repeat in record.repeats()
        }
        self._usual_outputs = {
            (node_id, key): item for node_id, key, item in baseline.recording.emissions
        }
        self._skips_nothing = steps_that_pass_their_input_on(baseline.graph)
        self._unsteady_nodes = set(self._changed_nodes(again))

    def symptoms(self, run: FinishedRun, fault: Fault) -> list[Symptom]:
        """The likeliest cause first: what follows it may be only its consequence."""
        if isinstance(run.error, PipelineHangError):
            stuck = run.error.node_ids
            return [
                Symptom("hang", stuck[:1], stuck[0] if stuck else fault.node_id, str(run.error))
            ]
        found = list(self._repeated(run))
        if run.error is None:
            # The check goes first: judging the outputs may take another run, which resets the fakes.
            failed_check = self._failed_check(run, fault.node_id)
            drops = [drop for drop in _drops(run) if _place(drop) not in self._usual_drops]
            found += [*self._lost(run, drops), *self._diverged(run, drops)]
            found += [failed_check] if failed_check else []
        return found

    def leak(self, run: FinishedRun, fault: Fault) -> Symptom | None:
        left = PipelineTestResult(run).leaked_tasks
        for name in PipelineTestResult(self.baseline).leaked_tasks:
            if name in left:
                left.remove(name)
        if not left or isinstance(run.error, PipelineHangError):
            return None
        message = (
            f"The task {left[0]}() was still running when the run ended. "
            "Cancel it in a finally or __aexit__."
        )
        return Symptom("leak", left[0], fault.node_id, message)

    def _checked_baseline(self) -> FinishedRun:
        run = self._trial.run_without_faults()
        if failed := self._failed_check(run, ""):
            raise ExplorationError(
                f"With no fault injected, {failed.message}\nReset fakes with before_each=."
            )
        return run

    def _repeated(self, run: FinishedRun) -> Iterator[Symptom]:
        for node_id, record in run.recording.nodes.items():
            repeats = [] if record.spec.idempotent else record.repeats()
            for repeat in [
                each for each in repeats if (node_id, each.key) not in self._usual_repeats
            ][:1]:
                message = (
                    f"{node_id!r} did its work twice for {brief(repeat.item)}. "
                    "Make that harmless, for example "
                    "with an idempotency key, and say so with idempotent=True; or do not retry over it."
                )
                yield Symptom("repeated", node_id, node_id, message)

    def _lost(self, run: FinishedRun, drops: list[TimelineEvent]) -> Iterator[Symptom]:
        usual = self.baseline.report.nodes
        for drop in drops:
            # The counts leave out a skip that a composite's retry undid.
            if (
                drop.kind != "skip"
                or drop.node_id in self._skips_nothing
                or run.report.nodes[drop.node_id].skipped <= usual[drop.node_id].skipped
            ):
                continue
            fates = {self._fates.get(origin) for origin in _origins_of([drop])}
            if fates & {Fate.SAVED, Fate.DEAD_LETTERED} or self._differences(
                self.baseline, run, frozenset()
            ):
                assert drop.error is not None
                rule = f"The rule {drop.rule}" if drop.rule else "The policy"
                message = (
                    f"{rule} of {drop.node_id!r} skipped {brief(drop.item)} "
                    f"after {brief_error(drop.error)}, and "
                    "the run succeeded without it. Dead-letter it instead, or "
                    "skip only errors that mean a bad item."
                )
                yield Symptom(
                    "lost", drop.rule.location if drop.rule else drop.node_id, drop.node_id, message
                )
                return

    def _diverged(self, run: FinishedRun, drops: list[TimelineEvent]) -> Iterator[Symptom]:
        differences = self._differences(self.baseline, run, _origins_of(drops))
        culprits: list[str] = []
        if drops:
            differences, culprits = self._beyond_the_drops(run, drops, differences)
        for sink_id, difference in list(differences.items())[:1]:
            changed = (
                node_id
                for node_id in culprits or self._changed_nodes(run)
                if node_id not in self._unsteady_nodes
            )
            node_id = next(changed, sink_id)
            start = (
                ""
                if node_id == sink_id
                else f" The first output to change was that of {node_id!r}."
            )
            message = (
                f"{_name(run.recording.nodes[sink_id])} got {difference}, "
                f"and the run succeeded.{start} "
                "Look for state that a failed attempt leaves behind."
            )
            yield Symptom("diverged", node_id, node_id, message)

    def _beyond_the_drops(
        self, run: FinishedRun, drops: list[TimelineEvent], differences: dict[str, str]
    ) -> tuple[dict[str, str], list[str]]:
        """The differences that a run without the dropped items does not explain, and who made them.

        A batch, a total or a stream mixes the dropped item with the others, so that little is left
        to compare at the sink. A transform that answers one input in a new way still shows the bug.
        """
        suspects = [
            place
            for place in _new_answers(run, self.baseline)
            if place[0] not in self._unsteady_nodes
        ]
        if not differences and not suspects:
            return {}, []
        without = self._trial.run(plugin=Omission(run.recording, drops))
        if without.error is not None:
            return differences, []
        confirmed = set(_new_answers(run, without))
        culprits = [place[0] for place in suspects if place in confirmed]
        if culprits and not differences:
            changed = self._differences(self.baseline, run, frozenset())
            unexplained = self._differences(without, run, frozenset())
            return {sink: text for sink, text in unexplained.items() if sink in changed}, culprits
        unexplained = self._differences(without, run, _origins_of(drops))
        return {sink: text for sink, text in differences.items() if sink in unexplained}, culprits

    def _differences(
        self, expected: FinishedRun, actual: FinishedRun, dropped: Origins
    ) -> dict[str, str]:
        found = {
            sink.spec.id: self._comparison.difference(
                sink, actual.recording.nodes[sink.spec.id], dropped
            )
            for sink in sinks_of(expected)
        }
        return {sink_id: text for sink_id, text in found.items() if text}

    def _changed_nodes(self, run: FinishedRun) -> Iterator[str]:
        # After a drop, batches rightly have new keys. Otherwise a new key is a new output.
        has_drops = bool(_drops(run))
        for node_id, key, item in run.recording.emissions:
            usual = self._usual_outputs.get((node_id, key), item if has_drops else NO_ITEM)
            if not _is_same(usual, item):
                yield node_id

    def _failed_check(self, run: FinishedRun, node_id: str) -> Symptom | None:
        if self._check is None:
            return None
        try:
            verdict = self._check(PipelineTestResult(run))
        except (Exception, pytest.fail.Exception) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[min(1, len(frames) - 1)]
            message = f"check failed at line {frame.lineno}, `{frame.line}`: {brief_error(error)}"
            return Symptom("check", (frame.filename, frame.lineno), node_id, message)
        if inspect.iscoroutine(verdict):
            verdict.close()
            raise ExplorationError(
                "check= is async, so it would never run. Make it a sync function."
            )
        return (
            Symptom("check", None, node_id, "check returned False.") if verdict is False else None
        )


def _new_answers(run: FinishedRun, other: FinishedRun) -> Iterator[tuple[str, Hashable]]:
    """The transforms and items where both runs had the same input, and gave another output."""
    outputs = {(node_id, key): item for node_id, key, item in other.recording.emissions}
    for node_id, key, item in run.recording.emissions:
        record = run.recording.nodes[node_id]
        if (
            record.spec.kind is NodeKind.TRANSFORM
            and not _is_same(outputs.get((node_id, key), item), item)
            and key in record.arrived
            and _is_same(record.arrived[key], other.recording.nodes[node_id].arrived[key])
        ):
            yield node_id, key


def _is_same(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):  # such as an array, which has no single truth
        return False


def _drops(run: FinishedRun) -> list[TimelineEvent]:
    return [event for event in run.recording.timeline if event.kind in ("skip", "dead_letter")]


def _place(drop: TimelineEvent) -> Hashable:
    return drop.node_id, drop.kind, drop.provenance.key if drop.provenance else None


def _origins_of(drops: list[TimelineEvent]) -> Origins:
    return frozenset().union(*(drop.provenance.origins() for drop in drops if drop.provenance))


def _name(sink: NodeRecord) -> str:
    return "The output" if sink.spec.id == COLLECTOR_ID else repr(sink.spec.id)
