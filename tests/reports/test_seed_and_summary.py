"""`--npipeline-seed` and the summary line."""

import re

import pytest

JITTER = """
    def test_it(pipeline_harness):
        policy = ResiliencePolicyBuilder().on_any().retry(3).build()
        harness = pipeline_harness(chain(default=policy)).with_fault("sink", times=3)
        print("waited", harness.run().duration, harness.with_seed(7).run().duration)
"""


def test_the_seed_is_fixed_by_default_and_a_harness_can_have_its_own(suite):
    def waits(*arguments):
        return re.search(
            r"waited (\S+) (\S+)", suite(JITTER, "-s", *arguments).stdout.str()
        ).groups()

    default, own = waits()
    assert default != own
    assert waits() == waits("--npipeline-seed=0") == (default, own)
    assert waits("--npipeline-seed=7") == waits("-onpipeline_seed=7") == (own, own)


def test_the_seed_is_printed_with_each_failure_that_ran_a_pipeline(suite):
    source = """
        def test_plain(): assert False

        def test_run(pipeline_harness): pipeline_harness(Shop).run().should_fail()

        def test_own(pipeline_harness): pipeline_harness(Shop).with_seed(9).run().should_fail()

        @pytest.mark.inject_fault("save", item=9)
        def test_never_fired(pipeline_harness): pipeline_harness(Shop).run()

        @pytest.mark.xfail(strict=True)
        def test_passes_after_all(pipeline_harness): pipeline_harness(Shop).run()
    """
    result = suite(source, "--npipeline-seed=5")
    result.assert_outcomes(failed=5)
    repeat = "Repeat with --npipeline-seed=5"
    assert [line for line in result.stdout.lines if line.startswith("Repeat")] == [
        repeat,
        f"{repeat} (the last run had its own seed: with_seed(9))",
        repeat,
        repeat,
    ]


@pytest.mark.parametrize(("delay", "text"), [(0.5, "1.5 s"), (100, "5.0 min"), (3600, "3.0 h")])
def test_the_summary_counts_the_runs_of_every_phase(suite, delay, text):
    source = f"""
        @pytest.fixture
        def run(pipeline_harness):
            harness = pipeline_harness(Shop).with_fault("save", error=None, delay={delay})
            harness.run()
            yield harness.run
            harness.run()

        def test_it(run): run()
    """
    line = f"npipeline: 3 runs, 3 faults fired, {text} of virtual time skipped, seed 0"
    assert line in suite(source).stdout.lines


def test_with_no_run_there_is_no_summary(suite):
    result = suite("def test_it(pipeline_harness): pipeline_harness(Shop)")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("npipeline:*")
