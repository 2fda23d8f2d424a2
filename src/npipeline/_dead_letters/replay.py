"""Sends dead letters back into the nodes that set them aside."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

from npipeline._clock import Clock
from npipeline._context.context import PipelineContext
from npipeline._dead_letters.files import JsonLinesDeadLetterSink, local_path
from npipeline._errors import ConfigurationError, UnknownNodeError
from npipeline._graph.expansion import Resolver
from npipeline._graph.nodes import Definition
from npipeline._graph.specs import PipelineGraph
from npipeline._report import Fate, RunReport
from npipeline._runner import PipelineRunner


class ReplayOptions(TypedDict, total=False):
    nodes: Iterable[str]
    """Replay only the letters of these nodes."""
    runs: Iterable[str]
    """Replay only the letters that the runs with these ids wrote."""
    allow: Iterable[str]
    """Nodes that may run although they will see only the replayed items."""
    again: bool
    """Also replay letters that an earlier replay has settled."""
    written_by: str | None
    """The pipeline's name in the letters, if it has been renamed since."""
    types: Iterable[type]
    """As for `read_dead_letters`. The rest are as for `PipelineRunner`."""
    resolver: Resolver
    fallback_to_parameterless: bool
    plugins: Iterable[object]
    clock: Clock


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """What became of a file's letters. `run` is None if there was nothing to replay."""

    run: RunReport | None
    fates: Mapping[Fate, int]
    """Of the letters that were to be replayed. The next replay takes the unfinished ones."""
    already_replayed: int
    not_selected: int
    """Letters of other pipelines, or outside `nodes` or `runs`."""
    from_sources: int
    """Input that a source could not read. It never was an item, so it is not replayed."""


def replay_dead_letters(
    definition: Definition,
    path: str | os.PathLike[str],
    context: PipelineContext | None = None,
    **options: Unpack[ReplayOptions],
) -> ReplayReport:
    """Run each letter through its node and all that follows it, once, and read no source.

    Raises `ReplayRefusedError` before anything runs if that could lose or spoil data, and
    otherwise what `PipelineRunner.run` raises.
    """
    context = context or PipelineContext()
    with prepared(definition, path, context, options) as replay:
        runner = replay.runner
        return replay.report(runner.run(definition, context) if runner else None)


async def replay_dead_letters_async(
    definition: Definition,
    path: str | os.PathLike[str],
    context: PipelineContext | None = None,
    **options: Unpack[ReplayOptions],
) -> ReplayReport:
    """`replay_dead_letters` on the running event loop."""
    context = context or PipelineContext()
    with prepared(definition, path, context, options) as replay:
        runner = replay.runner
        return replay.report(await runner.run_async(definition, context) if runner else None)


@dataclass(frozen=True, slots=True)
class Replay:
    """A replay that is safe to run. `runner` is None if there are no letters for it."""

    runner: PipelineRunner | None
    _so_far: ReplayReport

    def report(self, run: RunReport | None) -> ReplayReport:
        from npipeline._dead_letters.rewrite import without_helpers

        fates = {fate: self._so_far.fates[fate] for fate in Fate}
        return replace(self._so_far, run=run and without_helpers(run), fates=fates)


@contextmanager
def prepared(
    definition: Definition,
    path: str | os.PathLike[str],
    context: PipelineContext,
    options: ReplayOptions,
) -> Iterator[Replay]:
    # Imported here, so that `import npipeline` does not pay for them.
    from npipeline._dead_letters import classes, journal, plan, records, rewrite, selection

    path = local_path(path)
    next(records.read(path, warn=False), None)  # a mistyped path must not leave a journal behind
    default_sink = rewrite.DefaultSink(JsonLinesDeadLetterSink(path))
    plugins = [default_sink, *options.get("plugins", ())]
    stopping = context.stop_requested
    graph = _runner(options, plugins).build(definition, context)
    if stopping:
        context.request_stop()  # building has used up the request
    known = classes.KnownClasses(options.get("types", ()), getattr(definition, "__module__", ""))
    allow = _node_ids(graph, options.get("allow", ()))

    with journal.writing(path) as record_fate:
        chosen = selection.select(
            path,
            graph,
            known,
            pipeline=options.get("written_by") or graph.name,
            nodes=_node_ids(graph, options.get("nodes", ())),
            runs=_listed(options.get("runs", ())),
            replayed=() if options.get("again") else journal.replayed_ids(path),
        )
        fates = Counter({Fate.UNFINISHED: len(chosen.letter_ids)})

        def parcels() -> Iterator[rewrite.Parcel]:
            # Letters that fail again may be added to this very file, under new ids.
            for record in records.read(path, warn=False):
                if record.id in chosen.letter_ids:
                    node_id = record.letter.decision_node_id
                    yield rewrite.Parcel(record.id, node_id, record.item(known))

        def on_settled(parcel: rewrite.Parcel, fate: Fate) -> None:
            record_fate(parcel.letter_id, fate)
            fates[Fate.UNFINISHED] -= 1
            fates[fate] += 1

        runner = None
        if chosen.letter_ids:
            levels = plan.plan(graph, sorted(chosen.node_ids), allow)
            runner = _runner(options, [*plugins, rewrite.Rewrite(levels, parcels, on_settled)])
        left = chosen.already_replayed, chosen.not_selected, chosen.from_sources
        yield Replay(runner, ReplayReport(None, fates, *left))


def _runner(options: Mapping[str, Any], plugins: list[object]) -> PipelineRunner:
    if unknown := options.keys() - ReplayOptions.__optional_keys__:
        raise ConfigurationError(
            f"A replay has no option {min(unknown)!r}. Its options are "
            f"{', '.join(ReplayOptions.__annotations__)}."
        )
    return PipelineRunner(
        options.get("resolver"),
        options.get("fallback_to_parameterless", False),
        plugins,
        options.get("clock"),
    )


def _listed(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _node_ids(graph: PipelineGraph, given: Iterable[str]) -> list[str]:
    node_ids = _listed(given)
    known = [node.id for node in graph.walk()]
    for node_id in node_ids:
        if node_id not in known:
            raise UnknownNodeError.for_id(node_id, known)
    return node_ids
