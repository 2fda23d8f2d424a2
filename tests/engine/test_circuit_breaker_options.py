import asyncio
from datetime import timedelta

import pytest
from engine_kit import Flaky, SkippingClock, failure, line, nest, on, run, step, sub

from npipeline import CircuitBreakerOptions, CircuitOpenError, hookimpl

SKIP = on(Exception).skip().build()
ERRORS = {"x": OSError, "k": KeyError, ".": None}


class Service:
    """One call a character: `x` and `k` fail, `.` succeeds. Notes each call and breaker change."""

    def __init__(self, script, policy=SKIP, gap=0, **options):
        self.clock, self.calls, self.changes = SkippingClock(), [], []
        self._flaky, self._gap = Flaky(*(ERRORS[mark] for mark in script)), gap
        self._length = len(script)
        self.node = step(self.call, policy=policy, circuit_breaker=CircuitBreakerOptions(**options))

    def call(self, item):
        self.calls.append(self.clock.time)
        return self._flaky(item)

    def items(self, count):
        for item in range(count):
            yield item
            self.clock.time += self._gap

    @hookimpl
    def npipeline_circuit_changed(self, state):
        self.changes.append((self.clock.time, state))

    def run(self, count=None, how=run):
        items = self.items(count or self._length)
        return how(line(items, self.node), clock=self.clock, plugins=[self])


def test_by_default_five_failures_in_a_row_open_it_for_a_minute():
    service = Service("xxxx.xxxxx..")

    node = service.run().nodes["step"]

    assert service.calls == [0] * 10 + [60, 60]
    assert service.changes == [(0, "open"), (60, "half_open"), (60, "closed")]
    assert (node.circuit_opens, node.emitted) == (1, 3)


def test_a_failed_probe_opens_it_again():
    service = Service("xx.", failure_threshold=1, open_duration=timedelta(seconds=10))

    assert service.run().nodes["step"].circuit_opens == 2
    assert service.calls == [0, 10, 20]


def test_it_closes_after_half_open_successes():
    service = Service("x.x..", gap=1, failure_threshold=1, open_duration=10, half_open_successes=2)

    service.run()

    assert service.changes == [
        *[(0, "open"), (10, "half_open")],
        *[(11, "open"), (21, "half_open"), (22, "closed")],
    ]


def test_waiting_uses_up_no_retry():
    service = Service("xx.", on(OSError).retry(2, backoff=1).build(), failure_threshold=1)

    node = service.run(count=1).nodes["step"]

    assert service.calls == [0, 60, 120]
    assert (node.retries, node.emitted) == (2, 1)


@pytest.mark.parametrize(("gap", "opens"), [(2, 1), (3, 0)])
def test_a_window_counts_recent_failures_whatever_lies_between(gap, opens):
    service = Service("x.x.x", gap=gap, failure_threshold=3, sampling_window=10)

    assert service.run().nodes["step"].circuit_opens == opens


@pytest.mark.parametrize(("script", "opens"), [("xxx", 0), ("...x.x", 0), ("..xx", 1)])
def test_a_rate_needs_enough_attempts_and_a_big_enough_share(script, opens):
    service = Service(script, failure_threshold=4, sampling_window=10, failure_rate=0.5)

    assert service.run().nodes["step"].circuit_opens == opens


def test_a_rate_forgets_old_successes():
    service = Service("......xx", gap=1, failure_threshold=2, sampling_window=2, failure_rate=1)

    service.run()

    assert service.changes == [(7, "open")]


@pytest.mark.parametrize("counts", [OSError, [OSError], lambda error: isinstance(error, OSError)])
@pytest.mark.parametrize(("script", "opens"), [("kk", 0), ("xkx", 1)])
def test_errors_that_do_not_count_leave_it_unchanged(counts, script, opens):
    service = Service(script, failure_threshold=2, counts=counts)

    assert service.run().nodes["step"].circuit_opens == opens


@pytest.mark.parametrize(("script", "opens"), [("kk", 0), ("xx", 1)])
def test_by_default_only_errors_that_the_policy_retries_count(script, opens):
    policy = on(OSError).retry(0, then="skip").on(KeyError).skip().build()

    assert Service(script, policy, failure_threshold=2).run().nodes["step"].circuit_opens == opens


