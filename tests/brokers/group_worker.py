"""A worker process for test_broker_groups.py. It adds each value to a file, until SIGTERM."""

import asyncio
import json
import signal
import sys

from npipeline import PipelineContext, PipelineRunner
from npipeline.connectors import KafkaSource, RedisStreamSource

address, name, config, cap, path = sys.argv[1:]
if "://" in address:
    source = RedisStreamSource(address, name, "g", claim_after=2)
else:
    source = KafkaSource(address, name, name, config=json.loads(config))

with open(path, "a", buffering=1) as file:

    async def save(message):
        await asyncio.sleep(0.01)
        print(message.value, file=file)

    def worker(builder, context):
        builder.connect(
            builder.add_source(source, "read", max_in_flight=int(cap)),
            builder.add_sink(save, concurrency=2, ordered=False),
        )

    context = PipelineContext()
    signal.signal(signal.SIGTERM, lambda *_: context.request_stop())
    PipelineRunner().run(worker, context)
