"""Defines policies that are made of rules, and their builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from npipeline._clock import to_seconds
from npipeline._errors import ConfigurationError, leaf_errors, require_choice, require_count
from npipeline._naming import Location, caller_location
from npipeline._resilience.backoff import (
    DEFAULT_BACKOFF,
    Backoff,
    BackoffLike,
    RetryAfter,
    Schedule,
    as_schedule,
    requested_wait,
)
from npipeline._resilience.decisions import Action, Failure, ResilienceDecision, ResiliencePolicy

Condition = tuple[type[Exception], ...] | Callable[[Exception], object]


def matched_errors(error: Exception, condition: Condition) -> list[Exception]:
    """Return the errors in a group, or `error` alone, if `condition` accepts all. Else return [].

    A class can also match a group itself. A predicate never sees a group, since one such as
    `not isinstance(error, Fatal)` would accept it, whatever it holds.
    """
    if isinstance(condition, tuple):
        errors = leaf_errors(error, whole=condition)
        return errors if all(isinstance(each, condition) for each in errors) else []
    errors = leaf_errors(error)
    return errors if all(map(condition, errors)) else []


Then = Literal["fail", "skip", "dead_letter"]
_ENDINGS = ("fail", "skip", "dead_letter")


@dataclass(frozen=True, eq=False)
class Rule:
    """One line of a policy, as `ResiliencePolicyBuilder` makes it. It prints as it was written.

    With neither `errors` nor `predicate`, it matches every error. `limit` is the `n` of a retry or
    restart, and `then` is what follows once that is used up.
    """

    location: Location
    errors: tuple[type[Exception], ...] = ()
    predicate: Callable[[Exception], object] | None = None
    action: Action = Action.FAIL
    limit: int = 0
    backoff: Schedule = field(default=DEFAULT_BACKOFF, repr=False)
    then: Action = Action.FAIL

    @property
    def matches_everything(self) -> bool:
        """Whether it is an `on_any()` rule."""
        return not self.errors and self.predicate is None

    def matches(self, error: Exception) -> bool:
        """Return whether the rule applies to `error` or, for a group, to every error in it."""
        condition = self.errors if self.predicate is None else self.predicate
        return self.matches_everything or bool(matched_errors(error, condition))

    def decide(self, failure: Failure) -> ResilienceDecision:
        """Decide on a failure that the rule matches. An error in `backoff=` is raised."""
        if self.action is Action.SPLIT:
            if isinstance(failure.item, list | tuple) and len(failure.item) > 1:
                return ResilienceDecision(Action.SPLIT, rule=self)
            return ResilienceDecision(self.then, rule=self, exhausted=True)
        if self.action not in (Action.RETRY, Action.RESTART):
            return ResilienceDecision(self.action, rule=self)
        used = failure.history.uses[self] if failure.history else failure.attempt - 1
        if used < self.limit:
            return self._after_wait(self.action, failure, used)
        if self.then is not Action.RESTART:
            return ResilienceDecision(self.then, rule=self, exhausted=True)
        if used == self.limit:
            return replace(self._after_wait(self.then, failure, used), exhausted=True)
        return ResilienceDecision(Action.FAIL, rule=self, exhausted=True)

    def _after_wait(self, action: Action, failure: Failure, used: int) -> ResilienceDecision:
        backoff = self.backoff
        while isinstance(backoff, RetryAfter):
            now = failure.context.clock.now()
            waits = [requested_wait(error, now) for error in leaf_errors(failure.error)]
            if requested := [wait for wait in waits if wait is not None]:
                seconds = min(max(requested), backoff.max_delay)
                return ResilienceDecision(action, seconds, self, holds_back=True)
            backoff = backoff.otherwise
        if isinstance(backoff, Backoff):
            last_delay = failure.history.last_delay if failure.history else 0.0
            return ResilienceDecision(action, backoff.delay(used, last_delay, failure.random), self)
        # The function was written for the errors that the rule matches, and not for groups of them.
        whole = (Exception,) if self.matches_everything else self.errors
        seconds = max(
            to_seconds(backoff(replace(failure, error=error)), "The result of backoff=")
            for error in leaf_errors(failure.error, whole)
        )
        return ResilienceDecision(action, seconds, self)

    def __str__(self) -> str:
        if self.predicate is not None:
            condition = f"when({getattr(self.predicate, '__name__', '...')})"
        elif self.errors:
            condition = f"on({', '.join(error.__name__ for error in self.errors)})"
        else:
            condition = "on_any()"
        arguments = [str(self.limit)] if self.action in (Action.RETRY, Action.RESTART) else []
        if self.then is not Action.FAIL:
            arguments.append(f'then="{self.then}"')
        return f"{condition}.{self.action}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class RulePolicy:
    """A policy in which the first matching rule decides. Nodes and runs can share one."""

    rules: tuple[Rule, ...]

    def rule_for(self, error: Exception) -> Rule | None:
        """Return the first rule that matches `error`, or None. A predicate's error is raised."""
        for rule in self.rules:
            if rule.matches(error):
                return rule
        return None

    def decide(self, failure: Failure) -> ResilienceDecision:
        """Return the decision of the first rule that matches. If none matches, the run fails."""
        rule = self.rule_for(failure.error)
        return rule.decide(failure) if rule else ResilienceDecision.fail()


def possible_actions(policy: ResiliencePolicy | None) -> frozenset[Action]:
    """Return the actions, other than failing, that a policy may decide on."""
    if policy is None:
        return frozenset()
    if not isinstance(policy, RulePolicy):
        return frozenset(Action) - {Action.FAIL}
    actions = {action for rule in policy.rules for action in (rule.action, rule.then)}
    return frozenset(actions - {Action.FAIL})


