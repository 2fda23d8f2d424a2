"""Each connector under the harness's sweep, with crashes and reruns."""

import pytest
from broker_helpers import line

from npipeline import ResiliencePolicyBuilder

pytestmark = [pytest.mark.slow, pytest.mark.explore]
RETRY = {"policy": ResiliencePolicyBuilder().on(ConnectionError).retry(1).build()}
RESTART = ResiliencePolicyBuilder().on(ConnectionError).restart(1).build()


def test_a_redis_source_loses_nothing(pipeline_harness, stream):
    stream.send([1, 2])
    saved = set()
    pipeline = line(stream.source(claim_after=0), lambda m: saved.add(m.value), policy=RESTART)

    pipeline_harness(pipeline).run().should_be_successful()

    assert (saved, stream.acknowledged()) == ({1, 2}, 2)


def test_a_kafka_source_loses_nothing(pipeline_harness, topic):
    topic.send([1, 2])
    saved = set()
    pipeline = line(topic.source(), lambda m: saved.add(m.value), policy=RESTART)

    pipeline_harness(pipeline).run().should_be_successful()

    assert (saved, topic.acknowledged()) == ({1, 2}, 2)


def test_under_a_checkpoint_each_kafka_message_counts_once(pipeline_harness, topic):
    topic.send([1])
    topic.send([10], partition=1)
    totals = set()

    def total(builder):
        return builder.add_aggregate(
            "total", key=lambda message: 0, initial=0, accumulate=lambda sum, m: sum + m.value
        )

    pipeline = line(topic.source(), lambda result: totals.add(result[-1]), total)
    pipeline_harness(pipeline).with_checkpoint(every_items=1).run().should_be_successful()

    assert totals == {11}


def test_a_sink_loses_nothing(pipeline_harness, broker):
    pipeline_harness(
        line([1, [2, 3]], broker.sink(), sink_options=RETRY)
    ).run().should_be_successful()

    assert set(broker.payloads()) == {b"1", b"2", b"3"}
