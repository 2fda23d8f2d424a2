"""Bugs in pipelines of other shapes: composites, streams, batches, tasks and several runs."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from gallery_kit import (
    RETRY,
    AsyncTable,
    Labels,
    Table,
    for_each,
)

from npipeline import (
    CompositeContextConfiguration,
    InMemoryDeadLetterSink,
    PipelineDefinition,
    ResiliencePolicyBuilder,
    SinkNode,
    SourceNode,
)
from npipeline.connectors import JsonLinesSink

INHERIT = CompositeContextConfiguration(inherit_parent_parameters=True)


@pytest.mark.explore(rerun=False)
def test_a_composites_retry_repeats_an_earlier_step(pipeline_harness, fixed):
    """The last step fails, and the parent runs the whole child again."""
    labels, tracking = Labels(), Table()

    class Shipping(PipelineDefinition):
        def define(self, builder, context):
            def buy(parcel, context):
                return context.parameters["labels"].buy(parcel, parcel if fixed else None)

            builder.connect(
                builder.add_composite_input(),
                builder.add_transform(buy),
                builder.add_transform(lambda parcel: tracking.put(parcel), "track"),
                builder.add_composite_output(),
            )

    def orders(builder, context):
        ship = builder.add_composite(Shipping, "ship", policy=RETRY, context_configuration=INHERIT)
        builder.connect(builder.add_source(["p1", "p2"]), ship, builder.add_sink(print))

    harness = pipeline_harness(orders).with_parameter("labels", labels).with_dependency(tracking)
    harness.with_dependency(labels, errors=[ConnectionRefusedError]).run().should_lose_nothing()
    assert sorted(labels.bought.values()) == ["p1", "p2"]


@pytest.mark.explore
def test_a_write_is_fired_and_forgotten(pipeline_harness, fixed):
    """The node returns while its write is still a background task."""
    table, tasks = AsyncTable(), []

    async def save(row):
        tasks.append(asyncio.create_task(table.put(row)))
        tasks[-1].add_done_callback(lambda task: task.cancelled() or task.exception())
        await (tasks[-1] if fixed else asyncio.sleep(0.01))

    harness = pipeline_harness(for_each([1, 2], save, policy=RETRY)).with_dependency(table)
    harness.run().should_lose_nothing()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
@pytest.mark.parametrize("size", [2])
def test_a_stream_sink_prunes_after_a_short_listing(pipeline_harness, size, fixed):
    """The listing breaks off quietly, and what it did not reach is deleted as stale."""

    class Bucket:
        def list(self):
            yield from "abc"

    bucket, mirror = Bucket(), {"a", "b", "c", "old"}

    class Listing(SourceNode):
        def open_stream(self, context):
            with contextlib.suppress(*([] if fixed else [ConnectionError])):
                yield from bucket.list()

    class Prune(SinkNode):
        async def consume(self, batches, context):
            mirror.intersection_update([name async for batch in batches for name in batch])

    def sync(builder, context):
        builder.connect(
            builder.add_source(Listing), builder.add_batch(size), builder.add_sink(Prune)
        )

    pipeline_harness(sync).with_dependency(bucket).run().should_be_successful()
    assert mirror == {"a", "b", "c"}


@pytest.mark.explore
def test_unordered_results_are_zipped_with_their_inputs(pipeline_harness, fixed):
    """One slow look-up gives every customer the next one's score."""
    scores = AsyncTable({"ann": 1, "bob": 2})

    async def score(name):
        return await scores.get(name)

    def scoring(builder, context):
        builder.connect(
            builder.add_source(["ann", "bob"]),
            builder.add_transform(score, concurrency=2, ordered=fixed),
            builder.add_batch(2),
            builder.add_transform(lambda batch: dict(zip(["ann", "bob"], batch, strict=True))),
            builder.add_sink(print, idempotent=True),
        )

    harness = pipeline_harness(scoring).with_dependency(scores).with_mock_sinks()
    harness.run().should_output([{"ann": 1, "bob": 2}])


