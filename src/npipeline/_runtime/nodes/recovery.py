"""This is the only module that asks a policy about an error, and acts on the answer."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from npipeline._context.context import PipelineContext, missing_parameter_hint
from npipeline._errors import PipelineCancelledError, describe_error
from npipeline._graph.once import NO_SPLIT
from npipeline._graph.specs import NodeKind
from npipeline._graph.validation import (
    NO_DEAD_LETTER_SINK,
    ONLY_RESTART_OR_FAIL,
    restart_obstacle,
)
from npipeline._operators.base import Port
from npipeline._plugins import NO_ITEM
from npipeline._report import Fate
from npipeline._resilience.decisions import Action, DeadLetter, Failure, History, ResilienceDecision
from npipeline._resilience.policy import RulePolicy
from npipeline._runtime.core.failure import (
    STRAY_CANCELLATION,
    NodeFailure,
    cause_of,
    fatal,
    set_context,
)
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.nodes.closing import restart
from npipeline._runtime.nodes.drops import Drop
from npipeline._runtime.nodes.invocation import Invocation, Subject, watched
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.scopes import settle, when_committed

_LOG_LEVELS = {
    Action.SKIP: logging.WARNING,
    Action.DEAD_LETTER: logging.WARNING,
    Action.FAIL: logging.ERROR,
}


async def attempt(invocation: Invocation) -> None:
    """Make the first attempt, and follow the node's policy if it fails."""
    try:
        invocation.result = await invocation.call(invocation)
        return
    except BaseException as error:
        first_error = error
    await follow_policy(invocation, first_error)


async def report_bad_item(
    node: Node, context: PipelineContext, item: Any, ticket: Ticket | None, error: Exception
) -> Fate | None:
    """Ask the policy about a bad item whose error did not come from a call of the node."""

    async def fail_again(invocation: Invocation) -> None:
        raise error

    invocation = Invocation(node, fail_again, context, item, ticket)
    invocation.subject = Subject.REPORTED_ITEM
    await follow_policy(invocation, error)
    return invocation.fate


async def follow_policy(invocation: Invocation, error: BaseException) -> None:
    """Do as the policy says, until the invocation has a `result` or a `fate`, or `was_split`.

    Raises `NodeFailure` if the policy decides to fail.
    """
    node, first_error = invocation.node, error
    while True:
        failure = _failure_for_policy(invocation, error)
        decision = await _decide(invocation, failure, error)
        if decision.action in (Action.SKIP, Action.DEAD_LETTER):
            await _drop(invocation, failure, decision.action)
            return
        item = _for_next_attempt(invocation, failure)
        if decision.action is Action.SPLIT:
            node.counts.splits += 1
            invocation.was_split = True
            return
        if decision.holds_back:
            node.pause_calls(decision.delay)
        if decision.action is Action.RETRY:
            node.counts.retries += 1
            await invocation.back_off(decision.delay)
        else:
            await restart(invocation, decision.delay)
        node.run.raise_if_cancelling()
        if node.run.pacer.is_overdue():
            await node.run.pacer.share_loop()
        invocation.number += 1
        invocation.item = item
        try:
            invocation.result = await invocation.call(invocation)
            return
        except BaseException as next_error:
            error = _without_context(next_error, first_error)


def _for_next_attempt(invocation: Invocation, failure: Failure) -> Any:
    if invocation.subject is not Subject.ITEM:
        return invocation.arrived
    try:
        return invocation.node.copy_for_another(invocation.arrived, "another attempt")
    except NodeFailure as refusal:
        refusal.note = f"The attempt before had raised {describe_error(failure.error)}."
        refusal.error.__cause__ = failure.error
        raise


