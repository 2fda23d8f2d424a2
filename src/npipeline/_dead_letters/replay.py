"""Sends dead letters back into the nodes that set them aside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from npipeline._clock import SYSTEM_CLOCK, Clock
from npipeline._context.context import PipelineContext, keep_results_in
from npipeline._dead_letters.sinks import LetterStore
from npipeline._dead_letters.stores import Letters, letter_store_of
from npipeline._errors import (
    ConfigurationError,
    JobUnfinishedError,
    UnknownNodeError,
    require_choice,
)
from npipeline._graph.expansion import Resolver
from npipeline._graph.nodes import Definition
from npipeline._graph.once import lifetimes_of
from npipeline._graph.specs import PipelineGraph
from npipeline._report import Fate, RunReport
from npipeline._runner import PipelineRunner
from npipeline._storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    from npipeline._checkpoints.record import JobRecord


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of a replay."""

    nodes: Iterable[str]
    """Replay only the dead letters of these nodes."""
    runs: Iterable[str]
    """Replay only the dead letters of the runs with these ids, even if their items are equal."""
    allow: Iterable[str]
    """These nodes may run although they see only the replayed items, or may have had them before."""
    again: bool
    """Also replay the dead letters that an earlier replay has finished."""
    interrupted: Literal["repeat", "skip"] | None
    """What to do with items that an earlier replay gave to a node and left unfinished."""
    written_by: str | None
    """The pipeline's name in the dead letters, if it has been renamed since."""
    types: Iterable[type]
    """The items' classes, as for `read_dead_letters`. The other options are `PipelineRunner`'s."""
    resolver: Resolver
    fallback_to_parameterless: bool
    plugins: Iterable[object]
    clock: Clock
    random: Random | float | str | bytes


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """What became of the dead letters. `run` is None if there was nothing to replay."""

    run: RunReport | None
    fates: Mapping[Fate, int]
    """How many of the chosen dead letters met each fate. The next replay takes the unfinished."""
    already_replayed: int
    not_selected: int
    """How many belong to other pipelines, or were left out by `nodes`, `runs` or `interrupted`."""
    from_sources: int
    """How many hold input that a source could not read. Such input is not replayed."""


def replay_dead_letters(
    definition: Definition,
    path: Letters,
    context: PipelineContext | None = None,
    **options: Unpack[ReplayOptions],
) -> ReplayReport:
    """Run each dead letter's item through its node and all that follows it, and read no source.

    `path` is a dead-letter file, or a `SqlDeadLetterSink`. Later replays leave out each dead letter
    whose item has met its fate. A replay saves no checkpoint, and is refused while the context's
    checkpoint has an unfinished job. If a node has `once=`, the replay needs that checkpoint for
    its results, and holds its lock.

    Raises `ReplayRefusedError` before anything runs if the replay could lose, repeat or spoil data,
    and otherwise what `PipelineRunner.run` raises.
    """
    context = context or PipelineContext()
    with prepare_replay(definition, path, context, **options) as replay:
        runner = replay.runner
        return replay.report(runner.run(definition, context) if runner else None)


async def replay_dead_letters_async(
    definition: Definition,
    path: Letters,
    context: PipelineContext | None = None,
    **options: Unpack[ReplayOptions],
) -> ReplayReport:
    """Do what `replay_dead_letters` does, on the running event loop and without blocking it."""
    context = context or PipelineContext()
    store, held = letter_store_of(path), ExitStack()
    preparing = prepare_replay(definition, store, context, **options)
    try:
        replay: Replay = await store._from_loop(held.enter_context, preparing)
        runner = replay.runner
        return replay.report(await runner.run_async(definition, context) if runner else None)
    finally:
        await store._from_loop(held.close)


@dataclass(frozen=True, slots=True)
class Replay:
    """A replay that is safe to run. `runner` is None if there is nothing to replay."""

    runner: PipelineRunner | None
    _so_far: ReplayReport

    def report(self, run: RunReport | None) -> ReplayReport:
        """Return what has become of the dead letters. `run` is the run's report, if it has one."""
        from npipeline._dead_letters.rewrite import without_helpers

        fates = {fate: self._so_far.fates[fate] for fate in Fate}
        return replace(self._so_far, run=run and without_helpers(run), fates=fates)


