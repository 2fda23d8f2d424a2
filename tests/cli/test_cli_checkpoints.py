import json
import os
import socket
from pathlib import Path

# pytester forgets what a test imports, and a second import of psycopg makes second error classes.
import psycopg  # noqa: F401
import pytest

JOBS = """
from pathlib import Path
from npipeline import *
from npipeline.connectors import JsonLinesSink, JsonLinesSource

def numbers(context, *, position):
    for number in range(position or 0, int(context.parameters.get("count", 4))):
        if number == 2 and Path("stop").exists():
            context.request_stop()
        yield number
        yield Position(number + 1)

def check(number, context):
    if number >= 2 and Path("reject").exists():
        raise ValueError(f"no answer from {context.parameters.get('url')}")
    return number

def load(builder, context):
    reject = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()
    builder.set_dead_letter_sink(SqlDeadLetterSink(context.parameters.get("db", "shop.db"), "bad"))
    builder.connect(
        builder.add_source(numbers, "read"),
        builder.add_transform(check, "check", policy=reject, idempotent=True),
        builder.add_sink(print, "save", idempotent=True),
    )

def total(builder, context):
    builder.connect(
        builder.add_source(numbers, "read"),
        builder.add_aggregate("sum", key=lambda n: 0, initial=int, accumulate=lambda a, b: a + b),
        builder.add_sink(print, "save"),
    )

def line(source, sink=print):
    def pipeline(builder, context):
        builder.connect(builder.add_source(source, "read"), builder.add_sink(sink, "save"))
    return pipeline

def unstorable(*, position):
    yield 1
    yield Position(object())

def linked(context, *, position):
    yield Position(context.parameters["url"])

def broken(context):
    raise OSError(context.parameters["url"])

Once, Unstorable, Linked, Broken = map(line, [iter([1]), unstorable, linked, broken])
Copy = line(JsonLinesSource("in.jsonl"), lambda row, context: context.request_stop())
"""
RUN = "run jobs.py:load --checkpoint jobs.db"


@pytest.fixture(autouse=True)
def _jobs(pytester):
    pytester.makepyfile(jobs=JOBS)


def stop(npipeline, command=RUN):
    Path("stop").touch()
    result = npipeline(command)
    os.remove("stop")
    return result


def test_a_stopped_job_is_resumed_and_the_next_is_incremental(npipeline):
    stopped = stop(npipeline)
    unfinished = npipeline("checkpoint show jobs.db").stdout
    resumed = npipeline(RUN)

    assert "Give the same command again to resume." in stopped.stderr
    assert "load: unfinished job\n" in unfinished
    assert " s ago\n  'read' resumes at 2\n" in unfinished
    assert resumed.stderr == "load resumed its unfinished job from the last checkpoint.\n"
    assert (resumed.exit_code, stopped.stdout + resumed.stdout) == (0, "0\n1\n2\n3\n")
    assert "'read' starts the next job at 4" in npipeline("checkpoint show jobs.db").stdout
    following = npipeline(f"{RUN} -p count=5")
    assert (following.stdout, following.stderr) == ("4\n", "")


def test_as_json(npipeline):
    stop(npipeline, f"{RUN} --job monday --name shop")
    [job] = json.loads(npipeline("checkpoint show jobs.db --json").stdout)["jobs"]
    report = json.loads(npipeline(f"{RUN} --job monday --name shop --json").stdout)

    assert (job["name"], job["job"], job["finished"]) == ("shop", "monday", False)
    assert job["positions"] == {"read": 2}
    assert report["resumed"]["nodes"]["save"]["emitted"] == job["nodes"]["save"]["emitted"] == 2


def test_a_finished_job_runs_again_only_after_a_reset(npipeline):
    command = f"{RUN} --job monday"
    first, again = npipeline(command), npipeline(command)

    assert (again.exit_code, again.stdout) == (0, "")
    assert "load had already finished the job 'monday', so nothing ran.\n" in again.stderr
    assert json.loads(npipeline(f"{command} --json").stdout)["already_finished"]
    assert npipeline("checkpoint reset jobs.db load").exit_code == 0
    assert npipeline("checkpoint show jobs.db").stdout == "No jobs.\n"
    assert npipeline(command).stdout == first.stdout == "0\n1\n2\n3\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{RUN} -p count=9", "count"),
        ("run jobs.py:Once --checkpoint jobs.db", "read"),
        ("check jobs.py:Once --checkpoint jobs.db", "read"),
        ("run jobs.py:load --checkpoint jobs.py", "jobs.py"),
        ("run jobs.py:load --job monday", "--job needs --checkpoint"),
        (f"{RUN} --every 0", "above zero"),
        ("run jobs.py:load --checkpoint ''", "path"),
        ("checkpoint show missing.db", "missing.db"),
        ("checkpoint reset jobs.db other", "It has 'load'"),
        ("dead-letters show shop.db", "--table"),
        ("dead-letters show shop.db --table other", "other"),
        ("dead-letters show missing.db --table bad", "missing.db"),
        ("dead-letters replay shop.db jobs.py:load --table bad --checkpoint jobs.db", "unfinished"),
    ],
)
def test_a_refusal_exits_with_2_and_changes_nothing(npipeline, command, message):
    stop(npipeline)
    result = npipeline(command)

    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not Path("missing.db").exists()
    assert npipeline(RUN).stdout == "2\n3\n"


