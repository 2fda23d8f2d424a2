"""The marker's trials grow with calling lines, and a long sweep says how far it has come."""

import re

import pytest
from test_marker import QUIET, one_test, run  # noqa: F401

# ruff: noqa: F811

SPY = """
    job = pipeline_of(lambda n: gateway.charge(n, key=n), range({items}))
    result = pipeline_harness(job).with_dependency(gateway, "gateway").run()
    print(*(f"<{{call.item}} {{call.outcome}}>" for call in result.calls if call.injected))
    assert gateway.charges == list(range({items}))
"""


def faulted_items(run, items, marker="", *arguments):
    source = one_test(SPY.format(items=items), f"only='gateway', crashes=False, {marker}")
    result = run(source, *QUIET, "-s", *arguments)
    result.assert_outcomes(passed=1)
    return sorted({int(item) for item in re.findall(r"<(\d+) ", result.stdout.str())})


def test_a_line_with_ten_calls_gets_faults_at_each_and_a_longer_one_at_four(run):
    assert faulted_items(run, 10) == list(range(10))
    first, second, picked, last = faulted_items(run, 11)
    assert (first, second, last) == (0, 1, 10)
    assert 1 < picked < 10


def test_the_seed_picks_the_fourth_call(run):
    picks = [faulted_items(run, 40, "", f"--npipeline-seed={seed}")[2] for seed in (1, 2, 1)]
    assert picks[0] == picks[2] != picks[1]


def test_sample_and_the_exhaustive_option_choose_how_many_calls_are_tried(run):
    assert faulted_items(run, 5, "sample=2") == [0, 4]
    assert len(faulted_items(run, 20, "sample=7")) == 7
    every = faulted_items(run, 12, "sample=2, max_trials=3", "--npipeline-exhaustive")
    assert every == list(range(12))


def test_two_hundred_items_take_under_sixty_trials(run):
    result = run(one_test(SPY.format(items=200)))
    result.assert_outcomes(passed=1)
    assert int(re.search(r"in (\d+) trials", result.stdout.str())[1]) < 60
    result.stdout.fnmatch_lines(["*were sampled; --npipeline-exhaustive tries all"])


def test_the_marker_takes_errors(run):
    result = run(one_test(SPY.format(items=1), "errors=[Declined]"), *QUIET, "-s")
    assert set(re.findall(r"<0 (\w+)>", result.stdout.str())) == {"Declined", "crash"}


@pytest.mark.parametrize(
    ("marker", "message"),
    [("sample=0", "sample must be"), ("errors=[]", "errors is empty"), ("errors=[3]", "error=3")],
)
def test_a_bad_sample_or_error_is_refused(run, marker, message):
    result = run(one_test(SPY.format(items=1), marker))
    result.stdout.fnmatch_lines([f"@pytest.mark.explore: {message}*"])


def test_progress_is_printed_without_a_terminal(run, monkeypatch):
    source = one_test(SPY.format(items=1))
    monkeypatch.setattr("pytest_npipeline._sweep.progress.FIRST_LOG_SECONDS", 3600)
    run(source).stdout.no_fnmatch_line("*exploring*")
    monkeypatch.setattr("pytest_npipeline._sweep.progress.FIRST_LOG_SECONDS", 0)
    result = run(source)
    result.stdout.fnmatch_lines(["test_it.py::test_it: exploring 2/*, at 'read'*"])
    assert "\x1b" not in result.stdout.str()


def test_an_interrupted_sweep_prints_what_it_has_found(run, pytester):
    body = """
        job = pipeline_of(lambda n: gateway.charge(n), policy=RETRY)
        result = pipeline_harness(job).with_dependency(gateway, "gateway").run()
        if any(call.injected and call.item == 3 for call in result.calls):
            raise KeyboardInterrupt
        assert gateway.charges == ORDERS
    """
    run(one_test(body, "only='gateway', rerun=False"), *QUIET, "--collect-only")
    result = pytester.runpytest(*QUIET, no_reraise_ctrlc=True)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(
        ["*test_it: The sweep was stopped early, with 1 finding in *", "*inject_fault(*after*"]
    )
