"""Which rule decides, how long it waits, and what a policy is asked."""

import asyncio
import math
import re
from datetime import timedelta
from random import Random

import pytest
from engine_kit import Flaky, SkippingClock, failure, line, on, output, refusing, run, step
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import (
    Backoff,
    CircuitBreakerOptions,
    ConfigurationError,
    Failure,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    RateLimit,
    ResilienceDecision,
    ResiliencePolicyBuilder,
)


class Custom:
    def __init__(self, decide):
        self.decide = decide


def waits(policy, errors, items=(1,), seed=0):
    clock = SkippingClock()
    run(line(items, step(Flaky(*errors), policy=policy)), clock=clock, seed=seed)
    return clock.waits


def test_without_a_policy_an_error_fails_the_run():
    cause = ValueError("bad")

    error = failure(line([1, 2], step(Flaky(None, cause))))

    assert (error.node_id, error.__cause__, error.report.nodes["save"].emitted) == (
        "step",
        cause,
        1,
    )
    assert "Node 'step' failed: ValueError: bad\nIt has no policy." in str(error)


def test_a_failed_source_without_a_policy_is_told_of_restarts():
    error = failure(line(1 / number for number in (1, 0)))

    assert "If it is temporary, give the node a policy= that restarts it." in str(error)


def test_the_first_rule_that_matches_decides():
    sink = InMemoryDeadLetterSink()
    policy = (
        on(KeyError, OSError)
        .skip()
        .when(lambda error: "duplicate" in str(error))
        .dead_letter()
        .on_any()
        .retry(1)
        .build()
    )
    node = Flaky(ConnectionError("duplicate"), ValueError("duplicate"), ValueError("other"))

    assert output([1, 2, 3], step(node, policy=policy), dead_letter_sink=sink) == [3]
    assert [letter.item for letter in sink.letters] == [2]


@pytest.mark.parametrize(
    ("policy", "text"),
    [
        (on(OSError).skip().build(), "has no rule for this error"),
        (on(ValueError).fail().on_any().skip().build(), "chose to fail, on attempt 1"),
        (on(ValueError).retry(2).build(), "after 3 attempts, by its rule on(ValueError).retry(2)"),
        (on(ValueError).retry(0, then="restart").build(), 'retry(0, then="restart")'),
        (ResiliencePolicyBuilder().when(repr).restart(1).build(), "when(repr).restart(1)"),
        (ResiliencePolicyBuilder().on_any().split().build(), "on_any().split()"),
    ],
)
def test_a_failure_says_why_the_policy_did_not_help(policy, text):
    assert text in str(failure(line([1], step(refusing(1), policy=policy))))


@pytest.mark.parametrize(
    ("node", "builder", "retries"), [(True, True, 1), (False, True, 2), (False, False, 3)]
)
def test_the_nodes_policy_wins_over_the_builders_and_that_over_the_contexts(node, builder, retries):
    def giving_up_after(n):
        return on(ValueError).retry(n, then="skip").build()

    def define(b, context):
        b.set_resilience_policy(giving_up_after(2) if builder else None)
        line([1], step(refusing(1), policy=giving_up_after(1) if node else None))(b, context)

    assert run(define, resilience_policy=giving_up_after(3)).nodes["step"].retries == retries


def test_a_nodes_policy_replaces_the_default_rather_than_extends_it():
    definition = line([1], step(refusing(1), policy=on(OSError).skip().build()))

    assert failure(definition, resilience_policy=on(ValueError).skip().build()).node_id == "step"


def test_each_rule_counts_its_own_retries_and_each_item_starts_afresh():
    policy = on(OSError).retry(2, Backoff.linear(1)).on(KeyError).retry(1, 10).build()
    errors = [OSError, KeyError, OSError, None, OSError, OSError]

    assert waits(policy, errors, items=[1, 2]) == [1, 10, 2, 1, 2]


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (Backoff.fixed(timedelta(minutes=1)), [60, 60, 60, 60]),
        (0.5, [0.5] * 4),
        (Backoff.linear(2), [2, 4, 6, 8]),
        (Backoff.linear(1, 3, max_delay=8), [1, 4, 7, 8]),
        (Backoff.exponential(1), [1, 2, 4, 8]),
        (Backoff.exponential(2, 3, max_delay=20), [2, 6, 18, 20]),
        (lambda failure: timedelta(seconds=failure.attempt * 7), [7, 14, 21, 28]),
    ],
)
def test_backoff_schedules(backoff, expected):
    assert waits(on(OSError).retry(4, backoff).build(), [OSError] * 4) == expected


