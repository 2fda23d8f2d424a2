"""Follows live requests and responses, and reports each minute's figures and each user's visits.

Both streams may be endless: a request is forgotten once its response can no longer come.

python metrics.py
"""

import operator
from datetime import UTC, datetime, timedelta
from operator import itemgetter

from npipeline import (
    EarlyItemError,
    JsonLinesDeadLetterSink,
    LateItemError,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
    Window,
)

GATEWAY_TIMEOUT = timedelta(seconds=45)
IDLE_TIMEOUT = timedelta(seconds=10)


def to_call(pair):
    request, response = pair
    response = response or {"status": 504, "at": request["at"] + GATEWAY_TIMEOUT}
    seconds = (response["at"] - request["at"]).total_seconds()
    return {**request, "status": response["status"], "seconds": seconds}


def count(total, call):
    return total + 1


def metrics(builder, context):
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink(context.parameters["rejects"]))

    def report(name, key, window, accumulate, **options):
        aggregate = builder.add_aggregate(
            name,
            key=itemgetter(key),
            timestamp=itemgetter("at"),
            window=window,
            initial=0,
            accumulate=accumulate,
            idle_timeout=IDLE_TIMEOUT,
            **options,
        )
        builder.connect(aggregate, builder.add_sink(lambda row: print(name, row), f"save_{name}"))
        return aggregate

    pairs = builder.add_join(
        builder.add_source(context.parameters["requests"], "requests"),
        builder.add_source(context.parameters["responses"], "responses"),
        left_key=itemgetter("id"),
        right_key=itemgetter("id"),
        how="left",
        within=GATEWAY_TIMEOUT,
        left_timestamp=itemgetter("at"),
        right_timestamp=itemgetter("at"),
        idle_timeout=IDLE_TIMEOUT,
        max_ahead=timedelta(minutes=5),  # a host with a wrong clock must not make the others late
        policy=ResiliencePolicyBuilder().on(LateItemError, EarlyItemError).dead_letter().build(),
    )
    calls, by_status = builder.add_transform(to_call), builder.add_route("by_status")
    builder.connect(pairs, calls, by_status)

    minute = Window.tumbling(timedelta(minutes=1))
    errors = report("errors", "path", minute, count)
    slowest = report("slowest", "path", minute, lambda worst, call: max(worst, call["seconds"]))
    builder.connect_when(by_status, errors, lambda call: call["status"] >= 500)
    builder.connect_otherwise(by_status, slowest)

    visit = Window.session(timedelta(seconds=30))
    builder.connect(calls, report("visits", "user", visit, count, merge=operator.add))


def at(seconds):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def traffic(*calls):
    """Parameters for the calls, each given as (user, path, start, end, status). `end` may be None."""
    requests, responses = [], []
    for number, (user, path, start, end, status) in enumerate(calls):
        requests.append({"id": number, "user": user, "path": path, "at": at(start)})
        if end is not None:
            responses.append({"id": number, "status": status, "at": at(end)})
    responses.sort(key=itemgetter("at"))
    return {"requests": requests, "responses": responses, "rejects": "rejects.jsonl"}


SAMPLE = [
    ("ada", "/pay", 0, 2, 200),
    ("bob", "/pay", 5, 12, 200),
    ("ada", "/pay", 20, 21, 503),
    ("ada", "/pay", 70, 71, 200),
]

if __name__ == "__main__":
    PipelineRunner().run(metrics, PipelineContext(traffic(*SAMPLE)))
