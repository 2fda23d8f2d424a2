"""A batch of paid model calls: labels each support ticket, and pays for each label once.

    python labelling.py --credit 120    the account runs dry after 120 calls, and the run fails
    python labelling.py                 the job resumes, and pays only for the other 80
    python labelling.py                 a new job, which pays for nothing

The labels go to labels.jsonl, and the checkpoint and the saved answers to labelling.db. It needs
the `openai` package, and talks to a stand-in for the service, so it needs no key or network.
"""

import argparse

import openai
from model_service import ModelService, write_tickets

from npipeline import (
    Backoff,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import CsvSource, JsonLinesSink

MODEL = "small-model"
PROMPT = "Label this support ticket as billing, delivery or other. Answer with one word."
PASSING_ERRORS = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)
RETRY = ResiliencePolicyBuilder().on(*PASSING_ERRORS).retry(3, Backoff.retry_after()).build()


async def ask_model(ticket, context):
    reply = await context.resources["openai"].chat.completions.create(
        model=MODEL,
        messages=[
            {"role": "system", "content": PROMPT},
            {"role": "user", "content": ticket["text"]},
        ],
    )
    return {"id": ticket["id"], "label": reply.choices[0].message.content}


def label_tickets(builder, context):
    parameters = context.parameters
    # The policy makes the retries, so that the report counts them and a stop need not wait.
    builder.add_resource(parameters["new_client"](max_retries=0), "openai")
    builder.connect(
        builder.add_source(CsvSource(parameters["tickets"]), "read"),
        builder.add_transform(
            ask_model,
            "ask",
            once=lambda ticket: (ticket["id"], MODEL, PROMPT),  # a new prompt asks again
            concurrency=8,
            timeout=60,
            policy=RETRY,
        ),
        builder.add_sink(JsonLinesSink(parameters["labels"]), "save"),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--credit", type=int, help="how many calls the stand-in will answer")
    service = ModelService(parser.parse_args(arguments).credit)
    parameters = {
        "tickets": write_tickets("tickets.csv", 200),
        "labels": "labels.jsonl",
        "new_client": service.new_client,  # for the real service: openai.AsyncOpenAI
    }
    context = PipelineContext(parameters, checkpoint="labelling.db")
    try:
        reused = PipelineRunner().run(label_tickets, context).nodes["ask"].reused
    except PipelineExecutionError as error:
        raise SystemExit(f"{error}\nPaid for {len(service.billed)} calls") from None
    print(f"Paid for {len(service.billed)} calls, and reused {reused} answers")


if __name__ == "__main__":
    main()
