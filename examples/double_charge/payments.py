"""Charges each unpaid order through a payment API, and records the charge in the database.

`charge_naively` passes an ordinary test, and charges a customer twice when a reply is lost or the
database fails after the charge. `charge_once` is the fix.
"""

import httpx
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from npipeline import ResiliencePolicyBuilder

RETRY = ResiliencePolicyBuilder().on(httpx.TransportError, OperationalError).retry(3, 1).build()
UNPAID = text("SELECT id, cents FROM orders WHERE charge IS NULL")
MARK_PAID = text("UPDATE orders SET charge = :charge WHERE id = :id")


def charge_naively(api, order):
    return api.post("/charges", json=order)


def charge_once(api, order):
    # The key comes from the order, so it is the same in every retry and every rerun.
    return api.post("/charges", json=order, headers={"Idempotency-Key": f"order-{order['id']}"})


def payments(builder, context):
    api, database, charge = (context.parameters[name] for name in ("api", "database", "charge"))

    def unpaid():
        with database.connect() as connection:
            return [dict(row) for row in connection.execute(UNPAID).mappings()]

    def pay(order):
        receipt = charge(api, order).raise_for_status().json()
        with database.begin() as connection:
            connection.execute(MARK_PAID, {"charge": receipt["id"], "id": order["id"]})

    builder.connect(builder.add_source(unpaid), builder.add_sink(pay, policy=RETRY))
