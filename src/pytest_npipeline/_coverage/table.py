"""Recovery coverage as text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from fractions import Fraction

from pytest_npipeline._coverage.model import WHOLE_PIPELINE, Path, Pipeline, total_share

NOTHING_RAN = "No test ran a pipeline through the harness, so there is no recovery coverage."
ONLY_AROUND = (
    "Taken only by faults around a node that makes calls, so a `try` may make it dead code"
)


def table(pipelines: Sequence[Pipeline], folder: str) -> Iterator[str]:
    """Each pipeline's share, then the paths not taken. Files in `folder` are shown relative to it."""
    if not pipelines:
        yield NOTHING_RAN
        return
    shares = [(p.name, p.share(), place(p, folder)) for p in pipelines]
    shares.append(("TOTAL", total_share(pipelines), ""))
    width = max(len("Pipeline"), *(len(name) for name, _, _ in shares))
    yield f"{'Pipeline':{width}}  Paths  Taken  Cover  Defined at"
    for name, share, where in shares:
        row = f"{name:{width}}  {share.total:5}  {share.taken:5}  {share.percent:>5}  {where}"
        yield row.rstrip()
    for pipeline in pipelines:
        missed = [path for path in pipeline.paths if not path.taken]
        yield from _listing(f"Not taken in {pipeline.name}:", missed, folder)
        apart = [path for path in pipeline.paths if path.only_around]
        yield from _listing(f"{ONLY_AROUND}, in {pipeline.name}:", apart, folder)


def _listing(title: str, paths: Sequence[Path], folder: str) -> Iterator[str]:
    if paths:
        yield from ("", title)
    for path in paths:
        parts = (place(path, folder), subject(path), path.description)
        yield "  " + ": ".join(filter(None, parts))


def shortfall(pipelines: Sequence[Pipeline], least: float) -> str | None:
    """Why the gate fails, or None if it passes."""
    share = total_share(pipelines)
    required = f"Recovery coverage of {least:g}% is required"
    if not share.total:
        return (
            f"{required}, but no pipeline path was seen. Select tests that use the harness, or "
            "pass --no-npipeline-cov."
        )
    if Fraction(100 * share.taken, share.total) < Fraction(str(least)):
        return (
            f"{required}, but the tests took {share.taken} of {share.total} paths "
            f"({share.percent}). Add tests for the paths not taken."
        )
    return None


def subject(path: Path) -> str:
    return "default policy" if path.node == WHOLE_PIPELINE else path.node


def place(defined: Path | Pipeline, folder: str) -> str:
    return f"{defined.file.removeprefix(folder + os.sep)}:{defined.line}" if defined.file else ""
