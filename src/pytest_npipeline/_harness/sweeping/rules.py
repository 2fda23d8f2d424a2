"""Works out from a node's policies which errors a sweep should try there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

from npipeline import Action, PipelineGraph, Rule, RulePolicy
from npipeline.extend import NodeSpec
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._errors import InjectedFault
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._sweep.planning import ErrorHandling, SweptError, example_of
from pytest_npipeline.adapters import CallPhase, Operation

_REPEATING = (Action.RETRY, Action.RESTART)


class Rules(tuple[Rule, ...], ErrorHandling):
    """The rules that apply to a node: its own, and then those of each composite around it."""

    def named(self, *actions: Action) -> list[type[Exception]]:
        """Return the errors that the rules name. If `actions` are given, only rules with those count."""
        rules = [rule for rule in self if not actions or rule.action in actions]
        return list(dict.fromkeys(error for rule in rules for error in rule.errors))

    def means_bad_input(self, error: ErrorLike) -> bool:
        """Return whether the error is not transient, and the rules name it only to give up on an item."""
        made = example_of(error)
        cls = error if isinstance(error, type) else type(made)
        is_named = cls is not Exception and cls in self.named()
        return is_named and cls not in self.named(*_REPEATING) and not is_transient(made)

    def most_attempts(self) -> int:
        """Return an upper bound on the attempts for one item, even if the rules' retries multiply."""
        return math.prod(rule.limit + 2 for rule in self)

    def should_handle(self, error: BaseException) -> bool:
        """Return whether a run must survive this error. If the rules name errors, only those count."""
        handled = self.named(*(action for action in Action if action is not Action.FAIL))
        return not handled or isinstance(error, tuple(handled))

    def default_errors(self) -> tuple[ErrorLike, ...]:
        errors = (*(error for error in self.named() if error is not Exception), ConnectionError)
        # A rule with only when= names no error, so it is asked about a timeout too.
        unfired = (rule for rule in self if not any(matches(rule, error) for error in errors))
        if any(not rule.errors and matches(rule, TimeoutError) for rule in unfired):
            return (*errors, TimeoutError)
        return errors

    def client_errors(self, operation: Operation, phase: CallPhase) -> list[type[Exception]]:
        errors, rare = super().client_errors(operation, phase), operation.rare_errors(phase)
        for rule in self:
            if rule.errors and not any(issubclass(error, rule.errors) for error in errors):
                errors += [error for error in rare if issubclass(error, rule.errors)][:1]
            elif not rule.errors and not any(matches(rule, error) for error in errors):
                errors += [error for error in rare if matches(rule, error)][:1]
        return errors


def rules_over(
    graph: PipelineGraph, outer: tuple[Rule, ...] = ()
) -> Iterator[tuple[NodeSpec, Rules]]:
    for node in graph.nodes:
        policy = node.effective_policy
        rules = Rules((*policy.rules, *outer) if isinstance(policy, RulePolicy) else outer)
        yield node, rules
        if node.child is not None:
            yield from rules_over(node.child, rules)


def errors_around_node(rules: Rules, given: tuple[ErrorLike, ...] | None) -> list[SweptError]:
    errors = given or dict.fromkeys([*rules.named(), InjectedFault])
    return [rules.with_phases(error) for error in errors]


def matches(rule: Rule, error: ErrorLike) -> bool:
    with suppress(Exception):  # If a when= raises on this error, the trial itself reports that.
        made = make_error(error, "")
        return isinstance(made, Exception) and rule.matches(made)
    return False
