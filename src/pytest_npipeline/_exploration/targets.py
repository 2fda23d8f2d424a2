"""Where faults can be injected, and with which errors, as seen in a run without any."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from npipeline import (
    Action,
    ConfigurationError,
    NodeKind,
    NodeSpec,
    PipelineGraph,
    Rule,
    RulePolicy,
    UnknownNodeError,
)
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._errors import ExplorationError, InjectedFault
from pytest_npipeline._exploration.documents import is_plumbing
from pytest_npipeline._mocks import WRAPPER_IDS
from pytest_npipeline._run import FinishedRun

# These run no code of the user's, so nothing can fail there. They are swept only when named.
_CODELESS = (NodeKind.BATCH, NodeKind.UNBATCH, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT)


@dataclass(frozen=True)
class Target:
    """`handled` are the errors that the policies over the node name, and do not simply fail on."""

    node: NodeSpec
    item_count: int
    errors: tuple[ErrorLike, ...]
    handled: tuple[type[Exception], ...]

    def should_survive(self, error: ErrorLike) -> bool:
        return not self.handled or isinstance(make_error(error, ""), self.handled)

    def sampled_items(self, sample: int | None, seed: int) -> list[int]:
        """The first, the last, and one at random from each equal stretch between them."""
        count = self.item_count
        if sample is None or count <= sample:
            return list(range(count))
        random, stretches = Random(f"{seed} {self.node.id}"), sample - 2
        bounds = (
            [1 + (count - 2) * n // stretches for n in range(stretches + 1)]
            if stretches > 0
            else []
        )
        spread = [random.randrange(low, high) for low, high in itertools.pairwise(bounds)]
        return [0, *spread, count - 1][:sample]


def targets_of(
    baseline: FinishedRun, errors: Iterable[ErrorLike] | None, nodes: Iterable[str] | None
) -> list[Target]:
    rules = {
        node.id: over
        for node, over in _rules_over(baseline.graph, ())
        if node.id not in WRAPPER_IDS
    }
    records = baseline.recording.nodes
    if nodes is None:
        chosen = [
            node_id
            for node_id in rules
            if records[node_id].spec.kind not in _CODELESS and not is_plumbing(node_id)
        ]
    else:
        chosen = list(dict.fromkeys([nodes] if isinstance(nodes, str) else nodes))
    given = None if errors is None else _listed(errors)
    if not chosen or given == ():
        raise ExplorationError(
            "There is no node or no error to inject. Leave out nodes= and errors=, or fill them."
        )
    targets = []
    for node_id in chosen:
        if node_id not in rules:
            raise UnknownNodeError.for_id(node_id, rules)
        handled = [
            error
            for rule in rules[node_id]
            if rule.action is not Action.FAIL
            for error in rule.errors
        ]
        record = records[node_id]
        targets.append(
            Target(
                record.spec,
                record.item_count,
                given or _named_and_one_more(rules[node_id]),
                tuple(handled),
            )
        )
    return targets


def _listed(errors: Any) -> tuple[ErrorLike, ...]:
    """One error on its own is taken as a list of one."""
    return (
        tuple(errors) if isinstance(errors, Iterable) and not isinstance(errors, str) else (errors,)
    )


def _named_and_one_more(rules: tuple[Rule, ...]) -> tuple[ErrorLike, ...]:
    named = [error for rule in rules for error in rule.errors]
    for error in named:
        try:
            make_error(error, "")
        except ConfigurationError as problem:
            raise ExplorationError(
                f"A policy names {error.__name__}, and the harness cannot make one. Pass "
                f"errors=[lambda: {error.__name__}(...)]."
            ) from problem
    return tuple(dict.fromkeys([*named, InjectedFault]))


def _rules_over(
    graph: PipelineGraph, outer: tuple[Rule, ...]
) -> Iterator[tuple[NodeSpec, tuple[Rule, ...]]]:
    for node in graph.nodes:
        policy = node.effective_policy
        rules = (*policy.rules, *outer) if isinstance(policy, RulePolicy) else outer
        yield node, rules
        if node.child is not None:
            yield from _rules_over(node.child, rules)
