import textwrap
from pathlib import Path

import pytest

# Loaded now, or pytester would forget them, and load them again for each run inside this process.
import pytest_npipeline._harness.harness
import pytest_npipeline._reporting.journal
import pytest_npipeline._reporting.page  # noqa: F401

SHOP = Path(__file__).with_name("reports_shop.py").read_text(encoding="utf-8")
# Without pytest's own sweep for unraisable errors, which collects garbage for longer than a run takes.
PLUGINS = (
    "-p",
    "pytest_npipeline.plugin",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:unraisableexception",
)
HEADER = "import pytest\nfrom npipeline import *\nfrom reports_shop import *\n"


@pytest.fixture
def suite(pytester, monkeypatch):
    """`suite(source, *arguments)` runs pytest on tests that can use the shop's pipelines."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(reports_shop=SHOP)

    def run(source, *arguments, subprocess=False):
        path = pytester.path / "test_it.py"
        path.write_text(HEADER + textwrap.dedent(source), encoding="utf-8")
        runner = pytester.runpytest_subprocess if subprocess else pytester.runpytest
        return runner(*PLUGINS, *arguments)

    return run


@pytest.fixture
def shop_line():
    """The place, as reports print it, of the one line of the shop that holds some text."""

    def find(text):
        (number,) = (n for n, line in enumerate(SHOP.splitlines(), 1) if text in line)
        return f"reports_shop.py:{number}"

    return find
