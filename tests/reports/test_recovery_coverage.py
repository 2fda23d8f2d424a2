"""`--npipeline-cov` and its gate."""

import os
import re

import pytest

HAPPY = "def test_happy(pipeline_harness): pipeline_harness(Shop).run().should_be_successful()\n"
THE_REST = """
@pytest.mark.parametrize("error", [TimeoutError, KeyError])
def test_pricing_alone(pipeline_harness, error):
    pipeline_harness(Pricing).with_input([1]).with_fault("price", error=error, times=None).run()

@pytest.mark.inject_fault("save", error=OSError)
def test_save(pipeline_harness):
    pipeline_harness(Shop).with_mock_composite("pricing", abs).with_mock_sinks().run()
"""


def section(result):
    return result.stdout.str().partition(" recovery coverage =")[2].partition("\nnpipeline: ")[0]


def shares(result):
    """Each row of the table, as (name, taken, total)."""
    rows = re.findall(r"^(\S+) +(\d+) +(\d+) +\d+%", section(result), re.M)
    return [(name, int(taken), int(total)) for name, total, taken in rows]


def missed(result):
    return re.findall(r"^  (?:\S+\.py:\d+: )?(.+?: .+)$", section(result), re.M)


def test_it_lists_each_path_not_taken_where_it_is_defined(suite, shop_line):
    result = suite(HAPPY, "--npipeline-cov")
    assert result.ret == 0
    assert shares(result) == [("Pricing", 1, 5), ("Shop", 4, 9), ("TOTAL", 4, 9)]
    retry = (
        f'  {shop_line("on(TimeoutError)")}: price: on(TimeoutError).retry(2, then="dead_letter")'
    )
    result.stdout.fnmatch_lines(
        [
            "Not taken in Pricing:",
            f"{retry} fires",
            f"{retry} reaches then=",
            f"  {shop_line('on(KeyError)')}: price: on(KeyError).skip() fires",
            f"  {shop_line('add_transform')}: price: circuit breaker opens",
            "",
            "Not taken in Shop:",
            f"  {shop_line('on(OSError)')}: save: on(OSError).retry(1) fires",
        ],
        consecutive=True,
    )


def test_a_sub_pipelines_own_tests_count_wherever_it_is_used(suite):
    result = suite(HAPPY + THE_REST, "--npipeline-cov-fail-under=100")
    assert shares(result) == [("Pricing", 5, 5), ("Shop", 9, 9), ("TOTAL", 9, 9)]
    assert result.ret == 0
    assert "<" not in result.stdout.str()  # the harness's own parent


def test_a_retry_that_works_reaches_neither_then_nor_the_breaker(suite):
    source = """
        @pytest.mark.inject_fault("pricing::price", error=TimeoutError, times=2)
        def test_it(pipeline_harness): pipeline_harness(Shop).run()
    """
    assert missed(suite(source, "--npipeline-cov"))[:3] == [
        'price: on(TimeoutError).retry(2, then="dead_letter") reaches then=',
        "price: on(KeyError).skip() fires",
        "price: circuit breaker opens",
    ]


def test_mocks_and_stand_ins_cover_nothing(suite):
    source = """
        def stand_in(builder, context):
            builder.connect(builder.add_composite_input(), builder.add_composite_output())

        def test_it(pipeline_harness):
            harness = pipeline_harness(Shop).with_input([1]).with_mock_sinks()
            harness.with_mock_composite("pricing", stand_in).run().should_output([1])
    """
    result = suite(source, "--npipeline-cov")
    assert shares(result) == [("Shop", 0, 4), ("TOTAL", 0, 4)]
    assert "pricing: runs unmocked" in missed(result)


@pytest.mark.parametrize(
    ("work", "options", "has_run"),
    [
        ("abs", "times=None", False),
        ("abs", "times=None, error=None, delay=9", False),
        ("abs", "times=None, phase='after'", True),
        ("abs", "times=None, error=None, delay=1", True),
        ("lambda n: 1 / 0", "times=1", True),
        ("lambda n: 1 / 0", "times=None, error=None, delay=1", True),
    ],
)
def test_a_node_has_run_only_if_an_item_reached_its_code(suite, work, options, has_run):
    source = f"""
        def test_it(pipeline_harness):
            skip = ResiliencePolicyBuilder().on_any().skip().build()
            async def work(item): return ({work})(item)
            definition = chain(lambda b: b.add_transform(work, policy=skip, timeout=5))
            pipeline_harness(definition).with_fault("work", {options}).run()
    """
    assert ("work: runs unmocked" not in missed(suite(source, "--npipeline-cov"))) is has_run


