"""Shows the live table or lines of progress, log lines and notices on standard error during a run."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from npipeline import NodeReport, PipelineContext, RunReport, hookimpl
from npipeline._text import printable, without_secrets
from npipeline.cli._display import COUNTS, node_table

_REFRESH_SECONDS = 0.2
_LINES_PER_NODE = 5


class LiveTable:
    """A plugin that draws the live table. It does so on the event loop, where the counts change."""

    def __init__(
        self, console: Console, *, live: bool, view: Callable[[RunReport], RunReport]
    ) -> None:
        self._view = view
        self._notice = ""
        self._timer: asyncio.TimerHandle | None = None
        self.shows = live and console.is_interactive
        self._console = console
        self._live = Live(console=console)

    @hookimpl
    def npipeline_run_started(self, context: PipelineContext) -> None:
        if self.shows:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                # Prints to the terminal must go above the table; those to a pipe must stay there.
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()
            # A third Ctrl-C kills the process, which must not leave the cursor hidden.
            self._console.show_cursor()
            self._refresh(context)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._live.stop()

    def notify(self, notice: str) -> None:
        """Show a notice. A signal handler may call this, so it bypasses Python's buffers."""
        self._notice = notice
        fitted = notice[: self._console.width - 1]
        with contextlib.suppress(OSError):
            os.write(2, (f"\r\x1b[2K{fitted}" if self._live.is_started else f"{notice}\n").encode())

    def _refresh(self, context: PipelineContext) -> None:
        report = context.observability.progress()
        assert report is not None
        status = (
            self._notice
            or f"{printable(report.pipeline_name)}: running for {report.duration:.0f} s"
        )
        view = Group(node_table(self._view(report)), Text(status, no_wrap=True))
        self._live.update(view, refresh=True)
        self._timer = asyncio.get_running_loop().call_later(
            _REFRESH_SECONDS, self._refresh, context
        )


class ProgressLines:
    """A plugin that prints one line of counts and rates at each interval, for a log."""

    def __init__(self, console: Console, seconds: float) -> None:
        self._console = console
        self._seconds = seconds

    @hookimpl
    def npipeline_run_started(self, context: PipelineContext) -> None:
        self._print_later(context, None)

    @hookimpl
    def npipeline_run_finished(self) -> None:
        self._timer.cancel()

    def _print_later(self, context: PipelineContext, last: RunReport | None) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._seconds, self._print, context, last)

    def _print(self, context: PipelineContext, last: RunReport | None) -> None:
        report = context.observability.progress()
        assert report is not None
        seconds = report.duration - (last.duration if last else 0) or self._seconds
        nodes = (
            f"{node_id} {_counts(node, last.nodes[node_id].emitted if last else 0, seconds)}"
            for node_id, node in report.nodes.items()
        )
        line = f"{report.pipeline_name} after {report.duration:,.0f} s: {'; '.join(nodes)}"
        self._console.print(printable(line), soft_wrap=True)
        self._print_later(context, report)


def _counts(node: NodeReport, emitted_before: int, seconds: float) -> str:
    """Describe a node's counts. The rate is that of the last `seconds`, so a stall shows as 0."""
    rate = (node.emitted - emitted_before) / seconds
    others = (
        f", {count:,} {name.replace('_', ' ')}"
        for name in COUNTS
        if name not in ("received", "emitted") and (count := getattr(node, name))
    )
    return f"{node.emitted:,} ({rate:,.1f}/s){''.join(others)}"


class _LogLines(logging.Handler):
    def __init__(self, console: Console, verbose: bool) -> None:
        super().__init__()
        self._console = console
        self._verbose = verbose
        self._decisions: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return  # the pipeline's module has set up logging, and shows these itself
        line, decision = record.getMessage(), getattr(record, "decision", None)
        if record.exc_info:
            line += f": {record.exc_info[1]!r}"
        if decision is not None and not self._verbose:
            node_id = getattr(record, "node_id", "")
            self._decisions[node_id] += 1
            if decision == "fail" or self._decisions[node_id] > _LINES_PER_NODE + 1:
                return  # the run's error is shown at the end
            if self._decisions[node_id] > _LINES_PER_NODE:
                line = f"Node {node_id!r}: further errors are only counted. --verbose shows each."
        self._console.print(printable(without_secrets(line)), style="yellow", soft_wrap=True)


@contextlib.contextmanager
def showing_logs(console: Console, *, verbose: bool = False) -> Iterator[None]:
    logger, handler = logging.getLogger("npipeline"), _LogLines(console, verbose)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