def test_a_probe_that_says_nothing_makes_way_for_the_next():
    service = Service("xk.", failure_threshold=1, counts=OSError)

    service.run()

    assert service.changes == [(0, "open"), (60, "half_open"), (60, "closed")]


def test_reject_sends_items_to_the_policy_without_calling_the_node():
    service = Service("x", gap=25, failure_threshold=1, when_open="reject")

    node = service.run(count=5).nodes["step"]

    assert service.calls == [0, 75, 100]
    assert (node.skipped, node.emitted) == (3, 2)


def test_a_rejection_without_a_rule_fails_the_run_and_shows_the_last_error():
    service = Service("x.", on(OSError).skip().build(), failure_threshold=1, when_open="reject")

    rejection = service.run(how=failure).__cause__

    assert (type(rejection), type(rejection.__cause__)) == (CircuitOpenError, OSError)


@pytest.mark.parametrize("when_open", ["wait", "reject"])
def test_a_breaker_that_never_closes_fails_the_run_past_every_policy(when_open):
    service = Service("x" * 100, gap=10, failure_threshold=1, when_open=when_open)
    service.node = nest(sub(service.node), policy=SKIP)

    error = service.run(how=failure)

    assert isinstance(error.__cause__, CircuitOpenError)
    assert "max_open_duration" in str(error)
    assert (error.node_id, service.clock.time) == ("child::step", 600)


def test_without_max_open_duration_it_waits_as_long_as_it_takes():
    service = Service("x" * 30 + ".", failure_threshold=1, max_open_duration=None)

    assert service.run().nodes["step"].emitted == 1
    assert service.clock.time == 1800


def test_closing_resets_the_time_allowed():
    service = Service("x.x.x.", failure_threshold=1, max_open_duration=100)

    assert service.run().nodes["step"].emitted == 3


def test_a_breaker_that_was_idle_too_long_gets_one_probe():
    mended, broken = (Service(script, gap=3600, failure_threshold=1) for script in ("x.", "xx."))

    assert mended.run().nodes["step"].emitted == 1
    assert isinstance(broken.run(how=failure).__cause__, CircuitOpenError)
    assert broken.calls == [0, 3600]


def test_a_breaker_lasts_across_children_but_not_across_nodes_or_runs():
    options = CircuitBreakerOptions(failure_threshold=2)
    first, second = Flaky(), Flaky()
    child = sub(
        *(
            step(f, n, policy=SKIP, circuit_breaker=options)
            for f, n in [(first, "a"), (second, "b")]
        )
    )

    def opens(items):
        nodes = run(line(items, nest(child))).nodes
        return nodes["child::a"].circuit_opens + nodes["child::b"].circuit_opens

    for _ in range(2):
        first.errors, second.errors = [None, OSError], [OSError]
        assert opens([1, 2]) == 0
    first.errors = [OSError, OSError]
    assert opens([1, 2]) == 1


@pytest.mark.parametrize("probes", [1, 3])
def test_half_open_admits_only_its_probes(pipeline_harness, probes):
    starts = []

    async def call(item, context):
        if item == 0:
            raise OSError
        starts.append(context.clock.monotonic())
        await asyncio.sleep(5)

    options = CircuitBreakerOptions(
        failure_threshold=1, half_open_max_calls=probes, half_open_successes=probes
    )
    definition = line(range(6), step(call, policy=SKIP, circuit_breaker=options, concurrency=6))

    pipeline_harness(definition).run().should_be_successful()

    assert [round(start - starts[0]) for start in starts] == [0] * probes + [5] * (5 - probes)


def test_a_late_success_does_not_close_it(pipeline_harness):
    async def call(item):
        await asyncio.sleep(item)
        if item == 1:
            raise OSError

    options = CircuitBreakerOptions(failure_threshold=1)
    definition = line([5, 1, 0, 0], step(call, policy=SKIP, circuit_breaker=options, concurrency=2))

    assert pipeline_harness(definition).run().duration == pytest.approx(61)
