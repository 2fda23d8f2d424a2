"""A job that is stopped or fails, and is resumed, gives the result of one that never was."""

from datetime import UTC, datetime

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
)
from npipeline.documents import DocumentPipeline, PipelineRegistry, aggregate
from npipeline.extend.checkpoints import MemoryStore

DOCUMENTS = [
    {"n": n, "k": ["a", 1, None, {"b": 2}][n % 4], "big": 2**40 + n, "x": n / 10, "shop": "north"}
    for n in range(300)  # more than a blocking stage takes in one list
]
OPTIONS = {
    "registry": PipelineRegistry.load(
        {"pipelines": [{"name": "shop", "stages": [{"$count": "n"}, {"$set": {"s": "$$shop"}}]}]}
    ),
    "collections": {"other": [{"n": -1}, {"n": 3}]},
}
COPY, COUNT = {"pipeline": []}, {"pipeline": [{"$count": "n"}]}
RANKED = {"sortBy": {"x": -1}, "output": "$big"}
ACCUMULATORS = {
    **dict.fromkeys(("$avg", "$min", "$max", "$stdDevSamp", "$first", "$last", "$push"), "$x"),
    "$sum": {"$toLong": "$n"},
    "$addToSet": "$k",
    "$mergeObjects": {"big": "$big"},
    "$firstN": {"n": 3, "input": "$absent"},
    "$lastN": {"n": 70, "input": "$n"},
    "$bottom": RANKED,
    "$topN": {"n": 3, **RANKED},
}
FAILS_ON_7 = {"pipeline": [{"$set": {"r": {"$mod": [1, {"$subtract": ["$n", 7]}]}}}]}
PIPELINES = {
    "group": [
        {"$group": {"_id": "$k", **{name[1:]: {name: of} for name, of in ACCUMULATORS.items()}}},
        {"$set": {"type": {"$type": "$sum"}}},
    ],
    "sort": [{"$sort": {"k": 1, "n": -1}}, {"$set": {"type": {"$type": "$big"}}}],
    "skip and limit": [{"$skip": 5}, {"$limit": 280}],
    "limit that has ended": [{"$facet": {"few": [{"$limit": 2}], "n": [{"$count": "n"}]}}],
    "bucket": [{"$bucket": {"groupBy": "$n", "boundaries": [0, 99, 999]}}],
    "union": [
        {"$unionWith": "other"},
        {"$unionWith": {"coll": "other", "pipeline": [{"$skip": 1}]}},
    ],
    "lookup": [{"$lookup": {"from": "other", "pipeline": [{"$count": "n"}], "as": "o"}}],
    "concat": [{"$subPipeline": [{"parallel": [COPY, COPY, COUNT]}]}],
    "zip": [
        {
            "$subPipeline": [
                {
                    "parallel": [
                        {"pipeline": [{"$sort": {"n": -1}}]},
                        {**FAILS_ON_7, "perDocument": True, "onError": "skip"},
                    ],
                    "merge": "zip",
                }
            ]
        }
    ],
    "skipping step": [{"$subPipeline": [{**FAILS_ON_7, "onError": "skip"}]}],
    "globals": [
        {"$subPipeline": [{"ref": "shop", "globals": {"shop": "$shop"}, "perDocument": False}]}
    ],
}


class Saved:
    """A sink whose documents are part of the checkpoint, so that it has each exactly once."""

    def __init__(self):
        self.documents = []

    def __call__(self, document):
        self.documents.append(document)

    def snapshot(self):
        return list(self.documents)

    def restore(self, documents):
        self.documents = list(documents)


@pytest.fixture
def run():
    """Runs the job until `interrupt(context)` is called after `until` documents, or to its end."""
    store = MemoryStore()

    def run(stages, until=None, interrupt=PipelineContext.request_stop, clock=None):
        saved = Saved()

        def documents(context, *, position):
            for index in range(position or 0, len(DOCUMENTS)):
                yield DOCUMENTS[index]
                yield Position(index + 1)
                if index + 1 == until:
                    interrupt(context)

        def job(builder, context):
            builder.connect(
                builder.add_source(documents, "read"),
                builder.add_composite(DocumentPipeline(stages, **OPTIONS), "stages"),
                builder.add_sink(saved, "save"),
            )

        context = PipelineContext(checkpoint=Checkpoint(store, every_items=90))
        PipelineRunner(clock=clock).run(job, context)
        return saved.documents

    return run


def fail(context):
    raise ConnectionError


@pytest.mark.parametrize("stages", PIPELINES.values(), ids=PIPELINES)
def test_a_resumed_job_gives_the_whole_result(run, stages):
    run(stages, until=3)
    with pytest.raises(PipelineExecutionError, match="ConnectionError"):
        run(stages, until=200, interrupt=fail)
    run(stages, until=270)
    run(stages, until=300)

    assert run(stages) == aggregate(DOCUMENTS, stages, **OPTIONS)


def test_now_is_that_of_the_jobs_first_run(run):
    class Later:
        def __getattr__(self, name):
            return getattr(PipelineContext().clock, name)

        def now(self):
            return datetime(3000, 1, 1, tzinfo=UTC)

    stages = [{"$set": {"year": {"$year": "$$NOW"}}}]
    run(stages, until=3, clock=Later())
    assert {document["year"] for document in run(stages)} == {3000}


def test_an_expression_may_be_mended_but_an_accumulator_may_not_change(run):
    def total(**accumulator):
        return [{"$group": {"_id": None, "total": {f"${k}": v for k, v in accumulator.items()}}}]

    run(total(sum=1), until=299)
    with pytest.raises(
        CheckpointError, match=r"stages\[0\]\.\$group is now .*\$avg.* saved .*\$sum"
    ):
        run(total(avg=1))
    [result] = run(total(sum={"$literal": 1}))
    assert result["total"] == 300
