"""Defines the commands and their options."""

from __future__ import annotations

import copy
import functools
import io
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any, Literal, NoReturn

import click
from rich.console import Group

from npipeline import (
    Checkpoint,
    NodeKind,
    NPipelineError,
    PipelineContext,
    PipelineGraph,
    PipelineRunner,
)
from npipeline._context.context import keep_results_in
from npipeline._text import counted, printable, without_secrets
from npipeline.cli import _letters
from npipeline.cli._checkpoints import checkpoint_group, checkpoint_options, runs_command
from npipeline.cli._display import (
    explain,
    graph_tree,
    is_closed_output,
    new_console,
    print_out,
    printable_lines,
)
from npipeline.cli._progress import showing_logs
from npipeline.cli._running import RunReporter
from npipeline.cli._target import MisuseError, Target, is_stages, load_definition
from npipeline.extend.checkpoints import MemoryStore, UnfinishedJobError
from npipeline.extend.dead_letters import ReplayOptions, prepare_replay, without_helpers

_FAILED, _MISUSE, _INTERRUPTED, _CLOSED_PIPE = 1, 2, 130, 141
_A_DAY = 86400


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> NoReturn:
        with _exit_codes():
            code = super().invoke(ctx)
            # We flush now, so that an error is raised here, and not at exit.
            print(end="", flush=True)
        sys.exit(code or 0)


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except click.ClickException as error:
        error.show(text := io.StringIO())
        # The message quotes the user's arguments, which may hold a secret.
        click.echo(without_secrets(text.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)
    except (NPipelineError, OSError) as error:
        code = _FAILED if isinstance(error, OSError) else _MISUSE
        if is_closed_output(error):
            code = _CLOSED_PIPE
        else:
            click.echo(explain(error), err=True)
        if code != _MISUSE:
            # Python would try to flush standard output once more on its way out, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(code)


def _parse_parameters(_: object, __: object, pairs: tuple[str, ...]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key.removesuffix(":"):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as input=orders.csv.")
        try:
            parameters[key.removesuffix(":")] = json.loads(value) if key.endswith(":") else value
        except (ValueError, RecursionError):
            raise click.BadParameter(
                f"the value of {key[:-1]!r} is not JSON. For text, write {key[:-1]}=VALUE."
            ) from None
    return parameters


def _check_seconds(_: object, __: object, seconds: float | None) -> float | None:
    # click's range check does not refuse this value.
    if seconds is not None and math.isnan(seconds):
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


_target = click.argument("target")
_parameters = click.option(
    "-p",
    "--parameter",
    "parameters",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_parameters,
    help="A parameter, as text. KEY:=VALUE reads the value as JSON. Repeatable.",
)
_registry = click.option("--registry", metavar="FILE", help="For stages: the named pipelines.")
_dead_letters = click.option(
    "--dead-letters", metavar="FILE", help="Append dead letters here, whatever the pipeline says."
)
_table = click.option(
    "--table", metavar="NAME", help="DEAD_LETTERS is a database, with this table."
)
_schema = click.option("--schema", metavar="NAME", help="The table's schema.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
_verbose = click.option(
    "-v", "--verbose", is_flag=True, help="Log every decision, and show whole tracebacks."
)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="npipeline")
def main() -> None:
    """Run, check and draw pipelines, and look after their checkpoints and dead letters.

    A TARGET is file.py:Name, package.module:Name or stages.json.

    Exits with 0 for success, 1 for a failed run, 2 for misuse, an invalid pipeline or a refused
    checkpoint, and 3 if a job, or one of its sinks, dead-lettered or skipped every item.
    """


@main.command()
@_target
@_parameters
@click.option("--input", "input_path", metavar="FILE", help="For stages: not standard input.")
@click.option("--output", "output_path", metavar="FILE", help="For stages: not standard output.")
@_registry
@_dead_letters
@checkpoint_options
@click.option(
    "--progress",
    type=click.FloatRange(0, _A_DAY, min_open=True),
    callback=_check_seconds,
    metavar="SECONDS",
    help="Without a terminal, print a line of counts and rates this often.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0, _A_DAY),
    callback=_check_seconds,
    metavar="SECONDS",
    help="Cancel the run if it has not stopped this long after SIGTERM.",
)
@click.option(
    "--plugin",
    "plugin_targets",
    multiple=True,
    metavar="TARGET",
    help="An object with hooks, or a class that takes no arguments. Repeatable.",
)
@_json
@_verbose
def run(
    as_json: bool, verbose: bool, progress: float | None, grace: float | None, **options: Any
) -> int:
    """Run a pipeline.

    TARGET is file.py:Name, package.module:Name or stages.json. Stages read and write JSON Lines.

    If another --job is unfinished, it is finished first.

    The first Ctrl-C or SIGTERM finishes the items already read, and the second cancels.
    """
    target = Target(**options)
    load = functools.cache(lambda: (target.load(), target.plugins()))

    def run_job(checkpoint: Checkpoint | None) -> RunReporter:
        reporter = RunReporter(
            as_json=as_json,
            verbose=verbose,
            live=not target.uses_terminal,
            owns_stdout=target.writes_stdout,
            describe=target.describe,
            checkpoint=checkpoint,
            progress=progress,
            grace=grace,
        )
        with reporter.running():
            definition, plugins = load()
            context = PipelineContext(copy.deepcopy(target.parameters), checkpoint=checkpoint)
            reporter.report = PipelineRunner(plugins=[*reporter.plugins, *plugins]).run(
                definition, context
            )
        return reporter

    if target.checkpoint is None:
        return run_job(None).finish()
    target.checkpoint.may_drop_job = True
    return _run_in_turn(run_job, target.checkpoint)


def _run_in_turn(run_job: Callable[[Checkpoint], RunReporter], checkpoint: Checkpoint) -> int:
    """Run the checkpoint's job, after the unfinished job that is in its way, if there is one."""
    asked = run_job(checkpoint)
    if not isinstance(asked.error, UnfinishedJobError):
        return asked.finish()
    earlier = copy.copy(checkpoint)
    earlier.job = asked.error.job
    named = "an earlier job" if earlier.job is None else f"the job {earlier.job!r}"
    click.echo(printable(f"Finishing {named} first, and then {checkpoint.job!r}."), err=True)
    resumed = run_job(earlier)
    if resumed.status == "succeeded" and resumed.signal is None:
        resumed.print_summary()
        return run_job(checkpoint).finish()
    notes = [f"The job {checkpoint.job!r} has not begun, since {named} had to finish first."]
    if resumed.status == "invalid":
        option = "no --job" if earlier.job is None else f"--job {shlex.quote(earlier.job)}"
        notes.append(f"To finish it, give the command that began it, with {option}.")
    # A signal that came too late to stop the earlier job has still kept this one from beginning.
    return resumed.finish(notes) or (0 if resumed.signal is None else 128 + resumed.signal)


@main.command()
@_target
@_parameters
@_registry
@_dead_letters
@checkpoint_options
def check(**options: Any) -> None:
    """Validate TARGET, without opening or running any node.

    With --checkpoint, also that each node can be resumed. The store is not opened.
    """
    graph = _build(Target(**options))
    is_child = any(node.kind is NodeKind.COMPOSITE_INPUT for node in graph.nodes)
    kind, nodes = "sub-pipeline" if is_child else "pipeline", counted(len([*graph.walk()]), "node")
    click.echo(printable(f"{graph.name} is a valid {kind} of {nodes}."))


@main.command()
@_target
@_parameters
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart instead of a tree.")
@_registry
@_dead_letters
def graph(mermaid: bool, **options: Any) -> None:
    """Print the nodes and edges of TARGET."""
    # A drawing needs no store, but a node with once= is valid only with one.
    built = _build(Target(**options), Checkpoint(MemoryStore()))
    if mermaid:
        click.echo(printable_lines(built.to_mermaid()))
    else:
        print_out(graph_tree(built))


main.add_command(checkpoint_group)
main.add_command(runs_command)


@main.group("dead-letters")
def dead_letters_group() -> None:
    """Look into dead letters, or replay them.

    DEAD_LETTERS is a file or, with --table, a database: a URL or a SQLite file.
    """


@dead_letters_group.command()
@click.argument("letters", metavar="DEAD_LETTERS")
@_table
@_schema
@_json
def show(letters: str, table: str | None, schema: str | None, as_json: bool) -> None:
    """Summarise DEAD_LETTERS, a file or a database, by node and error."""
    with showing_logs(new_console(stderr=True)):
        summary = _letters.summarise(_letters.letters_in(letters, table, schema))
    if as_json:
        click.echo(json.dumps(asdict(summary)))
        return
    if summary.letters:
        print_out(
            Group(_letters.summary_table(summary.groups), "", _letters.runs_table(summary.runs), "")
        )
    click.echo(f"{counted(summary.letters, 'dead letter')}, {summary.replayed:,} replayed.")


@dead_letters_group.command()
@click.argument("letters", metavar="DEAD_LETTERS")
@_target
@_table
@_schema
@_parameters
@click.option("--node", "nodes", multiple=True, metavar="ID", help="Only this node's dead letters.")
@click.option("--run", "runs", multiple=True, metavar="ID", help="Only this run's dead letters.")
@click.option(
    "--allow", multiple=True, metavar="ID", help="Let this node run despite the replay's refusal."
)
@click.option("--again", is_flag=True, help="Also repeat dead letters that were replayed before.")
@click.option(
    "--interrupted",
    type=click.Choice(["repeat", "skip"]),
    help="What to do with dead letters that an earlier replay began and did not finish.",
)
@click.option(
    "--written-by", metavar="NAME", help="The pipeline's name when it wrote the dead letters."
)
@_dead_letters
@checkpoint_options
@_json
@_verbose
def replay(
    letters: str,
    table: str | None,
    schema: str | None,
    nodes: tuple[str, ...],
    runs: tuple[str, ...],
    allow: tuple[str, ...],
    again: bool,
    interrupted: Literal["repeat", "skip"] | None,
    written_by: str | None,
    as_json: bool,
    verbose: bool,
    **options: Any,
) -> int:
    """Send DEAD_LETTERS, a file or a database, back into their nodes of TARGET.

    No dead letter is removed: DEAD_LETTERS.replayed, or a column of the table, marks those that
    are done. With --checkpoint, the replay is refused while that job is unfinished.
    """
    target, ready = Target(**options), None
    reporter = RunReporter(as_json=as_json, verbose=verbose, view=without_helpers)
    with reporter.running():
        if ".py:" in letters or target.target.endswith(".jsonl") or "://" in target.target:
            first = "file" if table is None else "database"
            raise MisuseError(f"The {first} comes first: replay {target.target} {letters}")
        if is_stages(target.target):
            raise MisuseError(
                "The dead letters of stages are input lines that could not be read. Mend those "
                "lines, and run the stages on them."
            )
        definition, context = load_definition(target.target), target.context()
        plugins = [*reporter.plugins, *target.plugins()]
        chosen = ReplayOptions(
            nodes=nodes,
            runs=runs,
            allow=allow,
            again=again,
            interrupted=interrupted,
            written_by=written_by,
            plugins=plugins,
        )
        stored = _letters.letters_in(letters, table, schema)
        with prepare_replay(definition, stored, context, **chosen) as ready:
            if ready.runner is not None:
                reporter.report = ready.runner.run(definition, context)
    if ready is None:
        return reporter.finish(letters=None)
    report = ready.report(reporter.report)
    return reporter.finish(
        [*_letters.replay_notes(report)], letters=_letters.replay_as_json(report)
    )


def _build(target: Target, results_in: Checkpoint | None = None) -> PipelineGraph:
    with redirect_stdout(sys.stderr):  # a print in the module must not spoil the output
        runner, definition = PipelineRunner(plugins=target.plugins()), target.load()
        keep_results_in(context := target.context(), results_in)
        return runner.build(definition, context)
