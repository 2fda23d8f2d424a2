"""Defines the result of a harness run, and the assertions on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from npipeline import (
    ConfigurationError,
    DeadLetter,
    Fate,
    NodeReport,
    PipelineContext,
    PipelineExecutionError,
    PipelineValidationError,
    UnknownNodeError,
)
from npipeline._text import brief, without_secrets
from npipeline.extend import NodeKind, NodeSpec
from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.rendering import difference, node_table, timeline, users_lines
from pytest_npipeline._harness.setup import COLLECTOR_ID, WRAPPER_ID, is_harness_node, is_within
from pytest_npipeline._interception.call import Call
from pytest_npipeline._support.comparing import in_order_of, same
from pytest_npipeline._support.text import brief_error

__tracebackhide__ = True

_WRAPPING_ERRORS = (PipelineExecutionError, PipelineValidationError)


class PipelineTestResult:
    """What a run did. Each `should_` method returns the result, or raises `AssertionError`.

    In a trial of a sweep it describes the whole job: the run, its reruns, and the replay.

    A failed run leaves items out, so reading its outputs, inputs or dead letters raises
    `AssertionError` until the test has looked at `should_fail()`, `success` or `error`. The result
    of a failed run is false, unless `should_fail()` has accepted it.
    """

    def __init__(self, outcome: PipelineOutcome) -> None:
        self._outcome = outcome
        self._failure_was_seen = any(
            armed.fault.expect == "fail" for armed in outcome.first.injector.armed
        )
        self._failure_was_accepted = False

    def __bool__(self) -> bool:
        return self.success or self._failure_was_accepted

    @property
    def success(self) -> bool:
        """Whether the run, or in a trial the last run, ended without an error."""
        return self.error is None

    @property
    def error(self) -> BaseException | None:
        """What the runner raised, or a `PipelineHangError`, `InjectedCrash` or `SharedItemError`."""
        self._failure_was_seen = True
        return self._outcome.last.error

    @property
    def node_errors(self) -> list[BaseException]:
        """Every exception that a node raised, including those that a policy handled."""
        return [error for run in self._outcome.runs for error in run.recording.errors]

    @property
    def output(self) -> list[Any]:
        """The items that the only sink took without raising, with repeats, or a sub-pipeline's output."""
        return self.outputs_of(self._sink(None).id)

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The dead letters that were written, except those that a trial replayed."""
        self._refuse_unseen_failure()
        return self._outcome.dead_letters()

    @property
    def calls(self) -> list[Call]:
        """The watched calls, in the order in which they began."""
        return [call for run in self._outcome.runs for call in run.listed_calls]

    @property
    def nodes(self) -> Mapping[str, NodeReport]:
        """Each node's counts, by its id."""
        reports = self._outcome.reports().items()
        return {node_id: report for node_id, report in reports if not is_harness_node(node_id)}

    @property
    def context(self) -> PipelineContext:
        """The run's context. After a rerun, this is the context of the last rerun."""
        return self._outcome.main.recording.context

    @property
    def duration(self) -> float:
        """The length of the run in virtual seconds."""
        return sum(run.ending.duration for run in self._outcome.runs)

    @property
    def timeline(self) -> list[TimelineEvent]:
        """Attempts that succeeded, faults, decisions and breaker states, in the order of time."""
        shown = self.nodes
        events = (event for run in self._outcome.runs for event in run.recording.timeline)
        return [event for event in events if event.node_id in shown]

    @property
    def leaked_tasks(self) -> list[str]:
        """The coroutine names of the tasks that outlived the run. `run()` has cancelled those tasks."""
        return sorted(name for run in self._outcome.runs for name in run.leaked_tasks)

    def inputs_of(self, node_id: str) -> list[Any]:
        """Return the items that reached a node, as they were on arrival. A retry does not add one."""
        records = self._outcome.records_of(self._node(node_id).id)
        self._refuse_unseen_failure()
        return [item for record in records for item in record.inputs]

    def outputs_of(self, node_id: str) -> list[Any]:
        """Return the items that left a node, as they were then. For a sink, return those that it took."""
        node = self._node(node_id)
        self._refuse_unseen_failure()
        return self._outcome.output_of(node.id)

    def child_contexts(self, node_id: str | None = None) -> list[PipelineContext]:
        """Return a composite's contexts, one for each attempt.

        Omit the id for a sub-pipeline tested alone.
        """
        if node_id is None and WRAPPER_ID not in self._built().recording.nodes:
            raise ConfigurationError("child_contexts() needs the id of a composite.")
        node = self._node(WRAPPER_ID if node_id is None else node_id)
        if node.kind is not NodeKind.COMPOSITE:
            raise ConfigurationError(
                f"{node_id!r} is not a composite, or is mocked, so it has no children."
            )
        return [
            child for each in self._outcome.records_of(node.id) for child in each.child_contexts
        ]

    def should_be_successful(self) -> Self:
        """Assert that the run ended without an error. A policy may have handled some errors."""
        if self.error is not None:
            self._fail(f"The run should have succeeded. {self._ending()}")
        return self

    def should_fail(
        self, error_type: type[BaseException] | None = None, node: str | None = None
    ) -> Self:
        """Assert that the run failed.

        `error_type` is the class of the original error. `node` is the node where the error arose,
        or a composite around that node. A hang passes only as `PipelineHangError`.
        """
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
        original = error.__cause__ if isinstance(error, _WRAPPING_ERRORS) else error
        if error_type is not None and not isinstance(original, error_type):
            name = getattr(error_type, "__name__", error_type)
            self._fail(f"The run should have failed with {name}. {self._ending()}")
        if node is not None and not any(
            is_within(failed, node) for failed in self._outcome.last.failed_node_ids
        ):
            self._fail(f"The run should have failed at {node!r}. {self._ending()}")
        self._failure_was_accepted = True
        return self

    def should_have_no_errors(self) -> Self:
        """Assert that the run succeeded, and that no node raised an error, even one that was handled."""
        self.should_be_successful()
        if errors := self.node_errors:
            self._fail(f"No node should have raised, but there were {len(errors)} errors.")
        return self

    def should_output(
        self, items: Iterable[Any], sink: str | None = None, ordered: bool = True
    ) -> Self:
        """Assert that the sink took these items. Arrays, frames and NaN compare by their contents.

        The output of a failed run counts only after the test has looked at the failure. After a
        trial's replay, order is ignored.
        """
        node, expected = self._sink(sink), list(items)
        self._refuse_unseen_failure()
        ordered = ordered and not self._outcome.replayed
        actual = self._outcome.output_of(node.id)
        actual = actual if ordered else in_order_of(expected, actual)
        if not same(actual, expected):
            place = (
                "The sub-pipeline's output" if node.id == COLLECTOR_ID else f"What {node.id!r} took"
            )
            order = "" if ordered else ", in any order"
            self._fail(
                f"{place} (left) is not what was expected (right){order}.",
                *difference(actual, expected),
            )
        return self

    def should_lose_nothing(
        self, allow_dead_letters: bool = False, allow_stop: bool = False
    ) -> Self:
        """Assert that the input was read to its end, and no item was skipped, unfinished or dead-lettered.

        A failed run, and one that read no item, fail this assertion too. So does a stop, which
        leaves input unread, unless `allow_stop` is set.
        """
        outcome, nodes = self._outcome, self._outcome.reports()
        settled = [record for run in outcome.runs for record in run.recording.settled]
        if self.error is not None:
            self._fail(
                f"Nothing should have been lost, but the run did not finish. {self._ending()}"
            )
        if outcome.main.report.stopped and not allow_stop:
            self._fail(
                "Nothing should have been lost, but a stop ended the run before the end of its "
                "input. If the source is endless, or the stop is meant, pass allow_stop=True."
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
        # Only the last run counts, because a rerun reads again what an earlier run left unfinished.
        last = outcome.main.recording.settled
        if unfinished := [record.item for record in last if record.fate is Fate.UNFINISHED]:
            losses.append(
                f"{len(unfinished)} were read and left unfinished, first {brief(unfinished[0])}"
            )
        if losses:
            self._fail(
                f"Nothing should have been lost, but of {len(settled)} items {'; '.join(losses)}."
            )
        return self

    def should_repeat_nothing(self) -> Self:
        """Assert that no node did its work twice for one item, unless the node is `idempotent`.

        Sinks are not idempotent by default. An item that a resumed source gives again counts as
        the same item. This also fails if a POST or PATCH with no `Idempotency-Key` reached its
        server twice for one item.
        """
        for repeat in self._outcome.repeats():
            self._fail(str(repeat))
        if not self._outcome.could_repeat():
            self._fail("No item reached a node that is not idempotent, so the run shows nothing.")
        return self

    def should_have_retried(self, node_id: str, times: int | None = None) -> Self:
        """Assert that the node was retried exactly `times` times or, by default, at least once."""
        return self._should_have(node_id, "retried", self._report(node_id).retries, times)

    def should_have_restarted(self, node_id: str, times: int | None = None) -> Self:
        """Assert that the node was restarted exactly `times` times or, by default, at least once."""
        return self._should_have(node_id, "restarted", self._report(node_id).restarts, times)

    def should_have_opened_circuit(self, node_id: str, times: int | None = None) -> Self:
        """Assert that the node's breaker opened exactly `times` times or, by default, at least once."""
        return self._should_have(
            node_id, "opened its circuit", self._report(node_id).circuit_opens, times
        )

    def should_have_dead_lettered(self, node_id: str, times: int | None = None) -> Self:
        """Assert that the node caused exactly `times` dead letters or, by default, at least one.

        A dead letter counts if this node's policy decided on it, or if this node raised its error.
        """
        self._node(node_id)
        written = self._outcome.dead_letters()
        count = sum(node_id in (each.decision_node_id, each.origin_node_id) for each in written)
        return self._should_have(node_id, "dead-lettered", count, times)

    def describe(self) -> str:
        """Return the nodes' counts, the timeline and the last error's lines, as a failed assertion does."""
        sections = [
            node_table(self.nodes),
            timeline(self.timeline),
            self._users_lines(),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def __repr__(self) -> str:
        error = self._outcome.last.error
        return f"<PipelineTestResult: {'success' if error is None else brief_error(error)}>"

    def _refuse_unseen_failure(self) -> None:
        if self._outcome.last.error is not None and not self._failure_was_seen:
            self._fail(f"The run failed; if it should, call should_fail() first. {self._ending()}")

    def _should_have(self, node_id: str, verb: str, count: int, times: int | None) -> Self:
        if times == 0:  # A failed run may have ended before it reached the node.
            self._refuse_unseen_failure()
        if count != times if times is not None else not count:
            wanted = "at least once" if times is None else _times(times)
            self._fail(f"{node_id!r} should have {verb} {wanted}, but did so {_times(count)}.")
        return self

    def _built(self) -> PipelineRun:
        """Return the first run that got past `define`."""
        built = [run for run in self._outcome.runs if run.graph.nodes]
        if not built:
            self._fail(f"The run failed before it had any node. {self._ending()}")
        return built[0]

    def _node(self, node_id: str) -> NodeSpec:
        records = self._built().recording.nodes
        if node_id not in records:
            raise UnknownNodeError.for_id(node_id, self.nodes)
        return records[node_id].spec

    def _report(self, node_id: str) -> NodeReport:
        return self._outcome.reports()[self._node(node_id).id]

    def _sink(self, node_id: str | None) -> NodeSpec:
        sinks = [node.id for node in self._built().graph.nodes if node.kind is NodeKind.SINK]
        listing = ", ".join(map(repr, sinks))
        if node_id is None and len(sinks) > 1:
            raise ConfigurationError(
                f"There are several sinks: {listing}. Use outputs_of(id), or should_output(items, sink=id)."
            )
        node = self._node(sinks[0] if node_id is None else node_id)
        if node.kind not in (NodeKind.SINK, NodeKind.COMPOSITE_OUTPUT):
            raise ConfigurationError(
                f"{node_id!r} is not a sink. Use one of {listing}, or outputs_of()."
            )
        return node

    def _ending(self) -> str:
        return without_secrets(str(self._outcome.last.error))

    def _users_lines(self) -> list[str]:
        run = self._outcome.last
        failed, error, records = run.failed_node_ids, run.error, run.recording.nodes
        if error is not None and failed and failed[0] in records:
            return list(users_lines(error.__cause__ or error, records[failed[0]].spec))
        for last in run.recording.errors[-1:]:
            for event in run.recording.timeline:
                if event.error is last:
                    return list(users_lines(last, records[event.node_id].spec))
        return []

    def _fail(self, *headline: str) -> NoReturn:
        raise AssertionError("\n".join([*headline, "", self.describe()]))


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
