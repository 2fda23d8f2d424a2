"""Which decisions can work at which node. Validation and the runtime give the same reasons."""

from __future__ import annotations

from collections.abc import Iterator

from npipeline._graph.code import has_method
from npipeline._graph.specs import NodeKind, NodeSpec
from npipeline._resilience.decisions import Action, ResiliencePolicy
from npipeline._resilience.policy import RulePolicy, possible_actions

NO_DEAD_LETTER_SINK = (
    "it dead-letters, but there is no dead-letter sink. Call builder.set_dead_letter_sink(), or "
    "pass dead_letter_sink= to the context; a sub-pipeline needs inherit_dead_letter_sink=True "
    "to use its parent's."
)
ONLY_RESTART_OR_FAIL = (
    "a source or stream node that has raised is finished, so it can only restart or fail. Use "
    "restart(), or handle the error inside the node."
)


def restart_obstacle(node: NodeSpec) -> str | None:
    """Why `node` cannot be restarted, or None if it can."""
    reason = _restart_obstacle(node)
    return reason and f"NP9002: it cannot restart, because {reason}"


def _restart_obstacle(node: NodeSpec) -> str | None:
    if node.kind is NodeKind.SOURCE:
        if node.code is not None and node.code.one_shot:
            return "an iterator can be read only once. Pass a function that returns a new one."
        if node.code is not None and node.on_restart is None:
            return (
                'it does not say what opening it again does. Pass on_restart="replay" if it starts '
                'over, or on_restart="resume" if it carries on by itself.'
            )
        return None
    if node.kind is NodeKind.SINK and node.is_stream_node:
        return (
            "a stream sink would save its items again. Write it as a function of one item or batch."
        )
    if not node.is_item_node and not node.is_stream_node and node.kind is not NodeKind.COMPOSITE:
        return f"a {node.kind} has nothing to open again. Remove the restart rule."
    if node.is_stream_node and not node.max_materialized_items:
        return "it has no replay buffer. Set max_materialized_items above 0."
    for inner in node.child.walk() if node.child else ():
        if (
            inner.kind is NodeKind.SINK
            and inner.is_stream_node
            and (node.whole_stream or inner.has_lifecycle)
        ):
            return f"its stream sink {inner.id!r} would start over. Move that sink to the parent."
        is_source = inner.kind is NodeKind.SOURCE
        if node.whole_stream and is_source and (inner.on_restart != "replay" or inner.on_settled):
            return f"its source {inner.id!r} cannot be replayed. Move that source to the parent."
    return None


def policy_problems(
    policy: ResiliencePolicy | None, *, has_dead_letter_sink: bool
) -> Iterator[str]:
    """What is wrong with a policy at any node."""
    if policy is None:
        return
    if not has_method(policy, "decide"):
        yield (
            f"the policy {policy!r} has no decide(failure). Pass an instance; end a "
            "ResiliencePolicyBuilder with .build()."
        )
    if not isinstance(policy, RulePolicy):
        return
    for rule, following in zip(policy.rules, policy.rules[1:], strict=False):
        if rule.matches_everything:
            yield f"the rule {following} comes after on_any(), so it never applies. Move it up."
    if any(rule.action is Action.RESTART and not rule.limit for rule in policy.rules):
        yield "NP9002: restart(0) has no attempts. Allow one or more, or remove the rule."
    if Action.DEAD_LETTER in possible_actions(policy) and not has_dead_letter_sink:
        yield NO_DEAD_LETTER_SINK


def node_policy_problems(node: NodeSpec) -> Iterator[str]:
    """The rules of a node's own policy that cannot work there.

    A default policy serves many nodes, so it is not refused: there, such a rule fails the run.
    """
    policy = node.policy
    if not isinstance(policy, RulePolicy):
        return
    actions = possible_actions(policy)
    obstacle = restart_obstacle(node) if Action.RESTART in actions else None
    if obstacle:
        yield obstacle
    if Action.SPLIT in actions and not node.is_item_node:
        yield "split() calls a node again with half a batch, so it needs a node that takes one item."
    # Sources and stream transforms can report bad items, to which these rules apply.
    cannot_report = node.is_stream_node and node.kind is not NodeKind.STREAM_TRANSFORM
    if cannot_report and actions - {Action.RESTART, Action.SPLIT}:
        yield f"its policy retries, skips or dead-letters, but {ONLY_RESTART_OR_FAIL}"
    elif node.kind in (NodeKind.SOURCE, NodeKind.STREAM_TRANSFORM) and node.on_settled is None:
        for rule in policy.rules:
            # With no acknowledgement to retry, and a bad item staying bad, only a then= that drops
            # the item has a use.
            if rule.action is Action.RETRY and rule.then in (Action.FAIL, Action.RESTART):
                yield f"the rule {rule} can never help: {ONLY_RESTART_OR_FAIL}"