def prepare_replay(
    definition: Definition,
    letters: Letters,
    context: PipelineContext,
    **options: Unpack[ReplayOptions],
) -> AbstractContextManager[Replay]:
    """Prepare a replay for a caller that runs it itself, to get the counts of a failed run too.

    The call builds the graph. Entering the result reads every dead letter, refuses an unsafe
    replay, and locks out other replays. Inside the block, give `definition` and `context` to the
    replay's `runner`.
    """
    # This import is here to keep `import npipeline` quick.
    from npipeline._dead_letters.rewrite import DefaultSink

    if unknown := options.keys() - ReplayOptions.__optional_keys__:
        raise ConfigurationError(
            f"A replay has no option {min(unknown)!r}. Its options are "
            f"{', '.join(ReplayOptions.__annotations__)}."
        )
    require_choice("interrupted", options.get("interrupted"), ("repeat", "skip", None))
    store = letter_store_of(letters)
    options["plugins"] = [DefaultSink(store), *options.get("plugins", ())]
    stopping = context.stop_requested
    with _without_checkpoint(context, keeps_results=True):
        graph = _runner(options).build(definition, context)
    if stopping:
        context.request_stop()  # Building the graph has cleared the request to stop.
    return _prepared(store, graph, context, options)


@contextmanager
def _prepared(
    store: LetterStore, graph: PipelineGraph, context: PipelineContext, options: ReplayOptions
) -> Iterator[Replay]:
    # `from package import module` would give a stale module once pytester has unloaded it.
    import npipeline._dead_letters.plan as plan
    import npipeline._dead_letters.rewrite as rewrite
    import npipeline._dead_letters.selection as selection
    from npipeline._storage.classes import KnownClasses

    known = KnownClasses(options.get("types", ()), getattr(graph.definition, "__module__", ""))
    allow = _node_ids(graph, options.get("allow", ()))
    last_job = _finished_job(context.checkpoint, graph)
    keeps_results = bool(lifetimes_of(graph))
    with _without_checkpoint(context, keeps_results=keeps_results), store._replaying() as journal:
        chosen = selection.select(
            store,
            graph,
            known,
            pipeline=options.get("written_by") or graph.name,
            nodes=_node_ids(graph, options.get("nodes", ())),
            runs=_listed(options.get("runs", ())),
            allow=allow,
            again=options.get("again", False),
            interrupted=options.get("interrupted"),
            now=(options.get("clock") or SYSTEM_CLOCK).now(),
            last_job=last_job,
        )
        feed = rewrite.ReplayFeed(store, journal, chosen.letter_ids, known)
        runner, journaling = None, selection.JournalPlugin(feed.record_call)
        if chosen.letter_ids:
            levels = plan.plan(graph, sorted(chosen.node_ids), allow)
            cut_down = rewrite.Rewrite(levels, feed.envelopes, feed.on_settled)
            runner = _runner(options, cut_down, journaling)
        left = chosen.already_replayed, chosen.not_selected, chosen.from_sources
        with closing(journaling):
            yield Replay(runner, ReplayReport(None, feed.fates, *left))


@contextmanager
def _without_checkpoint(context: PipelineContext, *, keeps_results: bool) -> Iterator[None]:
    """Remove the context's checkpoint for a block, so that a replay is not saved as a job."""
    checkpoint, context.checkpoint = context.checkpoint, None
    before = context._given.results_in
    keep_results_in(context, (checkpoint or before) if keeps_results else None)
    try:
        yield
    finally:
        context.checkpoint = checkpoint
        keep_results_in(context, before)


def _finished_job(checkpoint: Checkpoint | None, graph: PipelineGraph) -> JobRecord | None:
    """Return the checkpoint's last job, if it has one. Refuse the replay if that is unfinished."""
    from npipeline._checkpoints.record import how_to_reset, read_record

    if checkpoint is None:
        return None
    store, name = checkpoint.store, checkpoint.name or graph.name
    with store.lock(name) as lease:
        last = None if lease.data is None else read_record(store, name, lease.data)
        if last is not None and last.phase != "finished":
            raise JobUnfinishedError(
                f"Nothing was replayed: the job of {name!r} in {store} is unfinished, so its "
                "outputs are still drafts and more dead letters may come. Run it to its end first, or "
                f"{how_to_reset(store, name)}."
            )
    return last


def _runner(options: ReplayOptions, *more_plugins: object) -> PipelineRunner:
    return PipelineRunner(
        options.get("resolver"),
        options.get("fallback_to_parameterless", False),
        [*options["plugins"], *more_plugins],
        options.get("clock"),
        options.get("random"),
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
