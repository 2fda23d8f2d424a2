"""Joins requests with their responses, and reports each minute's slowest success and error count.

python metrics.py
"""

from datetime import UTC, datetime, timedelta
from operator import itemgetter

from npipeline import (
    JsonLinesDeadLetterSink,
    LateItemError,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
    Window,
)

MINUTES = Window.tumbling(timedelta(minutes=1), allowed_lateness=timedelta(seconds=30))


def to_call(pair):
    request, response = pair
    seconds = (response["at"] - request["at"]).total_seconds()
    return {
        "path": request["path"],
        "at": response["at"],
        "status": response["status"],
        "seconds": seconds,
    }


def metrics(builder, context):
    late = ResiliencePolicyBuilder().on(LateItemError).dead_letter().build()
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink(context.parameters["rejects"]))

    def per_path_and_minute(name, accumulate):
        aggregate = builder.add_aggregate(
            name,
            key=itemgetter("path"),
            initial=0,
            accumulate=accumulate,
            window=MINUTES,
            timestamp=itemgetter("at"),
            policy=late,
        )
        builder.connect(aggregate, builder.add_sink(lambda row: print(name, row), f"save_{name}"))
        return aggregate

    pairs = builder.add_join(
        builder.add_source(context.parameters["requests"], "requests"),
        builder.add_source(context.parameters["responses"], "responses"),
        left_key=itemgetter("id"),
        right_key=itemgetter("id"),
    )
    by_status = builder.add_route("by_status")
    builder.connect(pairs, builder.add_transform(to_call), by_status)
    errors = per_path_and_minute("errors", lambda count, call: count + 1)
    slowest = per_path_and_minute("slowest", lambda worst, call: max(worst, call["seconds"]))
    builder.connect_when(by_status, errors, lambda call: call["status"] >= 500)
    builder.connect_otherwise(by_status, slowest)


def at(seconds):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def traffic(*calls):
    """Parameters for the calls, each given as (path, start, end, status)."""
    numbered = list(enumerate(calls))
    return {
        "requests": [
            {"id": n, "path": path, "at": at(start)} for n, (path, start, _, _) in numbered
        ],
        "responses": [
            {"id": n, "status": status, "at": at(end)} for n, (_, _, end, status) in numbered
        ],
        "rejects": "late.jsonl",
    }


SAMPLE = [("/pay", 0, 2, 200), ("/pay", 5, 12, 200), ("/pay", 20, 21, 503), ("/pay", 70, 71, 200)]

if __name__ == "__main__":
    PipelineRunner().run(metrics, PipelineContext(traffic(*SAMPLE)))
