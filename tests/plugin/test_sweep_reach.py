"""Faults that a sweep must reach however the call is written, and things that are no finding."""

import asyncio
import itertools
from typing import ClassVar
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
from explored_shop import RETRY, Gateway, Ledger, on, pipeline_of

from pytest_npipeline import PipelineTestHarness


async def within_wait_for(call):
    await asyncio.wait_for(call, 5)


async def within_timeout(call):
    async with asyncio.timeout(5):
        await call


@pytest.mark.parametrize("within", [within_wait_for, within_timeout])
def test_a_slow_call_outlasts_a_timeout_of_the_nodes_own(within):
    ledger = Ledger()

    async def pay(order):
        try:
            await within(ledger.write(order))
        except TimeoutError:
            return

    harness = PipelineTestHarness(pipeline_of(pay, [1])).with_dependency(ledger, "ledger")
    [finding] = harness.explore(errors=[ConnectionError]).findings
    assert finding.marker.endswith('("ledger.write", call=0, error=None, delay=6)')


def numbers():
    yield from [1, 2, 3]


async def async_numbers():
    for number in numbers():
        yield number


@pytest.mark.parametrize("kind", [Mock, AsyncMock])
@pytest.mark.parametrize("make", [numbers, async_numbers])
def test_a_generator_that_a_method_returns_fails_between_its_values(kind, make):
    table = kind()
    table.scan.side_effect = lambda: make()

    async def read():
        rows = await table.scan() if kind is AsyncMock else table.scan()
        if make is numbers:
            for row in rows:
                yield row
        else:
            async for row in rows:
                yield row

    harness = PipelineTestHarness(pipeline_of(print, read)).with_dependency(table, "table")
    result = harness.with_fault("table.scan", value=2, error=ConnectionError).run()
    result.should_fail(ConnectionError).should_output([1, 2])
    assert [call.outcome for call in result.calls] == ["ConnectionError"]


def test_a_generator_that_the_dependency_keeps_stays_open():
    table = Mock(**{"scan.return_value": numbers()})
    seen = []
    harness = PipelineTestHarness(pipeline_of(lambda order: seen.append(next(table.scan()))))
    harness.with_dependency(table, "table").run().should_be_successful()
    assert seen == [1, 2, 3]


def test_a_client_that_can_only_be_closed_stands_for_its_parts():
    class Client:
        def __init__(self):
            self.charges = Gateway()

        def close(self):
            pass

    client = Client()
    harness = PipelineTestHarness(pipeline_of(lambda order: client.charges.charge(order), [1]))
    calls = harness.with_dependency(client, "sdk").run().calls
    assert [call.name for call in calls] == ["sdk.charges.charge"]


@pytest.mark.explore(only="read", crashes=False)
def test_equal_items_around_a_restart_are_no_repeat(pipeline_harness):
    waiting = [7, 7]

    def read():
        while waiting:
            yield waiting.pop()

    options = {"policy": on(Exception).restart(1).build(), "on_restart": "resume"}
    result = pipeline_harness(pipeline_of(print, read, options)).run()
    result.should_repeat_nothing().should_output([7, 7])


class KeptOnTheClass:
    rows: ClassVar[list] = []

    def add(self, row):
        self.rows.append(row)


class BehindAProperty:
    def __init__(self):
        self._rows = []

    @property
    def rows(self):
        return list(self._rows)

    @property
    def last(self):
        return self._rows[-1]

    def add(self, row):
        self._rows.append(row)


class BesideItsEntries(dict):
    def __init__(self):
        self.rows = []

    def add(self, row):
        self[row] = True
        self.rows.append(row)


@pytest.mark.parametrize("make", [KeptOnTheClass, BehindAProperty, BesideItsEntries])
def test_a_fakes_state_judges_and_is_put_back_wherever_it_is_kept(make):
    fake = make()
    pipeline = pipeline_of(lambda row: fake.add(row), [1], policy=RETRY, idempotent=True)
    [finding] = PipelineTestHarness(pipeline).with_dependency(fake, "fake").explore().findings
    assert "In fake.rows, 1 is doubled" in finding.message
    assert fake.rows == []


@pytest.mark.parametrize(("is_stable", "found"), [(True, 0), (False, 1)])
def test_a_key_that_is_new_in_each_attempt_guards_nothing(is_stable, found):
    keys = itertools.count()

    def pay(order):
        for part in ("deposit", "rest"):  # equal requests, rightly with a key each
            key = f"{order} {part}" if is_stable else str(next(keys))
            headers = {"Idempotency-Key": key}
            client.post("http://shop.test/pay", json=order, headers=headers).raise_for_status()

    pipeline = pipeline_of(pay, [1], policy=on(httpx.ReadTimeout).retry(1).build(), idempotent=True)
    with httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200))) as client:
        findings = PipelineTestHarness(pipeline).explore(nodes="pay").findings
    assert ["a new Idempotency-Key" in each.message for each in findings] == [True] * found