def test_the_default_backoff_is_exponential_to_a_minute_with_seeded_full_jitter():
    policy, random = on(OSError).retry(9).build(), Random(5)

    expected = [random.uniform(0, min(60, 2**n)) for n in range(9)]

    assert waits(policy, [OSError] * 9, seed=5) == expected


def test_what_cannot_seed_jitter_is_refused_before_a_retry_needs_it():
    with pytest.raises(ConfigurationError, match=r"random= takes .* not list"):
        PipelineRunner(random=[7])


@pytest.mark.parametrize("seed", [0, 1.5, "7", b"7"])
def test_a_runner_seeds_its_jitter_once_for_all_its_runs(seed):
    clock, random = SkippingClock(), Random(seed)
    runner = PipelineRunner(clock=clock, random=seed)

    for _ in range(2):
        runner.run(line([1], step(Flaky(OSError), policy=on(OSError).retry(1).build())))

    assert clock.waits == [random.uniform(0, 1), random.uniform(0, 1)]


@pytest.mark.parametrize(("jitter", "low", "high"), [("full", 0, 8), ("equal", 4, 8)])
def test_jitter_spreads_over_its_whole_range(jitter, low, high):
    found = waits(on(OSError).retry(200, Backoff.fixed(8, jitter=jitter)).build(), [OSError] * 200)

    assert low <= min(found) < low + 0.5
    assert high - 0.5 < max(found) <= high


def test_decorrelated_jitter_grows_from_the_last_delay():
    backoff = Backoff.exponential(1, max_delay=50, jitter="decorrelated")

    found = waits(on(OSError).retry(100, backoff).build(), [OSError] * 100)

    assert all(1 <= now <= 3 * last for last, now in zip([1, *found], found, strict=False))
    assert max(found) == 50


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.sampled_from([Backoff.linear, Backoff.exponential]),
    st.floats(0, 100),
    st.sampled_from(["none", "full", "equal", "decorrelated"]),
    st.integers(0, 100_000),
)
def test_no_delay_passes_max_delay_however_many_came_before(make, delay, jitter, earlier):
    assert 0 <= make(delay, max_delay=60, jitter=jitter).delay(earlier, 60, Random(0)) <= 60


def test_a_custom_policy_is_told_about_each_failure():
    asked, context, errors = [], PipelineContext(), [OSError(), KeyError()]

    async def decide(failure):
        asked.append((failure.error, failure.item, failure.node_id, failure.attempt))
        assert failure.context is context
        return ResilienceDecision.retry(timedelta(seconds=3))

    clock = SkippingClock()
    run(line(["x"], step(Flaky(*errors), policy=Custom(decide))), context, clock=clock)

    assert asked == [(errors[0], "x", "step", 1), (errors[1], "x", "step", 2)]
    assert clock.waits == [3, 3]


@pytest.mark.parametrize(
    ("decision", "count", "emitted"),
    [
        (ResilienceDecision.retry(), "retries", 1),
        (ResilienceDecision.restart(), "restarts", 1),
        (ResilienceDecision.skip(), "skipped", 0),
        (ResilienceDecision.dead_letter(), "dead_lettered", 0),
    ],
)
def test_a_custom_policys_decision_is_carried_out(decision, count, emitted):
    definition = line([1], step(Flaky(OSError), policy=Custom(lambda failure: decision)))

    node = run(definition, dead_letter_sink=InMemoryDeadLetterSink()).nodes["step"]

    assert (getattr(node, count), node.emitted) == (1, emitted)


