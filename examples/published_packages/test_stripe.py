"""A billing job charges two orders through the Stripe SDK."""

from urllib.parse import parse_qs

import pytest
import stripe

stripe.enable_telemetry = False

CAUGHT = pytest.mark.xfail(raises=pytest.fail.Exception, reason="a rerun charges again")


def bill(client, orders, *, with_keys):
    for order in orders:
        options = {"idempotency_key": order} if with_keys else {}
        payment = {"amount": 500, "currency": "eur", "description": order}
        client.v1.payment_intents.create(payment, options)


@pytest.mark.explore(job=bill)
@pytest.mark.parametrize("with_keys", [pytest.param(False, marks=CAUGHT), True])
def test_each_order_is_charged_once(serve, with_keys):
    charges = {}

    def answer(path, headers, body):
        key = headers["Idempotency-Key"]
        charges.setdefault(key, parse_qs(body)["description"][0])
        return {"id": f"pi_{key}", "object": "payment_intent"}

    addresses = dict.fromkeys(["api", "connect", "files", "meter_events"], serve(answer))
    client = stripe.StripeClient("sk_test_dummy", base_addresses=addresses, max_network_retries=2)

    bill(client, ["order-1", "order-2"], with_keys=with_keys)

    assert sorted(charges.values()) == ["order-1", "order-2"]
