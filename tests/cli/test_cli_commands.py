import json
import re
import signal
import sys

import pytest

ORDERS = "shop.py:Orders -p output=out.csv"


def ids(path):
    return path.read_text().split()[1:]


@pytest.mark.parametrize("target", ["shop.py:Orders", "shop:Orders", "./shop.py:Orders"])
def test_run_takes_a_file_or_a_module(npipeline, shop, target):
    result = npipeline(f"run {target} -p output=out.csv")
    assert (result.exit_code, result.stdout) == (0, "")
    assert ids(shop / "out.csv") == ["1", "3"]
    assert result.stderr.endswith("3 items dead-lettered.\n")


def test_a_file_in_a_package_can_import_its_neighbours(npipeline, pytester):
    package = pytester.mkpydir("jobs")
    (package / "rows.py").write_text("ROWS = ['from a neighbour']")
    (package / "daily.py").write_text(
        "from .rows import *\nfrom shop import line\nDaily = line(ROWS)"
    )
    assert npipeline("run jobs/daily.py:Daily").stdout == "from a neighbour\n"
    assert npipeline("run jobs.daily:Daily").stdout == "from a neighbour\n"


def test_a_file_does_not_replace_the_module_of_the_same_name(npipeline, shop):
    (shop / "json.py").write_text("from shop import Parameters")
    assert npipeline("run json.py:Parameters").stdout == "{}\n"
    assert sys.modules["json"] is json


def test_parameters_are_text_unless_marked_as_json(npipeline):
    result = npipeline("run shop:Parameters -p zip=007 -p url=a=b:c -p none= -p limit:=[5,true]")
    assert json.loads(result.stdout) == {
        "zip": "007",
        "url": "a=b:c",
        "none": "",
        "limit": [5, True],
    }
    assert result.stderr == ""


def test_json_gives_the_report(npipeline):
    report = json.loads(npipeline(f"run {ORDERS} --json").stdout)
    assert (report["status"], report["pipeline"], report["error"]) == ("succeeded", "Orders", None)
    assert report["nodes"]["enrich"]["dead_lettered"] == 2
    assert report["nodes"]["enrich::geo"]["status"] == "completed"


@pytest.mark.parametrize(
    ("target", "code", "status", "error"),
    [
        ("Parameters", 0, "succeeded", None),
        ("Stops", 0, "stopped", None),
        ("Divide", 1, "failed", "ZeroDivisionError"),
        ("Socket", 1, "failed", "BrokenPipeError"),
        ("Exit", 1, "failed", "SystemExit"),
        ("Cancels", 1, "cancelled", "PipelineCancelledError"),
        ("Orders", 2, "invalid", "PipelineValidationError"),
    ],
)
def test_every_outcome_has_its_exit_code_and_only_json_on_stdout(
    npipeline, target, code, status, error
):
    handler = signal.getsignal(signal.SIGINT)
    result = npipeline(f"run shop:{target} --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"]) == (code, status)
    assert (report["error"] and report["error"]["type"]) == error
    assert signal.getsignal(signal.SIGINT) is handler


def frames(result):
    return re.findall(r'File ".*?([^/"]+)", line \d+, in (\S+)', result.stderr)


def test_a_users_exception_shows_their_frames_and_none_of_ours(npipeline):
    result = npipeline("run shop:Divide")
    assert frames(result) == [("shop.py", "divide")]
    assert result.stderr.count("Node 'save'") == 1
    assert ("_runner.py", "run") in frames(npipeline("run shop:Divide --verbose"))


def test_a_connectors_error_is_only_a_message(npipeline, shop):
    (shop / "orders.csv").unlink()
    result = npipeline(f"run {ORDERS}")
    assert (result.exit_code, frames(result)) == (1, [])
    assert "There is no file orders.csv" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run shop.py", "Choose from shop.py:enrichment, shop.py:Orders"),
        ("run shop:Order", "shop has no pipeline 'Order'"),
        ("run json:Orders", "Define a PipelineDefinition"),
        ("run absent.py:Orders", "There is no file absent.py"),
        ("run absent.module:Orders", "There is no module 'absent.module'"),
        ("run jobs/stages.yaml", "neither a Python file nor a module"),
        ("run shop:enrichment", "It is a sub-pipeline"),
        ("run shop:Orders -p output", "is not KEY=VALUE"),
        ("run shop:Orders -p output:=out.csv", "For text, write output=VALUE"),
        ("run shop:Orders --output out.csv", "such as -p output=out.csv"),
        ("graph shop:Nothing", "has no pipeline 'Nothing'"),
        ("dead-letters show absent.jsonl", "Cannot read absent.jsonl"),
        ("dead-letters show orders.csv", "orders.csv, line 1: it is not a line of JSON"),
        ("dead-letters replay shop.py:Orders a.jsonl", "replay a.jsonl shop.py:Orders"),
        ("dead-letters replay a.jsonl stages.json", "Mend those lines"),
        ("launch", "No such command"),
    ],
)
def test_misuse_gets_a_message_and_exit_2(npipeline, arguments, message):
    result = npipeline(arguments)
    assert (result.exit_code, result.stdout, frames(result)) == (2, "", [])
    assert message in result.stderr


