"""Retry, skip, dead letter, restart, timeout and rate limit at item nodes."""

import asyncio
import pickle
from unittest.mock import AsyncMock, Mock

import pytest
from engine_kit import (
    Flaky,
    SkippingClock,
    failure,
    line,
    nest,
    on,
    output,
    refusing,
    run,
    step,
    sub,
)

from npipeline import DeadLetterSinkFullError, InMemoryDeadLetterSink, RateLimit

REJECT = on(ValueError).dead_letter().build()
ITEM_NODES = {
    "transform": lambda b, f, policy: b.add_transform(f, "x", policy=policy),
    "filter": lambda b, f, policy: b.add_filter(f, "x", policy=policy),
    "flat map": lambda b, f, policy: b.add_flat_map(lambda n: map(f, [n]), "x", policy=policy),
    "composite": lambda b, f, policy: b.add_composite(sub(step(f)), "x", policy=policy),
    "sink": None,
}


class Session(Flaky):
    def __init__(self, *errors, opening=(), closing=()):
        super().__init__(*errors)
        self._open, self._close = Flaky(*opening), Flaky(*closing)

    async def __aenter__(self):
        self._open(None)
        self.calls.append("open")

    async def __aexit__(self, error_type, error, traceback):
        self.calls.append(error_type or "close")
        self._close(None)


@pytest.mark.parametrize("kind", ITEM_NODES)
@pytest.mark.parametrize(
    ("policy", "expected", "counts"),
    [
        (on(OSError).retry(2), [1, 2, 3], (2, 0, 0, 0)),
        (on(OSError).restart(2), [1, 2, 3], (0, 2, 0, 0)),
        (on(OSError).retry(1, then="restart"), [1, 2, 3], (1, 1, 0, 0)),
        (on(OSError).retry(1, then="skip"), [1, 3], (1, 0, 1, 0)),
        (on(OSError).restart(1, then="dead_letter"), [1, 3], (0, 1, 0, 1)),
        (on(OSError).skip(), [1], (0, 0, 2, 0)),
        (on(OSError).dead_letter(), [1], (0, 0, 0, 2)),
    ],
)
def test_every_item_node_recovers_in_every_way(kind, policy, expected, counts):
    saved, flaky, sink = [], Flaky(None, OSError, OSError), InMemoryDeadLetterSink()

    def define(b, context):
        source = b.add_source([1, 2, 3])
        if kind == "sink":
            save = b.add_sink(lambda n: saved.append(flaky(n)), "x", policy=policy.build())
            b.connect(source, save)
        else:
            b.connect(source, ITEM_NODES[kind](b, flaky, policy.build()), b.add_sink(saved.append))

    node = run(define, dead_letter_sink=sink).nodes["x"]

    assert saved == expected
    assert (node.retries, node.restarts, node.skipped, node.dead_lettered) == counts
    assert (node.received, node.emitted, len(sink.letters)) == (3, len(expected), counts[3])


