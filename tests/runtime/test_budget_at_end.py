"""An error budget's rate also applies to an input that is shorter than `min_items`."""

import pytest
from job_kit import Job, Once
from runtime_kit import on, run

from npipeline import ErrorBudgetError, PipelineExecutionError
from npipeline.connectors import JsonLinesSink


def parsing(texts, sink, stop_at=None):
    def parse(text, context):
        if text == stop_at:
            context.request_stop()
        return {"n": int(text)}

    def pipeline(b, context):
        b.set_error_budget(rate=0.05)
        parser = b.add_transform(parse, policy=on(ValueError).skip().build(), idempotent=True)
        b.connect(b.add_source(texts), parser, b.add_sink(sink()))

    return pipeline


@pytest.mark.parametrize(("bad", "good"), [(1, 2), (5, 1), (5, 95), (0, 0)])
def test_a_short_input_counts_as_min_items(bad, good):
    assert run(parsing(["x"] * bad + ["1"] * good, lambda: id)).nodes["parse"].skipped == bad


def test_too_many_drops_fail_before_the_file_is_published(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("old")

    with pytest.raises(PipelineExecutionError, match="6 of the 7 source items") as failed:
        run(parsing(["1", *"xxxxxx"], lambda: JsonLinesSink(path)))

    assert (type(failed.value.__cause__), path.read_text()) == (ErrorBudgetError, "old")
    assert "resume" not in str(failed.value)


def test_a_stop_is_not_the_end_and_a_resume_does_not_get_round_the_rate():
    target = Once()
    job = Job(parsing([*"xxxxxx", "0", *["1"] * 50], target.sink, stop_at="0"), every_items=1)
    assert job.run().stopped

    for _ in range(2):
        with pytest.raises(PipelineExecutionError, match=r"'parse' failed.*6 of the 57.*reset"):
            job.run()
    assert target.items is None
