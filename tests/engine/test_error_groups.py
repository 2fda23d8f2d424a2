"""Rules and breakers look into an `ExceptionGroup`."""

import pytest
from engine_kit import Flaky, SkippingClock, line, on, output, run, step

from npipeline import CircuitBreakerOptions, ResiliencePolicyBuilder


class Busy(Exception):
    def __init__(self, seconds=0):
        self.seconds = seconds


class Batch(ExceptionGroup):
    pass


def group(*errors):
    return ExceptionGroup("tasks", errors)


def when(predicate):
    return ResiliencePolicyBuilder().when(predicate)


@pytest.mark.parametrize(
    ("condition", "error", "matches"),
    [
        (on(OSError), group(ConnectionError(), group(group(TimeoutError()))), True),
        (on(OSError, Busy), group(OSError(), Busy()), True),
        (on(OSError), group(OSError(), group(OSError(), KeyError())), False),
        (on(ExceptionGroup), group(KeyError()), True),
        (on(Batch, OSError), group(OSError(), Batch("rows", [KeyError()])), True),
        (when(lambda error: error.seconds < 5), group(Busy(1), group(Busy(2))), True),
        (when(lambda error: error.seconds < 5), group(Busy(1), Busy(9)), False),
        (when(lambda error: not isinstance(error, KeyError)), group(KeyError()), False),
    ],
)
def test_a_rule_matches_a_group_if_it_matches_every_error_in_it(condition, error, matches):
    assert (condition.skip().build().rule_for(error) is not None) is matches


def test_a_backoff_function_gets_the_errors_that_its_rule_matched():
    clock, policy = SkippingClock(), on(Busy).retry(1, lambda f: f.error.seconds).build()

    saved = output([1], step(Flaky(group(Busy(2), group(Busy(7)))), policy=policy), clock=clock)

    assert (saved, clock.waits) == ([1], [7])


def test_a_backoff_function_gets_the_group_if_its_rule_names_groups():
    clock = SkippingClock()
    policy = on(ExceptionGroup).retry(1, lambda f: len(f.error.exceptions)).build()

    output([1], step(Flaky(group(Busy(), Busy())), policy=policy), clock=clock)

    assert clock.waits == [2]


@pytest.mark.parametrize("counts", [None, Busy, lambda error: isinstance(error, Busy)])
@pytest.mark.parametrize(("other", "opens"), [(Busy(), 1), (KeyError(), 0)])
def test_a_breaker_counts_a_group_if_it_counts_every_error_in_it(counts, other, opens):
    node = step(
        Flaky(group(Busy(), other)),
        policy=on(Busy).retry(1).on_any().skip().build(),
        circuit_breaker=CircuitBreakerOptions(failure_threshold=1, counts=counts),
    )

    assert run(line([1], node)).nodes["step"].circuit_opens == opens
