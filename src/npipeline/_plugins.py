"""Defines the plugin hooks, the observer that calls them, and the watchers of nodes."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Final, Literal, NamedTuple, Protocol

import pluggy

from npipeline._context.context import PipelineContext
from npipeline._context.members import Observer
from npipeline._errors import ConfigurationError
from npipeline._graph.specs import NodeSpec, PipelineDraft, PipelineGraph
from npipeline._report import LineageRecord, NodeReport, Phase, Provenance, RunReport
from npipeline._resilience.breaker import CircuitState
from npipeline._resilience.decisions import DeadLetter, Failure, ResilienceDecision

Purpose = Literal[
    "item", "read", "open", "close", "acknowledge", "dead_letter", "lineage", "checkpoint"
]


class _NoItem:
    def __repr__(self) -> str:
        return "NO_ITEM"

    def __reduce__(self) -> str:
        return "NO_ITEM"


NO_ITEM: Final = _NoItem()
"""This stands for a missing item, since `None` can be an item like any other."""


class Attempt(Protocol):
    """One call of a node's code: on an item, or to open or close the node.

    For a source it is one read: `item` is `NO_ITEM` before it, and after it if the stream ended.
    For a stream node it lasts from the handing over of one input until the node asks for the next.
    """

    phase: Phase
    item: Any
    context: PipelineContext
    number: int
    """The number of this attempt on the item, counted from 1."""
    key: Hashable
    """The key of the item, as in `Provenance.key`."""
    part: tuple[int, int] | None
    """The start and end of this part of a batch, after a `split()`."""

    @property
    def node_id(self) -> str:
        """The full id of the node."""

    @property
    def provenance(self) -> Provenance | None:
        """Where the item came from. It is None with no item, or if the run does not track items."""


class NodeWatcher:
    """Follows one node through one run. Return one from `npipeline_watch_node`.

    Override what you need; `before` and `after` must stay async, and the rest sync. For one item
    the order is `received`, then `before` and `after` around each attempt, then `emitted`. At a
    concurrent node the calls for different items interleave.
    """

    sample_every = 1
    """A value above 1 says that the watcher needs only about one attempt in this many.

    The engine may then skip the other attempts, and `received` and `emitted`, which is far quicker.
    """

    sees_empty_phases = True
    """If False, the engine may skip the watcher when opening or closing the node runs no code."""

    def received(self, item: Any, provenance: Provenance | None) -> None:
        """An item arrived at the node. This is not called again for a retry or a restart."""

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        """An item left, or a sink saved it."""

    async def before(self, attempt: Attempt) -> None:
        """An attempt begins. This runs inside the timeout, and an error counts as the node's."""

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        """An attempt whose `before` returned has ended. An error here counts as the node's."""

    def call_began(self) -> None:
        """The engine now waits for user code on this node's behalf."""

    def call_ended(self) -> None:
        """The wait that `call_began` announced is over."""

    def child_started(self, context: PipelineContext) -> None:
        """This composite made a child context."""


class Work(NamedTuple):
    """What the engine has called user code for. `attempt` is None where there is no attempt."""

    node_id: str
    purpose: Purpose
    attempt: Attempt | None


WORK: ContextVar[Work | None] = ContextVar("npipeline.work", default=None)


def current_work() -> Work | None:
    """Return what the engine called the current code for, also in that code's threads and tasks.

    The result is None outside a run, and in a node that has no watcher.
    """
    return WORK.get()


hookimpl = pluggy.HookimplMarker("npipeline")
"""Marks a plugin's method as one of the `Hooks`. It takes pluggy's options, such as `tryfirst`."""
hookspec = pluggy.HookspecMarker("npipeline")


class Hooks:
    """A plugin implements any of these with `@hookimpl`, taking the arguments that it needs.

    Hooks are sync. An error in one fails the run, whatever the policy.

    A composite with `inherit_execution_observer=False` hides its nodes' events, except from
    plugins that set the class attribute `observes_isolated_children = True`. The hooks that rewrite
    and watch are called for the nodes of every composite.
    """

    @hookspec
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        """Change a pipeline or sub-pipeline after `define`, before its nodes are built."""

    @hookspec
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        """Return a watcher for this node. It is called once for each node in each run."""

    @hookspec
    def npipeline_run_started(self, context: PipelineContext, graph: PipelineGraph) -> None:
        """The graph is valid, and no node has been opened yet."""

    @hookspec
    def npipeline_run_finished(
        self, context: PipelineContext, report: RunReport, error: BaseException | None
    ) -> None:
        """Every node has been closed. `error` is what the runner is about to raise."""

    @hookspec
    def npipeline_node_started(self, node_id: str, context: PipelineContext) -> None:
        """The node is about to be opened for the first time."""

    @hookspec
    def npipeline_node_finished(
        self, node_id: str, report: NodeReport, context: PipelineContext
    ) -> None:
        """A node that was started has been closed for the last time."""

    @hookspec
    def npipeline_decision(self, failure: Failure, decision: ResilienceDecision) -> None:
        """The engine is about to act on an error. With no policy, the decision is to fail."""

    @hookspec
    def npipeline_dead_lettered(self, letter: DeadLetter) -> None:
        """The dead-letter sink has taken a dead letter."""

    @hookspec
    def npipeline_circuit_changed(self, node_id: str, state: CircuitState) -> None:
        """A circuit breaker changed its state."""

    @hookspec
    def npipeline_item_settled(self, record: LineageRecord) -> None:
        """A source item met its fate. Implementing this makes the run track its items."""

    @hookspec
    def npipeline_checkpoint_step(self, step: str, node_id: str) -> None:
        """A checkpoint is about to take a step, for one node or, if `node_id` is empty, for all.

        The steps are "restore", "flush", "snapshot", "save", "commit", "acknowledge" and "finish".
        "done" follows each checkpoint.
        """


