"""Signals, pipes and terminals need a real process."""

import contextlib
import http.client
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from subprocess import PIPE

import pytest


@pytest.fixture
def start(shop):
    with contextlib.ExitStack() as stack:

        def start(*arguments, stderr=PIPE, **options):
            environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
            for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "PYTHONUNBUFFERED"):
                environment.pop(name, None)
            command = [sys.executable, "-m", "npipeline", *arguments]
            process = stack.enter_context(
                subprocess.Popen(
                    command,
                    **{"stdin": PIPE} | options,
                    stdout=PIPE,
                    stderr=stderr,
                    env=environment,
                    text=True,
                )
            )
            watchdog = threading.Timer(45, process.kill)  # a hang fails the test
            watchdog.start()
            stack.callback(process.kill)
            stack.callback(watchdog.cancel)
            return process

        yield start


@pytest.mark.parametrize(
    ("number", "source"), [(signal.SIGINT, "-"), (signal.SIGTERM, "/dev/stdin")]
)
def test_a_signal_stops_stages_that_wait_for_input_and_keeps_their_work(
    start, shop, number, source
):
    (shop / "copy.json").write_text('[{"$set": {"seen": true}}]')
    process = start("run", "copy.json", "--input", source)
    print('{"n": 1}', file=process.stdin, flush=True)
    assert json.loads(process.stdout.readline()) == {"n": 1, "seen": True}

    process.send_signal(number)

    assert process.wait() == 128 + number
    assert re.search(
        f"stopped by {number.name} .*the input was not finished", process.stderr.read()
    )


def test_a_signal_leaves_the_old_output_and_says_where_the_new_rows_are(npipeline, shop):
    (shop / "cut.py").write_text(
        "import signal\nfrom shop import CsvSink, line\n"
        "def rows():\n    yield {'n': 1}\n    signal.raise_signal(signal.SIGINT)\n"
        "    while True:\n        yield {'n': 2}\n"
        "Cut = line(rows, CsvSink('out.csv'))"
    )
    (shop / "out.csv").write_text("complete")

    result = npipeline("run cut.py:Cut")

    [partial] = shop.glob("out.partial-*.csv")
    assert (result.exit_code, (shop / "out.csv").read_text()) == (130, "complete")
    assert partial.read_text().startswith("n\n1\n")
    assert partial.name in result.stderr


def test_ctrl_c_that_also_ends_the_producer_is_not_the_end_of_the_input(start, shop):
    (shop / "seen.json").write_text("[]")
    (shop / "out.jsonl").write_text("complete")
    with subprocess.Popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, process_group=0) as producer:
        arguments = "run", "seen.json", "--output", "out.jsonl", "--dead-letters", "bad.jsonl"
        process = start(*arguments, stdin=producer.stdout, process_group=producer.pid)
        print('{"n": 1}\nunreadable', file=producer.stdin, flush=True)
        assert "dead_letter" in process.stderr.readline()

        os.killpg(producer.pid, signal.SIGINT)

        assert (process.wait(), (shop / "out.jsonl").read_text()) == (130, "complete")


