from pathlib import Path

import pytest
from bug_gallery import BUGS, LEAKS
from hypothesis import strategies as st

from pytest_npipeline import PipelineTestHarness, check_isolation


def explore(case):
    return PipelineTestHarness(case.definition).with_mock_sinks().explore(**case.options)


@pytest.mark.parametrize("name", BUGS)
def test_one_bug_is_one_finding(name):
    make, kind, node_id = BUGS[name]
    report = explore(make(mended=False))
    assert [(each.kind, each.node_id) for each in report.findings] == [(kind, node_id)]
    with pytest.raises(AssertionError) as raised:
        report.should_be_safe()
    assert report.findings[0].marker in str(raised.value)


@pytest.mark.parametrize("name", BUGS)
def test_its_twin_is_safe(name):
    assert explore(BUGS[name][0](mended=True)).should_be_safe().runs > 10


@pytest.mark.parametrize("name", LEAKS)
def test_isolation_tells_a_leak_from_its_twin(name):
    make, message = LEAKS[name]
    broken, twin = make(mended=False), make(mended=True)
    check_isolation(twin.definition, st.integers(0, 9), **twin.options)
    with pytest.raises(AssertionError, match=message):
        check_isolation(broken.definition, st.integers(0, 9), **broken.options)


REPRODUCTIONS = """
import pytest
from bug_gallery import BUGS
from pytest_npipeline import PipelineHangError

def shows(kind, harness, options):
    usual = harness.without_faults().run().output
    options.get("before_each", int)()
    result = harness.run()
    if kind == "hang":
        return isinstance(result.error, PipelineHangError)
    if kind == "leak":
        return result.leaked_tasks
    result.should_be_successful()
    if kind == "diverged":
        return [item for item in result.output if item not in usual] or (
            not result.dead_letters and result.output != usual
        )
    check = {"lost": type(result).should_lose_nothing, "repeated": type(result).should_repeat_nothing}
    with pytest.raises(AssertionError, match="skipped|twice|missing"):
        check.get(kind, options.get("check"))(result)
    return True
"""


def test_every_printed_marker_reproduces_its_finding(pytester):
    tests = [REPRODUCTIONS]
    for name, (make, kind, _) in BUGS.items():
        marker = str(explore(make(mended=False))).splitlines()[-1].strip()
        tests.append(
            f"{marker}\n"
            f"def test_{name}(pipeline_harness):\n"
            f"    case = BUGS[{name!r}][0](mended=False)\n"
            f"    harness = pipeline_harness(case.definition).with_mock_sinks()\n"
            f"    assert shows({kind!r}, harness, case.options)\n"
        )
    gallery = Path(__file__).with_name("bug_gallery.py").read_text(encoding="utf-8")
    pytester.makepyfile(bug_gallery=gallery, test_markers="\n".join(tests))
    pytester.runpytest("-p", "no:asyncio").assert_outcomes(passed=len(BUGS))
