"""The sweep against a gallery of bugs, many of them of kinds that projects have reported in public.

Each test in `pairs/` is one pair: a pipeline with a bug, and the same with `fixed` set. All are
model-written. To read the findings, run a file by name: `pytest tests/gallery/pairs/cursors.py`.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
from pytest_asyncio import plugin as asyncio_plugin

from pytest_npipeline import plugin as npipeline_plugin

PAIRS = Path(__file__).parent / "pairs"
QUICK_THEMES = {"repeated_effects", "files"}
THEMES = [
    pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK_THEMES else pytest.mark.slow)
    for path in sorted(PAIRS.glob("*.py"))
    if path.stem not in ("conftest", "gallery_kit")
]
# The search for unraisable errors collects garbage for longer than a sweep takes.
OPTIONS = [f"--confcutdir={PAIRS}", "--tb=short", "-pno:cacheprovider", "-pno:unraisableexception"]
MARKER = re.compile(r"^ +@(pytest\.mark\.inject_fault\(.*\))$", re.M)
SUMMARY = re.compile(r"(\d+) findings? in \d+ trials")


class Variants:
    """A plugin that runs each pair's test as `variants_of(name)` says: `{id: (fixed, markers)}`."""

    __name__ = "variants"

    def __init__(self, variants_of):
        self.variants_of, self.reports = variants_of, defaultdict(dict)

    def pytest_generate_tests(self, metafunc):
        names = vars(metafunc.module)  # all that a marker which is pasted into the file can use
        params = [
            pytest.param(fixed, id=label, marks=[eval(marker, names) for marker in markers])
            for label, (fixed, markers) in self.variants_of(metafunc.function.__name__).items()
        ]
        metafunc.parametrize("fixed", params)

    def pytest_itemcollected(self, item):
        ids = set(item.callspec.id.split("-"))
        [label] = ids & set(self.variants_of(item.originalname))
        item.user_properties.append((item.originalname, label))
        if label == "unmarked":
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "explore"]

    def pytest_runtest_logreport(self, report):
        name, label = report.user_properties[0]
        if report.when == "call" or not report.passed:
            self.reports[name][label] = report


@pytest.fixture
def run(pytester, monkeypatch, theme):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the search is slow

    def run(variants_of):
        variants = Variants(variants_of)
        plugins = [variants, npipeline_plugin, asyncio_plugin]
        pytester.inline_run(theme, *OPTIONS, plugins=plugins)
        assert list(variants.reports) == re.findall(r"def (test_\w+)", theme.read_text())
        return variants.reports

    return run


@pytest.mark.parametrize("theme", THEMES)
def test_each_bug_is_found_and_repeated_and_each_fix_passes(run, theme):
    if theme.stem == "with_redis" and "NPIPELINE_TEST_REDIS_URL" not in os.environ:
        pytest.skip("needs a server: run pytest under .ci/with-redis")
    if theme.stem == "with_postgres" and "NPIPELINE_TEST_POSTGRES_URL" not in os.environ:
        pytest.skip("needs a server: set NPIPELINE_TEST_POSTGRES_URL")

    swept = run(lambda name: {"unmarked": (False, []), "buggy": (False, []), "fixed": (True, [])})

    findings = {}
    for name, reports in swept.items():
        for label in ("unmarked", "fixed"):
            assert reports[label].passed, f"{name}[{label}]: {reports[label].longreprtext}"
        assert reports["buggy"].failed, f"{name}: the bug was missed"
        summary, *found = reports["buggy"].longreprtext.split("\n\n")
        assert SUMMARY.match(summary), f"{name}: {summary}"
        assert int(SUMMARY.match(summary)[1]) == len(found) > 0, name
        assert not any(finding.startswith("blind") for finding in found), name
        findings[name] = {f"finding{number}": finding for number, finding in enumerate(found)}

    repeated = run(
        lambda name: {
            label: (False, MARKER.findall(each)) for label, each in findings[name].items()
        }
    )

    for name, found in findings.items():
        for label, finding in found.items():
            report = repeated[name][label]
            problem = f"{name}: {finding}\nis not repeated by its marker:\n{report.longreprtext}"
            assert report.failed, problem
            assert not SUMMARY.search(report.longreprtext), problem
            assert evidence_in(finding) in report.longreprtext, problem


def evidence_in(finding):
    """The line that failed or, for a hang or a leak, the words that say so."""
    return re.search(r"\w+\.py:\d+|is stuck in|was still running", finding)[0]


@pytest.mark.skipif("NPIPELINE_TEST_POSTGRES_URL" not in os.environ, reason="needs a server")
@pytest.mark.parametrize("theme", [PAIRS / "with_postgres.py"], ids=["with_postgres"])
def test_a_job_that_goes_on_after_its_transaction_was_undone_is_told_so(run, theme):
    [reports] = run(lambda name: {"buggy": (False, [])}).values()
    assert "Usual cure: The error undid the whole transaction" in reports["buggy"].longreprtext
