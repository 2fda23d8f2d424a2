"""The plugin as a user meets it: in a pytest run of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PIPELINES = Path(__file__).with_name("plugin_pipelines.py").read_text(encoding="utf-8")
WITHOUT_ASYNC_PLUGINS = ("-p", "no:asyncio", "-p", "no:anyio")


@pytest.fixture
def write(pytester):
    pytester.makepyfile(plugin_pipelines=PIPELINES)
    header = "import pytest\nfrom plugin_pipelines import *\n"
    return lambda source: pytester.makepyfile(test_it=header + textwrap.dedent(source))


RUN = "pipeline_harness(line(policy=retrying())).run()"


@pytest.mark.parametrize(
    ("marker", "body", "reason"),
    [
        ("'work', after=3", RUN, "never fired*after=3 let all 3 eligible attempts pass"),
        ("'work', item=3", RUN, "never fired*none of the node's 3 attempts met item="),
        ("'work'", "pipeline_harness(line(items=[])).run()", "never fired*Check the input"),
        ("'work'", "pass", "never fired*the test made no run with it"),
        ("'work'", "pipeline_harness(line()).explore()", "never fired*and not explore()"),
        ("'work', expect='skip'", RUN, "did not lead to 'skip'*led to 'retry'"),
        ("'work', error=None, delay=1, expect='retry'", RUN, "led to no decision"),
        ("'wrok'", RUN, "There is no node 'wrok'. Did you mean 'work'?"),
        ("'work', tmies=2", RUN, "no option tmies=. Did you mean times=?"),
        ("", RUN, "missing a required argument: 'node_id'"),
        ("'work', item=3", f"{RUN}.should_fail()", "never fired"),
        ("'work'", f"{RUN}; pipeline_harness(line()).with_fault('save')", "returns a new harness"),
        (
            "'work', times=None",
            RUN.replace(".run", ".with_fault('work').run"),
            "another fault took",
        ),
    ],
)
def test_a_fault_that_tested_nothing_fails_the_test(pytester, write, marker, body, reason):
    write(f"""
        @pytest.mark.inject_fault({marker})
        def test_it(pipeline_harness):
            {body}
    """)
    result = pytester.runpytest("--strict-markers", *WITHOUT_ASYNC_PLUGINS)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*{reason}*"])


def test_faults_whose_predicates_come_from_one_lambda_must_each_fire(pytester, write):
    write("""
        def on(number):
            return pytest.mark.inject_fault("work", when=lambda item: item == number)

        @on(1)
        @on(99)
        def test_it(pipeline_harness):
            pipeline_harness(line(policy=retrying())).run()
    """)
    result = pytester.runpytest(*WITHOUT_ASYNC_PLUGINS)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*never fired*none of the node's 4 attempts met when=*"])


def test_a_stop_at_a_breakpoint_is_no_hang(pytester, write):
    write("""
        import time

        def test_it(pipeline_harness):
            def work(item):
                breakpoint()
                return item

            pipeline_harness(line(work, [1])).run(stall_timeout=0.2).should_be_successful()
    """)
    command = (sys.executable, "-m", "pytest", *WITHOUT_ASYNC_PLUGINS)
    pytester.run(*command, stdin=b"!time.sleep(0.6)\ncontinue\n").assert_outcomes(passed=1)


def test_only_strategies_and_frozen_time_need_more_than_pytest(pytester, write):
    pytester.makeconftest("import sys; sys.modules.update(hypothesis=None, freezegun=None)")
    write("""
        from npipeline import ConfigurationError
        from pytest_npipeline import *

        def test_it(pipeline_harness):
            pipeline_harness(line()).explore().should_be_safe()
            with pytest.raises(ConfigurationError, match="pip install hypothesis"):
                check_isolation(child(), None)
    """)
    options = ("-p", "no:hypothesispytest", "--npipeline-cov-fail-under=100")
    assert pytester.runpytest_subprocess(*WITHOUT_ASYNC_PLUGINS, *options).ret == 0


def test_expect_credits_only_what_the_fault_itself_led_to(pytester, write):
    write("""
        from npipeline import CircuitBreakerOptions, ResiliencePolicyBuilder

        policy = ResiliencePolicyBuilder().on(OSError).retry(1).on_any().skip().build()

        @pytest.mark.parametrize("expect", ["skip", "circuit_open"])
        def test_a_real_error_did_it(pipeline_harness, expect):
            breaker = CircuitBreakerOptions(2, counts=Exception)
            definition = line(lambda n: 1 / n, [1, 0, 0], policy=policy, circuit_breaker=breaker)
            pipeline_harness(definition).with_fault("work", error=OSError, expect=expect).run()

        @pytest.mark.inject_fault("enrich::work", expect="fail")
        def test_the_composite_recovered(pipeline_harness):
            pipeline_harness(parent(child(), policy=retrying())).run()
    """)
    result = pytester.runpytest(*WITHOUT_ASYNC_PLUGINS)
    result.assert_outcomes(failed=3)
    assert result.stdout.str().count("and led to 'retry'.") >= 3


def test_faults_are_judged_over_all_runs_and_do_not_reach_other_tests(pytester, write):
    write("""
        from hypothesis import given, settings, strategies as st
        from pytest_npipeline.strategies import composite_configurations, context_data

        @pytest.fixture
        def already_run(pipeline_harness):
            return pipeline_harness(line()).run()

        @pytest.mark.inject_fault("work", expect="fail")
        def test_run_in_a_fixture(already_run):
            already_run.should_fail()

        @pytest.mark.inject_fault("enrich::work", item=2, expect="retry")
        @settings(max_examples=20, derandomize=True, database=None, deadline=None)
        @given(st.lists(st.integers()), composite_configurations(), context_data())
        def test_given(pipeline_harness, numbers, configuration, data):
            definition = parent(child(policy=retrying()), context_configuration=configuration)
            harness = pipeline_harness(definition).with_input(numbers).with_parameters(data)
            result = harness.with_fault("enrich::work", when=lambda n: n > 0).run()
            result.should_output([2 * n for n in numbers])
            assert result.context.parameters == data

        def test_no_marker(pipeline_harness):
            pipeline_harness(line()).run().should_have_no_errors()
    """)
    pytester.runpytest_subprocess(*WITHOUT_ASYNC_PLUGINS, "-Werror").assert_outcomes(passed=3)


@pytest.mark.parametrize(
    ("mark", "arguments"),
    [("asyncio", ("-p", "no:anyio")), ("anyio", ("-p", "no:asyncio")), ("anyio", ("-n", "2"))],
    ids=["pytest-asyncio", "anyio", "both-under-xdist"],
)
def test_it_works_beside_other_plugins(pytester, write, mark, arguments):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    write(f"""
        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.mark.{mark}
        @pytest.mark.inject_fault("work", expect="retry")
        @pytest.mark.parametrize("items", [[1], []], ids=["fires", "never_fires"])
        async def test_async(pipeline_harness, items):
            harness = pipeline_harness(line(items=items, policy=retrying(delay=3600)))
            (await harness.run_async()).should_be_successful()

        @pytest.mark.inject_fault("work", expect="retry")
        def test_sync(pipeline_harness):
            pipeline_harness(line(policy=retrying(delay=3600))).run().should_be_successful()
    """)
    result = pytester.runpytest_subprocess(*arguments)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["FAILED*never_fires*"])


def test_idle_it_imports_nothing_heavy(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest("""
        import sys

        def pytest_unconfigure():
            print("loaded:", sorted({"npipeline", "hypothesis", "freezegun"} & set(sys.modules)))
    """)
    pytester.makepyfile(
        "def test_it(request): assert request.config.pluginmanager.has_plugin('npipeline')"
    )
    result = pytester.runpytest_subprocess("-p", "npipeline")
    result.assert_outcomes(passed=1)
    assert "loaded: []" in result.stdout.str()


def test_a_failed_assertion_tells_the_story_on_one_screen(pytester, write):
    write("""
        def price(order):
            return {"apple": 3}[order["sku"]]

        def test_it(pipeline_harness):
            definition = parent(child(price, policy=retrying(2)), [{"sku": "apple"}, {"sku": "fig"}])
            pipeline_harness(definition).run().should_be_successful()
    """)
    result = pytester.runpytest("-q", "-rN", *WITHOUT_ASYNC_PLUGINS)
    result.stdout.fnmatch_lines(
        [
            "*Node 'enrich::work' failed: KeyError: 'fig'",
            "*enrich::work*failed*",
            "*item {'sku': 'fig'}",
            "*attempt 1, KeyError: 'fig' -> retry in 1 s",
            "*attempt 3, KeyError: 'fig' -> fail",
            "*test_it.py:5: in price",
            '*return {"apple": 3}*',
        ]
    )
    assert len(result.stdout.lines) <= 40
    result.stdout.no_fnmatch_line("*npipeline/_*")


def test_outside_pytest_a_run_judges_its_own_faults(pytester, write):
    script = write("""
        from pytest_npipeline import PipelineTestHarness

        harness = PipelineTestHarness(line())
        for check in (harness.with_fault("work", item=9).run, lambda: harness.run().should_output([])):
            try:
                check()
            except AssertionError as error:
                print(error)
    """)
    output = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    assert "never fired" in output
    assert "got      [2, 4, 6]\nexpected []" in output
