import logging
import shlex

import pytest
from click.testing import CliRunner

from npipeline.cli import main

SHOP = """
import asyncio, json, sys, time
from dataclasses import dataclass
from npipeline import *
from npipeline.connectors import CsvSink, CsvSource, RowError

@dataclass
class Order:
    id: int

def enrichment(builder, context):
    def geo(order):
        if order.id % 2 == 0 and context.parameters.get("geo") != "up":
            raise TimeoutError(f"[bold]slow\\x1b[2J {order.id}")
        return order

    builder.connect(builder.add_composite_input(), builder.add_transform(geo), builder.add_composite_output())

class Orders(PipelineDefinition):
    def define(self, builder, context):
        reject = ResiliencePolicyBuilder().on(TimeoutError, RowError).dead_letter().build()
        inherit = CompositeContextConfiguration(inherit_parent_parameters=True)
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink("rejects.jsonl"))
        builder.connect(
            builder.add_source(CsvSource("orders.csv", Order), "read", policy=reject),
            builder.add_composite(enrichment, "enrich", policy=reject, context_configuration=inherit),
            builder.add_sink(CsvSink(context.parameters["output"]), "save"),
        )

def line(source, sink=print):
    def pipeline(builder, context):
        builder.connect(builder.add_source(source, "read"), builder.add_sink(sink, "save"))
    return pipeline

def divide(item):
    return 1 / item

def broken_socket(item):
    raise BrokenPipeError

async def waiting():
    yield "first"
    await asyncio.Event().wait()

def blocked(item):
    print("blocked", flush=True)
    time.sleep(60)

async def stuck(item):
    print("stuck", flush=True)
    await asyncio.Event().wait()

Parameters = line(lambda context: [json.dumps(context.parameters)])
Divide, Exit, Socket = line([1, 0], divide), line([0], sys.exit), line([1], broken_socket)
Stops = line(range(9), lambda item, context: context.request_stop())
Cancels = line(range(9), lambda item, context: context.cancellation_token.cancel())
Endless, Waiting = line(range(10**12)), line(waiting, lambda item: print(item, flush=True))
Blocked, Stuck = line([1], blocked), line([1], stuck)
"""


@pytest.fixture
def shop(pytester):
    """A folder with shop.py and its input. `pytester` undoes the imports afterwards."""
    pytester.makepyfile(shop=SHOP)
    pytester.makefile(".csv", orders="id\n1\n2\n3\n4\nfive\n")
    return pytester.path


@pytest.fixture
def npipeline(shop, monkeypatch):
    """Runs the command in this process."""

    def invoke(arguments, input=None):
        with monkeypatch.context() as patch:
            patch.setattr(logging.getLogger(), "handlers", [])  # as in a new process
            patch.delenv("FORCE_COLOR", raising=False)
            return CliRunner().invoke(main, shlex.split(arguments), input, catch_exceptions=False)

    return invoke
