"""`$match`, `$set`, `$unwind`, `$group` and `$sort` over 100,000 orders, against a plain loop.

Run: python benchmarks/documents.py
"""

import math
import random
import time

from npipeline import PipelineRunner
from npipeline.documents import DocumentPipeline, aggregate

ORDERS = 100_000
ROUNDS = 7
STAGES = [
    {"$match": {"status": "paid", "total": {"$gte": 20}}},
    {"$set": {"rate": {"$subtract": [1, "$discount"]}}},
    {"$unwind": "$items"},
    {
        "$group": {
            "_id": "$items.sku",
            "units": {"$sum": "$items.qty"},
            "revenue": {"$sum": {"$multiply": ["$items.qty", "$items.price", "$rate"]}},
        }
    },
    {"$sort": {"revenue": -1}},
]


def make_orders():
    generator = random.Random(0)
    return [
        {
            "_id": number,
            "customer": f"c{generator.randrange(5000)}",
            "status": generator.choice(["paid", "paid", "paid", "open"]),
            "total": generator.randrange(200),
            "discount": generator.choice([0.0, 0.1, 0.25]),
            "items": [
                {
                    "sku": f"sku{generator.randrange(500)}",
                    "qty": generator.randint(1, 5),
                    "price": generator.randrange(100, 9000) / 100,
                }
                for _ in range(generator.randint(1, 4))
            ],
        }
        for number in range(ORDERS)
    ]


def add_to_group(groups, item, rate):
    group = groups.get(item["sku"])
    if group is None:
        group = groups[item["sku"]] = {"_id": item["sku"], "units": 0, "revenue": 0.0}
    group["units"] += item["qty"]
    group["revenue"] += item["qty"] * item["price"] * rate


def plain_loop(orders):
    """Does each stage's work: `$set` and `$unwind` make new documents."""
    groups = {}
    for order in orders:
        if order["status"] == "paid" and order["total"] >= 20:
            order = {**order, "rate": 1 - order["discount"]}
            for item in order["items"]:
                line = {**order, "items": item}
                add_to_group(groups, line["items"], line["rate"])
    return sorted(groups.values(), key=lambda group: -group["revenue"])


def tight_loop(orders):
    """Gets the same answer, and makes no document on the way."""
    groups = {}
    for order in orders:
        if order["status"] == "paid" and order["total"] >= 20:
            rate = 1 - order["discount"]
            for item in order["items"]:
                add_to_group(groups, item, rate)
    return sorted(groups.values(), key=lambda group: -group["revenue"])


def with_aggregate(orders):
    return aggregate(orders, STAGES)


def as_composite(orders):
    outputs = []
    PipelineRunner().run(
        lambda builder, context: builder.connect(
            builder.add_source(orders),
            builder.add_composite(DocumentPipeline(STAGES)),
            builder.add_sink(outputs.append),
        )
    )
    return outputs


def main():
    orders = make_orders()
    expected = plain_loop(orders)
    best = dict.fromkeys([plain_loop, tight_loop, with_aggregate, as_composite], math.inf)
    for _ in range(ROUNDS):
        for way in best:
            start = time.process_time()
            result = way(orders)
            best[way] = min(best[way], time.process_time() - start)
            for got, wanted in zip(result, expected, strict=True):
                assert (got["_id"], got["units"]) == (wanted["_id"], wanted["units"])
                assert math.isclose(got["revenue"], wanted["revenue"])
    print(f"{ORDERS:,} orders, CPU time, best of {ROUNDS}")
    for way, seconds in best.items():
        print(
            f"{way.__name__:15} {seconds * 1000:6.0f} ms  {seconds / best[plain_loop]:5.1f}x plain"
            f"  {seconds / best[tight_loop]:5.1f}x tight"
        )


if __name__ == "__main__":
    main()