def may_hold_back(policy: ResiliencePolicy | None) -> bool:
    """Return whether a rule uses `Backoff.retry_after`, whose waits also delay other calls."""
    return isinstance(policy, RulePolicy) and any(
        isinstance(rule.backoff, RetryAfter) for rule in policy.rules
    )


class ResiliencePolicyBuilder:
    """Collects rules: a condition (`on`, `when`, `on_any`), then an action. End with `build()`.

    The first rule that matches an error decides; with none, the run fails. A rule matches an
    `ExceptionGroup` if it matches every error in it, at any nesting. Cancellation,
    `KeyboardInterrupt` and `SystemExit` never reach a policy. A wrong argument raises
    `ConfigurationError` at once.

    ```python
    policy = (
        ResiliencePolicyBuilder()
        .on(ConnectionError).retry(3, then="dead_letter")
        .on(ValueError).skip()
        .build()
    )
    ```
    """

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._unfinished: Rule | None = None

    def on(self, *errors: type[Exception]) -> RuleBuilder:
        """Match these exception classes and their subclasses, and groups that hold only those."""
        if not errors:
            raise ConfigurationError("on() needs an exception class. To match all, use on_any().")
        for error in errors:
            if not (isinstance(error, type) and issubclass(error, Exception)):
                raise ConfigurationError(
                    f"on() takes subclasses of Exception, not {error!r}. Cancellation, "
                    "KeyboardInterrupt and SystemExit never reach a policy."
                )
        return self._begin(Rule(caller_location(), errors=errors))

    def when(self, predicate: Callable[[Any], object]) -> RuleBuilder:
        """Match the errors that `predicate(error)` accepts.

        It is called on each error in a group, and never on the group. It must be sync, and may be
        called more than once for an error. If it raises, the run fails.
        """
        is_class = isinstance(predicate, type)
        if is_class or not callable(predicate) or inspect.iscoroutinefunction(predicate):
            raise ConfigurationError(
                f"when() takes a sync function of the error, not {predicate!r}. "
                "For an exception class, use on()."
            )
        return self._begin(Rule(caller_location(), predicate=predicate))

    def on_any(self) -> RuleBuilder:
        """Match every error. No rule may follow."""
        return self._begin(Rule(caller_location()))

    def build(self) -> RulePolicy:
        """Return the policy. Raises `ConfigurationError` if a condition has no action."""
        self._require_finished()
        return RulePolicy(tuple(self._rules))

    def _begin(self, rule: Rule) -> RuleBuilder:
        self._require_finished()
        self._unfinished = rule
        return RuleBuilder(rule, self._finish)

    def _finish(self, rule: Rule) -> ResiliencePolicyBuilder:
        self._unfinished = None
        self._rules.append(rule)
        return self

    def _require_finished(self) -> None:
        if self._unfinished is not None:
            raise ConfigurationError(
                f"The rule at {self._unfinished.location} has no action. "
                "Follow it with retry(), restart(), split(), skip(), dead_letter() or fail()."
            )


class RuleBuilder:
    """A condition that waits for its action. Each action returns the policy's builder.

    `backoff=` is a `Backoff`, a duration, or a sync function of the `Failure` that returns one; by
    default it is exponential from 1 s to 60 s, with full jitter. `then=` says what follows once the
    action is used up: "fail", "skip" or "dead_letter".
    """

    def __init__(self, rule: Rule, finish: Callable[[Rule], ResiliencePolicyBuilder]) -> None:
        self._rule = rule
        self._finish = finish

    def retry(
        self,
        n: int,
        backoff: BackoffLike | None = None,
        then: Then | Literal["restart"] = "fail",
    ) -> ResiliencePolicyBuilder:
        """Make up to `n` further attempts, each on the item as it arrived.

        Each rule counts its own retries. `then="restart"` restarts the node for one more attempt.
        """
        require_choice("then", then, (*_ENDINGS, "restart"))
        return self._repeat(Action.RETRY, n, backoff, then)

    def restart(
        self, n: int, backoff: BackoffLike | None = None, then: Then = "fail"
    ) -> ResiliencePolicyBuilder:
        """Exit the node and enter it again, up to `n` times without progress in between."""
        require_choice("then", then, _ENDINGS)
        return self._repeat(Action.RESTART, n, backoff, then)

    def split(self, then: Then = "fail") -> ResiliencePolicyBuilder:
        """Halve a batch until each failing element is a batch of one, to which `then` applies."""
        require_choice("then", then, _ENDINGS)
        return self._finish(replace(self._rule, action=Action.SPLIT, then=Action(then)))

    def skip(self) -> ResiliencePolicyBuilder:
        """Drop the item, and count and log that."""
        return self._finish(replace(self._rule, action=Action.SKIP))

    def dead_letter(self) -> ResiliencePolicyBuilder:
        """Hand the item, as it arrived, to the dead-letter sink. The pipeline must have one."""
        return self._finish(replace(self._rule, action=Action.DEAD_LETTER))

    def fail(self) -> ResiliencePolicyBuilder:
        """Fail the run. Put it before a wider rule, to make an exception to that one."""
        return self._finish(replace(self._rule, action=Action.FAIL))

    def _repeat(
        self, action: Action, n: int, backoff: BackoffLike | None, then: str
    ) -> ResiliencePolicyBuilder:
        require_count(f"The number given to {action}()", n, minimum=0)
        schedule = as_schedule(backoff, "backoff")
        rule = replace(self._rule, action=action, limit=n, backoff=schedule, then=Action(then))
        return self._finish(rule)
