"""Policies made of rules, and their builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_choice, require_count
from npipeline._location import Location, caller_location
from npipeline._resilience.backoff import DEFAULT_BACKOFF, Backoff, RetryAfter
from npipeline._resilience.decisions import Action, Failure, ResilienceDecision, ResiliencePolicy

# The argument is a `Failure`. Typed loosely so that `failure.error.retry_after` passes mypy.
BackoffLike: TypeAlias = Backoff | Duration | Callable[[Any], Duration]
Then = Literal["fail", "skip", "dead_letter"]
_ENDINGS = ("fail", "skip", "dead_letter")


@dataclass(frozen=True, eq=False)
class Rule:
    """One line of a policy. With neither `errors` nor `predicate`, it matches every error."""

    location: Location
    errors: tuple[type[Exception], ...] = ()
    predicate: Callable[[Exception], object] | None = None
    action: Action = Action.FAIL
    limit: int = 0
    backoff: Backoff | Callable[[Failure], Duration] = field(default=DEFAULT_BACKOFF, repr=False)
    then: Action = Action.FAIL

    @property
    def matches_everything(self) -> bool:
        return not self.errors and self.predicate is None

    def matches(self, error: Exception) -> bool:
        if self.predicate is not None:
            return bool(self.predicate(error))
        return not self.errors or isinstance(error, self.errors)

    def decide(self, failure: Failure) -> ResilienceDecision:
        if self.action is Action.SPLIT:
            if isinstance(failure.item, list | tuple) and len(failure.item) > 1:
                return ResilienceDecision(Action.SPLIT, rule=self)
            return ResilienceDecision(self.then, rule=self, exhausted=True)
        if self.action not in (Action.RETRY, Action.RESTART):
            return ResilienceDecision(self.action, rule=self)
        used = failure.history.uses[self] if failure.history else failure.attempt - 1
        if used < self.limit:
            return ResilienceDecision(self.action, self._delay(failure, used), self)
        if self.then is not Action.RESTART:
            return ResilienceDecision(self.then, rule=self, exhausted=True)
        if used == self.limit:
            return ResilienceDecision(self.then, self._delay(failure, used), self, exhausted=True)
        return ResilienceDecision(Action.FAIL, rule=self, exhausted=True)

    def _delay(self, failure: Failure, used: int) -> float:
        if isinstance(self.backoff, Backoff):
            last_delay = failure.history.last_delay if failure.history else 0.0
            return self.backoff.delay(used, last_delay, failure.random)
        return to_seconds(self.backoff(failure), "The result of backoff=")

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
    """The first rule that matches decides. Stateless, so nodes and runs can share one."""

    rules: tuple[Rule, ...]

    def rule_for(self, error: Exception) -> Rule | None:
        for rule in self.rules:
            if rule.matches(error):
                return rule
        return None

    def decide(self, failure: Failure) -> ResilienceDecision:
        rule = self.rule_for(failure.error)
        return rule.decide(failure) if rule else ResilienceDecision.fail()


def possible_actions(policy: ResiliencePolicy | None) -> frozenset[Action]:
    """What a policy may decide, besides failing."""
    if policy is None:
        return frozenset()
    if not isinstance(policy, RulePolicy):
        return frozenset(Action) - {Action.FAIL}
    actions = {action for rule in policy.rules for action in (rule.action, rule.then)}
    return frozenset(actions - {Action.FAIL})


def may_hold_back(policy: ResiliencePolicy | None) -> bool:
    """Whether one of its rules uses `Backoff.retry_after`, whose waits hold back other calls."""
    return isinstance(policy, RulePolicy) and any(
        isinstance(rule.backoff, RetryAfter) for rule in policy.rules
    )


class ResiliencePolicyBuilder:
    """Collects rules: a condition (`on`, `when`, `on_any`), then an action."""

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._unfinished: Rule | None = None

    def on(self, *errors: type[Exception]) -> RuleBuilder:
        """Match these exception classes and their subclasses."""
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
        """Match the errors that `predicate(error)` accepts."""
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
    """A condition that waits for its action."""

    def __init__(self, rule: Rule, finish: Callable[[Rule], ResiliencePolicyBuilder]) -> None:
        self._rule = rule
        self._finish = finish

    def retry(
        self,
        n: int,
        backoff: BackoffLike | None = None,
        then: Then | Literal["restart"] = "fail",
    ) -> ResiliencePolicyBuilder:
        """Make up to `n` further attempts per item. Each rule counts its own."""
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
        return self._finish(replace(self._rule, action=Action.SKIP))

    def dead_letter(self) -> ResiliencePolicyBuilder:
        return self._finish(replace(self._rule, action=Action.DEAD_LETTER))

    def fail(self) -> ResiliencePolicyBuilder:
        return self._finish(replace(self._rule, action=Action.FAIL))

    def _repeat(
        self, action: Action, n: int, backoff: BackoffLike | None, then: str
    ) -> ResiliencePolicyBuilder:
        require_count(f"The number given to {action}()", n, minimum=0)
        if inspect.iscoroutinefunction(backoff):
            raise ConfigurationError(
                "backoff= returns the seconds to wait. Make it a sync function."
            )
        if backoff is None:
            backoff = DEFAULT_BACKOFF
        elif not isinstance(backoff, Backoff) and not callable(backoff):
            backoff = Backoff.fixed(to_seconds(backoff, "backoff"))
        rule = replace(self._rule, action=action, limit=n, backoff=backoff, then=Action(then))
        return self._finish(rule)
