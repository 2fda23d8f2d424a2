"""Fakes and a payment pipeline for the tests of calls and of the sweep. Model-written."""

import asyncio
from dataclasses import dataclass, field

from npipeline import Fate, InMemoryDeadLetterSink, ResiliencePolicyBuilder

ORDERS = [1, 2, 3]


def on(*errors):
    return ResiliencePolicyBuilder().on(*errors)


RETRY = on(ConnectionError).retry(2, 1).build()
SET_ASIDE = on(ConnectionError).dead_letter().build()


class Declined(Exception):
    pass


@dataclass
class Gateway:
    charges: list = field(default_factory=list)
    _keys: set = field(default_factory=set)

    def charge(self, order, key=None):
        if key is None or key not in self._keys:
            self._keys.add(key)
            self.charges.append(order)
        return "paid"

    def refund(self, order):
        self.charges.remove(order)


class Ledger:
    __slots__ = ("rows",)

    def __init__(self):
        self.rows = {}

    async def write(self, order, value="paid"):
        await asyncio.sleep(0)
        self.rows[order] = value


class Broker:
    """Gives each message again until it is acknowledged."""

    def __init__(self, messages=ORDERS):
        self.waiting = list(messages)

    def receive(self):
        yield from list(self.waiting)

    def ack(self, message):
        self.waiting.remove(message)

    def _settled(self, message, fate):
        if fate is not Fate.UNFINISHED:
            self.ack(message)


def pipeline_of(sink, source=ORDERS, source_options=None, letters=None, **options):
    """read -> pay"""

    def pipeline(builder, context):
        builder.set_dead_letter_sink(letters or InMemoryDeadLetterSink())
        read = builder.add_source(source, "read", **(source_options or {}))
        builder.connect(read, builder.add_sink(sink, "pay", **options))

    return pipeline


def paying(gateway, ledger, keyed, **options):
    async def pay(order):
        gateway.charge(order, key=order if keyed else None)
        await ledger.write(order)

    return pipeline_of(pay, **{"policy": RETRY, **options})
