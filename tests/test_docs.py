"""Runs the examples in the README and the docs.

A page's `python` blocks are joined into one test module and run in an empty folder. A block that
follows `<!-- file: NAME -->` is saved there as NAME instead, and one that follows `<!-- run -->` is
run by the shell in its turn. A `text` block that follows `<!-- output -->` must appear in what the
page prints; `...` in it stands for anything.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"(?:<!-- (?P<note>[^\n]*?) -->\n+)?^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.M | re.S
)
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def blocks(page):
    return list(BLOCK.finditer(page.read_text(encoding="utf-8")))


def has_code(page):
    return any(
        block["note"] == "run" or (block["language"] == "python" and not block["note"])
        for block in blocks(page)
    )


def as_python(commands):
    script = f'npipeline() {{ {shlex.quote(sys.executable)} -m npipeline "$@"; }}\n{commands}'
    return f"import subprocess\nsubprocess.run(['sh', '-ec', {script!r}], check=True)"


def lay_out(page, pytester):
    """Saves the page's files. Returns its code, and the outputs that it shows."""
    code, expected = [], []
    for block in blocks(page):
        note = block["note"] or ""
        if note.startswith("file: "):
            path = pytester.path / note.removeprefix("file: ")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block["body"], encoding="utf-8")
        elif note == "output":
            expected.append(block["body"])
        elif note == "run":
            code.append(as_python(block["body"]))
        elif block["language"] == "python":
            code.append(block["body"])
    return code, expected


def assert_printed(expected, result):
    for text in expected:
        pattern = ".*?".join(map(re.escape, text.strip().split("...")))
        assert re.search(pattern, result.stdout.str(), re.S), text


@pytest.mark.parametrize("page", list(filter(has_code, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, pytester):
    code, expected = lay_out(page, pytester)
    pytester.makepyfile(test_page="\n\n".join([*code, "def test_page_ran(): pass"]))
    pytester.makeini("[pytest]\nasyncio_mode=auto\nasyncio_default_fixture_loop_scope=function")

    result = pytester.runpytest_subprocess("-s", "-Werror", "test_page.py")

    assert result.ret == 0
    assert_printed(expected, result)


def test_the_readmes_bug_is_found_and_its_fix_passes(pytester):
    _, expected = lay_out(ROOT / "README.md", pytester)
    found = pytester.runpytest_subprocess()
    found.assert_outcomes(failed=1, passed=1)
    assert_printed(expected, found)

    test = pytester.path / "test_pay.py"
    fixed = "gateway.charge(order, idempotency_key=order)"
    test.write_text(test.read_text().replace("gateway.charge(order)", fixed))
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