def test_every_kind_of_node_can_be_covered_and_an_unused_branch_is_not(suite):
    source = """
        async def passing(items):
            async for item in items:
                yield item

        def whole(builder, context):
            builder.connect(
                builder.add_composite_input(whole_stream=True),
                builder.add_stream_transform(passing),
                builder.add_composite_output(),
            )

        class Drain(SinkNode):
            async def consume(self, items, context):
                async for _ in items: pass

        def everything(builder, context):
            left, right = builder.add_source([1, 2], "left"), builder.add_source([1], "right")
            route = builder.add_route("route")
            builder.connect(
                builder.add_join(left, right, "join", left_key=abs, right_key=abs),
                builder.add_flat_map(list), builder.add_filter(bool), builder.add_batch(2),
                builder.add_unbatch(), builder.add_composite(whole),
                builder.add_aggregate(key=abs, initial=int, accumulate=max), route,
            )
            builder.connect_when(route, builder.add_sink(Drain()), bool)
            builder.connect_otherwise(route, builder.add_sink(print, "never"))

        def test_it(pipeline_harness): pipeline_harness(everything).run().should_be_successful()
    """
    result = suite(source, "--npipeline-cov")
    result.assert_outcomes(passed=1)
    assert missed(result) == ["never: runs unmocked"]


def test_a_default_policy_counts_once_and_a_nodes_own_at_each_node(suite):
    source = """
        def test_it(pipeline_harness):
            skip = ResiliencePolicyBuilder().on(OSError).skip().on(KeyError).skip().build()
            own = ResiliencePolicyBuilder().on(OSError).skip().build()
            steps = [lambda b, n=name: b.add_transform(abs, n, policy=own) for name in "ab"]
            harness = pipeline_harness(chain(*steps, default=skip))
            harness.with_fault("a", error=OSError).with_fault("sink", error=OSError).run()
    """
    assert missed(suite(source, "--npipeline-cov")) == [
        "default policy: on(KeyError).skip() fires",
        "b: on(OSError).skip() fires",
    ]


def test_a_custom_policy_is_one_path(suite):
    source = """
        class Lenient:
            def decide(self, failure): return ResilienceDecision.skip()

        def test_it(pipeline_harness):
            steps = [lambda b, n=name: b.add_transform(abs, n, policy=Lenient()) for name in "ab"]
            pipeline_harness(chain(*steps)).with_fault("a").run()
    """
    assert missed(suite(source, "--npipeline-cov")) == ["b: Lenient decides"]


def test_a_pipeline_is_known_by_its_code_and_not_by_its_name(suite):
    source = """
        import functools, reports_shop

        class Shop(PipelineDefinition):
            def define(self, builder, context): chain()(builder, context)

        def sized(builder, context, size): chain(items=range(size))(builder, context)

        def test_it(pipeline_harness):
            for definition in (Shop, Shop(), reports_shop.Shop):
                pipeline_harness(definition).run()
            for size in (0, 1):
                pipeline_harness(functools.partial(sized, size=size)).run()
    """
    assert shares(suite(source, "--npipeline-cov")) == [
        ("Pricing", 1, 5),
        ("Shop", 4, 9),
        ("Shop", 2, 2),
        ("sized", 2, 2),
        ("TOTAL", 8, 13),
    ]


def test_document_pipelines_are_known_by_their_names_and_stages(suite):
    source = """
        from npipeline.documents import DocumentPipeline, PipelineRegistry

        def test_it(pipeline_harness):
            registry = PipelineRegistry()
            registry.register("tidy", [{"$set": {"a": 1}}])
            for stages in ([{"$subPipeline": ["tidy"]}], [{"$limit": 1}], [{"$limit": 1}]):
                pipeline_harness(DocumentPipeline(stages, registry)).with_input([{}]).run()
            pipeline_harness(DocumentPipeline([{"$limit": 1}], name="idle")).with_input([]).run()
    """
    result = suite(source, "--npipeline-cov")
    names = [name for name, _, _ in shares(result)]
    assert names == ["DocumentPipeline", "DocumentPipeline", "idle", "tidy", "TOTAL"]
    assert missed(result)
    assert ".py:" not in section(result)  # they have no line of the user's to point to


@pytest.mark.parametrize(("least", "status"), [("44.4", 0), ("44.5", 1)])
def test_the_gate_compares_the_exact_share(suite, least, status):
    result = suite(HAPPY, f"--npipeline-cov-fail-under={least}")
    assert result.ret == status
    assert ("the tests took 4 of 9 paths (44%)" in result.stdout.str()) is bool(status)