def _failure_for_policy(invocation: Invocation, error: BaseException) -> Failure:
    """Describe `error` for the policy. Raise it instead if no policy may see it, as for a cancellation."""
    node = invocation.node
    origin = node.plan
    if isinstance(error, NodeFailure):
        if error.fatal or node.plan not in error.plan.ancestry():
            raise error
        origin = error.plan
    error = cause_of(error)
    is_cancellation = isinstance(error, asyncio.CancelledError | PipelineCancelledError)
    if not is_cancellation and not isinstance(error, Exception):
        raise error
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error
    if node.run.canceller.is_cancelling():
        if not is_cancellation:
            logger = node.services.logger
            logger.warning(
                "Node %r raised %s while it was being cancelled", node.id, describe_error(error)
            )
        raise asyncio.CancelledError
    if is_cancellation:
        raise NodeFailure(origin, error, STRAY_CANCELLATION, fatal=True)
    assert isinstance(error, Exception)
    if invocation.history is None:
        invocation.history = History()
    return Failure(
        error=error,
        item=None if invocation.arrived is NO_ITEM else invocation.arrived,
        node_id=node.id,
        attempt=invocation.number,
        context=invocation.context,
        origin_node_id=origin.id,
        phase=invocation.phase,
        provenance=invocation.provenance,
        history=invocation.history,
        random=node.run.random,
    )


async def _decide(
    invocation: Invocation, failure: Failure, raised: BaseException
) -> ResilienceDecision:
    """Return a decision that can be carried out, or raise `NodeFailure` if the node must fail."""
    node = invocation.node
    policy = node.spec.effective_policy
    try:
        decision = (
            ResilienceDecision.fail()
            if policy is None
            else await node.invoke("item", policy.decide, failure, is_own=False)
        )
        if not isinstance(decision, ResilienceDecision):
            raise TypeError(f"decide() must return a ResilienceDecision, not {decision!r}.")
    except Exception as error:
        if error.__context__ is None and error is not failure.error:
            set_context(error, failure.error)
        note = f"Its policy raised this while deciding on {describe_error(failure.error)}. Mend the policy."
        raise fatal(node.plan, error, note, "policy") from None

    obstacle = _obstacle(invocation, decision.action)
    cannot_restart = invocation.restart_error if decision.action is Action.RESTART else None
    if obstacle is None and cannot_restart is None and decision.action is not Action.FAIL:
        _announce(node, failure, decision)
        assert invocation.history is not None
        invocation.history.record(decision)
        return decision

    _announce(
        node, failure, decision if decision.action is Action.FAIL else ResilienceDecision.fail()
    )
    if cannot_restart is not None:
        cannot_restart.__cause__ = failure.error
        raise fatal(node.plan, cannot_restart)
    if policy is None and isinstance(raised, NodeFailure):
        raise raised
    origin = raised.plan if isinstance(raised, NodeFailure) else node.plan
    if obstacle is None:
        hint = missing_parameter_hint(failure.error, invocation.context).strip()
        raise NodeFailure(origin, failure.error, hint or _why_it_fails(invocation, decision))
    note = f"The policy of {node.id!r} chose to {decision.action}, which cannot work: {obstacle}"
    is_broken = node.spec.policy is not None and not isinstance(policy, RulePolicy)
    raise NodeFailure(origin, failure.error, note, fatal=is_broken)


def _obstacle(invocation: Invocation, action: Action) -> str | None:
    node, subject = invocation.node, invocation.subject
    if action is Action.FAIL:
        return None
    if action is Action.RESTART:
        if subject is Subject.REPORTED_ITEM:
            return "a restart does not mend a bad item. Skip it or dead-letter it."
        return restart_obstacle(node.spec)
    if subject is Subject.ACKNOWLEDGEMENT:
        return None if action is Action.RETRY else "the item is finished. Retry or restart."
    if subject is Subject.OPENING and node.spec.is_item_node:
        return None if action is Action.RETRY else "the node failed to open, so there is no item."
    if subject in (Subject.STREAM, Subject.OPENING):
        return ONLY_RESTART_OR_FAIL
    if action is Action.DEAD_LETTER and node.services.dead_letter_sink is None:
        return NO_DEAD_LETTER_SINK
    if action is Action.SPLIT:
        is_batch = isinstance(invocation.arrived, list | tuple) and len(invocation.arrived) > 1
        if not is_batch or not node.spec.is_item_node:
            return "only an item node's batch of two or more can be split."
        if node.spec.once is not None and node.spec.kind is NodeKind.SINK:
            return NO_SPLIT
    return None