@pytest.mark.parametrize("target", ["bad.py:Bad", "bad:Bad"])
@pytest.mark.parametrize(
    ("code", "message", "has_frame"),
    [
        ("def f(:", "def f(:", False),
        ("import absent_library", "No module named 'absent_library'", True),
        ("raise SystemExit", 'under if __name__ == "__main__"', True),
    ],
)
def test_a_module_that_cannot_be_imported_shows_its_line(
    npipeline, shop, target, code, message, has_frame
):
    (shop / "bad.py").write_text(code)
    result = npipeline(f"check {target}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert frames(result) == [("bad.py", "<module>")] * has_frame


def test_ctrl_c_before_the_run_is_quiet(npipeline, shop):
    (shop / "slow.py").write_text("raise KeyboardInterrupt")
    result = npipeline("run slow.py:Slow")
    assert (result.exit_code, result.output) == (130, "")


def test_check_validates_and_opens_nothing(npipeline, shop):
    assert npipeline(f"check {ORDERS}").stdout == "Orders is a valid pipeline of 6 nodes.\n"
    assert "valid sub-pipeline" in npipeline("check shop:enrichment").stdout
    assert not (shop / "out.csv").exists()
    assert not (shop / "rejects.jsonl").exists()

    result = npipeline("check shop:Orders")
    assert result.exit_code == 2
    assert "-p output=VALUE" in result.stderr


def test_graph_draws_a_pipeline_with_once_although_it_has_no_store(npipeline, shop):
    (shop / "paid.py").write_text(
        "def job(b, context):\n"
        "    b.connect(b.add_source([1], 'read'), b.add_sink(print, 'pay', once=str))\n"
    )
    assert "pay (sink)" in npipeline("graph paid.py:job").stdout


def test_graph_prints_a_tree_or_mermaid(npipeline):
    assert npipeline(f"graph {ORDERS}").stdout.splitlines() == [
        "Orders",
        "├── read (source) -> enrich",
        "├── enrich (composite) -> save",
        "│   ├── enrich::input (composite_input) -> enrich::geo",
        "│   ├── enrich::geo (transform) -> enrich::output",
        "│   └── enrich::output (composite_output)",
        "└── save (sink)",
    ]
    assert npipeline(f"graph {ORDERS} --mermaid").stdout.startswith("flowchart")


def test_many_errors_of_one_node_do_not_flood_the_log(npipeline, shop):
    (shop / "orders.csv").write_text("id\n" + "2\n" * 20)
    quiet, verbose = npipeline(f"run {ORDERS}"), npipeline(f"run {ORDERS} -v")
    assert quiet.stderr.count("Decision: dead_letter") == 5
    assert quiet.stderr.count("further errors are only counted") == 1
    assert verbose.stderr.count("Decision: dead_letter") == 20


def test_the_dead_letters_option_wins_over_the_pipelines_sink(npipeline, shop):
    npipeline(f"run {ORDERS} --dead-letters other.jsonl")
    assert not (shop / "rejects.jsonl").exists()
    assert "3 dead letters" in npipeline("dead-letters show other.jsonl").stdout


def test_show_summarises_without_the_users_classes(npipeline, shop):
    npipeline(f"run {ORDERS}")
    del sys.modules["shop"]
    (shop / "shop.py").unlink()

    lines = [
        " ".join(line.split())
        for line in npipeline("dead-letters show rejects.jsonl").stdout.splitlines()
    ]
    summary = json.loads(npipeline("dead-letters show rejects.jsonl --json").stdout)

    assert lines[2] == r"enrich (from enrich::geo) TimeoutError 2 0 [bold]slow\x1b[2J 4"
    assert lines[3].startswith("read RowError 1 0 orders.csv, line 6")
    assert lines[-1] == "3 dead letters, 0 replayed."
    assert [(g["node_id"], g["letters"]) for g in summary["groups"]] == [("enrich", 2), ("read", 1)]
    assert summary["runs"][0]["run_id"] in lines[-3]


def test_show_says_so_when_a_file_is_empty_or_torn(npipeline, shop):
    (shop / "torn.jsonl").write_text('{"version":1,"id"')
    result = npipeline("dead-letters show torn.jsonl")
    assert result.stdout == "0 dead letters, 0 replayed.\n"
    assert "line 1: passed over" in result.stderr


def test_replay_from_first_failure_to_nothing_left(npipeline, shop):
    npipeline(f"run {ORDERS}")
    replay = "dead-letters replay rejects.jsonl shop.py:Orders"

    (shop / "old.csv.zip").write_text("old")
    refused = npipeline(f"{replay} -p output=old.csv.zip")
    assert refused.exit_code == 2
    assert "would replace old.csv.zip" in refused.stderr

    assert "2 dead-lettered again" in npipeline(f"{replay} -p output=none.csv").stderr
    assert "1 of other nodes" in npipeline(f"{replay} -p output=x.csv --node enrich").stderr

    done = npipeline(f"{replay} -p output=out.csv -p geo=up --json")
    report = json.loads(done.stdout)
    assert done.exit_code == 0
    assert (report["letters"]["saved"], report["letters"]["from_sources"]) == (2, 1)
    assert not any("(replay)" in node_id for node_id in report["nodes"])
    assert ids(shop / "out.csv") == ["1", "3", "2", "4"]

    assert "No dead letters to replay" in npipeline(f"{replay} -p output=more.csv").stderr
    assert "7 dead letters, 6 replayed" in npipeline("dead-letters show rejects.jsonl").stdout
