"""A store that an earlier release wrote is resumed whole. Never rewrite `version-1.db` for a change."""

import asyncio
import datetime as dt
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    Position,
    ResiliencePolicyBuilder,
    TransformNode,
    Window,
    read_dead_letters,
)
from npipeline.extend.checkpoints import list_jobs

SAMPLE = Path(__file__).with_name("version-1.db")
START = dt.datetime(2026, 3, 14, tzinfo=dt.UTC)
PARAMETERS = {"day": START.date(), "regions": {"eu", "us"}, "limits": {"most": Decimal("9.5")}}


@dataclass(frozen=True)
class Sale:
    shop: str
    amount: Decimal
    at: dt.datetime


class Numbering(TransformNode):
    def __init__(self):
        self.seen = Counter()

    def transform(self, sale, context):
        context.items.setdefault("first", sale)
        if sale.amount == 5:
            raise ValueError("refunded")
        self.seen[sale.shop] += 1
        return Sale(sale.shop, sale.amount * self.seen[sale.shop], sale.at)

    def snapshot(self):
        return self.seen

    def restore(self, state):
        self.seen = state


def run(store, name, *, end=9, stop_at=None, parameters=PARAMETERS):
    saved = []

    async def sales(context, *, position):
        await asyncio.sleep(0)  # so that the shops are read before the stop
        for number in range(1 if position is None else position["next"], end + 1):
            yield Sale("ab"[number % 2], Decimal(number), START + dt.timedelta(seconds=25 * number))
            yield Position({"next": number + 1})
            if number == stop_at:
                context.request_stop()

    def totals(builder, context):
        reject = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()
        windows = builder.add_aggregate(
            "windows",
            key=lambda sale: sale.shop,
            initial=Decimal(0),
            accumulate=lambda total, sale: total + sale.amount,
            window=Window.tumbling(60),
            timestamp=lambda sale: sale.at,
        )
        numbering = builder.add_transform(Numbering, policy=reject)
        builder.connect(builder.add_source(sales), numbering, windows)
        shops = builder.add_source([("a", "Aarhus"), ("b", "Bonn")], "shops")
        join = builder.add_join(
            windows, shops, "join", left_key=lambda total: total.key, right_key=lambda shop: shop[0]
        )
        builder.connect(join, builder.add_sink(saved.append, "save"))

    def increments(builder, context):
        builder.connect(builder.add_source(sales), builder.add_sink(saved.append, "save"))

    checkpoint = store and Checkpoint(store, job=f"{name} to {end}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "letters.jsonl")
        path.touch()  # a finished job opens no sink
        letters = JsonLinesDeadLetterSink(path)
        context = PipelineContext(parameters, dead_letter_sink=letters, checkpoint=checkpoint)
        report = PipelineRunner().run({"totals": totals, "increments": increments}[name], context)
        return report, saved, [letter.item for letter in read_dead_letters(letters)], context.items


def write_sample(path):
    run(path, "totals", stop_at=6)
    run(path, "increments", end=3)


@pytest.fixture(params=["version 1", "today"])
def store(request, tmp_path):
    path = tmp_path / "jobs.db"
    if request.param == "today":
        write_sample(path)
    else:
        shutil.copy(SAMPLE, path)
    return path


def test_its_jobs_are_listed(store):
    assert [(job.name, job.phase, job.positions["sales"]) for job in list_jobs(store)] == [
        ("increments", "finished", {"next": 4}),
        ("totals", "running", {"next": 7}),
    ]


def test_its_unfinished_job_ends_as_an_uninterrupted_run_does(store):
    _, expected, expected_letters, expected_items = run(None, "totals")
    with pytest.raises(CheckpointError, match="'regions' has another value"):
        run(store, "totals", parameters=PARAMETERS | {"regions": {"eu"}})

    report, saved, letters, items = run(store, "totals")

    done = report.resumed.nodes["save"].emitted
    assert 0 < done < len(expected)
    assert sorted(saved) == sorted(sorted(expected, key=lambda pair: pair[0].start)[done:])
    assert (letters, items) == (expected_letters, expected_items)


def test_its_finished_job_is_remembered_and_its_position_carries_over(store):
    assert run(store, "increments", end=3)[0].already_finished
    assert [sale.amount for sale in run(store, "increments", end=5)[1]] == [4, 5]