def test_the_advice_in_an_error_has_a_line_of_its_own(npipeline):
    stop(npipeline)
    for command in (f"{RUN} -p count=9", "run jobs.py:Broken -p url=x"):
        said = npipeline(command).stderr
        assert "\n  | " in said
        assert "\\n" not in said


def test_a_connectors_refusal_exits_with_2(npipeline):
    Path("in.jsonl").write_text('{"a": 1}\n' * 5000)
    assert "was stopped" in npipeline("run jobs.py:Copy --checkpoint jobs.db").stderr
    Path("in.jsonl").write_text('{"a": 2}\n' * 5000)
    assert npipeline("run jobs.py:Copy --checkpoint jobs.db").exit_code == 2


def test_a_checkpoint_that_fails_in_mid_run_exits_with_1(npipeline):
    result = npipeline("run jobs.py:Unstorable --checkpoint jobs.db")
    assert (result.exit_code, result.stdout) == (1, "1\n")


def test_an_ignored_parameter_may_differ(npipeline):
    stop(npipeline, f"{RUN} -p token=old")
    assert "--ignore token" in npipeline(f"{RUN} -p token=new").stderr
    assert npipeline(f"{RUN} -p token=new --ignore token").stdout == "2\n3\n"


def test_check_opens_no_store(npipeline):
    assert npipeline("check jobs.py:load --checkpoint jobs.db").exit_code == 0
    assert npipeline("check jobs.py:Once").exit_code == 0
    assert not Path("jobs.db").exists()


def test_a_stop_says_what_it_held_back(npipeline):
    said = stop(npipeline, "run jobs.py:total").stderr
    assert "The stop held back 2 items in 'sum': left out of the output." in said
    command = "run jobs.py:total --checkpoint jobs.db"
    assert "left out" not in stop(npipeline, command).stderr
    assert "6" in npipeline(command).stdout


def test_a_resume_that_meets_only_bad_items_has_not_dropped_everything(npipeline):
    Path("reject").touch()
    stop(npipeline)
    resumed = npipeline(RUN)
    assert (resumed.exit_code, resumed.stdout) == (0, "")
    assert "2 items dead-lettered" in resumed.stderr


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_letters_and_checkpoints_in_databases(npipeline, request, kind):
    database = "shop.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    store = "jobs.db" if kind == "sqlite" else database
    options = f"jobs.py:load -p 'db={database}' --checkpoint '{store}'"
    Path("reject").touch()
    npipeline(f"run {options}")
    os.remove("reject")

    assert npipeline(f"dead-letters replay '{database}' {options} --table bad").stdout == "2\n3\n"
    assert (
        "2 dead letters, 2 replayed."
        in npipeline(f"dead-letters show '{database}' --table bad").stdout
    )
    assert "load: finished job" in npipeline(f"checkpoint show '{store}'").stdout


@pytest.mark.parametrize(
    "commands",
    [
        ["run jobs.py:load --checkpoint URL -v --json"],
        ["run jobs.py:load URL"],
        ["run URL"],
        ["run jobs.py:load -p URL"],
        ["run jobs.py:load --input URL"],
        ["run jobs.py:Broken -p url=URL --json"],
        ["run jobs.py:load -p url=URL", "dead-letters show shop.db --table bad --json"],
        [
            "run jobs.py:Linked -p url=URL --checkpoint a.db",
            "checkpoint show a.db",
            "checkpoint show a.db --json",
        ],
        ["checkpoint show URL", "checkpoint reset URL load", "checkpoint URL"],
        [RUN, "checkpoint reset jobs.db URL"],
        ["dead-letters show URL", "dead-letters show URL --table bad"],
        [
            "dead-letters replay URL jobs.py:load --table bad",
            "dead-letters replay jobs.py:load URL",
        ],
    ],
)
def test_no_output_has_a_password(npipeline, commands):
    Path("reject").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        url = f"postgresql+psycopg://me:hunter2@{address}/shop?sslpassword=hunter2"
        outputs = [npipeline(command.replace("URL", url)).output for command in commands]
    assert outputs[-1]
    assert "hunter2" not in "".join(outputs)
