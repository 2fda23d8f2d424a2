import re
from contextlib import AbstractContextManager
from datetime import timedelta

import pytest
from plugin_pipelines import child, double_async, line, on_any, parent, retrying

from npipeline import CircuitBreakerOptions, ConfigurationError, RateLimit, SinkNode
from pytest_npipeline import Fault, InjectedFault

SKIP = on_any().skip().build()


class Session(AbstractContextManager):
    def __init__(self):
        self.events = []

    def __enter__(self):
        self.events.append("enter")

    def __exit__(self, *error):
        self.events.append("exit")

    def __call__(self, item):
        self.events.append(item)


class RateLimited(Exception):
    def __init__(self, retry_after=1, limit=None):
        self.retry_after = retry_after


def hit(pipeline_harness, **options):
    """Which of the items 0 to 9, one a second, a fault hits."""
    definition = line(lambda n: n, range(10), policy=SKIP, rate_limit=RateLimit(1))
    output = pipeline_harness(definition).with_fault("work", **options).run().output
    return [number for number in range(10) if number not in output]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0]),
        ({"times": 3}, [0, 1, 2]),
        ({"times": 2, "after": 4}, [4, 5]),
        ({"times": None, "after": 7}, [7, 8, 9]),
        ({"item": 6}, [6]),
        ({"when": lambda n: n % 2, "after": 1, "times": 2}, [3, 5]),
        ({"during": (2, timedelta(seconds=5)), "times": None}, [2, 3, 4]),
    ],
)
def test_options_choose_the_attempts(pipeline_harness, options, expected):
    assert hit(pipeline_harness, **options) == expected


def test_a_probability_is_a_seeded_share(pipeline_harness):
    definition = line(items=range(400), policy=SKIP)
    harness = pipeline_harness(definition).with_fault("work", probability=0.25, times=None)
    first, again, other = (harness.with_seed(seed).run().output for seed in (1, 1, 2))
    assert first == again != other
    assert 260 < len(first) < 340


def test_the_error_is_a_class_an_instance_or_a_factory(pipeline_harness):
    harness, instance = pipeline_harness(line()), RateLimited(5)

    def raised(**options):
        return harness.with_fault("work", **options).run().error.__cause__

    assert type(raised()) is InjectedFault
    assert str(raised(error=OSError)) == "injected at 'work'"
    assert raised(error=RateLimited).retry_after == 1
    assert type(raised(error="json.JSONDecodeError")).__name__ == "JSONDecodeError"
    assert raised(error=instance) is instance
    assert raised(error=lambda: RateLimited(9)).retry_after == 9


def test_counts_run_across_children_and_retries_and_start_anew_each_run(pipeline_harness):
    harness = pipeline_harness(parent(child(), policy=retrying(2, then="skip")))
    harness = harness.with_fault("enrich::work", after=1, times=4)
    for _ in range(2):
        harness.run().should_output([2, 6]).should_have_retried("enrich", 3)


def test_an_item_keeps_its_number_when_a_composite_retries_it(pipeline_harness):
    harness = pipeline_harness(parent(child(), policy=retrying(2, then="skip")))
    result = harness.with_fault("enrich::work", item=1, times=None).run()
    result.should_output([2, 6]).should_have_retried("enrich", 2)


def test_a_delay_is_latency_and_runs_inside_the_timeout(pipeline_harness):
    harness = pipeline_harness(line(double_async, timeout=5, policy=retrying()))
    slow = harness.with_fault("work", error=None, delay=4).run().should_have_no_errors()
    too_slow = harness.with_fault("work", error=None, delay=60, expect="retry").run()
    assert (slow.duration, too_slow.duration) == (4, 6)
    assert [type(error) for error in too_slow.node_errors] == [TimeoutError]


@pytest.mark.parametrize(("phase", "calls"), [("before", [1]), ("after", [1, 1])])
def test_the_phase_says_whether_the_work_was_done(pipeline_harness, phase, calls):
    seen = []

    def pipeline(builder, context):
        save = builder.add_sink(seen.append, "save", policy=retrying())
        builder.connect(builder.add_source([1]), save)

    pipeline_harness(pipeline).with_fault("save", phase=phase).run().should_output(calls)
    assert seen == calls


def test_faults_at_open_and_close(pipeline_harness):
    def events(phase, **options):
        session = Session()
        harness = pipeline_harness(line(session, [1], **options)).with_fault("work", phase=phase)
        return harness.run().success, session.events

    assert events("open") == (False, [])
    assert events("open", policy=on_any().restart(1).build()) == (True, ["enter", 1, "exit"])
    assert events("close", policy=SKIP) == (False, ["enter", 1, "exit"])