def test_a_custom_policy_can_hand_over_to_a_built_one():
    policy = on(OSError).retry(2, Backoff.linear(1), then="skip").build()

    decisions = [
        policy.decide(Failure(OSError(), "item", "node", attempt, PipelineContext()))
        for attempt in (1, 2, 3)
    ]

    assert decisions == [*map(ResilienceDecision.retry, (1, 2)), ResilienceDecision.skip()]
    assert waits(Custom(policy.decide), [OSError] * 3) == [1, 2]


@pytest.mark.parametrize(
    ("decide", "text"),
    [
        (lambda failure: ResilienceDecision.dead_letter(), "there is no dead-letter sink"),
        (lambda failure: "skip", "must return a ResilienceDecision, not 'skip'"),
        (lambda failure: 1 / 0, "Its policy raised this while deciding on OSError"),
        (on(OSError).retry(1, lambda failure: None).build().decide, "The result of backoff="),
    ],
)
def test_a_custom_policy_that_cannot_be_followed_fails_the_run(decide, text):
    assert text in str(failure(line([1], step(Flaky(OSError), policy=Custom(decide)))))


@pytest.mark.parametrize(
    ("decision", "text"),
    [(ResilienceDecision.restart(), "NP9002"), (ResilienceDecision.skip(), "only restart or fail")],
)
def test_a_source_that_has_raised_never_ends_as_a_success(decision, text):
    def cut_short():
        yield 1
        raise OSError

    assert text in str(failure(line(cut_short), resilience_policy=Custom(lambda _: decision)))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_interruptions_never_reach_a_policy(error):
    asked = []

    with pytest.raises(BaseException) as caught:  # noqa: PT011
        run(line([1], step(Flaky(error), policy=Custom(asked.append))))

    assert error in (caught.type, type(caught.value.__cause__))
    assert asked == []


def unfinished():
    builder = ResiliencePolicyBuilder()
    builder.on(OSError)
    builder.build()


async def async_function(argument):
    pass


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (on, "use on_any()"),
        (lambda: on(KeyboardInterrupt), "never reach a policy"),
        (lambda: on(OSError()), "takes subclasses of Exception"),
        (lambda: ResiliencePolicyBuilder().when(OSError), "For an exception class, use on()"),
        (lambda: ResiliencePolicyBuilder().when(async_function), "takes a sync function"),
        (unfinished, f"The rule at {__file__}:"),
        (lambda: on(OSError).retry(-1), "The number given to retry() must be a whole number"),
        (lambda: on(OSError).retry(1, then="drop"), "then must be one of"),
        (lambda: on(OSError).restart(1, then="restart"), "then must be one of"),
        (lambda: on(OSError).split(then="restart"), "then must be one of"),
        (lambda: on(OSError).retry(1, "skip"), "backoff must be seconds or a timedelta"),
        (lambda: on(OSError).retry(1, async_function), "Make it a sync function"),
        (lambda: Backoff.fixed(math.nan), "delay must be seconds"),
        (lambda: Backoff.fixed(1, jitter=True), "jitter must be one of"),
        (lambda: Backoff.exponential(1, 0.5), "factor must be 1 or more"),
        (lambda: Backoff.exponential(1, "twice"), "factor must be 1 or more"),
        (lambda: ResilienceDecision.retry(-1), "zero or more"),
        (lambda: InMemoryDeadLetterSink(0), "capacity must be"),
        (lambda: RateLimit(0), "RateLimit() must be"),
        (lambda: CircuitBreakerOptions(failure_threshold=0), "failure_threshold must be"),
        (lambda: CircuitBreakerOptions(when_open="drop"), "when_open must be one of"),
        (lambda: CircuitBreakerOptions(max_open_duration=0), "max_open_duration must be"),
        (lambda: CircuitBreakerOptions(failure_rate=0.5), "set sampling_window"),
        (lambda: CircuitBreakerOptions(sampling_window=1, failure_rate=50), "at most 1"),
        (lambda: CircuitBreakerOptions(counts=[]), "counts takes exception classes"),
        (lambda: CircuitBreakerOptions(counts=async_function), "a sync predicate"),
    ],
)
def test_a_value_that_cannot_work_is_refused_where_it_is_written(misuse, text):
    with pytest.raises(ConfigurationError, match=re.escape(text)):
        misuse()
