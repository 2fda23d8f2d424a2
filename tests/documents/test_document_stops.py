"""A stop is not the end of the input."""

import pytest

from npipeline import PipelineRunner
from npipeline.documents import DocumentPipeline

COPY = {"pipeline": []}


def stopped_run(stages):
    outputs = []

    def documents(context):
        for number in range(1000):
            if number == 600:
                context.request_stop()
            yield {"n": number}

    pipeline = DocumentPipeline(stages, collections={"other": [{"n": -1}]})
    report = PipelineRunner().run(
        lambda builder, context: builder.connect(
            builder.add_source(documents),
            builder.add_composite(pipeline),
            builder.add_sink(outputs.append),
        )
    )
    assert report.stopped
    return outputs


@pytest.mark.parametrize(
    "stage",
    [
        {"$group": {"_id": None, "total": {"$sum": "$n"}}},
        {"$sort": {"n": -1}},
        {"$count": "n"},
        {"$sortByCount": "$n"},
        {"$bucket": {"groupBy": "$n", "boundaries": [0, 1000]}},
        {"$facet": {"all": []}},
        {"$subPipeline": [{"pipeline": [{"$count": "n"}], "onError": "skip"}]},
    ],
    ids=lambda stage: next(iter(stage)),
)
def test_a_stage_that_needs_all_its_input_puts_out_nothing(stage):
    assert stopped_run([stage]) == []


@pytest.mark.parametrize(
    "stage",
    [
        {"$skip": 0},
        {"$unionWith": "other"},
        {"$subPipeline": [{"parallel": [COPY, COPY]}]},
        {"$subPipeline": [{"parallel": [COPY, COPY], "merge": "zip"}]},
    ],
    ids=range(4),
)
def test_a_streaming_stage_has_put_out_the_start_of_its_true_result(stage):
    outputs = stopped_run([stage])
    assert 600 <= len(outputs) < 1000
    assert outputs == [{"n": number} for number in range(len(outputs))]
