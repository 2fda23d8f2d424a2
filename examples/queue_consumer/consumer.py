"""Saves the messages of an endless queue in batches, and acknowledges each only once it is saved.

python consumer.py      (Ctrl-C stops it cleanly)
"""

import asyncio
import itertools
import json
import signal

from npipeline import (
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
)


class Broker:
    """A stand-in for a message queue. It would deliver again whatever stays in `unacknowledged`."""

    def __init__(self, bodies):
        self.bodies = enumerate(bodies)
        self.unacknowledged = set()

    async def messages(self):
        for number, body in self.bodies:
            self.unacknowledged.add(number)
            yield {"id": number, "body": body}
            await asyncio.sleep(0.1)

    async def acknowledge(self, message, fate):
        self.unacknowledged.discard(message["id"])  # a restart may acknowledge it again


def parse(message):
    return json.loads(message["body"])


def consumer(builder, context):
    broker = context.parameters["broker"]
    reconnect = ResiliencePolicyBuilder().on(ConnectionError).restart(10).build()
    set_aside = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink(context.parameters["rejects"]))
    builder.connect(
        builder.add_source(
            broker.messages,
            "receive",
            on_settled=broker.acknowledge,
            on_restart="resume",
            policy=reconnect,
        ),
        builder.add_transform(parse, policy=set_aside),
        builder.add_batch(10, max_wait=5),
        builder.add_sink(context.parameters["save"], "save"),
    )


if __name__ == "__main__":
    broker = Broker(map(str, itertools.count()))
    context = PipelineContext({"broker": broker, "save": print, "rejects": "rejects.jsonl"})
    signal.signal(signal.SIGINT, lambda *_: context.request_stop())
    PipelineRunner().run(consumer, context)
    print(f"stopped, with {len(broker.unacknowledged)} messages unacknowledged")
