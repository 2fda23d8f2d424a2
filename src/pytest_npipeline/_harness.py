"""The harness: a pipeline, and how a test wants it run."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from npipeline import ConfigurationError, Definition, PipelineContext
from pytest_npipeline._current import current_test
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._exploration.report import ExplorationReport
from pytest_npipeline._exploration.sweep import sweep
from pytest_npipeline._exploration.trial import Trial
from pytest_npipeline._faults import Fault, FaultOptions
from pytest_npipeline._result import PipelineTestResult
from pytest_npipeline._run import run, run_async
from pytest_npipeline._setup import Setup
from pytest_npipeline._time.frozen import Moment

__tracebackhide__ = True

MAX_INPUT_ITEMS = 1_000_000
_CONTEXT_OPTIONS = [
    name
    for name in inspect.signature(PipelineContext).parameters
    if name not in ("parameters", "items", "properties", "shared")
]


class PipelineTestHarness:
    """Runs a pipeline, or a sub-pipeline alone. Each `with_` method returns a new harness."""

    def __init__(self, definition: Definition, *, use_markers: bool = False) -> None:
        self._setup = Setup(definition=definition, uses_markers=use_markers)

    def with_parameter(self, key: str, value: object) -> Self:
        """The key `CompositeContextKeys.INPUT_ITEM` feeds a sub-pipeline one item."""
        return self.with_parameters({key: value})

    def with_parameters(self, parameters: Mapping[str, object]) -> Self:
        return self._merged("parameters", parameters)

    def with_context_item(self, key: str, value: object) -> Self:
        return self._merged("items", {key: value})

    def with_property(self, key: str, value: object) -> Self:
        return self._merged("properties", {key: value})

    def with_shared(self, value: object) -> Self:
        """Mark a fake or a service as a reference, which is never copied."""
        return self._with(shared=(*self._setup.shared, value))

    def with_context(self, **options: Any) -> Self:
        """Other arguments of `PipelineContext`, such as `resilience_policy=` or `lineage_sink=`."""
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
        """A per-item callable or another definition. The real child is never built."""
        return self._replacing(node_id, "mock_composites", replacement)

    def with_mock_node(self, node_id: str, replacement: object) -> Self:
        """Replace the code of any node, at any depth. The node keeps its options."""
        return self._replacing(node_id, "mock_nodes", replacement)

    def with_mock_sinks(self) -> Self:
        """Keep in memory what would reach every sink, the dead-letter sink too."""
        return self._with(mock_sinks=True)

    def with_service(self, cls: type[Any], instance: object) -> Self:
        """Use `instance` wherever the pipeline gives `cls` as a node or a definition."""
        return self._merged("services", {cls: instance})

    def with_plugin(self, plugin: object) -> Self:
        return self._with(plugins=(*self._setup.plugins, plugin))

    def with_seed(self, seed: int) -> Self:
        """The seed of jitter and of random faults."""
        return self._with(seed=seed)

    def with_fault(self, node_id: str, **options: Unpack[FaultOptions]) -> Self:
        """As the `inject_fault` marker."""
        return self.with_faults([Fault.from_arguments(node_id, **options)])

    def with_faults(self, plan: Iterable[Fault]) -> Self:
        faults = tuple(plan)
        if not all(isinstance(fault, Fault) for fault in faults):
            raise ConfigurationError(f"with_faults() takes Fault objects, not {faults!r}.")
        test = current_test()
        # A fixture's faults count only once run, since the fixture may serve other tests.
        if test is not None and test.in_call:
            test.tally.declare(faults)
        return self._with(faults=(*self._setup.faults, *faults))

    def without_faults(self) -> Self:
        """Leave out the faults given so far, and the test's markers."""
        return self._with(faults=(), uses_markers=False)

    def with_frozen_time(self, start: Moment) -> Self:
        """Make `datetime.now()` and `time.time()` start at `start` and follow the virtual clock."""
        return self._with(frozen_at=start)

    def with_real_time(self) -> Self:
        """Really wait, for backoff and everything else."""
        return self._with(real_time=True)

    def with_max_items(self, count: int) -> Self:
        """Let a node give this many items, in any amount of memory, before it is called endless."""
        return self._with(max_items=count)

    def with_real_executors(self) -> Self:
        """Send nodes to their `executor=`. Faults and recording do not reach inside their composites."""
        return self._with(real_executors=True)

    def run(self, stall_timeout: float = 30) -> PipelineTestResult:
        """Run in virtual time. A failed run is a result too; an invalid graph or misuse raises."""
        return PipelineTestResult(run(self._setup, stall_timeout))

    async def run_async(self, stall_timeout: float = 30) -> PipelineTestResult:
        """Run on the caller's loop, where only the engine's own waits are skipped."""
        return PipelineTestResult(await run_async(self._setup, stall_timeout))

    def explore(
        self,
        errors: Iterable[ErrorLike] | None = None,
        nodes: Iterable[str] | None = None,
        sample: int | None = 25,
        before_each: Callable[[], object] | None = None,
        check: Callable[[PipelineTestResult], object] | None = None,
        normalize: Callable[[Any], Any] | None = None,
        stall_timeout: float = 5,
    ) -> ExplorationReport:
        """Rerun with one fault at a time, on each item of each node, and compare with no fault.

        `before_each()` resets fakes before every run, `check(result)` asserts on them after each
        successful one, and `normalize(item)` removes ids and timestamps from an output.
        """
        trial = Trial(self._setup, before_each, stall_timeout)
        return sweep(trial, errors, nodes, sample, check, normalize)

    def _with(self, **changes: Any) -> Self:
        harness = copy.copy(self)
        harness._setup = dataclasses.replace(self._setup, **changes)
        return harness

    def _merged(self, field: str, entries: Mapping[Any, object]) -> Self:
        return self._with(**{field: {**getattr(self._setup, field), **entries}})

    def _replacing(self, node_id: str | None, field: str, replacement: object) -> Self:
        """The last replacement given for a node wins, whichever method gave it."""
        others = {
            name: {
                key: value for key, value in getattr(self._setup, name).items() if key != node_id
            }
            for name in ("inputs", "mock_composites", "mock_nodes")
        }
        return self._with(**others)._merged(field, {node_id: replacement})
