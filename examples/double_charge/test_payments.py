"""One test, run on the job with the bug and on the job with the fix.

pytest examples/double_charge                # the bug is an expected failure
pytest examples/double_charge --runxfail     # the bug fails the test, as it would fail yours
"""

import json
from uuid import uuid4

import pytest

httpx = pytest.importorskip("httpx")
sa = pytest.importorskip("sqlalchemy")

from payments import charge_naively, charge_once, payments  # noqa: E402


class Gateway:
    """A payment API that makes one charge for each idempotency key."""

    def __init__(self):
        self.charges = {}

    def __call__(self, request):
        key = request.headers.get("Idempotency-Key", uuid4().hex)
        self.charges[key] = json.loads(request.content)["id"]
        return httpx.Response(201, json={"id": key})


@pytest.fixture
def database():
    engine = sa.create_engine("sqlite://")
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id PRIMARY KEY, cents, charge)")
        connection.exec_driver_sql("INSERT INTO orders (id, cents) VALUES (1, 500), (2, 1200)")
    yield engine
    engine.dispose()


CAUGHT = pytest.mark.xfail(strict=True, reason="the sweep catches the double charge")


@pytest.mark.explore
@pytest.mark.parametrize("charge", [pytest.param(charge_naively, marks=CAUGHT), charge_once])
def test_each_order_is_charged_once(pipeline_harness, database, charge):
    gateway = Gateway()
    api = httpx.Client(transport=httpx.MockTransport(gateway), base_url="https://pay.example")
    parameters = {"api": api, "database": database, "charge": charge}

    pipeline_harness(payments).with_parameters(parameters).run().should_be_successful()

    assert sorted(gateway.charges.values()) == [1, 2]
