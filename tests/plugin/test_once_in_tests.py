"""The harness gives `once=` a store, which the reruns and the replay of one trial share."""

import pytest

from npipeline import InMemoryDeadLetterSink
from pytest_npipeline import PipelineTestHarness


def asking(calls, harness=PipelineTestHarness, **options):
    def ask(n):
        calls.append(n)
        return n

    def child(b, context):
        b.connect(
            b.add_composite_input(),
            b.add_transform(ask, "ask", once=str),
            b.add_transform(abs, "after", idempotent=True),
            b.add_composite_output(),
        )

    def pipeline(b, context):
        b.set_dead_letter_sink(InMemoryDeadLetterSink())
        b.connect(
            b.add_source([1, 2, 2], "source"),
            b.add_composite(child, "child", **options),
            b.add_sink(abs, "save", idempotent=True),
        )

    return harness(pipeline)


def test_each_run_starts_with_no_results_unless_the_harness_has_a_checkpoint():
    harness = asking(calls := [])
    for _ in range(2):
        result = harness.run()
        assert result.nodes["child::ask"].reused == 1
    assert "reused" in result.describe()
    assert calls == [1, 2, 1, 2]
    harness = harness.with_checkpoint()
    assert [harness.run().nodes["child::ask"].reused for _ in range(2)] == [1, 3]


def test_a_real_store_works_in_virtual_time(tmp_path):
    harness = asking(calls := []).with_context(checkpoint=tmp_path / "jobs.db")
    for _ in range(2):
        harness.run().should_be_successful()
    assert calls == [1, 2]


@pytest.mark.parametrize("checkpoint", ["", ".with_checkpoint()"])
@pytest.mark.parametrize(
    "policy", ["None", "ResiliencePolicyBuilder().on_any().dead_letter().build()"]
)
def test_the_reruns_and_the_replay_of_a_trial_share_its_results(pytester, checkpoint, policy):
    pytester.makepyfile(
        f"""
        import pytest
        from npipeline import ResiliencePolicyBuilder
        from {__name__} import asking

        @pytest.mark.explore(only=["child::after"])
        def test_it(pipeline_harness):
            result = asking(calls := [], pipeline_harness, policy={policy}){checkpoint}.run()
            assert calls == [1, 2]
            assert sorted(result.output) == [1, 2, 2]
        """
    )
    pytester.runpytest().assert_outcomes(passed=1)
