"""The soak command counts what it ran, and shrinks and reports what fails."""

import subprocess
import sys

import soak


def test_the_command_runs_the_seeds_that_it_is_asked_for():
    command = [sys.executable, soak.__file__, "5", "--start", "10", "--workers", "1"]

    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert output.startswith("5 schedules in ")
    assert "\n0 failed; 0 more" in output


def test_a_schedule_that_disagrees_is_reported_at_its_smallest(monkeypatch):
    def disagree(schedule):
        raise AssertionError("an item was lost")

    monkeypatch.setattr(soak, "check", disagree)
    monkeypatch.setattr(soak.signal, "signal", lambda *_: None)  # keep pytest's own handlers

    _, [failure] = soak.run_chunk([10], None)

    assert "nodes=1, items=1" in failure
    assert "an item was lost" in failure
