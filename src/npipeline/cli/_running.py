"""Follows a run for a command: handles signals, and reports the result as text or JSON."""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

import click

from npipeline import (
    Checkpoint,
    NodeKind,
    NodeSpec,
    NPipelineError,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineGraph,
    RunReport,
    hookimpl,
)
from npipeline._runtime.nodes.drops import emptied_by_drops
from npipeline._text import counted, printable, without_secrets
from npipeline.cli._display import (
    COUNTS,
    counts_as_json,
    explain,
    is_closed_output,
    new_console,
    node_table,
)
from npipeline.cli._progress import LiveTable, ProgressLines, showing_logs
from npipeline.extend import describe_error

_EXIT_CODES = {"failed": 1, "invalid": 2}
_ALL_DROPPED = 3


class RunReporter:
    """Shows one run's progress, and then its result.

    Inside `running()`, run the pipeline with `plugins` and set `report`. Then call `finish()`.
    `owns_stdout` says that standard output carries the pipeline's data. `view` returns the part of
    a report to show, and `describe` returns the message for an error. `checkpoint` is the run's, if
    any. `progress` and `grace` are the command's options of those names.
    """

    def __init__(
        self,
        *,
        as_json: bool,
        verbose: bool,
        live: bool = True,
        owns_stdout: bool = False,
        view: Callable[[RunReport], RunReport] = lambda report: report,
        describe: Callable[[BaseException], str] = str,
        checkpoint: Checkpoint | None = None,
        progress: float | None = None,
        grace: float | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._as_json = as_json
        self._verbose = verbose
        self._owns_stdout = owns_stdout
        self._view = view
        self._describe = describe
        self._console = new_console(stderr=True)
        self._progress = LiveTable(self._console, live=live, view=view)
        self._signals = Signals(self._progress.notify, grace)
        self.error: BaseException | None = None
        self._graph: PipelineGraph | None = None
        self.plugins: list[object] = [self, self._progress, self._signals]
        if progress is not None and not self._progress.shows:
            self.plugins.append(ProgressLines(self._console, progress))
        self.report: RunReport | None = None

    @hookimpl(tryfirst=True)
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        self._graph = graph

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(showing_logs(self._console, verbose=self._verbose))
            if self._as_json and not self._owns_stdout:
                stack.enter_context(redirect_stdout(sys.stderr))  # a print must not spoil the JSON
            stack.callback(self._signals.restore)
            stack.callback(self._progress.close)
            try:
                yield
            except NPipelineError as error:
                if is_closed_output(error):
                    raise
                self.error, self.report = error, getattr(error, "report", None)
            except SystemExit as error:
                # The code of this exit might be 0, which would make an unfinished run look like a success.
                self.error = _Aborted(
                    f"A node called exit({error.code!r}), so the run is unfinished."
                )
                self.error.__cause__ = error
            # The runner does not wrap an error from a plugin's hook for the whole run.
            except Exception as error:
                if is_closed_output(error) or (self._graph is None and isinstance(error, OSError)):
                    raise
                self.error = _Aborted(f"The run ended with {describe_error(error)}")
                self.error.__cause__ = error

    @property
    def signal(self) -> int | None:
        """The number of the first signal that came during the run."""
        return self._signals.first

    def print_summary(self, notes: Iterable[str] = ()) -> None:
        """Print the result for people, with `notes` as further lines."""
        report, status = self.report and self._view(self.report), self.status
        all_dropped = self._all_dropped()
        if self._console.is_terminal and report is not None:
            self._console.print(node_table(report))
        lines = [*map(printable, [*self._verdict(status, report, all_dropped), *notes])]
        if self.error is not None and status != "cancelled":
            message = self._describe(self.error)
            lines.append(explain(self.error, verbose=self._verbose, message=message))
        for line in lines:
            self._console.print(line, soft_wrap=True)

    def finish(self, notes: Iterable[str] = (), **extra: Any) -> int:
        """Print the summary and any JSON, with `extra` as further keys. Return the exit code."""
        self.print_summary(notes)
        report, status = self.report and self._view(self.report), self.status
        all_dropped = self._all_dropped()
        if self._as_json:
            result = {
                "status": status,
                "error": self._error_as_json(),
                "all_dropped": bool(all_dropped),
            }
            click.echo(json.dumps(result | _report_as_json(report) | extra), err=self._owns_stdout)
        if status in _EXIT_CODES:
            return _EXIT_CODES[status]
        if status != "succeeded" and self._signals.first is not None:
            return 128 + self._signals.first
        # With no signal, the pipeline has ended, or has stopped or cancelled itself.
        return 1 if status == "cancelled" else _ALL_DROPPED if all_dropped else 0

    def _all_dropped(self) -> list[str]:
        if self.error is not None or self._graph is None or self.report is None:
            return []
        return _total_losses(self._graph, self.report)

    @property
    def status(self) -> str:
        if isinstance(self.error, PipelineCancelledError):
            return "cancelled"
        if isinstance(self.error, PipelineExecutionError | _Aborted):
            return "failed"
        if self.error is not None:
            return "invalid"
        return "stopped" if self.report is not None and self.report.stopped else "succeeded"

    def _verdict(
        self, status: str, report: RunReport | None, all_dropped: list[str]
    ) -> Iterator[str]:
        if report is None:
            return
        name, took, first = report.pipeline_name, f"{report.duration:.1f} s", self._signals.first
        if report.already_finished and self._checkpoint is not None:
            yield f"{name} had already finished the job {self._checkpoint.job!r}, so nothing ran."
            return
        if report.resumed is not None:
            yield f"{name} resumed its unfinished job from the last checkpoint."
        if status == "stopped":
            by = f" by {signal.Signals(first).name}" if first else ""
            yield f"{name} was stopped{by} after {took}: the input was not finished."
        elif status == "cancelled":
            yield f"{name} was cancelled after {took}: the input was not finished."
        elif status == "succeeded" and self._console.is_terminal and not all_dropped:
            yield f"{name} succeeded in {took}."
        yield from all_dropped
        for count, what in (("dead_lettered", "dead-lettered"), ("skipped", "skipped")):
            if total := sum(getattr(node, count) for node in report.nodes.values()):
                yield f"{counted(total, 'item')} {what}."
        for node_id, node in report.nodes.items():
            if node.held_back:
                fate = "left out of the output" if self._checkpoint is None else "in the checkpoint"
                yield f"The stop held back {counted(node.held_back, 'item')} in {node_id!r}: {fate}."
        if self._checkpoint is not None and status in ("stopped", "cancelled"):
            yield "Give the same command again to resume."

    def _error_as_json(self) -> dict[str, Any] | None:
        error = self.error
        if error is None:
            return None
        original = (
            error.__cause__ if isinstance(error, PipelineExecutionError | _Aborted) else error
        )
        node_id = getattr(error, "node_id", None)
        return {
            "type": type(original).__name__,
            "message": without_secrets(self._describe(error)),
            "node_id": node_id,
        }


def _total_losses(graph: PipelineGraph, report: RunReport) -> list[str]:
    """Return a sentence if the job dropped all its items, or else one for each sink that did."""
    counts = dict(report.nodes)
    for node_id, earlier in report.resumed.nodes.items() if report.resumed else ():
        if node_id in counts:
            totals = {n: getattr(earlier, n) + getattr(counts[node_id], n) for n in COUNTS}
            counts[node_id] = replace(earlier, **totals)
    emptied = emptied_by_drops(graph, counts)
    nodes = [node for node in graph.walk() if node.child is None]
    sinks = {node.id for node in nodes if node.kind is NodeKind.SINK}

    def ended_well(node: NodeSpec) -> bool:
        """Return whether the node saved an item, or used one up without an error."""
        own = counts[node.id]
        return bool(own.filtered or (own.received and (node.id in sinks or not own.emitted)))

    if sinks & emptied and not any(ended_well(node) for node in nodes if node.id not in emptied):
        return [f"{report.pipeline_name} dead-lettered or skipped every item that it read."]
    return [
        f"The sink {sink!r} dead-lettered or skipped every item that reached it."
        for sink in sorted(sinks)
        if not counts[sink].emitted and counts[sink].skipped + counts[sink].dead_lettered
    ]


class _Aborted(NPipelineError):
    """A node raised `SystemExit`, or a plugin raised an error as the run started or finished."""


def _report_as_json(report: RunReport | None) -> dict[str, Any]:
    if report is None:
        nothing = dict.fromkeys(("pipeline", "run_id", "duration", "resumed"))
        return nothing | {"already_finished": False, "nodes": {}}
    return {
        "pipeline": report.pipeline_name,
        "run_id": report.run_id,
        "duration": report.duration,
        "resumed": report.resumed
        and {
            "may_repeat": report.resumed.may_repeat,
            "nodes": counts_as_json(report.resumed.nodes),
        },
        "already_finished": report.already_finished,
        "nodes": counts_as_json(report.nodes),
    }


_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_BLOCKED_SECONDS = 0.5
_ECHO_SECONDS = 0.05


class Signals:
    """A plugin that handles signals from the start of the run until `restore()`.

    The first Ctrl-C or SIGTERM stops the run, the second cancels it, and the third kills the process.
    Before the run, a signal ends the command at once. `first` is the number of the first signal.
    `grace` seconds after a first SIGTERM, the run is cancelled as by a second.
    """

    def __init__(self, notify: Callable[[str], None], grace: float | None) -> None:
        self._grace = grace
        self.first: int | None = None
        self._notify = notify
        self._process_id = os.getpid()
        self._replaced: dict[int, Any] = {}

    @hookimpl
    def npipeline_run_started(self, context: PipelineContext) -> None:
        self._context, self._loop = context, asyncio.get_running_loop()
        self._handle(self._stop, *_SIGNALS)

    def restore(self) -> None:
        self._cancel_alarm()
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _handle(self, handler: Any, *numbers: int) -> None:
        for number in numbers:
            self._replaced.setdefault(number, signal.signal(number, handler))

    def _stop(self, number: int, frame: object) -> None:
        if os.getpid() != self._process_id:
            _in_forked_worker(number)
            return
        if self.first is not None:
            return
        self.first = number
        # We stop at once. The same Ctrl-C ends a program that pipes to us, and that must not look
        # like the end of the input.
        self._context.request_stop()
        # `timeout` and some launchers send one signal twice: to the process, and to its group.
        time.sleep(_ECHO_SECONDS)
        self._handle(self._cancel, *_SIGNALS)
        self._notify("Stopping: finishing the items already read. Ctrl-C again cancels.")
        if self._grace is not None and number == signal.SIGTERM and sys.platform != "win32":
            # An alarm comes even while a sync node blocks the event loop. A time of 0 would set none.
            self._handle(self._cancel, signal.SIGALRM)
            signal.setitimer(signal.ITIMER_REAL, max(self._grace - _ECHO_SECONDS, 0.001))

    def _cancel(self, number: int, frame: object) -> None:
        if os.getpid() != self._process_id:
            _in_forked_worker(number)
            return
        self._handle(signal.SIG_DFL, *_SIGNALS)
        self._context.cancellation_token.cancel()
        _kill_workers()
        self._notify("Cancelling. Ctrl-C again kills the process.")
        if sys.platform != "win32" and not self._loop.is_closed():
            # If the event loop gets no turn in this time, a sync node is blocking it.
            self._handle(_interrupt_blocked_node, signal.SIGALRM)
            signal.setitimer(signal.ITIMER_REAL, _BLOCKED_SECONDS)
            self._loop.call_soon_threadsafe(self._cancel_alarm)

    def _cancel_alarm(self) -> None:
        if sys.platform != "win32" and signal.SIGALRM in self._replaced:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _in_forked_worker(number: int) -> None:
    """Handle a signal in a worker that inherited our handlers: ignore Ctrl-C, and obey SIGTERM."""
    if number != signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _kill_workers() -> None:
    """Kill the worker processes. They ignore Ctrl-C, so they would hold up a cancelled run."""
    for worker in multiprocessing.active_children():
        worker.kill()


def _interrupt_blocked_node(number: int, frame: object) -> None:
    raise asyncio.CancelledError
