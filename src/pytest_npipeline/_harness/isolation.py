"""Checks a sub-pipeline for the leaks between items that the engine cannot prevent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from random import Random
from typing import TYPE_CHECKING, Any
from unittest.mock import NonCallableMock

from npipeline import ConfigurationError, Definition
from npipeline._text import brief
from npipeline.extend import fingerprint
from pytest_npipeline._harness.outcome import PipelineRun
from pytest_npipeline._harness.setup import COLLECTOR_ID, WRAPPER_ID, Setup
from pytest_npipeline._harness.sweeping.runner import RepeatableRunner
from pytest_npipeline._support.comparing import same
from pytest_npipeline._support.objects import is_client, reachable

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__tracebackhide__ = True


def check_isolation(
    definition: Definition,
    inputs: SearchStrategy[Any],
    parameters: Mapping[str, Any] | None = None,
    items: Mapping[str, Any] | None = None,
    shared: Iterable[object] = (),
    *,
    normalize: Callable[[Any], Any] | None = None,
    before_each: Callable[[], object] | None = None,
    max_examples: int = 50,
) -> None:
    """Raise `AssertionError` if the sub-pipeline changes a shared object, or remembers earlier items.

    `inputs` draws one item. Each item is run alone and then with others, and must give the same
    output both times. Nothing in `parameters`, `items` or `shared` may change, except a mock or a
    library's client. A whole-stream sub-pipeline is checked only for such changes. `normalize` and
    `before_each` are as for `PipelineTestHarness.explore`.
    """
    try:  # The import is late, so that the package's other names work without Hypothesis.
        from hypothesis import HealthCheck, Phase, find, settings
        from hypothesis import strategies as st
        from hypothesis.errors import NoSuchExample
    except ImportError:
        raise ConfigurationError(
            "check_isolation() needs Hypothesis: pip install hypothesis"
        ) from None
    if not isinstance(inputs, st.SearchStrategy):
        raise ConfigurationError(
            "inputs is a Hypothesis strategy for one item. For a list, use sampled_from()."
        )
    setup = Setup(
        definition=definition, parameters=parameters or {}, items=items or {}, shared=tuple(shared)
    )
    check = _Check(RepeatableRunner(setup, before_each), normalize)
    options = settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    with suppress(NoSuchExample):
        lists = st.lists(inputs, min_size=2, max_size=5)
        smallest = find(
            lists,
            lambda drawn: bool(check.violation(drawn)),
            settings=options,
            random=Random(check.seed),
        )
        raise AssertionError(check.violation(smallest))
    if not check.compared:
        reason = (
            f"every list had an item that fails: {check.last_error}"
            if check.last_error
            else "nothing came out."
        )
        raise AssertionError(f"check_isolation() could compare no outputs, as {reason}")


class _Changed(Exception):
    pass


class _Check:
    def __init__(
        self,
        runner: RepeatableRunner,
        normalize: Callable[[Any], Any] | None,
    ) -> None:
        self.seed = runner.seed
        self.compared = False
        self.last_error: BaseException | None = None
        self._runner = runner
        self._normalize = normalize or (lambda item: item)
        self._verdicts: dict[int, str | None] = {}

    def violation(self, inputs: list[Any]) -> str | None:
        # The verdict is cached, because leaked state would make the same list behave differently later.
        key = fingerprint(inputs, {})
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._compare(inputs)
            except _Changed as change:
                self._verdicts[key] = str(change)
        return self._verdicts[key]

    def _compare(self, inputs: list[Any]) -> str | None:
        runs = [(item, self._run([item])) for item in inputs]
        self.last_error = next((run.error for _, run in runs if run.error), self.last_error)
        alone = [(item, run) for item, run in runs if run.error is None]
        if len(alone) < 2:
            return None
        inputs = [item for item, _ in alone]
        together = self._run(inputs)
        if together.recording.nodes[WRAPPER_ID].spec.whole_stream:
            self.compared = True
            return None  # A whole-stream sub-pipeline is meant to see all the items.
        expected = [output for _, run in alone for output in self._outputs(run)]
        self.compared = self.compared or bool(expected)
        if together.error is None and same(self._outputs(together), expected):
            return None
        outcome = (
            f"fail: {together.error}"
            if together.error
            else f"give {brief(self._outputs(together))}"
        )
        return (
            "An output depends on earlier items. One at a time, the items "
            f"{brief(inputs)} give {brief(expected)}; "
            f"in one run they {outcome}.\nKeep an item's state in its context, "
            "not in a node, a closure or a global. "
            "If outputs hold ids or timestamps, remove them with normalize=."
        )

    def _outputs(self, run: PipelineRun) -> list[Any]:
        copy = run.recording.context.copy
        return [self._normalize(copy(item)) for item in run.recording.nodes[COLLECTOR_ID].outputs]

    def _run(self, inputs: list[Any]) -> PipelineRun:
        setup = self._runner.setup
        self._runner.reset()
        # A value that cannot be copied is shared even if unmarked, so the mappings are checked too.
        watched = [
            *((f"The shared {type(value).__name__}", value) for value in setup.shared),
            *((f"parameters[{key!r}]", value) for key, value in setup.parameters.items()),
            *((f"items[{key!r}]", value) for key, value in setup.items.items()),
        ]
        # A library's client or a mock changes whenever it is used, so only its identity is compared.
        clients = {
            id(each): each
            for each in reachable(watched)
            if is_client(each) or isinstance(each, NonCallableMock)
        }
        before = [fingerprint(value, clients) for _, value in watched]
        run = self._runner.run(dataclasses.replace(setup, inputs={None: inputs})).first
        if WRAPPER_ID not in run.recording.nodes:
            raise ConfigurationError(
                f"check_isolation() takes a sub-pipeline, and {run.graph.name} has no input node."
            )
        for (name, value), earlier in zip(watched, before, strict=True):
            if fingerprint(value, clients) != earlier:
                raise _Changed(
                    f"{name} was changed by a run on {brief(inputs)}, and is now {brief(value)}. Every "
                    "item's child sees that change: treat the object as read-only, or do not share it."
                )
        return run
