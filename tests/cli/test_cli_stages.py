import gzip
import json

import pytest

from npipeline import read_dead_letters

LINES = '{"n": 1}\n{"n": 5, "at": {"$date": "2026-01-31T09:30:00Z"}}\n'
BIG = [{"$match": {"n": {"$gt": 2}}}]


@pytest.fixture
def stages(shop):
    def write(stages):
        (shop / "stages.json").write_text(json.dumps(stages))

    write(BIG)
    return write


def documents(text):
    return [json.loads(line) for line in text.splitlines()]


def test_stages_go_from_standard_input_to_standard_output(npipeline, stages):
    stages([*BIG, {"$project": {"year": {"$year": "$at"}}}])
    result = npipeline("run stages.json", LINES)
    assert (result.exit_code, documents(result.stdout), result.stderr) == (0, [{"year": 2026}], "")


def test_files_and_a_registry(npipeline, stages, shop):
    stages([{"$subPipeline": ["big"]}])
    (shop / "named.json").write_text(json.dumps({"pipelines": [{"name": "big", "stages": BIG}]}))
    (shop / "in.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))

    result = npipeline(
        "run stages.json --registry named.json --input in.jsonl.gz --output out.jsonl --json"
    )

    [document] = documents((shop / "out.jsonl").read_text())
    assert document["at"]["$date"].startswith("2026-01-31T09:30:00")
    assert json.loads(result.stdout)["nodes"]["output"]["emitted"] == 1
    assert "big (composite)" in npipeline("graph stages.json --registry named.json").stdout


def test_the_report_stays_out_of_the_documents(npipeline, stages):
    result = npipeline("run stages.json --input - --json", LINES)
    assert [document["n"] for document in documents(result.stdout)] == [5]
    assert json.loads(result.stderr)["status"] == "succeeded"


def test_parameters_are_variables_and_their_text_stays_text(npipeline, stages):
    stages([{"$match": {"$expr": {"$gt": ["$n", "$$least"]}}}, {"$project": {"label": "$$label"}}])
    result = npipeline("run stages.json -p least:=2 -p label=$n", LINES)
    assert documents(result.stdout) == [{"label": "$n"}]


def test_a_bad_line_fails_the_run_unless_it_is_dead_lettered(npipeline, stages, shop):
    failed = npipeline("run stages.json --output out.jsonl", "oops\n" + LINES)
    assert failed.exit_code == 1
    assert "line 1: not JSON" in failed.stderr
    assert "--dead-letters" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert not (shop / "out.jsonl").exists()

    result = npipeline("run stages.json --dead-letters bad.jsonl", "oops\n" + LINES)
    assert (result.exit_code, len(documents(result.stdout))) == (0, 1)
    assert [letter.item["raw"] for letter in read_dead_letters(shop / "bad.jsonl")] == ["oops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check stages.json", "$mach"),
        ("run stages.json", "$mach"),
        ("run absent.json", "absent.json"),
        ("run stages.json --registry absent.json", "absent.json"),
    ],
)
def test_invalid_stages_get_a_message_and_exit_2(npipeline, stages, arguments, message):
    stages([{"$mach": {}}])
    result = npipeline(arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_output_never_replaces_the_dead_letters(npipeline, stages):
    result = npipeline("run stages.json --output out.jsonl --dead-letters ./out.jsonl", "oops\n")
    assert result.exit_code == 1
    assert "also keeps this run's dead letters" in result.stderr
