"""Defines the options that give a run its checkpoint, and the commands that look into a store."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import click

from npipeline import Checkpoint, CheckpointError
from npipeline._text import printable, without_secrets
from npipeline.cli._display import counts_as_json, explain, print_out, shortened, table
from npipeline.extend.checkpoints import JobSummary, RunSummary, list_jobs, list_runs, reset_job

_OPTIONS = (
    click.option(
        "--checkpoint",
        "store",
        metavar="STORE",
        help="Where progress is saved and resumed from: a SQLite file, or a PostgreSQL URL.",
    ),
    click.option(
        "--job", metavar="NAME", help="Names the job. Once finished, it is not run again."
    ),
    click.option("--name", metavar="NAME", help="The name in the store, if not the pipeline's."),
    click.option(
        "--every", type=float, metavar="SECONDS", help="Between checkpoints. [default: 5]"
    ),
    click.option(
        "--ignore", multiple=True, metavar="KEY", help="A parameter that may differ in a resume."
    ),
)
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def checkpoint_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the checkpoint options to a command, which gets them as one argument, `checkpoint`."""

    @functools.wraps(command)
    def with_checkpoint(store: str | None, **options: Any) -> Any:
        values = {name: options.pop(name) for name in ("job", "name", "every", "ignore")}
        given = {name: value for name, value in values.items() if value not in (None, ())}
        if store is None and given:
            raise click.UsageError(f"--{next(iter(given))} needs --checkpoint STORE.")
        return command(checkpoint=None if store is None else Checkpoint(store, **given), **options)

    return functools.reduce(lambda function, add: add(function), _OPTIONS[::-1], with_checkpoint)


@click.group("checkpoint")
def checkpoint_group() -> None:
    """Look into a checkpoint store, or forget a job.

    A STORE is a SQLite file, or a PostgreSQL URL.
    """


@checkpoint_group.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print the jobs as JSON.")
def show(store: str, as_json: bool) -> None:
    """Print the latest job under each name in STORE, with its age, positions and last error."""
    jobs, errors = list_jobs(store), {}
    try:
        errors = {run.name: run.error for run in list_runs(store)}
    except CheckpointError as error:
        click.echo(explain(error), err=True)
    if as_json:
        listed = [_as_json(job) | {"last_error": errors.get(job.name)} for job in jobs]
        click.echo(without_secrets(json.dumps({"jobs": listed})))
    else:
        texts = ("\n".join(_lines(job, errors.get(job.name))) for job in jobs)
        click.echo("\n\n".join(texts) or "No jobs.")


@click.command("runs")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print the runs as JSON.")
def runs_command(store: str, as_json: bool) -> None:
    """Print the last 100 runs of each name in STORE, oldest first.

    A STORE is a SQLite file, or a PostgreSQL URL.
    """
    history = list_runs(store)
    if as_json:
        click.echo(json.dumps({"runs": [*map(asdict, history)]}, default=datetime.isoformat))
    elif history:
        numeric = ("seconds", "dead letters", "skipped")
        listing = table(["name", "job", "started (UTC)", "status", *numeric, "error"], numeric)
        for run in history:
            listing.add_row(*_cells(run))
        print_out(listing)
    else:
        click.echo("No runs.")


@checkpoint_group.command()
@click.argument("store")
@click.argument("name")
def reset(store: str, name: str) -> None:
    """Forget NAME in STORE: its progress, its positions and its finished jobs.

    Its next run starts from the beginning. What it has written stays.
    """
    reset_job(store, name)
    click.echo(f"{name!r} is forgotten. Its next run starts from the beginning.")


def _cells(run: RunSummary) -> Iterator[str]:
    yield from (printable(run.name), printable(run.job or ""))
    yield from (f"{run.started_at.astimezone(UTC):%Y-%m-%d %H:%M:%S}", run.status)
    if run.ended_at is not None:
        yield f"{(run.ended_at - run.started_at).total_seconds():,.1f}"
        for count in ("dead_lettered", "skipped"):
            yield f"{sum(node[count] for node in run.nodes.values()):,}"
        yield shortened(run.error["message"].partition("\n")[0]) if run.error else ""


def _lines(job: JobSummary, error: dict[str, Any] | None) -> Iterator[str]:
    is_finished = job.phase == "finished"
    named = "" if job.job is None else f" {job.job!r}"
    yield printable(f"{job.name}: {'finished' if is_finished else 'unfinished'} job{named}")
    yield f"  started {_when(job.started_at)}"
    yield f"  saved {_when(job.saved_at)}"
    for source, position in job.positions.items():
        verb = "resumes at" if job.phase == "running" else "starts the next job at"
        text = without_secrets(json.dumps(position, ensure_ascii=False))
        yield f"  {source!r} {verb} {shortened(text)}"
    if error is not None:
        yield f"  the last run ended with: {shortened(error['message'], 1000)}"


def _when(moment: datetime) -> str:
    seconds = max(0, int((datetime.now(UTC) - moment).total_seconds()))
    size, unit = next((each for each in _UNITS if seconds >= 2 * each[0]), (1, "s"))
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, {seconds // size} {unit} ago"


def _as_json(job: JobSummary) -> dict[str, Any]:
    return {
        "name": job.name,
        "id": job.id,
        "job": job.job,
        "finished": job.phase == "finished",
        "started_at": job.started_at.isoformat(),
        "saved_at": job.saved_at.isoformat(),
        "positions": dict(job.positions),
        "nodes": counts_as_json(job.counts),
        "earlier_jobs": job.earlier_jobs,
    }
