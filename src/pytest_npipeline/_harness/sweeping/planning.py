"""Which errors a sweep injects at a node or a call, and which of them can follow the effect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from npipeline import Action, ConfigurationError, PipelineGraph, Rule, RulePolicy
from npipeline.extend import NodeSpec
from pytest_npipeline._error_making import ErrorLike, make_error
from pytest_npipeline._errors import ExplorationError, InjectedFault
from pytest_npipeline._interception.call import NamedOperation
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline.adapters import CallPhase, Operation

_REPEATING = (Action.RETRY, Action.RESTART)
_BOTH: tuple[CallPhase, ...] = ("before", "after")


class SweptError(NamedTuple):
    """A refusal, which means that nothing was done, has only the phase "before"."""

    error: ErrorLike
    phases: tuple[CallPhase, ...]


class Rules(tuple[Rule, ...]):
    """The rules over a node: its own, and then those of each composite around it."""

    def named(self, *actions: Action) -> list[type[Exception]]:
        """The errors that the rules name; with `actions`, only the rules that take one of those."""
        rules = [rule for rule in self if not actions or rule.action in actions]
        return list(dict.fromkeys(error for rule in rules for error in rule.errors))

    def names_as_bad_item(self, error: ErrorLike) -> bool:
        """Whether they name it only to give up on an item, and it does not pass with time."""
        made = _made(error)
        cls = error if isinstance(error, type) else type(made)
        is_named = cls is not Exception and cls in self.named()
        return is_named and cls not in self.named(*_REPEATING) and not is_transient(made)

    def most_attempts(self) -> int:
        """No fewer than they allow for one item, even if each rule's retries multiply the others'."""
        return math.prod(rule.limit + 2 for rule in self)

    def should_handle(self, error: BaseException) -> bool:
        """Where the rules name errors to recover from, a run need survive only those."""
        handled = self.named(*(action for action in Action if action is not Action.FAIL))
        return not handled or isinstance(error, tuple(handled))

    def with_phases(self, error: ErrorLike, refusals: tuple[ErrorLike, ...] = ()) -> SweptError:
        classes = [each if isinstance(each, type) else type(_made(each)) for each in refusals]
        is_refusal = isinstance(_made(error), (ConnectionRefusedError, *classes))
        return SweptError(
            error, ("before",) if is_refusal or self.names_as_bad_item(error) else _BOTH
        )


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


def errors_of_call(
    operation: Operation, rules: Rules, given: tuple[ErrorLike, ...] | None
) -> list[SweptError]:
    """`given` are the errors that were passed to the sweep itself."""
    if not isinstance(operation, NamedOperation):
        return [
            *_errors_of_client(operation, rules),
            *(SweptError(e, ("before",)) for e in given or ()),
        ]
    named = operation.named
    errors = given if named.errors is None else named.errors
    if errors is None:
        errors = (*(error for error in rules.named() if error is not Exception), ConnectionError)
        # A when= names no error, but can be asked about the other one that any service can give.
        unfired = (
            rule for rule in rules if not any(matches(rule, error) for error in errors or ())
        )
        if any(not rule.errors and matches(rule, TimeoutError) for rule in unfired):
            errors += (TimeoutError,)
    distinct = {id(error): error for error in (*errors, *named.refusals)}
    return [rules.with_phases(error, named.refusals) for error in distinct.values()]


def matches(rule: Rule, error: ErrorLike) -> bool:
    with suppress(Exception):  # a when= that chokes on it is found by the trial itself
        made = make_error(error, "")
        return isinstance(made, Exception) and rule.matches(made)
    return False


def _errors_of_client(operation: Operation, rules: Rules) -> Iterator[SweptError]:
    for phase in _BOTH:
        errors = list(operation.errors(phase))
        for rule in rules:
            if rule.errors and not any(issubclass(error, rule.errors) for error in errors):
                errors += [e for e in operation.rare_errors(phase) if issubclass(e, rule.errors)][
                    :1
                ]
            elif not rule.errors and not any(matches(rule, error) for error in errors):
                errors += [e for e in operation.rare_errors(phase) if matches(rule, e)][:1]
        yield from (SweptError(error, (phase,)) for error in errors)


def _made(error: ErrorLike) -> BaseException:
    try:
        return make_error(error, "")
    except ConfigurationError as problem:
        if not isinstance(error, type):
            raise
        raise ExplorationError(
            f"A policy names {error.__name__}, and the harness cannot make one. Pass "
            f"errors=[lambda: {error.__name__}(...)] to explore() or with_dependency(), or leave "
            "the node out of the sweep."
        ) from problem