def _why_it_fails(invocation: Invocation, decision: ResilienceDecision) -> str:
    node = invocation.node
    policy = node.spec.effective_policy
    if policy is None and invocation.subject is Subject.ACKNOWLEDGEMENT:
        return "Mend the cause. If it is temporary, give the source a policy= that retries."
    if policy is None and invocation.subject is Subject.STREAM:
        return "Mend the cause. If it is temporary, give the node a policy= that restarts it."
    if policy is None:
        return (
            "It has no policy. Mend the cause, or give the node a policy= that handles this error."
        )
    place = f"The policy of {node.id!r}"
    if decision.exhausted:
        return (
            f"{place} gave up after {invocation.number} attempts, by its rule {decision.rule}. "
            "Mend the cause, allow more attempts, or choose another then=."
        )
    if decision.rule is None and isinstance(policy, RulePolicy):
        return f"{place} has no rule for this error. Mend the cause, or add a rule."
    return f"{place} chose to fail, on attempt {invocation.number}."


def _announce(node: Node, failure: Failure, decision: ResilienceDecision) -> None:
    level = _LOG_LEVELS.get(decision.action, logging.INFO)
    logger = node.services.logger
    if decision.action is Action.FAIL and node.plan.parent is not None:
        level = logging.INFO  # its composite decides next
    elif decision.action is Action.FAIL and not logger.hasHandlers():
        level = logging.INFO  # Otherwise Python would print it just before the error is raised.
    if logger.isEnabledFor(level):
        # The item stays out of the log: it may be a payment or a person.
        wait = f" in {decision.delay:.3g} s" if decision.delay else ""
        raised = describe_error(failure.error).removesuffix(".")
        logger.log(
            level,
            "Node %r, attempt %d, raised %s. Decision: %s%s",
            *(node.id, failure.attempt, raised, decision.action, wait),
            extra={
                "node_id": node.id,
                "decision": str(decision.action),
                "attempt": failure.attempt,
            },
        )
    node.announce("npipeline_decision", failure=failure, decision=decision)


async def _drop(invocation: Invocation, failure: Failure, action: Action) -> None:
    node, context, dead_letter = invocation.node, invocation.context, None
    if action is Action.DEAD_LETTER:
        dead_letter = DeadLetter(
            item=invocation.arrived,
            error=failure.error,
            origin_node_id=failure.origin_node_id,
            decision_node_id=node.id,
            retry_count=invocation.number - 1,
            run_id=context.run_identity.run_id,
            timestamp=node.run.clock.now(),
        )
    await when_committed(context, Drop(node, context, dead_letter, invocation.behind))
    invocation.fate = Fate.SKIPPED if dead_letter is None else Fate.DEAD_LETTERED
    await settle(invocation.provenance, invocation.fate, context)


def _without_context(error: BaseException, earlier: BaseException) -> BaseException:
    """Unlink `error` from `earlier`. Python links them when a retry runs inside an `except` block."""
    link: BaseException | None = cause_of(error)
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if link.__context__ is earlier:
            set_context(link, None)
        link = link.__context__
    return error


Classify: TypeAlias = Callable[[Any, Any], Awaitable[Any]]
"""A function of an item's port (or None) and the item, which returns its branch, key or time."""


class Classifier:
    """Works out where an item belongs in a route or an operator, under the node's policy.

    This step changes no state, so the policy may safely retry it, or skip or dead-letter the item.
    """

    def __init__(self, node: Node, context: PipelineContext, function: Classify) -> None:
        self._node = node
        self._context = context
        self._function = function
        self._call = watched(node, lambda each: function(each.port, each.item))

    async def __call__(
        self, port: Port | None, item: Any, ticket: Ticket | None
    ) -> tuple[Any, Any] | None:
        """Return the item and its branch, key or time, or None if the policy dropped the item."""
        node = self._node
        arrived = node.keep(item)
        begun = None if node.is_watched else self._function(port, item)
        return await self.go_on(port, item, arrived, ticket, begun)

    async def go_on(
        self,
        port: Port | None,
        item: Any,
        arrived: Any,
        ticket: Ticket | None,
        begun: Awaitable[Any] | BaseException | None,
    ) -> tuple[Any, Any] | None:
        """Do what `__call__` does, given `begun`: a first attempt that is under way, or its error."""
        error = begun if isinstance(begun, BaseException) else None
        if begun is not None and not isinstance(begun, BaseException):
            try:
                return item, await begun
            except BaseException as raised:
                error = raised
        invocation = Invocation(self._node, self._call, self._context, item, ticket)
        invocation.arrived, invocation.port = arrived, port
        await (attempt(invocation) if error is None else follow_policy(invocation, error))
        return None if invocation.fate is not None else (invocation.item, invocation.result)
