"""What a harness run gives back, and the assertions on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from npipeline import (
    ConfigurationError,
    DeadLetter,
    Fate,
    NodeKind,
    NodeReport,
    PipelineContext,
    PipelineExecutionError,
    UnknownNodeError,
)
from pytest_npipeline import _rendering as render
from pytest_npipeline._comparing import in_order_of
from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._injection import is_within
from pytest_npipeline._mocks import COLLECTOR_ID, WRAPPER_ID, WRAPPER_IDS
from pytest_npipeline._recording import NodeRecord, TimelineEvent
from pytest_npipeline._run import FinishedRun

__tracebackhide__ = True


class PipelineTestResult:
    """One run. Each `should_` method returns the result, or raises `AssertionError`."""

    def __init__(self, run: FinishedRun) -> None:
        self._run = run
        self._recording = run.recording
        self._outcome_was_seen = any(
            armed.fault.expect == "fail" for armed in run.recording.injector.armed
        )

    @property
    def success(self) -> bool:
        return self.error is None

    @property
    def error(self) -> BaseException | None:
        """What the runner raised, or `PipelineHangError`."""
        self._outcome_was_seen = True
        return self._run.error

    @property
    def node_errors(self) -> list[BaseException]:
        """Every exception that a node raised, those that a policy handled too."""
        return list(self._recording.errors)

    @property
    def output(self) -> list[Any]:
        """What the only sink took, or what a sub-pipeline put out."""
        return list(self._sink(None).outputs)

    @property
    def dead_letters(self) -> list[DeadLetter]:
        return list(self._recording.dead_letters)

    @property
    def nodes(self) -> Mapping[str, NodeReport]:
        reports = self._run.report.nodes.items()
        return {node_id: report for node_id, report in reports if node_id not in WRAPPER_IDS}

    @property
    def context(self) -> PipelineContext:
        return self._recording.context

    @property
    def duration(self) -> float:
        """Virtual seconds."""
        return self._run.ending.duration

    @property
    def timeline(self) -> list[TimelineEvent]:
        return [event for event in self._recording.timeline if event.node_id not in WRAPPER_IDS]

    @property
    def leaked_tasks(self) -> list[str]:
        """The coroutines of the tasks that outlived the run, which `run()` then cancelled."""
        tasks = self._run.ending.leaked_tasks
        return sorted(getattr(task.get_coro(), "__qualname__", "") for task in tasks)

    def inputs_of(self, node_id: str) -> list[Any]:
        """The items that reached a node, as they arrived. A retry is no new arrival."""
        return list(self._node(node_id).inputs)

    def outputs_of(self, node_id: str) -> list[Any]:
        """The items that left a node, as they left. For a sink, those that it took."""
        return list(self._node(node_id).outputs)

    def child_contexts(self, node_id: str | None = None) -> list[PipelineContext]:
        """A composite's contexts, one per attempt. With no id, those of a sub-pipeline tested alone."""
        if node_id is None and WRAPPER_ID not in self._recording.nodes:
            raise ConfigurationError("child_contexts() needs the id of a composite.")
        node = self._recording.nodes[WRAPPER_ID] if node_id is None else self._node(node_id)
        if node.spec.kind is not NodeKind.COMPOSITE:
            raise ConfigurationError(
                f"{node_id!r} is not a composite, or is mocked, so it has no children."
            )
        return list(node.child_contexts)

    def should_be_successful(self) -> Self:
        if self.error is not None:
            self._fail(f"The run should have succeeded. {self._ending()}")
        return self

    def should_fail(
        self, error_type: type[BaseException] | None = None, node: str | None = None
    ) -> Self:
        """`error_type` is the original error's; `node` is where it arose, or a composite around that."""
        if isinstance(error_type, str):
            raise ConfigurationError(
                f"should_fail() takes an error class first. For a node, write node={error_type!r}."
            )
        if node is not None:
            self._node(node)
        error = self.error
        if error is None:
            self._fail("The run should have failed, but it succeeded.")
        if isinstance(error, PipelineHangError) and error_type is not PipelineHangError:
            self._fail(f"The run should have failed, but it hung. {error}")
        original = error.__cause__ if isinstance(error, PipelineExecutionError) else error
        if error_type is not None and not isinstance(original, error_type):
            name = getattr(error_type, "__name__", error_type)
            self._fail(f"The run should have failed with {name}. {self._ending()}")
        if node is not None and not any(
            is_within(failed, node) for failed in self._run.failed_node_ids
        ):
            self._fail(f"The run should have failed at {node!r}. {self._ending()}")
        return self

    def should_have_no_errors(self) -> Self:
        """Not even one that a policy handled."""
        self.should_be_successful()
        if errors := self.node_errors:
            self._fail(f"No node should have raised, but there were {len(errors)} errors.")
        return self

    def should_output(
        self, items: Iterable[Any], sink: str | None = None, ordered: bool = True
    ) -> Self:
        """The output of a failed run counts only after the test has looked at the failure."""
        record, expected = self._sink(sink), list(items)
        if self._run.error is not None and not self._outcome_was_seen:
            self._fail(f"The run failed; if it should, call should_fail() first. {self._ending()}")
        actual = record.outputs if ordered else in_order_of(expected, record.outputs)
        if actual != expected:
            place = (
                "The sub-pipeline's output"
                if record.spec.id == COLLECTOR_ID
                else f"What {record.spec.id!r} took"
            )
            order = "" if ordered else ", in any order"
            self._fail(
                f"{place} (left) is not what was expected (right){order}.",
                *render.difference(actual, expected),
            )
        return self

    def should_lose_nothing(self, allow_dead_letters: bool = False) -> Self:
        """Items were read, to the end, and none was skipped, left unfinished or dead-lettered."""
        settled, nodes = self._recording.settled, self._run.report.nodes
        if self.error is not None:
            self._fail(
                f"Nothing should have been lost, but the run did not finish. {self._ending()}"
            )
        if not settled:
            self._fail("No item was read, so the run shows nothing about loss.")
        losses = [f"{node_id!r} skipped {r.skipped}" for node_id, r in nodes.items() if r.skipped]
        if not allow_dead_letters:
            losses += [
                f"{node_id!r} dead-lettered {r.dead_lettered}"
                for node_id, r in nodes.items()
                if r.dead_lettered
            ]
        if unfinished := [record.item for record in settled if record.fate is Fate.UNFINISHED]:
            losses.append(
                f"{len(unfinished)} were read and left unfinished, first {render.brief(unfinished[0])}"
            )
        if losses:
            self._fail(
                f"Nothing should have been lost, but of {len(settled)} items {'; '.join(losses)}."
            )
        return self

    def should_repeat_nothing(self) -> Self:
        """No node that is not `idempotent` completed twice for one item. Sinks are not, by default."""
        records = [each for each in self._recording.nodes.values() if not each.spec.idempotent]
        if not any(record.completions for record in records):
            self._fail("No item reached a node that is not idempotent, so the run shows nothing.")
        for record in records:
            for repeat in record.repeats():
                self._fail(
                    f"{record.spec.id!r} did its work twice for {render.brief(repeat.item)}."
                )
        return self

    def should_have_retried(self, node_id: str, times: int | None = None) -> Self:
        return self._should_have(node_id, "retried", self._report(node_id).retries, times)

    def should_have_restarted(self, node_id: str, times: int | None = None) -> Self:
        return self._should_have(node_id, "restarted", self._report(node_id).restarts, times)

    def should_have_opened_circuit(self, node_id: str, times: int | None = None) -> Self:
        return self._should_have(
            node_id, "opened its circuit", self._report(node_id).circuit_opens, times
        )

    def should_have_dead_lettered(self, node_id: str, times: int | None = None) -> Self:
        """Counts the letters that this node decided on, or whose error it raised."""
        self._node(node_id)
        count = sum(
            node_id in (each.decision_node_id, each.origin_node_id) for each in self.dead_letters
        )
        return self._should_have(node_id, "dead-lettered", count, times)

    def describe(self) -> str:
        """The nodes' counts, the timeline and the last error's own lines, as a failed assertion shows."""
        sections = [
            render.node_table(self.nodes),
            render.timeline(self.timeline),
            self._users_lines(),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def __repr__(self) -> str:
        error = self._run.error
        return f"<PipelineTestResult: {'success' if error is None else render.brief_error(error)}>"

    def _should_have(self, node_id: str, verb: str, count: int, times: int | None) -> Self:
        if count != times if times is not None else not count:
            wanted = "at least once" if times is None else _times(times)
            self._fail(f"{node_id!r} should have {verb} {wanted}, but did so {_times(count)}.")
        return self

    def _node(self, node_id: str) -> NodeRecord:
        if node_id not in self._recording.nodes:
            raise UnknownNodeError.for_id(node_id, self.nodes)
        return self._recording.nodes[node_id]

    def _report(self, node_id: str) -> NodeReport:
        return self._run.report.nodes[self._node(node_id).spec.id]

    def _sink(self, node_id: str | None) -> NodeRecord:
        sinks = [node.id for node in self._run.graph.nodes if node.kind is NodeKind.SINK]
        listing = ", ".join(map(repr, sinks))
        if node_id is None and len(sinks) > 1:
            raise ConfigurationError(
                f"There are several sinks: {listing}. Use outputs_of(id), or should_output(items, sink=id)."
            )
        record = self._node(sinks[0] if node_id is None else node_id)
        if record.spec.kind not in (NodeKind.SINK, NodeKind.COMPOSITE_OUTPUT):
            raise ConfigurationError(
                f"{node_id!r} is not a sink. Use one of {listing}, or outputs_of()."
            )
        return record

    def _ending(self) -> str:
        return str(self._run.error)

    def _users_lines(self) -> list[str]:
        failed, error, records = self._run.failed_node_ids, self._run.error, self._recording.nodes
        if error is not None and failed:
            return list(render.users_lines(error.__cause__ or error, records[failed[0]].spec))
        for last in self._recording.errors[-1:]:
            first_seen = (event for event in self._recording.timeline if event.error is last)
            return list(render.users_lines(last, records[next(first_seen).node_id].spec))
        return []

    def _fail(self, *headline: str) -> NoReturn:
        raise AssertionError("\n".join([*headline, "", self.describe()]))


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