_HOOK_NAMES = tuple(name for name in vars(Hooks) if name.startswith("npipeline_"))


class ExecutionObserver(Observer):
    """The plugins that hear a pipeline's events: `context.observability.execution_observer`.

    Plugins are called in pluggy's order, so the last one given is the first one called. One that
    cannot be registered raises `ConfigurationError`.
    """

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self.plugins = tuple(plugins)
        self._callers = _register(self.plugins) if self.plugins else {}

    def implements(self, hook: str) -> bool:
        """Return whether some plugin implements the hook of this name."""
        return hook in self._callers

    def call(self, hook: str, **arguments: object) -> list[Any]:
        """Call a hook, and return the results that are not None. A plugin's error is raised."""
        caller = self._callers.get(hook)
        if caller is None:
            return []
        results: list[Any] = caller(**arguments)
        if hook == "npipeline_watch_node":
            for watcher in results:
                _check_watcher(watcher)
        return results

    def isolated(self) -> ExecutionObserver:
        """Return the observer for a sub-pipeline that does not inherit this one."""
        return ExecutionObserver(
            plugin
            for plugin in self.plugins
            if getattr(plugin, "observes_isolated_children", False)
        )


def _register(plugins: tuple[object, ...]) -> dict[str, pluggy.HookCaller]:
    """Validate the plugins, and return a caller for each hook that one of them implements."""
    manager = pluggy.PluginManager("npipeline")
    manager.add_hookspecs(Hooks)
    for plugin in plugins:
        if isinstance(plugin, type):
            raise ConfigurationError(f"A plugin is an instance: pass {plugin.__name__}().")
        try:
            manager.register(plugin)
            manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            raise ConfigurationError(
                f"Plugin {plugin!r} cannot be registered: {error}\n"
                f"The hooks are {', '.join(_HOOK_NAMES)}."
            ) from None
        _check_hooks(plugin, {hook.name for hook in manager.get_hookcallers(plugin) or ()})
    callers = {name: getattr(manager.hook, name) for name in _HOOK_NAMES}
    for name, caller in callers.items():
        for implementation in caller.get_hookimpls():
            if inspect.iscoroutinefunction(implementation.function):
                raise ConfigurationError(
                    f"Plugin {implementation.plugin!r}: {name} is async, and would never be "
                    "awaited. Make it sync; a NodeWatcher's before() and after() can await."
                )
    return {name: caller for name, caller in callers.items() if caller.get_hookimpls()}


def _check_hooks(plugin: object, registered: set[str]) -> None:
    unmarked = [name for name in _HOOK_NAMES if name in dir(plugin) and name not in registered]
    if unmarked or not registered:
        fault = f"does not mark {', '.join(unmarked)}" if unmarked else "implements no hook"
        raise ConfigurationError(
            f"Plugin {plugin!r} {fault}. Mark its methods with @npipeline.hookimpl."
        )


def _check_watcher(watcher: object) -> None:
    # Without this check, awaiting a sync `before` would raise an error that a policy might skip.
    if not isinstance(watcher, NodeWatcher):
        raise ConfigurationError(
            f"npipeline_watch_node returned {watcher!r}. Return an instance of a NodeWatcher "
            "subclass, or None."
        )
    cls = type(watcher)
    for name, method in inspect.getmembers(NodeWatcher, inspect.isfunction):
        is_async = inspect.iscoroutinefunction(method)
        if inspect.iscoroutinefunction(getattr(cls, name)) != is_async:
            raise ConfigurationError(
                f"{cls.__name__}.{name} must be {'async' if is_async else 'sync'}, as "
                "in NodeWatcher."
            )


def combine_watchers(watchers: Sequence[NodeWatcher]) -> NodeWatcher:
    """Return one watcher that calls all of `watchers`. If there are none, it does nothing."""
    if len(watchers) > 1:
        return _CombinedWatcher(watchers)
    return watchers[0] if watchers else NodeWatcher()


class _CombinedWatcher(NodeWatcher):
    """Calls each watcher in order. They nest around an attempt, so `after` goes in reverse order."""

    def __init__(self, watchers: Sequence[NodeWatcher]) -> None:
        self._watchers = watchers
        self.sample_every = min(each.sample_every for each in watchers)
        self.sees_empty_phases = any(each.sees_empty_phases for each in watchers)

    def received(self, item: Any, provenance: Provenance | None) -> None:
        for watcher in self._watchers:
            watcher.received(item, provenance)

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        for watcher in self._watchers:
            watcher.emitted(item, provenance)

    async def before(self, attempt: Attempt) -> None:
        for position, watcher in enumerate(self._watchers):
            try:
                await watcher.before(attempt)
            except BaseException as error:
                await _tell_after(self._watchers[:position], attempt, error)
                raise

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        await _tell_after(self._watchers, attempt, error)

    def call_began(self) -> None:
        for watcher in self._watchers:
            watcher.call_began()

    def call_ended(self) -> None:
        for watcher in self._watchers:
            watcher.call_ended()

    def child_started(self, context: PipelineContext) -> None:
        for watcher in self._watchers:
            watcher.child_started(context)


async def _tell_after(
    watchers: Sequence[NodeWatcher], attempt: Attempt, error: BaseException | None
) -> None:
    raised = None
    for watcher in reversed(watchers):
        try:
            await watcher.after(attempt, error)
        except BaseException as own_error:
            error = raised = own_error
    if raised is not None:
        raise raised