POOL = """
import multiprocessing, time
from concurrent.futures import ProcessPoolExecutor

def work(item):
    print("working", flush=True)
    time.sleep(0.01 if item >= 0 else 60)
    return item

def Pool(builder, context):
    pool = ProcessPoolExecutor(2, multiprocessing.get_context(context.parameters["method"]))
    builder.connect(
        builder.add_source(range(context.parameters["first"], 10**9), "read"),
        builder.add_transform(work, executor=pool),
        builder.add_sink(id, "save"),
    )
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_one_ctrl_c_to_the_group_stops_a_process_pool_cleanly(start, shop, method):
    (shop / "pool.py").write_text(POOL)
    process = start("run", "pool:Pool", f"-pmethod={method}", "-pfirst:=0", process_group=0)
    process.stdout.readline()

    os.killpg(process.pid, signal.SIGINT)

    _, errors = process.communicate()
    assert (process.returncode, errors.count("Stopping")) == (130, 1)
    assert "stopped by SIGINT" in errors
    assert "Traceback" not in errors


def test_the_second_ctrl_c_leaves_no_worker_behind(start, shop):
    (shop / "pool.py").write_text(POOL)
    process = start("run", "pool:Pool", "-pmethod=spawn", "-pfirst:=-9", process_group=0)
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert process.stderr.readline().startswith("Stopping")

    os.killpg(process.pid, signal.SIGINT)

    _, errors = process.communicate(timeout=40)  # a worker would hold the pipes open
    assert process.returncode == 130
    assert "was cancelled" in errors
    assert "Traceback" not in errors


def test_a_stopped_run_delivers_all_that_it_read(start):
    process = start("run", "shop:Endless", "--json")
    process.stderr.readline()
    process.terminate()

    rest = process.stderr.read()
    report = json.loads(process.stdout.read())

    assert report["status"] == "stopped"
    assert report["nodes"]["read"]["received"] == report["nodes"]["save"]["emitted"] > 0
    assert "the input was not finished" in rest


@pytest.mark.parametrize("target", ["Stuck", "Blocked"])
def test_the_second_signal_cancels_an_async_or_a_blocking_node(start, target):
    process = start("run", f"shop:{target}")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.stderr.readline().startswith("Stopping")
    assert process.poll() is None

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    rest = process.stderr.read()
    assert "was cancelled" in rest
    assert "Traceback" not in rest


@pytest.mark.parametrize("arguments", ["run shop:Endless", "run shop:Parameters", "run copy.json"])
def test_a_closed_pipe_is_quiet(start, shop, arguments):
    (shop / "copy.json").write_text("[]")
    process = start(*arguments.split())
    process.stdout.close()
    print("{}", file=process.stdin, flush=True)
    assert (process.wait(), process.stderr.read()) == (141, "")


def test_one_signal_that_arrives_twice_does_not_cancel(npipeline, shop, monkeypatch):
    (shop / "twice.py").write_text(
        "from shop import line\nimport signal\nTwice = line([signal.SIGINT] * 9, signal.raise_signal)"
    )
    monkeypatch.setattr(time, "sleep", lambda seconds: signal.raise_signal(signal.SIGINT))
    assert json.loads(npipeline("run twice.py:Twice --json").stdout)["status"] == "stopped"


def test_closed_input_and_full_output_get_a_message(shop):
    (shop / "copy.json").write_text("[]")
    for arguments, code, message in [
        ("run copy.json <&-", 2, "Standard input is closed"),
        ("graph shop:Divide >/dev/full", 1, "No space left"),
    ][: 2 if os.path.exists("/dev/full") else 1]:
        command = f"{shlex.quote(sys.executable)} -m npipeline {arguments}"
        result = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert (result.returncode, len(result.stderr.splitlines())) == (code, 1)
        assert message in result.stderr


def test_a_terminal_gets_live_counts_and_then_a_summary(start):
    screen, terminal = pty.openpty()
    process = start("run", "shop:Waiting", stderr=terminal)
    os.close(terminal)

    with open(screen, "rb", buffering=0) as display:

        def wait_for(pattern):
            shown = b""
            while not re.search(pattern, re.sub(rb"\x1b\[[0-9;?]*[a-zA-Z]", b"", shown), re.S):
                shown += display.read(4096) or pytest.fail(f"not shown: {pattern} in {shown}")

        wait_for(rb"save +running +1 +1")
        process.send_signal(signal.SIGINT)
        wait_for(rb"Stopping.*save +completed +1 +1.*the input was not finished")

    assert (process.wait(), process.stdout.read()) == (130, "first\n")


def test_the_command_replays_what_a_script_set_aside(npipeline, shop):
    (shop / "job.py").write_text(
        (shop / "shop.py").read_text()
        + '\nif __name__ == "__main__":\n'
        + '    PipelineRunner().run(Orders, PipelineContext({"output": "first.csv"}))'
    )
    subprocess.run([sys.executable, "job.py"], check=True, capture_output=True)
    assert "__main__:Order" in (shop / "rejects.jsonl").read_text()

    (shop / "other.py").write_text("import job\nclass Orders(job.Orders): pass")
    refused = npipeline("dead-letters replay rejects.jsonl other.py:Orders -p output=more.csv")
    assert "import Order into the module that defines the pipeline" in refused.stderr

    npipeline("dead-letters replay rejects.jsonl job.py:Orders -p geo=up -p output=more.csv")

    assert (shop / "more.csv").read_text() == "id\n2\n4\n"


def test_the_documented_plugin_serves_metrics_to_prometheus(start, shop, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/how-to/worker.md").read_text(encoding="utf-8")
    source = page.partition("<!-- file: monitoring.py -->\n```python\n")[2].partition("```")[0]
    (shop / "monitoring.py").write_text(f"{source}print(server.server_port, flush=True)")
    monkeypatch.setenv("METRICS_PORT", "0")
    process = start("run", "shop.py:Waiting", "--plugin", "monitoring.py:metrics")
    port = int(process.stdout.readline())
    assert process.stdout.readline() == "first\n"

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        served = connection.getresponse().read().decode()

    assert re.search(r'^npipeline_\w+\{.*npipeline_node_id="read".*\} 1\.0$', served, re.M), served
