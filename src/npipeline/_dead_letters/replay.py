"""Sends dead letters back into the nodes that set them aside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, TypedDict, Unpack

from npipeline._clock import Clock
from npipeline._context.context import PipelineContext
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
from npipeline._graph.specs import PipelineGraph
from npipeline._report import Fate, RunReport
from npipeline._runner import PipelineRunner
from npipeline._storage.checkpoint import Checkpoint


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of a replay."""

    nodes: Iterable[str]
    """Replay only the letters of these nodes."""
    runs: Iterable[str]
    """Replay only the letters that the runs with these ids wrote, even if their items are equal."""
    allow: Iterable[str]
    """These nodes may run although they see only the replayed items, or may have had them before."""
    again: bool
    """Also replay letters that an earlier replay has settled."""
    interrupted: Literal["repeat", "skip"] | None
    """What to do with letters that a replay gave to a node with effects, and did not settle."""
    written_by: str | None
    """The pipeline's name in the letters, if it has been renamed since."""
    types: Iterable[type]
    """As for `read_dead_letters`. The rest are as for `PipelineRunner`."""
    resolver: Resolver
    fallback_to_parameterless: bool
    plugins: Iterable[object]
    clock: Clock
    random: Random | float | str | bytes


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """What became of the letters. `run` is None if there was nothing to replay."""

    run: RunReport | None
    fates: Mapping[Fate, int]
    """Of the letters that were to be replayed. The next replay takes the unfinished ones."""
    already_replayed: int
    not_selected: int
    """Letters of other pipelines, outside `nodes` or `runs`, or left by `interrupted="skip"`."""
    from_sources: int
    """Input that a source could not read. It never was an item, so it is not replayed."""


def replay_dead_letters(
    definition: Definition,
    path: Letters,
    context: PipelineContext | None = None,
    **options: Unpack[ReplayOptions],
) -> ReplayReport:
    """Run each letter through its node and all that follows it, once, and read no source.

    `path` is a dead-letter file, or a `SqlDeadLetterSink`. Later replays leave out each letter that
    settles. It saves no checkpoint, and is refused while the context's has an unfinished job.

    Raises `ReplayRefusedError` before anything runs if the replay could lose, repeat or
    spoil data, and otherwise what `PipelineRunner.run` raises.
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
    """`replay_dead_letters` on the running event loop, which reading the letters does not block."""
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
    """A replay that is safe to run. `runner` is None if there are no letters for it."""

    runner: PipelineRunner | None
    _so_far: ReplayReport

    def report(self, run: RunReport | None) -> ReplayReport:
        """What has become of the letters, given the report of the run, if there was one."""
        from npipeline._dead_letters.rewrite import without_helpers

        fates = {fate: self._so_far.fates[fate] for fate in Fate}
        return replace(self._so_far, run=run and without_helpers(run), fates=fates)


def prepare_replay(
    definition: Definition,
    letters: Letters,
    context: PipelineContext,
    **options: Unpack[ReplayOptions],
) -> AbstractContextManager[Replay]:
    """`replay_dead_letters` in two steps, for a caller that wants the counts of a failed run too.

    The call builds the graph. Entering reads every letter, makes the refusals, and keeps other
    replays out. Inside the block, give `definition` and `context` to the replay's `runner`.
    """
    # Imported here, so that `import npipeline` does not pay for it.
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
    with _without_checkpoint(context):
        graph = _runner(options).build(definition, context)
    if stopping:
        context.request_stop()  # building has used up the request
    return _choosing(store, graph, context, options)


@contextmanager
def _choosing(
    store: LetterStore, graph: PipelineGraph, context: PipelineContext, options: ReplayOptions
) -> Iterator[Replay]:
    # Not `from package import module`, which gives a stale module once pytester has unloaded it.
    import npipeline._dead_letters.plan as plan
    import npipeline._dead_letters.repeats as repeats
    import npipeline._dead_letters.rewrite as rewrite
    import npipeline._dead_letters.selection as selection
    from npipeline._storage.classes import KnownClasses

    known = KnownClasses(options.get("types", ()), getattr(graph.definition, "__module__", ""))
    allow = _node_ids(graph, options.get("allow", ()))
    _require_finished_job(context.checkpoint, graph)
    with _without_checkpoint(context), store._replaying() as journal:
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
        )
        letters = rewrite.ReplayFeed(store, journal, chosen.letter_ids, known)
        runner = None
        if chosen.letter_ids:
            levels = plan.plan(graph, sorted(chosen.node_ids), allow)
            cut_down = rewrite.Rewrite(levels, letters.parcels, letters.on_settled)
            runner = _runner(options, cut_down, repeats.NoteCalls(letters.note_call))
        left = chosen.already_replayed, chosen.not_selected, chosen.from_sources
        yield Replay(runner, ReplayReport(None, letters.fates, *left))


@contextmanager
def _without_checkpoint(context: PipelineContext) -> Iterator[None]:
    """The journal is a replay's only record. A checkpoint would take its run for the job's."""
    checkpoint, context.checkpoint = context.checkpoint, None
    try:
        yield
    finally:
        context.checkpoint = checkpoint


def _require_finished_job(checkpoint: Checkpoint | None, graph: PipelineGraph) -> None:
    from npipeline._checkpoints.record import how_to_reset, read_record

    if checkpoint is None:
        return
    store, name = checkpoint.store, checkpoint.name or graph.name
    with store.lock(name) as lease:
        if lease.data is not None and read_record(store, name, lease.data).phase != "finished":
            raise JobUnfinishedError(
                f"Nothing was replayed: the job of {name!r} in {store} is unfinished, so its "
                "outputs are still drafts and more letters may come. Run it to its end first, or "
                f"{how_to_reset(store, name)}."
            )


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
