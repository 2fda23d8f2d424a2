"""Defines the harness, which holds a pipeline and the way in which a test wants it run."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from npipeline import ConfigurationError, Definition, Duration, PipelineContext
from pytest_npipeline._current import current_test
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._faults import Fault, FaultOptions
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.setup import Checkpointing, Setup
from pytest_npipeline._harness.sweeping.explore import explore
from pytest_npipeline._harness.sweeping.job import run_for_test
from pytest_npipeline._harness.sweeping.planning import NodeChoice
from pytest_npipeline._harness.sweeping.runner import RepeatableRunner
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline._sweep.findings import ExplorationReport
from pytest_npipeline._sweep.job import Recovery
from pytest_npipeline._sweep.tally import tally_of
from pytest_npipeline._virtual_time.clocks import Moment

__tracebackhide__ = True

MAX_INPUT_ITEMS = 1_000_000
_CONTEXT_OPTIONS = [
    name
    for name in inspect.signature(PipelineContext).parameters
    if name not in ("parameters", "items", "properties", "shared")
]


class PipelineTestHarness:
    """Runs a pipeline, or a sub-pipeline alone.

    Each `with_` method returns a new harness, and raises `ConfigurationError` for an argument that
    could not work. With `use_markers`, as from the `pipeline_harness` fixture, its runs get the
    running test's `inject_fault` and `explore` markers.
    """

    def __init__(self, definition: Definition, *, use_markers: bool = False) -> None:
        self._setup = Setup(definition=definition, uses_markers=use_markers)

    def __bool__(self) -> bool:
        raise ConfigurationError("A harness is neither true nor false. Call its run().")

    def with_parameter(self, key: str, value: object) -> Self:
        """Add one parameter.

        The key `CompositeContextKeys.INPUT_ITEM` feeds one item to a sub-pipeline.
        """
        return self.with_parameters({key: value})

    def with_parameters(self, parameters: Mapping[str, object]) -> Self:
        """Add to `context.parameters`. Each run gets a new mapping, with the same values."""
        return self._merged("parameters", parameters)

    def with_context_item(self, key: str, value: object) -> Self:
        """Add to `context.items`, as `with_parameters` does to the parameters."""
        return self._merged("items", {key: value})

    def with_property(self, key: str, value: object) -> Self:
        """Add to `context.properties`, as `with_parameters` does to the parameters."""
        return self._merged("properties", {key: value})

    def with_shared(self, value: object) -> Self:
        """Mark a fake or a service as a reference, which is never copied."""
        return self._with(shared=(*self._setup.shared, value))

    def with_dependency(
        self,
        obj: object,
        name: str | None = None,
        *,
        errors: Iterable[ErrorLike] | None = None,
        refusals: Iterable[ErrorLike] = (),
        reliable: Iterable[str] = (),
        replies: Mapping[str, Callable[..., object]] | None = None,
        on_disconnect: Callable[[], object] | None = None,
    ) -> Self:
        """Watch the calls that a run makes to a fake or a client, so that they can get faults.

        The object is shared, keeps its identity and type, and is patched only while a run lasts.
        Calls that the test itself makes, or that a fake's methods make, are not watched. A client,
        or a wrapper around one, also keeps the faults of the library that it uses.

        Args:
            obj: An object, or the dotted path of a function, as for `mock.patch`. An object's public
                methods are watched, whether sync, async or generators. So are `obj[key] = value`,
                and the mocks and objects of the test's own classes that the methods return. If it
                has no method but `close`, those of its attributes are watched.
            name: What faults and findings call it. By default, its class's or function's name.
            errors: What a sweep raises, before and after a call takes effect. By default, the
                errors that the policies over the calling node name, `ConnectionError`, and the
                transient errors that the code around the call catches. With `[]`, it gets only
                crashes and slow calls.
            refusals: Errors that mean that nothing was done, so they come only before.
                `ConnectionRefusedError` is always one. So is an error that is not transient, and
                that the policies name only to give up on an item.
            reliable: Methods that get no fault, besides close, aclose, release and rollback. A
                crash still stops them.
            replies: For a method's name, a function of its arguments that answers in place of
                the method, with a failure that arrives as a normal reply.
            on_disconnect: Called once a run has failed or crashed, before it is judged or rerun.
                Use it to drop an open transaction, or to make messages visible again.
        """
        added = Dependency.of(obj, name, errors, refusals, reliable, replies, on_disconnect)
        others = [
            each
            for each in self._setup.dependencies
            if each.subject is not added.subject or each.function != added.function
        ]
        if any(each.name.casefold() == added.name.casefold() for each in others):
            raise ConfigurationError(
                f"Two dependencies are called {added.name!r}. Give each a name of its own."
            )
        return self._with(dependencies=(*others, added))

    def with_invariant(self, invariant: Callable[[], object]) -> Self:
        """Call `invariant()` after every run, also a failed or crashed one, and raise what it raises.

        The function may assert, or return a value. Any false value other than None is a failure.
        """
        if not callable(invariant):
            raise ConfigurationError(
                f"with_invariant() takes a function with no arguments, not {invariant!r}."
            )
        return self._with(invariants=(*self._setup.invariants, invariant))

    def with_checkpoint(
        self, every_items: int | None = 1, every: Duration = 5, **options: Any
    ) -> Self:
        """Save checkpoints in memory, in the real encoding. `options` are those of `Checkpoint`.

        A later run of this harness, or a trial's rerun, resumes from them. Each trial and each
        test starts with an empty store.
        """
        given = {"every_items": every_items, "every": every, **options}
        return self._with(checkpointing=Checkpointing(given))

    def with_context(self, **options: Any) -> Self:
        """Pass other arguments to `PipelineContext`, such as `resilience_policy=` or `lineage_sink=`."""
        for option in options:
            if option not in _CONTEXT_OPTIONS:
                raise ConfigurationError(
                    f"with_context() takes {', '.join(_CONTEXT_OPTIONS)}; not {option}."
                )
        return self._merged("context_options", options)

    def with_input(self, items: Iterable[Any], node: str | None = None) -> Self:
        """Replace a source, or feed a sub-pipeline as a parent would. Each run gets its own copy."""
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise ConfigurationError(
                f"with_input() takes a list of items, not a {type(items).__name__}. For one item, "
                "write [item]; for a function or an async stream, use with_mock_node()."
            )
        listed = list(itertools.islice(items, MAX_INPUT_ITEMS + 1))
        if len(listed) > MAX_INPUT_ITEMS:
            raise ConfigurationError(
                f"with_input() keeps its items, and takes at most {MAX_INPUT_ITEMS:,}. For an "
                "endless source, use with_mock_node()."
            )
        return self._replacing(node, "inputs", listed)

    def with_mock_composite(self, node_id: str, replacement: object) -> Self:
        """Replace a composite with a callable of one item, or with another definition.

        The replacement is a definition if it is a `PipelineDefinition`, if its own body calls
        `add_composite_input`, or if its first parameter is annotated `PipelineBuilder`. The real
        sub-pipeline is never built.
        """
        return self._replacing(node_id, "mock_composites", replacement)

    def with_mock_node(self, node_id: str, replacement: object) -> Self:
        """Replace the code of any node, at any depth. The node keeps its options."""
        return self._replacing(node_id, "mock_nodes", replacement)

    def with_mock_resource(self, name: str, obj: object) -> Self:
        """Make `context.resources[name]` give `obj`. Neither it nor the real manager is entered."""
        return self._merged("mock_resources", {name: obj})

    def with_mock_sinks(self) -> Self:
        """Replace every sink at any depth, and the dead-letter sink, with one that is in memory."""
        return self._with(mock_sinks=True)

    def with_service(self, cls: type[Any], instance: object) -> Self:
        """Use `instance` wherever the pipeline gives `cls` as a node or a definition."""
        return self._merged("services", {cls: instance})

    def with_plugin(self, plugin: object) -> Self:
        """Give every run this object's `npipeline_` hooks."""
        return self._with(plugins=(*self._setup.plugins, plugin))

    def with_seed(self, seed: int) -> Self:
        """Set the seed for jitter and for random faults."""
        return self._with(seed=seed)

    def with_fault(self, node_id: str, **options: Unpack[FaultOptions]) -> Self:
        """Add a fault, as the `inject_fault` marker does.

        The test fails if it never fires. See `Fault`.
        """
        return self.with_faults([Fault.from_arguments(node_id, **options)])

    def with_faults(self, plan: Iterable[Fault]) -> Self:
        """Add several faults, such as a plan that `fault_plans()` drew, or a finding's `faults`."""
        faults = tuple(plan)
        if not all(isinstance(fault, Fault) for fault in faults):
            raise ConfigurationError(f"with_faults() takes Fault objects, not {faults!r}.")
        test = current_test()
        # A fixture may serve other tests too, so its faults count only once a run has used them.
        if test is not None and test.in_call:
            tally_of(test).declare(faults)
        return self._with(faults=(*self._setup.faults, *faults))

    def without_faults(self) -> Self:
        """Leave out the faults given so far, and the test's markers."""
        return self._with(faults=(), uses_markers=False)

    def with_frozen_time(self, start: Moment) -> Self:
        """Make `datetime.now()` and `time.time()` start at `start` and follow the virtual clock."""
        return self._with(frozen_at=start)

    def with_real_time(self) -> Self:
        """Wait in real time, for backoff and for everything else."""
        return self._with(real_time=True)

    def with_max_items(self, count: int) -> Self:
        """Let a node emit this many items, in any amount of memory, before the run is ended as endless."""
        return self._with(max_items=count)

    def with_real_executors(self) -> Self:
        """Send nodes to their `executor=`. Faults and recording do not reach inside their composites."""
        return self._with(real_executors=True)

    def run(self, stall_timeout: float | None = None) -> PipelineTestResult:
        """Run the pipeline in virtual time, and return the result, even if the run failed.

        An invalid graph, or a misuse of the harness, raises an error. In a trial of the `explore`
        marker, this method also makes the reruns and the replay.

        Args:
            stall_timeout: The real seconds without progress that end the run as a hang. By
                default 30, or as few as 5 in a trial of a quick test.
        """
        return PipelineTestResult(
            finish_now(run_for_test(self._setup, stall_timeout, is_async=False))
        )

    async def run_async(self, stall_timeout: float | None = None) -> PipelineTestResult:
        """Run the pipeline as `run` does, but on the caller's event loop.

        Only the engine's waits and the delays of faults are skipped. If the caller is cancelled,
        this cancels the run and waits until it has ended.
        """
        return PipelineTestResult(await run_for_test(self._setup, stall_timeout, is_async=True))

    def explore(
        self,
        errors: Iterable[ErrorLike] | None = None,
        nodes: Iterable[str] | None = None,
        sample: int | None = 25,
        before_each: Callable[[], object] | None = None,
        check: Callable[[PipelineTestResult], object] | None = None,
        normalize: Callable[[Any], Any] | None = None,
        stall_timeout: float = 5,
        *,
        rerun: bool = False,
        replay: bool | Iterable[str] = False,
    ) -> ExplorationReport:
        """Inject one fault at a time, at each call and item, and compare each trial with a baseline run.

        It first runs twice with no fault, and raises `ExplorationError` if those runs fail, deliver
        nothing or differ. The harness's own faults and the test's markers are left out. Named fakes
        are restored before each trial and at the end.

        Args:
            errors: The classes or factories to inject. By default, the errors that the policies
                name, and `InjectedFault` or `ConnectionError`.
            nodes: The ids of the nodes that get faults. By default, all that run the user's code,
                at any depth.
            sample: The most calls of a line, or items of a node, to try: the first, the last and a
                seeded spread. None tries all.
            before_each: A sync function that resets, before every trial, the fakes that are not named.
            check: Gets the result of each trial that ends in success. It asserts on the fakes, or
                returns a false value other than None. Fakes that are not named are watched only if
                this is given.
            normalize: Gives an output without its ids and timestamps. It gets each element of a batch.
            stall_timeout: The real seconds without progress that count as a hang. One such hang
                ends the sweep of that line or node.
            rerun: Run a failed job again, and try crashes too. To repeat such a finding, paste its
                marker beside `@pytest.mark.explore`.
            replay: Replay the dead letters that a fault caused. A list is the replay's `allow=`.
        """
        recovery = Recovery.of(rerun, replay)
        choice = NodeChoice.of(errors, nodes, crashes=rerun)
        # Without a check, nothing would judge what the faults did to a fake that is not named.
        setup = dataclasses.replace(self._setup, finds_fakes=check is not None)
        runner = RepeatableRunner(setup, before_each, stall_timeout)
        return explore(runner, choice, recovery, sample, check, normalize)

    def _with(self, **changes: Any) -> Self:
        harness = copy.copy(self)
        harness._setup = dataclasses.replace(self._setup, **changes)
        return harness

    def _merged(self, field: str, entries: Mapping[Any, object]) -> Self:
        return self._with(**{field: {**getattr(self._setup, field), **entries}})

    def _replacing(self, node_id: str | None, field: str, replacement: object) -> Self:
        """Replace a node, and forget any earlier replacement of it, whichever method gave that."""
        others = {
            name: {
                key: value for key, value in getattr(self._setup, name).items() if key != node_id
            }
            for name in ("inputs", "mock_composites", "mock_nodes")
        }
        return self._with(**others)._merged(field, {node_id: replacement})
