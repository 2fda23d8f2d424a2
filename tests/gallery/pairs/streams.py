"""Answers that arrive as a stream of events."""

import httpx
import pytest
from gallery_kit import for_each, http_client


@pytest.mark.explore(only="http", crashes=False)
def test_an_answer_that_ended_early_is_saved_as_whole(pipeline_harness, fixed):
    """The stream ends with no error before its last event: https://github.com/aebrer/dreb/issues/230"""
    events = b"data: It \n\ndata: looks \n\ndata: fine.\n\ndata: [DONE]\n\n"
    headers, answers = {"Content-Type": "text/event-stream"}, {}
    model = http_client(
        lambda request: httpx.Response(200, headers=headers, content=iter([events]))
    )

    def review(topic):
        with model.stream("GET", f"/reviews/{topic}") as reply:
            words = [line[6:] for line in reply.raise_for_status().iter_lines() if line]
        if fixed and words[-1:] != ["[DONE]"]:
            raise ConnectionError("the stream ended before the answer did")
        answers[topic] = "".join(word for word in words if word != "[DONE]")

    pipeline_harness(for_each(["parser"], review)).run().should_be_successful()
    assert answers == {"parser": "It looks fine."}