@pytest.mark.explore
def test_a_default_stands_in_for_a_failed_look_up(pipeline_harness, tmp_path, fixed):
    """The file is complete, and one of its prices is 0."""
    prices, path = {"tea": 3, "jam": 4}, tmp_path / "prices.jsonl"
    catalogue = SimpleNamespace(price=lambda name: prices[name])

    def price(name):
        try:
            return {name: catalogue.price(name)}
        except Exception:
            if fixed:
                raise
            return {name: 0}

    def pricing(builder, context):
        builder.connect(
            builder.add_source(list(prices)),
            builder.add_transform(price, policy=RETRY, blocking=True),
            builder.add_sink(JsonLinesSink(path)),
        )

    pipeline_harness(pricing).with_dependency(catalogue, "catalogue").run().should_be_successful()
    assert path.read_text().replace(" ", "").split() == ['{"tea":3}', '{"jam":4}']


@pytest.mark.explore
def test_a_buffering_sink_is_acknowledged_early(pipeline_harness, fixed):
    """The sink returns while it still holds the message, so a crash loses it."""
    queue, table = Table({"m1": "new", "m2": "new"}), Table()

    class Buffer(contextlib.AbstractContextManager):
        def __init__(self):
            self.held = []

        def __call__(self, message):
            self.held.append(message)

        def __exit__(self, *error):
            for message in self.held:
                table.put(message)

    def consumer(builder, context):
        source = builder.add_source(
            [message for message, state in queue.rows.items() if state == "new"],
            on_settled=lambda message, fate: queue.put(message, "done"),
        )
        builder.connect(source, builder.add_sink(table.put if fixed else Buffer))

    harness = pipeline_harness(consumer).with_dependency(queue, "queue").with_dependency(table)
    harness.run().should_be_successful()
    assert sorted(table.rows) == ["m1", "m2"]


@pytest.mark.explore
def test_a_flat_map_remembers_rows_that_it_never_delivered(pipeline_harness, fixed):
    """A failed call delivers none of its outputs, but its duplicate filter has seen them."""

    class Api:
        async def comments(self, post):
            for number in (1, 2):
                yield f"{post}{number}"

    api, saved = Api(), set()

    def crawl(builder, context):
        seen = set()

        async def comments(post):
            async for comment in api.comments(post):
                if fixed or comment not in seen:
                    seen.add(comment)
                    yield comment

        fetch = builder.add_flat_map(comments, policy=RETRY)
        builder.connect(builder.add_source(["a"]), fetch, builder.add_sink(saved.add))

    pipeline_harness(crawl).with_dependency(api).run().should_lose_nothing()
    assert saved == {"a1", "a2"}


@pytest.mark.explore
def test_a_second_run_is_incremental(pipeline_harness, fixed):
    """Only the second night has a high-water mark to move too early."""
    rows, state, table = [1], Table(), Table()

    def new_rows():
        return [row for row in rows if row > state.get("last", 0)]

    def copy(row):
        if not fixed and row > 1:
            state.put("last", row)
        table.put(row)
        state.put("last", row)

    harness = pipeline_harness(for_each(new_rows, copy)).with_dependency(table)
    harness.run().should_be_successful()
    rows.append(2)
    harness.run().should_be_successful()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
def test_a_split_batch_repeats_its_good_half(pipeline_harness, fixed):
    """The sink is not atomic, and `split()` sends both halves again."""
    labels = Labels()

    def buy_all(parcels):
        for parcel in parcels:
            labels.buy(parcel, parcel if fixed else None)

    def shipping(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        split = ResiliencePolicyBuilder().on(ValueError).split(then="dead_letter").build()
        source, batches = builder.add_source(["p1", "p2"]), builder.add_batch(2)
        builder.connect(source, batches, builder.add_sink(buy_all, policy=split))

    pipeline_harness(shipping).with_dependency(labels).run().should_be_successful()
    assert sorted(labels.bought.values()) == ["p1", "p2"]


@pytest.mark.explore(only=["Table"])
def test_a_job_that_is_run_twice_in_one_test(pipeline_harness, fixed):
    """The second run shows that repeats do no harm. The "done" mark is set too early."""
    table, done = Table(), set()

    def save(row):
        if row not in done:
            if not fixed:
                done.add(row)
            table.put(row)
            done.add(row)

    harness = pipeline_harness(for_each([1, 2], save, policy=RETRY)).with_dependency(table)
    harness.run().should_be_successful()
    harness.run().should_be_successful()
    assert sorted(table.rows) == [1, 2]