@pytest.mark.parametrize("options", [{"item": 1}, {"when": lambda n: n == 2}, {"phase": "after"}])
def test_a_fault_ends_a_source_and_a_restart_loses_nothing(pipeline_harness, options):
    def pipeline(builder, context):
        queue = [1, 2, 3]

        def pop_all():
            while queue:
                yield queue.pop(0)

        source = builder.add_source(pop_all, "read", on_restart="resume")
        builder.connect(source, builder.add_sink(lambda item: None))

    harness = pipeline_harness(pipeline).with_fault("read", **options)
    harness.with_context(resilience_policy=SKIP).run().should_fail(InjectedFault, "read")
    result = harness.with_context(resilience_policy=on_any().restart(1).build()).run()
    result.should_output([1, 2, 3]).should_have_restarted("read", 1)


def test_a_stream_node_cannot_swallow_its_fault(pipeline_harness):
    class Careless(SinkNode):
        async def consume(self, items, context):
            try:
                async for _ in items:
                    pass
            except InjectedFault:
                return

    def pipeline(builder, context):
        builder.connect(builder.add_source([1, 2, 3]), builder.add_sink(Careless, "save"))

    result = pipeline_harness(pipeline).with_fault("save", item=2).run()
    result.should_fail(InjectedFault, "save").should_output([1, 2])


@pytest.mark.inject_fault("work", error=OSError)
@pytest.mark.inject_fault("work", error=KeyError)
def test_stacked_markers_fire_from_the_top(pipeline_harness):
    result = pipeline_harness(line(policy=retrying())).run()
    assert [type(error) for error in result.node_errors] == [OSError, KeyError]


@pytest.mark.inject_fault("work", item=0)
class TestMarkersOnClassesAndParameters:
    @pytest.mark.parametrize(
        "expected", [[4, 6], pytest.param([4], marks=pytest.mark.inject_fault("work", item=2))]
    )
    def test_they_add_up(self, pipeline_harness, expected):
        pipeline_harness(line(policy=SKIP)).run().should_output(expected)


@pytest.mark.parametrize(
    ("expect", "options"),
    [
        ("retry", {"policy": retrying()}),
        ("restart", {"policy": on_any().restart(1).build()}),
        ("skip", {"policy": SKIP}),
        ("dead_letter", {"policy": on_any().dead_letter().build()}),
        ("fail", {}),
        ("circuit_open", {"policy": retrying(), "circuit_breaker": CircuitBreakerOptions(1)}),
    ],
)
@pytest.mark.parametrize("fault", [{}, {"error": None, "delay": 9}], ids=["error", "timeout"])
def test_expect_follows_a_fault_to_its_composite(pipeline_harness, expect, options, fault):
    harness = pipeline_harness(parent(child(), timeout=1, **options)).with_mock_sinks()
    result = harness.with_fault("enrich::work", expect=expect, **fault).run()
    assert expect in [event.kind for event in result.timeline]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": 2}, "Did you mean times=?"),
        ({"zzz": 2}, "It takes node_id, error, times"),
        ({"times": 0}, "times must be a whole number from 1"),
        ({"item": {"id": 1}}, "use when="),
        ({"phase": "during"}, "phase must be one of"),
        ({"expect": "retried"}, "expect must be one of"),
        ({"probability": 30}, "probability must be above 0 and at most 1"),
        ({"when": 3}, "when must be a sync function"),
        ({"during": (5, 1)}, "during must be (start, end)"),
        ({"during": 5}, "during must be (start, end)"),
        ({"delay": "1s"}, "delay must be seconds"),
        ({"error": None}, "it would do nothing"),
        ({"error": "no.such.Error"}, "cannot be called"),
        ({"error": str}, "not an exception"),
        ({"error": UnicodeTranslateError}, "Pass an instance"),
        ({"phase": "open", "item": 0}, "there is no item"),
    ],
)
def test_a_fault_that_cannot_work_is_refused(pipeline_harness, options, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        pipeline_harness(line()).with_fault("work", **options)


def test_a_plan_holds_faults(pipeline_harness):
    harness = pipeline_harness(line(policy=SKIP))
    harness.with_faults((Fault("work", item=0), Fault("work", item=2))).run().should_output([4])
    with pytest.raises(ConfigurationError, match="takes Fault objects"):
        harness.with_faults(["work"])
    with pytest.raises(ConfigurationError, match="id of a node"):
        Fault(child)


def test_a_policy_cannot_hide_a_mistake_in_the_fault_itself(pipeline_harness):
    harness = pipeline_harness(line(policy=SKIP)).with_fault("work", when=lambda n: n.country)
    with pytest.raises(ConfigurationError, match="itself raised AttributeError"):
        harness.run()


@pytest.mark.parametrize("phase", ["open", "close"])
def test_a_node_with_nothing_to_open_can_still_fail_to(pipeline_harness, phase):
    pipeline_harness(line()).with_fault("work", phase=phase).run().should_fail(
        InjectedFault, "work"
    )