def test_the_gate_fails_when_no_pipeline_ran(suite):
    result = suite("def test_it(): pass", "--npipeline-cov-fail-under=0")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["No test ran a pipeline*", "*FAILED*no pipeline path was seen*"])


@pytest.mark.parametrize(
    ("setting", "arguments", "status", "is_shown"),
    [
        ("npipeline_cov = true", [], 0, True),
        ("npipeline_cov_fail_under = 90", [], 1, True),
        ("npipeline_cov_fail_under = 90", ["--npipeline-cov-fail-under=10"], 0, True),
        ("npipeline_cov_fail_under = 90", ["--no-npipeline-cov"], 0, False),
        ("npipeline_cov_fail_under = 90", ["--collect-only"], 0, False),
        ("npipeline_cov_fail_under = 90", ["--fixtures"], 0, False),
        ("", [], 0, False),
    ],
)
def test_ini_options(pytester, suite, setting, arguments, status, is_shown):
    pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\n{setting}")
    result = suite(HAPPY, *arguments)
    assert (result.ret, bool(shares(result))) == (status, is_shown)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--npipeline-cov-fail-under=101", "fail-under takes a number from 0 to 100, not '101'"),
        ("--npipeline-cov-fail-under=nan", "takes a number from 0 to 100"),
        ("--npipeline-cov-fail-under=most", "takes a number from 0 to 100"),
        ("-onpipeline_cov_fail_under=-1", "ini option npipeline_cov_fail_under takes a number"),
        ("-onpipeline_cov=perhaps", "Mend the ini option npipeline_cov"),
        ("--npipeline-seed=1.5", "--npipeline-seed takes a whole number or 'random'"),
        ("--npipeline-report=test_it.py", "a file that ends in .html, not 'test_it.py'"),
    ],
)
def test_a_bad_option_is_refused(suite, argument, message):
    result = suite(HAPPY, argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_under_xdist_and_pytest_cov_the_workers_add_up(pytester, suite, monkeypatch):
    # If this suite is being measured too, the inner run must not erase or combine its data.
    for name in [name for name in os.environ if name.startswith("COVERAGE_")]:
        monkeypatch.delenv(name)
    source = f"""{HAPPY}{THE_REST}
from pytest_npipeline._current import session_seed

import os
open(os.environ["PYTEST_XDIST_WORKER"] + ".seed", "w").write(str(session_seed()))

@pytest.mark.parametrize("n", range(4))
def test_fails(pipeline_harness, n):
    pipeline_harness(chain()).run()
    assert False
"""
    result = suite(
        source,
        *("-p", "xdist", "-n2", "-p", "pytest_cov", "--cov=reports_shop"),
        *("--npipeline-cov", "--npipeline-seed=random", "--npipeline-report=report.html"),
        subprocess=True,
    )
    result.assert_outcomes(passed=4, failed=4)
    assert shares(result) == [("Pricing", 5, 5), ("Shop", 9, 9), ("line", 2, 2), ("TOTAL", 11, 11)]
    result.stdout.fnmatch_lines(["reports_shop.py*100%"])
    first, second = (path.read_text() for path in pytester.path.glob("gw*.seed"))
    assert first == second != "0"
    assert result.stdout.lines.count(f"Repeat with --npipeline-seed={first}") == 4
    result.stdout.fnmatch_lines([f"npipeline: 8 runs, 5 faults fired, 21 s *, seed {first}"])
    assert (pytester.path / "report.html").read_text("utf-8").count("Run 1 of 1: line") == 4


@pytest.mark.parametrize(
    ("marker", "is_apart"), [('inject_fault("pay", error=OSError)', True), ("explore", False)]
)
def test_a_rule_that_only_a_fault_around_a_calling_node_took_is_shown_apart(
    suite, marker, is_apart
):
    source = f"""
        class Bank(set):
            pass

        @pytest.mark.{marker}
        def test_it(pipeline_harness):
            bank, policy = Bank(), ResiliencePolicyBuilder().on(OSError).retry(1).build()
            job = lambda b, c: b.connect(b.add_source([1]), b.add_sink(bank.add, "pay", policy=policy))
            pipeline_harness(job).with_dependency(bank).run()
            assert bank == {{1}}
    """
    result = suite(source, "--npipeline-cov-fail-under=100")
    assert result.ret == 0
    assert ("Taken only by faults around a node" in result.stdout.str()) == is_apart
