"""Runs a pipeline for a command, and says how it went: to a person, or as JSON."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from npipeline import NPipelineError, PipelineCancelledError, PipelineExecutionError, RunReport
from npipeline.cli._display import counted, new_console, node_table, plain
from npipeline.cli._problems import explain, is_closed_output
from npipeline.cli._progress import Progress, showing_logs
from npipeline.cli._signals import Signals

_EXIT_CODES = {"succeeded": 0, "failed": 1, "invalid": 2}


class Watch:
    """Give the runner `plugins` inside `running()`, and set `report`. Then call `finish()`.

    `owns_stdout` says that standard output carries the pipeline's data.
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
    ) -> None:
        self._as_json = as_json
        self._verbose = verbose
        self._owns_stdout = owns_stdout
        self._view = view
        self._describe = describe
        self._console = new_console(stderr=True)
        self._progress = Progress(self._console, live=live, view=view)
        self._signals = Signals(self._progress.notify)
        self._error: BaseException | None = None
        self.plugins: list[object] = [self._progress, self._signals]
        self.report: RunReport | None = None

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
                self._error, self.report = error, getattr(error, "report", None)
            except SystemExit as error:
                # Its own code might be 0, which would pass an unfinished run off as a success.
                self._error = _Exited(
                    f"A node called exit({error.code!r}), so the run is unfinished."
                )
                self._error.__cause__ = error

    def finish(self, notes: list[str] | None = None, **extra: Any) -> int:
        """Returns the exit code. `notes` are for people, and `extra` joins the JSON."""
        report, status = self.report and self._view(self.report), self._status()
        if self._console.is_terminal and report is not None:
            self._console.print(node_table(report))
        lines = [*self._verdict(status, report), *(notes or ())]
        if self._error is not None and status != "cancelled":
            message = self._describe(self._error)
            lines.append(explain(self._error, verbose=self._verbose, message=message))
        for line in lines:
            self._console.print(plain(line), soft_wrap=True)
        if self._as_json:
            result = {"status": status, "error": self._error_as_json(), **_report_as_json(report)}
            click.echo(json.dumps(result | extra), err=self._owns_stdout)
        if status in _EXIT_CODES:
            return _EXIT_CODES[status]
        # A pipeline may also stop or cancel itself.
        if self._signals.first is None:
            return 0 if status == "stopped" else 1
        return 128 + self._signals.first

    def _status(self) -> str:
        if isinstance(self._error, PipelineCancelledError):
            return "cancelled"
        if isinstance(self._error, PipelineExecutionError | _Exited):
            return "failed"
        if self._error is not None:
            return "invalid"
        return "stopped" if self.report is not None and self.report.stopped else "succeeded"

    def _verdict(self, status: str, report: RunReport | None) -> Iterator[str]:
        if report is None:
            return
        name, took, first = report.pipeline_name, f"{report.duration:.1f} s", self._signals.first
        if status == "stopped":
            by = f" by {signal.Signals(first).name}" if first else ""
            yield f"{name} was stopped{by} after {took}: the input was not finished."
        elif status == "cancelled":
            yield f"{name} was cancelled after {took}: the input was not finished."
        elif status == "succeeded" and self._console.is_terminal:
            yield f"{name} succeeded in {took}."
        for count, what in (("dead_lettered", "dead-lettered"), ("skipped", "skipped")):
            if total := sum(getattr(node, count) for node in report.nodes.values()):
                yield f"{counted(total, 'item')} {what}."

    def _error_as_json(self) -> dict[str, Any] | None:
        error = self._error
        if error is None:
            return None
        original = error.__cause__ if isinstance(error, PipelineExecutionError | _Exited) else error
        node_id = getattr(error, "node_id", None)
        return {
            "type": type(original).__name__,
            "message": self._describe(error),
            "node_id": node_id,
        }


class _Exited(NPipelineError):
    pass


def _report_as_json(report: RunReport | None) -> dict[str, Any]:
    if report is None:
        return {"pipeline": None, "run_id": None, "duration": None, "nodes": {}}
    return {
        "pipeline": report.pipeline_name,
        "run_id": report.run_id,
        "duration": report.duration,
        "nodes": {node_id: asdict(node) for node_id, node in report.nodes.items()},
    }
