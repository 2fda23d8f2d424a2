"""`--npipeline-report`."""

import itertools
import json
import logging
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
REPORT = "--npipeline-report=out/report.html"
MARKUP = "</script><img src=x onerror=document.body.remove()>\"'&amp;"
WITH_MARKUP = f"""
    MARKUP = {MARKUP!r}

    class Named(PipelineDefinition):
        pipeline_name = MARKUP

        def define(self, builder, context):
            route = builder.add_route("constructor")
            builder.connect(builder.add_source([MARKUP], "__proto__"), route)
            builder.connect_when(route, builder.add_sink(print, MARKUP), bool)
            builder.connect_otherwise(route, builder.add_sink(print, "rest"))

    @pytest.mark.parametrize("text", [MARKUP])
    def test_markup(pipeline_harness, text):
        pipeline_harness(Named).with_fault(text, error=OSError(text)).run().should_be_successful()
"""
OUTAGE = """
    @pytest.mark.inject_fault("pricing::price", error=TimeoutError("slow"), times=3)
    def test_outage(pipeline_harness):
        pipeline_harness(Shop).run().should_lose_nothing()

    def test_passes(pipeline_harness):
        pipeline_harness(Shop).run()
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def attributes(self, tag, name):
        return [found[name] for each, found in self.elements if each == tag and name in found]

    @property
    def graphs(self):
        return list(map(json.loads, self.attributes("div", "data-graph")))


@pytest.fixture
def path(pytester):
    return pytester.path / "out" / "report.html"


@pytest.fixture
def report(suite, path):
    def write(source, **outcomes):
        suite(source, REPORT).assert_outcomes(**outcomes)
        return Page(path.read_text(encoding="utf-8"))

    return write


def test_graphs_are_nested_and_coloured_by_coverage(report):
    shop, pricing = report(OUTAGE, passed=1, failed=1).graphs
    nodes = {node["id"]: node for node in shop["nodes"]}
    assert {name: node["level"] for name, node in nodes.items()} == {
        "read": "all",
        "pricing": "all",
        "save": "some",
    }
    assert nodes["pricing"]["children"] == [pricing]
    assert "transform · 4/5" in [node["detail"] for node in pricing["nodes"]]
    assert shop["edges"] == [["pricing", "save", ""], ["read", "pricing", ""]]


def test_a_failed_test_has_its_timeline(report):
    page = report(OUTAGE, passed=1, failed=1)
    expected = [
        "test_it.py::test_outage",
        "attempt 1, TimeoutError: slow -> retry in 10 s",
        "circuit open",
        "attempt 3, TimeoutError: slow -> dead_letter",
        "circuit half open",
        "circuit closed",
        "1 dead letter",
        "TimeoutError: slow",
    ]
    assert [text for text in page.texts if text in expected] == expected
    assert "test_it.py::test_passes" not in page.texts
    bars = [(found["class"], found["style"]) for _, found in page.elements if "style" in found]
    assert ("retry", "left:12.50%;width:12.50%") in bars  # from 10 s to 20 s, of 80
    assert ("circuit_open", "left:25.00%;width:75.00%") in bars


def test_users_text_stays_text_and_nothing_is_fetched(report):
    page = report(WITH_MARKUP, failed=1)
    assert page.texts.count(MARKUP) >= 2
    assert MARKUP in [node["id"] for node in page.graphs[0]["nodes"]]
    assert [tag for tag, _ in page.elements if tag in ("img", "script", "link")] == ["script"]
    assert not [found for _, found in page.elements if {"src", "href"} & set(found)]


def test_what_cannot_be_printed_does_not_end_the_session(report, monkeypatch):
    # Under xdist, a lone surrogate in this test's own captured log could not be sent.
    monkeypatch.setattr(logging.getLogger("npipeline"), "disabled", True)
    source = """
        class list: __module__ = "builtins"  # reprlib goes by the name, and asks for a length

        class Mute(Exception):
            is_mute = False

            def __str__(self): return 1 / 0 if self.is_mute else "still talking"

        def test_it(pipeline_harness):
            harness = pipeline_harness(chain())
            harness.with_fault("sink", error=Mute).run()
            Mute.is_mute = True
            harness.with_fault("sink", error=OSError("\\udcff")).run()
            harness.with_input([list()]).with_fault("sink").run()
            assert False
    """
    page = report(source, failed=1)
    assert "<printing it raised TypeError>" in page.texts
    assert "attempt 1, Mute -> fail" in page.texts
    assert "attempt 1, OSError: \\udcff -> fail" in page.texts


def test_long_runs_and_many_runs_keep_the_page_small(report, path):
    source = """
        def test_it(pipeline_harness):
            harness = pipeline_harness(Shop).with_input(range(300))
            for _ in range(5):
                harness.with_fault("pricing::price", error=TimeoutError, times=None).run()
            harness.with_context(dead_letter_sink=None).with_input([1]).run()
            assert False

        def test_letters(pipeline_harness):
            reject = ResiliencePolicyBuilder().on_any().dead_letter().build()
            harness = pipeline_harness(chain(items=range(500), default=reject)).with_mock_sinks()
            harness.with_fault("sink", times=None).run().should_lose_nothing()
    """
    page = report(source, failed=2)
    titles = [text.partition(":")[0] for text in page.texts if text.startswith("Run ")]
    assert titles == ["Run 4 of 6", "Run 5 of 6", "Run 6 of 6", "Run 1 of 1"]
    assert "1400 events left out" in page.texts
    assert "500 dead letters (the first 20)" in page.texts
    assert path.stat().st_size < 200_000


def test_a_sweep_counts_towards_coverage_and_keeps_no_timeline(report):
    source = """
        def test_it(pipeline_harness): pipeline_harness(Shop).explore().should_be_safe()
    """
    page = report(source, failed=1)
    assert "100% · 9 of 9 paths" in page.texts
    assert "test_it.py::test_it" in page.texts
    assert not [text for text in page.texts if text.startswith("Run ")]


def test_only_the_first_failures_are_kept(report):
    source = """
        @pytest.mark.parametrize("n", range(101))
        def test_it(pipeline_harness, n):
            pipeline_harness(chain()).run()
            pytest.fail("no", pytrace=False)
    """
    page = report(source, failed=101)
    assert "The first 100 are shown." in page.texts
    assert sum(text.startswith("test_it.py::") for text in page.texts) == 100


def test_a_factory_that_nests_its_own_products_is_drawn(report):
    source = """
        def nested(depth):
            def level(builder, context):
                middle = [builder.add_composite(nested(depth - 1), "inner")] if depth else []
                builder.connect(builder.add_composite_input(), *middle, builder.add_composite_output())
            return level

        def test_it(pipeline_harness): pipeline_harness(nested(3)).with_input([1]).run()
    """
    (graph,) = report(source, passed=1).graphs
    assert "level · 1/1" in [node["detail"] for node in graph["nodes"]]


def test_with_no_run_the_page_says_so(report):
    page = report("def test_it(): pass", passed=1)
    assert any(text.startswith("No test ran a pipeline") for text in page.texts)


def test_a_page_that_cannot_be_written_fails_the_run(suite, path):
    path.mkdir(parents=True)
    result = suite("def test_it(): pass", REPORT)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*The report was not written*report.html*"])


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_a_browser_draws_the_graphs(report, path, tmp_path):
    report(OUTAGE + WITH_MARKUP, passed=1, failed=2)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path}", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    page = Page(dom.stdout)

    groups = [found for tag, found in page.elements if tag == "g" and "class" in found]
    assert len(groups) == 4 + (3 + 3) + 3  # Named, Shop with Pricing inside, Pricing
    assert len(page.attributes("polyline", "points")) == 3 + (2 + 2) + 2
    assert all(a != b for a, b in itertools.combinations((g["transform"] for g in groups[:4]), 2))
    assert "node all nests" in [group["class"] for group in groups]
    assert "NaN" not in "".join(group["transform"] for group in groups)
    assert "img" not in [tag for tag, _ in page.elements]


DOUBLE_CHARGE = f"""
    from unittest.mock import Mock

    RETRY = ResiliencePolicyBuilder().on(ConnectionError).retry(1).build()

    @pytest.mark.explore(rerun=False)
    def test_charges_once(pipeline_harness):
        bank = Mock()
        job = lambda b, c: b.connect(b.add_source([{MARKUP!r}]), b.add_sink(bank.pay, "pay", policy=RETRY))
        pipeline_harness(job).with_dependency(bank, "bank").run()
        assert bank.pay.call_count == 1
"""


def test_a_finding_is_on_the_page_with_its_calls_cure_and_marker(suite, pytester):
    suite(DOUBLE_CHARGE, REPORT).assert_outcomes(failed=1)
    page = Page((pytester.path / "out/report.html").read_text(encoding="utf-8"))
    assert {
        "bank.pay took effect but then failed, and 'pay' was retried",
        "Usual cure: ",
        '@pytest.mark.inject_fault("bank.pay", call=0, error=ConnectionError, phase="after")',
        "Sweeps",
    } <= set(page.texts)
    assert page.attributes("tr", "class").count("faulted") == 1
    assert "img" not in [tag for tag, _ in page.elements]