def test_split_isolates_the_bad_elements_of_a_batch():
    sink = InMemoryDeadLetterSink()
    policy = on(ZeroDivisionError).split(then="dead_letter").build()
    divide = step(lambda batch: [6 // n for n in batch], policy=policy)

    assert output([[1, 0, 2, 3]], divide, dead_letter_sink=sink) == [[6], [3, 2]]
    assert [letter.item for letter in sink.letters] == [[0]]


def test_restart_exits_without_an_error_and_runs_the_item_again():
    node = Session(None, OSError, None, OSError)

    assert output([1, 2, 3], step(node, policy=on(OSError).restart(1).build())) == [1, 2, 3]
    assert node.calls == ["open", 1, 2, "close", "open", 2, 3, "close", "open", 3, "close"]


def test_restart_after_retries_gives_one_more_attempt():
    node = Session(*[OSError] * 9)

    failure(line([1], step(node, policy=on(OSError).retry(1, then="restart").build())))

    assert node.calls == ["open", 1, 1, "close", "open", 1, OSError]


def test_restarting_a_composite_reopens_its_nodes():
    node = Session(OSError)

    assert output([1], nest(sub(step(node)), policy=on(OSError).restart(1).build())) == [1]
    assert node.calls == ["open", 1, "close", "open", 1, "close"]


@pytest.mark.parametrize("policy", [on(OSError).retry(1), on(OSError).restart(1)])
def test_an_error_while_opening_is_retried(policy):
    node = Session(opening=[OSError])

    assert output([1], step(node, policy=policy.build())) == [1]
    assert node.calls == ["open", 1, "close"]


def test_an_error_while_opening_cannot_be_skipped():
    error = failure(line([1], step(Session(opening=[OSError]), policy=on(OSError).skip().build())))

    assert "failed to open" in str(error)


def test_an_error_while_closing_reaches_no_policy():
    error = failure(
        line([1], step(Session(closing=[OSError]), policy=on(OSError).retry(3).build()))
    )

    assert "no policy applies" in str(error)
    assert error.report.nodes["step"].retries == 0


def test_a_dead_letter_describes_the_last_attempt():
    sink, last = InMemoryDeadLetterSink(), OSError("third")
    policy = on(OSError).retry(2, then="dead_letter").build()
    clock = SkippingClock()
    before = clock.now()

    report = run(
        line(["x"], step(Flaky(OSError, OSError, last), policy=policy)), dead_letter_sink=sink
    )

    [letter] = sink.letters
    assert (letter.item, letter.error, letter.retry_count) == ("x", last, 2)
    assert (letter.origin_node_id, letter.decision_node_id) == ("step", "step")
    assert letter.run_id == report.run_id
    assert before <= letter.timestamp <= clock.now()


@pytest.mark.parametrize("mock_class", [Mock, AsyncMock])
def test_the_builders_sink_wins_and_may_be_sync_or_async(mock_class):
    stored, contexts = [], InMemoryDeadLetterSink()
    sink = mock_class(**{"handle.side_effect": lambda letter, context: stored.append(letter.item)})

    def define(builder, context):
        builder.set_dead_letter_sink(sink)
        line([1], step(refusing(1), policy=REJECT))(builder, context)

    run(define, dead_letter_sink=contexts)

    assert (stored, contexts.letters) == ([1], [])


def test_a_full_sink_fails_the_run_past_every_policy():
    sink = InMemoryDeadLetterSink(capacity=1)
    child = sub(step(refusing(1, 2), policy=REJECT))

    error = failure(
        line([1, 2], nest(child, policy=on(Exception).skip().build())), dead_letter_sink=sink
    )

    assert isinstance(error.__cause__, DeadLetterSinkFullError)
    assert "Raise capacity=" in str(error)
    assert [letter.item for letter in sink.letters] == [1]
    assert InMemoryDeadLetterSink().capacity == 1000


def napping(*seconds):
    naps = list(seconds)

    async def nap(item):
        await asyncio.sleep(naps.pop(0))
        return item

    return nap


def test_a_timeout_is_per_attempt(pipeline_harness):
    policy = on(TimeoutError).retry(2, backoff=100).build()
    definition = line([1], step(napping(60, 60, 4), timeout=5, policy=policy))

    result = pipeline_harness(definition).run()

    result.should_output([1]).should_have_retried("step", 2)
    assert result.duration == pytest.approx(5 + 100 + 5 + 100 + 4)


def test_a_timeout_names_the_node_and_the_limit(pipeline_harness):
    result = pipeline_harness(line([1], step(napping(60), timeout=5))).run()

    result.should_fail(TimeoutError, node="step")
    assert "'step' did not finish within its timeout of 5 s" in str(result.error)


def test_a_composites_timeout_covers_the_whole_child(pipeline_harness):
    child = sub(step(napping(3, 1), "a"), step(napping(3, 1), "b"))
    definition = line([1, 2], nest(child, timeout=5, policy=on(TimeoutError).skip().build()))

    result = pipeline_harness(definition).run()

    result.should_output([2])
    assert result.duration == pytest.approx(7)


def test_a_shared_rate_limit_counts_every_attempt_of_every_node():
    limit, clock = RateLimit(2, per=10), SkippingClock()
    first = step(Flaky(OSError), "a", rate_limit=limit, policy=on(OSError).retry(1, 0).build())
    second = step(lambda item: clock.time, "b", rate_limit=limit)

    assert output([1, 2], first, second, clock=clock) == [10, 20]


def test_a_rate_limit_can_be_sent_to_another_process():
    assert repr(pickle.loads(pickle.dumps(RateLimit(2, per=10)))) == "RateLimit(2, per=10)"
