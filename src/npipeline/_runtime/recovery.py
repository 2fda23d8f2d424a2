"""The one place that asks a policy about an error, and acts on the answer."""

from __future__ import annotations

import asyncio
import logging
from enum import Enum, auto
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._errors import PipelineCancelledError, describe_error
from npipeline._graph.code import awaited
from npipeline._graph.policy_checks import (
    NO_DEAD_LETTER_SINK,
    ONLY_RESTART_OR_FAIL,
    restart_obstacle,
)
from npipeline._report import Fate
from npipeline._resilience.dead_letters import DeadLetter
from npipeline._resilience.decisions import Action, Failure, History, ResilienceDecision
from npipeline._resilience.policy import RulePolicy
from npipeline._runtime.attempt import Attempt, Subject
from npipeline._runtime.drops import Drop, record_drop
from npipeline._runtime.failure import NodeFailure, blame
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Ticket, settle
from npipeline._watching import NO_ITEM

STRAY_CANCELLATION = (
    "The run was not cancelled, so the node awaited something that was. Catch that in the node, "
    "and raise an ordinary error."
)
_LOG_LEVELS = {
    Action.SKIP: logging.WARNING,
    Action.DEAD_LETTER: logging.WARNING,
    Action.FAIL: logging.ERROR,
}


class Outcome(Enum):
    DONE = auto()
    DROPPED = auto()
    SPLIT = auto()


async def resolve(attempt: Attempt) -> Outcome:
    """Make the attempt, and recover if it fails. When `DONE`, `attempt.result` is set."""
    try:
        attempt.result = await attempt.call(attempt)
    except BaseException as error:
        first_error = error
    else:
        return Outcome.DONE
    return await recover(attempt, first_error)


async def reject(
    node: Node, context: PipelineContext, item: Any, ticket: Ticket | None, error: Exception
) -> None:
    """Put to the policy an error that a node reported about one item, without raising."""

    async def fail_again(attempt: Attempt) -> None:
        raise error

    attempt = Attempt(node, fail_again, context, item, ticket)
    attempt.subject = Subject.REPORTED_ITEM
    await recover(attempt, error)


async def recover(attempt: Attempt, error: BaseException) -> Outcome:
    """Follow the policy until the attempt succeeds or is dropped. Raises `NodeFailure` otherwise."""
    node, first_error = attempt.node, error
    while True:
        failure = _failure_for_policy(attempt, error)
        decision = await _decide(attempt, failure, error)
        if decision.action is Action.SPLIT:
            node.splits += 1
            return Outcome.SPLIT
        if decision.action in (Action.SKIP, Action.DEAD_LETTER):
            await _drop(attempt, failure, decision.action)
            return Outcome.DROPPED
        if decision.action is Action.RETRY:
            node.retries += 1
            await node.run.clock.sleep(decision.delay)
        else:
            await node.life.restart(attempt.generation, decision.delay)
        node.run.raise_if_cancelling()
        attempt.number += 1
        attempt.item = (
            node.keep(attempt.arrived) if attempt.subject is Subject.ITEM else attempt.arrived
        )
        try:
            attempt.result = await attempt.call(attempt)
        except BaseException as next_error:
            error = _without_context(next_error, first_error)
        else:
            return Outcome.DONE


def _failure_for_policy(attempt: Attempt, error: BaseException) -> Failure:
    """Raises what no policy may see."""
    node = origin = attempt.node
    if isinstance(error, NodeFailure):
        if error.fatal or node not in error.node.ancestry():
            raise error
        origin, error = error.node, error.error
    is_cancellation = isinstance(error, asyncio.CancelledError | PipelineCancelledError)
    if not is_cancellation and not isinstance(error, Exception):
        raise error
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error
    if node.run.is_cancelling():
        if not is_cancellation:
            logger = node.services.logger
            logger.warning(
                "Node %r raised %s while it was being cancelled", node.id, describe_error(error)
            )
        raise asyncio.CancelledError
    if is_cancellation:
        raise NodeFailure(origin, error, STRAY_CANCELLATION, fatal=True)
    assert isinstance(error, Exception)
    if attempt.history is None:
        attempt.history = History()
    return Failure(
        error=error,
        item=None if attempt.arrived is NO_ITEM else attempt.arrived,
        node_id=node.id,
        attempt=attempt.number,
        context=attempt.context,
        origin_node_id=origin.id,
        phase=attempt.phase,
        provenance=attempt.provenance,
        history=attempt.history,
        random=node.run.random,
    )


