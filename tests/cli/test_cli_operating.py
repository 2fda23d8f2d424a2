"""The options for a run that nobody watches: --progress, --grace and --plugin."""

import json
import re
import signal

import pytest

JOBS = """
import asyncio, signal, sys, time
from npipeline import *
from shop import line

print("imported", file=sys.stderr)

async def stall(item):
    if item == 1:
        raise ValueError
    if item == 3:  # wait for three more lines of progress
        lines = sys.stderr.buffer.getvalue().count(b"1 skipped\\n")
        while sys.stderr.buffer.getvalue().count(b"1 skipped\\n") < lines + 3:
            await asyncio.sleep(0.01)

def stalls(builder, context):
    skip = ResiliencePolicyBuilder().on(ValueError).skip().build()
    builder.connect(builder.add_source([0, 1, 2, 3], "read"), builder.add_sink(stall, "save", policy=skip))

async def stuck(number):
    signal.raise_signal(number)
    await asyncio.Event().wait()

def blocked(number):
    signal.raise_signal(number)
    time.sleep(60)

async def slow(number):
    signal.raise_signal(number)
    await asyncio.sleep(0.1)
    print("saved")

Stuck, Blocked, Slow = (line([signal.SIGTERM] * 2, sink) for sink in (stuck, blocked, slow))
Interrupted, Quiet = line([signal.SIGINT] * 2, slow), line([1], id)

class Announce:
    def __init__(self, word="finished"):
        self.word = word

    @hookimpl
    def npipeline_run_finished(self, report):
        print(self.word, report.nodes["save"].emitted)

ended = Announce("ended")

class Needy(Announce):
    def __init__(self, word):
        pass

class Broken:
    @hookimpl
    def npipeline_run_started(self):
        raise ConnectionError("no collector")
"""


@pytest.fixture(autouse=True)
def _jobs(pytester):
    pytester.makepyfile(jobs=JOBS)


def test_progress_gives_counts_and_the_rates_of_the_last_interval(npipeline):
    result = npipeline("run jobs.py:stalls --progress 0.01")

    lines = [line for line in result.stderr.splitlines() if line.startswith("stalls after")]
    rates = [float(re.search(r"save \d \(([\d.,]+)/s", line)[1].replace(",", "")) for line in lines]
    assert (result.exit_code, result.stdout, max(rates) > 0) == (0, "", True)
    stalled = r"stalls after \d+ s: read \d \(0.0/s\); save [23] \(0.0/s\), 1 skipped"
    assert any(re.fullmatch(stalled, line) for line in lines)


@pytest.mark.parametrize("options", ["", "--progress 600 --grace 600"])
def test_a_clean_run_prints_nothing_before_its_first_interval(npipeline, options):
    assert npipeline(f"run jobs.py:Quiet {options}").output == "imported\n"


@pytest.mark.parametrize(
    "option", ["--progress 0", "--progress nan", "--grace -1", "--grace inf", "--grace 25s"]
)
def test_a_wrong_number_of_seconds_is_refused(npipeline, option):
    result = npipeline(f"run jobs.py:Quiet {option}")
    assert (result.exit_code, option.split()[0] in result.stderr) == (2, True)


@pytest.mark.parametrize(("job", "grace"), [("Stuck", 0), ("Stuck", 0.1), ("Blocked", 0.1)])
def test_grace_cancels_a_run_that_does_not_stop(npipeline, job, grace):
    result = npipeline(f"run jobs.py:{job} --grace {grace} --json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (143, "cancelled")


@pytest.mark.parametrize("run", ["Slow", "Slow --grace 600", "Interrupted --grace 0"])
def test_grace_spares_a_run_that_stops_in_time_or_got_ctrl_c(npipeline, run):
    result = npipeline(f"run jobs.py:{run}")
    assert ("saved" in result.stdout, "cancelled" in result.stderr) == (True, False)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_plugins_are_objects_or_classes_and_their_file_is_imported_once(npipeline):
    result = npipeline("run jobs.py:Quiet --plugin jobs.py:Announce --plugin jobs:ended")
    assert (result.stdout, result.stderr) == ("ended 1\nfinished 1\n", "imported\n")


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("jobs.py", "Name the plugin"),
        ("jobs.py:missing", "has no plugin 'missing'"),
        ("missing.py:Announce", "There is no file"),
        ("jobs.py:Needy", "make an instance in your module"),
        ("jobs.py:slow", "implements no hook"),
    ],
)
def test_a_wrong_plugin_is_refused(npipeline, plugin, message):
    result = npipeline(f"run jobs.py:Quiet --plugin {plugin}")
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_error_in_a_plugin_fails_the_run_with_a_report(npipeline):
    result = npipeline("run jobs.py:Quiet --plugin jobs.py:Broken --json")
    assert (result.exit_code, json.loads(result.stdout)["error"]["type"]) == (1, "ConnectionError")
    assert "in npipeline_run_started" in result.stderr
