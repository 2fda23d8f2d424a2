"""Small pipelines with one planted bug each. `mended=True` gives the twin without it. Model-written."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from npipeline import Backoff, ResiliencePolicyBuilder, SourceNode

ORDERS = [{"id": 1, "total": 10}, {"id": 2, "total": 20}, {"id": 3, "total": 45}]
BUGS, LEAKS = {}, {}


@dataclass
class Case:
    definition: Callable
    options: dict = field(default_factory=dict)


def finds(kind, node_id):
    return lambda make: BUGS.setdefault(make.__name__, (make, kind, node_id))


def leaks(message):
    return lambda make: LEAKS.setdefault(make.__name__, (make, message))


def on_outage():
    return ResiliencePolicyBuilder().on(ConnectionError)


RETRY = on_outage().retry(2, Backoff.fixed(10)).build()
RESTART = on_outage().restart(2, Backoff.fixed(10)).build()
SET_ASIDE = on_outage().dead_letter().build()


def same(item):
    return item


def through(make_steps, **options):
    """The orders, through the steps, to a sink."""

    def pipeline(builder, context):
        read, save = (
            builder.add_source(context.copy(ORDERS), "read"),
            builder.add_sink(same, "save"),
        )
        builder.connect(read, *make_steps(builder), save)

    return Case(pipeline, options)


def inside(make_steps):
    def sub_pipeline(builder, context):
        steps = make_steps(builder)
        builder.connect(builder.add_composite_input(), *steps, builder.add_composite_output())

    return sub_pipeline


@finds("lost", "validate")
def catch_all_skip(mended):
    rule = ResiliencePolicyBuilder().on_any()
    policy = (rule.dead_letter() if mended else rule.skip()).build()
    return through(
        lambda b: [b.add_transform(same, name, policy=policy) for name in ("validate", "enrich")]
    )


@finds("lost", "enrich::geo")
def skip_when_retries_run_out(mended):
    policy = on_outage().retry(2, then="dead_letter" if mended else "skip").build()
    child = inside(lambda b: [b.add_transform(same, "geo", policy=policy)])
    return through(lambda b: [b.add_composite(child, "enrich")])


@finds("repeated", "charge")
def double_charge_on_retry(mended):
    charges = []

    def charge(order):
        if not (mended and order["id"] in charges):  # an idempotency key
            charges.append(order["id"])
        return order

    def check(result):
        assert charges == [1, 2, 3]

    return through(
        lambda b: [b.add_transform(charge, "charge", policy=RETRY, idempotent=mended)],
        before_each=charges.clear,
        check=check,
    )


@finds("repeated", "fulfil::email")
def composite_retry_repeats_a_side_effect(mended):
    child = inside(
        lambda b: [
            b.add_transform(same, "email", idempotent=False),
            b.add_transform(same, "ship", policy=RETRY if mended else None),
        ]
    )
    return through(lambda b: [b.add_composite(child, "fulfil", policy=None if mended else RETRY)])


@finds("repeated", "insert")
def split_after_a_batch_was_saved(mended):
    def pipeline(builder, context):
        policy = on_outage().split(then="dead_letter").build()
        insert = builder.add_sink(same, "insert", policy=policy, idempotent=mended)
        builder.connect(builder.add_source(ORDERS), builder.add_batch(2), insert)

    return Case(pipeline)


@finds("diverged", "number")
def counter_bumped_twice(mended):
    def steps(builder):
        counter, issued = itertools.count(1), {}

        def number(order):
            if not (mended and order["id"] in issued):
                issued[order["id"]] = next(counter)
            return {**order, "invoice": issued[order["id"]]}

        policy = on_outage().retry(2, then="dead_letter").build()
        return [builder.add_transform(number, "number", policy=policy)]

    return through(steps)


@finds("diverged", "convert")
def swallowed_error_yields_a_default(mended):
    def steps(builder):
        quotes = {order["id"]: 1.5 for order in ORDERS}

        def convert(order):
            try:
                rate = quotes[order["id"]] if mended else quotes.pop(order["id"])
            except KeyError:
                if mended:
                    raise
                rate = 1.0
            return order["total"] * rate

        return [builder.add_transform(convert, "convert", policy=RETRY)]

    return through(steps)


@finds("diverged", "save")
def duplicate_filter_remembers_a_failed_attempt(mended):
    def steps(builder):
        seen = set()

        def is_new(order):
            return order["id"] not in seen and not seen.add(order["id"])

        if mended:
            return [builder.add_filter(is_new), builder.add_transform(same, policy=RETRY)]
        child = inside(lambda b: [b.add_filter(is_new), b.add_transform(same)])
        return [builder.add_composite(child, policy=RETRY)]

    return through(steps)


@finds("diverged", "read")
def source_claims_to_resume_but_starts_over(mended):
    def pipeline(builder, context):
        how = "replay" if mended else "resume"
        read = builder.add_source(lambda: iter(ORDERS), "read", on_restart=how, policy=RESTART)
        builder.connect(read, builder.add_sink(same, "save"))

    return Case(pipeline)


@finds("diverged", "read")
def restart_forgets_the_rest_of_a_page(mended):
    class Pages(SourceNode):
        on_restart = "resume"

        def __init__(self):
            self.pages, self.page = [ORDERS[:2], ORDERS[2:]], []

        def open_stream(self, context):
            page = self.page if mended else []
            while page or self.pages:
                page += [] if page else self.pages.pop(0)
                yield page.pop(0)

    def pipeline(builder, context):
        builder.connect(builder.add_source(Pages, "read", policy=RESTART), builder.add_sink(same))

    return Case(pipeline)


@finds("diverged", "bill")
def dead_letter_leaves_stale_state(mended):
    def steps(builder):
        basket = []

        def collect(order):
            basket[:] = [order["total"]] if mended else [*basket, order["total"]]
            return order

        def bill(order):
            total = sum(basket)
            basket.clear()
            return total

        return [
            builder.add_transform(collect),
            builder.add_transform(same, "check_stock", policy=SET_ASIDE),
            builder.add_transform(bill, "bill"),
        ]

    return through(steps)


@finds("leak", "upload")
def task_leaked_on_the_error_path(mended):
    async def upload(items):
        heartbeat = asyncio.create_task(asyncio.sleep(3600))
        try:
            async for item in items:
                yield item
            heartbeat.cancel()
        finally:
            if mended:
                heartbeat.cancel()

    async def orders():
        for order in ORDERS:
            await asyncio.sleep(1)
            yield order

    def pipeline(builder, context):
        read = builder.add_source(orders, "read")
        builder.connect(read, builder.add_stream_transform(upload), builder.add_sink(same))

    return Case(pipeline)


@finds("hang", "reserve")
def error_leaves_a_lock_held(mended):
    def steps(builder):
        lock = asyncio.Lock()

        async def reserve(order):
            await lock.acquire()
            return order

        async def reserve_and_update(order):
            async with lock:
                return order

        if mended:
            return [builder.add_transform(reserve_and_update, "update", policy=SET_ASIDE)]
        return [
            builder.add_transform(reserve, "reserve"),
            builder.add_transform(same, "update", policy=SET_ASIDE),
            builder.add_transform(lambda order: lock.release() or order, "release"),
        ]

    return through(steps)


@finds("check", "post")
def restart_drops_buffered_rows(mended):
    table = []

    class Ledger:
        def __enter__(self):
            self.rows = []

        def __exit__(self, *error):
            if mended:
                table.extend(self.rows)

        def __call__(self, order):
            self.rows.append(order["id"])
            if order == ORDERS[-1] and not mended:
                table.extend(self.rows)
            return order

    def check(result):
        assert set(table) == {1, 2, 3}, "rows are missing"

    return through(
        lambda b: [b.add_transform(Ledger, "post", policy=RESTART)],
        before_each=table.clear,
        check=check,
    )


@leaks("An output depends on earlier items")
def state_carried_between_items(mended):
    def steps(builder):
        carried = []

        def tag(number, context):
            tags = context.items.setdefault("tags", []) if mended else carried
            tags.append(number)
            return list(tags)

        return [builder.add_transform(tag)]

    return Case(inside(steps))


@leaks("The shared dict was changed")
def shared_table_is_written_to(mended):
    rates = {0: 1.5}

    def convert(number, context):
        table = context.parameters["rates"]
        return table.get(number, 1) if mended else table.setdefault(number, 1)

    definition = inside(lambda b: [b.add_transform(convert)])
    return Case(definition, {"parameters": {"rates": rates}, "shared": [rates]})