async def _decide(attempt: Attempt, failure: Failure, raised: BaseException) -> ResilienceDecision:
    """A decision that can be carried out. Raises `NodeFailure` if it is to fail."""
    node = attempt.node
    policy = node.spec.effective_policy
    try:
        decision = (
            ResilienceDecision.fail() if policy is None else await awaited(policy.decide(failure))
        )
        if not isinstance(decision, ResilienceDecision):
            raise TypeError(f"decide() must return a ResilienceDecision, not {decision!r}.")
    except Exception as error:
        error.__context__ = error.__context__ or failure.error
        note = f"Its policy raised this while deciding on {describe_error(failure.error)}. Mend the policy."
        raise blame(node, error, note) from None

    obstacle = _obstacle(attempt, decision.action)
    cannot_restart = attempt.restart_error if decision.action is Action.RESTART else None
    if obstacle is None and cannot_restart is None and decision.action is not Action.FAIL:
        _announce(node, failure, decision)
        assert attempt.history is not None
        attempt.history.record(decision)
        return decision

    _announce(
        node, failure, decision if decision.action is Action.FAIL else ResilienceDecision.fail()
    )
    if cannot_restart is not None:
        cannot_restart.__cause__ = failure.error
        raise blame(node, cannot_restart)
    if policy is None and isinstance(raised, NodeFailure):
        raise raised
    origin = node.run.nodes[failure.origin_node_id]
    if obstacle is None:
        raise NodeFailure(origin, failure.error, _why_it_fails(attempt, decision))
    note = f"The policy of {node.id!r} chose to {decision.action}, which cannot work: {obstacle}"
    is_broken = node.spec.policy is not None and not isinstance(policy, RulePolicy)
    raise NodeFailure(origin, failure.error, note, fatal=is_broken)


def _obstacle(attempt: Attempt, action: Action) -> str | None:
    node, subject = attempt.node, attempt.subject
    if action is Action.FAIL:
        return None
    if action is Action.RESTART:
        if subject is Subject.REPORTED_ITEM:
            return "a restart does not mend a bad item. Skip it or dead-letter it."
        return restart_obstacle(node.spec)
    if subject is Subject.OPENING and node.spec.is_item_node:
        return None if action is Action.RETRY else "the node failed to open, so there is no item."
    if subject in (Subject.STREAM, Subject.OPENING):
        return ONLY_RESTART_OR_FAIL
    if action is Action.DEAD_LETTER and node.services.dead_letter_sink is None:
        return NO_DEAD_LETTER_SINK
    if action is Action.SPLIT:
        is_batch = isinstance(attempt.arrived, list | tuple) and len(attempt.arrived) > 1
        if not is_batch or not node.spec.is_item_node:
            return "only an item node's batch of two or more can be split."
    return None


def _why_it_fails(attempt: Attempt, decision: ResilienceDecision) -> str:
    node = attempt.node
    policy = node.spec.effective_policy
    if policy is None and attempt.subject is Subject.STREAM:
        return (
            "Its stream ended there. Mend the cause; for one that passes, a policy= can restart it."
        )
    if policy is None:
        return (
            "It has no policy. Mend the cause, or give the node a policy= that handles this error."
        )
    place = f"The policy of {node.id!r}"
    if decision.exhausted:
        return (
            f"{place} gave up after {attempt.number} attempts, by its rule {decision.rule}. "
            "Mend the cause, allow more attempts, or choose another then=."
        )
    if decision.rule is None and isinstance(policy, RulePolicy):
        return f"{place} has no rule for this error. Mend the cause, or add a rule."
    return f"{place} chose to fail, on attempt {attempt.number}."


def _announce(node: Node, failure: Failure, decision: ResilienceDecision) -> None:
    level = _LOG_LEVELS.get(decision.action, logging.INFO)
    logger = node.services.logger
    if decision.action is Action.FAIL and node.parent is not None:
        level = logging.INFO  # its composite decides next
    elif decision.action is Action.FAIL and not logger.hasHandlers():
        level = logging.INFO  # or Python would print it, just before the same error is raised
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


async def _drop(attempt: Attempt, failure: Failure, action: Action) -> None:
    node, context, letter = attempt.node, attempt.context, None
    if action is Action.DEAD_LETTER:
        letter = DeadLetter(
            item=attempt.arrived,
            error=failure.error,
            origin_node_id=failure.origin_node_id,
            decision_node_id=node.id,
            retry_count=attempt.number - 1,
            run_id=context.run_identity.run_id,
            timestamp=node.run.clock.now(),
        )
    await record_drop(Drop(node, context, letter), context)
    await settle(attempt.provenance, Fate.DEAD_LETTERED if letter else Fate.SKIPPED, context)


def _without_context(error: BaseException, earlier: BaseException) -> BaseException:
    """A segment recovers inside its `except`, which would chain every retry's error to the first."""
    link: BaseException | None = error.error if isinstance(error, NodeFailure) else error
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if link.__context__ is earlier:
            link.__context__ = None
        link = link.__context__
    return error
