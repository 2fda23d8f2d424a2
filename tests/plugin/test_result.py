import asyncio
import re

import pytest
from plugin_pipelines import around, child, line, on_any, parent, retrying

from npipeline import CircuitBreakerOptions, ConfigurationError, UnknownNodeError
from npipeline.documents import DocumentPipeline
from pytest_npipeline import InjectedFault, PipelineTestHarness


def invert(number):
    return 1 / number


def run(definition):
    return PipelineTestHarness(definition).with_mock_sinks().run()


def fails_with(text):
    return pytest.raises(AssertionError, match=re.escape(text))


def test_a_failed_run_is_a_result():
    result = run(parent(around(child(invert)), [1, 0]))
    assert not result.success
    assert result.error.node_id == "enrich::inner::work"
    assert result.node_errors == [result.error.__cause__]
    assert repr(result).startswith("<PipelineTestResult: PipelineExecutionError")
    result.should_fail(ArithmeticError, "enrich::inner::work").should_fail(node="enrich")


def test_each_assertion_fails_when_it_should():
    good, bad = run(line()), run(line(invert, [1, 0]))
    handled = run(line(invert, [1, 0], policy=on_any().skip().build()))
    for check, text in [
        (bad.should_be_successful, "Node 'work' failed: ZeroDivisionError"),
        (good.should_fail, "should have failed, but it succeeded"),
        (lambda: bad.should_fail(KeyError), "should have failed with KeyError"),
        (lambda: bad.should_fail(node="read"), "should have failed at 'read'"),
        (handled.should_have_no_errors, "there were 1 errors"),
        (lambda: good.should_output([2, 6, 4]), "At index 1 diff: 4 != 6"),
        (lambda: good.should_output([6, 4, 4], ordered=False), "in any order"),
        (lambda: good.should_have_retried("work"), "retried at least once, but did so 0 times"),
        (lambda: good.should_have_restarted("work", 1), "restarted once"),
        (lambda: good.should_have_opened_circuit("work"), "opened its circuit"),
        (lambda: good.should_have_dead_lettered("work", 2), "dead-lettered 2 times"),
    ]:
        with fails_with(text):
            check()
    good.should_have_retried("work", 0).should_have_no_errors()


def test_the_output_of_a_failed_run_does_not_pass_unnoticed():
    result = run(line(invert, [0]))
    with fails_with("The run failed; if it should, call should_fail() first"):
        result.should_output([])
    result.should_fail().should_output([])


def test_unordered_output_counts_repeats_of_unhashable_items():
    result = run(line(lambda n: {"n": n}, [1, 1, 2]))
    result.should_output([{"n": 2}, {"n": 1}, {"n": 1}], ordered=False)
    with pytest.raises(AssertionError):
        result.should_output([{"n": 2}, {"n": 2}, {"n": 1}], ordered=False)


def test_every_kind_of_loss_is_caught():
    async def first(items):
        yield await anext(items)

    def stops_early(builder, context):
        source = builder.add_source([1, 2])
        builder.connect(source, builder.add_stream_transform(first), builder.add_sink(print))

    lettered = run(line(invert, [1, 0], policy=on_any().dead_letter().build()))
    for result, text in [
        (run(line(items=[])), "No item was read"),
        (run(line(invert, [0])), "the run did not finish"),
        (
            run(parent(child(invert, policy=on_any().skip().build()), [0])),
            "'enrich::work' skipped 1",
        ),
        (lettered, "'work' dead-lettered 1"),
        (run(stops_early), "1 were read and left unfinished, first 2"),
    ]:
        with fails_with(text):
            result.should_lose_nothing()
    lettered.should_lose_nothing(allow_dead_letters=True)


def test_a_dead_letter_counts_for_its_origin_and_its_composite():
    result = run(parent(child(invert), [0], policy=on_any().dead_letter().build()))
    result.should_have_dead_lettered("enrich", 1).should_have_dead_lettered("enrich::work", 1)


def test_the_timeline_tells_attempts_waits_and_breaker_states():
    breaker = CircuitBreakerOptions(failure_threshold=2, open_duration=30)
    harness = PipelineTestHarness(line(items=[5], policy=retrying(), circuit_breaker=breaker))
    result = harness.with_fault("work", times=2).run().should_have_opened_circuit("work", 1)
    events = [event for event in result.timeline if event.node_id == "work"]
    assert [(event.time, event.kind) for event in events] == [
        *[(0, "fault"), (0, "retry"), (1, "fault"), (1, "circuit_open"), (1, "retry")],
        *[(31, "circuit_half_open"), (31, "success"), (31, "circuit_closed")],
    ]
    assert (events[1].item, events[1].delay, type(events[1].error)) == (5, 1, InjectedFault)
    assert "attempt 3 succeeded" in result.describe()


def test_wrong_questions_get_clear_errors():
    def two_sinks(builder, context):
        source = builder.add_source([1], "read")
        builder.connect(source, builder.add_sink(print, "a"))
        builder.connect(source, builder.add_sink(print, "b"))

    result = run(two_sinks).should_output([1], sink="b")
    for ask, text in [
        (lambda: result.output, "several sinks: 'a', 'b'"),
        (lambda: result.should_output([1], sink="read"), "'read' is not a sink"),
        (lambda: result.child_contexts("read"), "not a composite"),
        (result.child_contexts, "needs the id of a composite"),
    ]:
        with pytest.raises(ConfigurationError, match=text):
            ask()
    for ask in (result.inputs_of, result.should_have_retried, lambda n: result.should_fail(node=n)):
        with pytest.raises(UnknownNodeError, match="Did you mean 'read'"):
            ask("raed")


def test_a_timeout_shows_the_line_that_waited():
    async def slow(item):
        await asyncio.sleep(60)

    assert "await asyncio.sleep(60)" in run(line(slow, timeout=1)).describe()


def test_a_long_story_is_cut_to_one_screen(request, monkeypatch):
    monkeypatch.setattr(request.config.option, "verbose", 0)

    def long(builder, context):
        steps = [builder.add_transform(abs) for _ in range(30)]
        last = builder.add_transform(invert, "last", policy=retrying(50))
        builder.connect(builder.add_source([0]), *steps, last, builder.add_sink(print))

    text = run(long).describe()
    assert len(text.splitlines()) <= 32
    assert re.search(r"last +failed", text)
    assert "attempt 51, ZeroDivisionError" in text


def test_a_node_built_from_data_shows_no_line_of_the_plugins():
    harness = PipelineTestHarness(DocumentPipeline([{"$match": {}}])).with_input([{}])
    assert ".py:" not in harness.with_fault("$match").run().describe()


def test_a_node_id_given_as_the_error_type_is_pointed_out():
    with pytest.raises(ConfigurationError, match="write node='work'"):
        run(line(invert, [0])).should_fail("work")
