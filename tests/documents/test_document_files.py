"""The registry, and JSON text and files."""

from datetime import UTC, datetime

import pytest

from npipeline.documents import (
    DocumentDecodeError,
    DocumentDefinitionError,
    DocumentEvaluationError,
    DocumentPipeline,
    PipelineRegistry,
    aggregate,
    dumps,
    load_stages,
    loads,
)


def call(reference):
    return [{"$subPipeline": [reference]}]


@pytest.mark.parametrize(
    ("reference", "chosen"),
    [("c", "10"), ("c@2", "v2"), ("c@v2", "v2"), ("c@2.0", "v2"), ("c@2.10", "2.10"), ("c@9", 9)],
)
def test_versions_compare_as_numbers(reference, chosen):
    registry = PipelineRegistry()
    for version in ["v2", "10", None, 9, "2.10", "2.9"]:
        registry.register("c", [{"$set": {"version": version}}], version)
    assert aggregate([{}], call(reference), registry) == [{"version": chosen}]


def test_a_cycle_is_a_build_error_but_calling_an_older_version_is_none():
    registry = PipelineRegistry()
    registry.register("a", call("b"))
    registry.register("b", call({"parallel": ["a"]}))
    registry.register("c", [{"$count": "n"}], 1)
    registry.register("c", call("c@1"), 2)
    with pytest.raises(DocumentDefinitionError, match="cycle: a -> b -> a"):
        DocumentPipeline(call("a"), registry)
    assert aggregate([{}], call("c"), registry) == [{"n": 1}]


def test_later_changes_to_stages_change_nothing():
    registry, stages = PipelineRegistry(), [{"$set": {"a": 1}}]
    registry.register("c", stages)
    stages[0]["$set"]["a"] = 2
    assert aggregate([{}], call("c"), registry) == [{"a": 1}]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (None, "must be like"),
        ([{"name": "a"}], r"pipelines\[0\]: it must be an object with name and stages"),
        ([{"name": "a", "stages": [], "verison": 1}], "nearest is version"),
        ([{"name": "a@1", "stages": []}], "cannot name a pipeline"),
        ([{"name": "a::b", "stages": []}], "cannot name a pipeline"),
        ([{"name": "a", "stages": {}}], "must be an array"),
        ([{"name": "a", "stages": [], "version": 1.1}], "is not a version"),
        ([{"name": "a", "stages": [], "version": v} for v in (2, "v2")], "a@2 is registered"),
    ],
)
def test_malformed_registries(entries, message):
    with pytest.raises(DocumentDefinitionError, match=message):
        PipelineRegistry.load({"pipelines": entries})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    stages = '[\r\n{"$set": {"é": {"$date": "2024-01-05T00:00:00Z"}}}]\r\n'
    (tmp_path / "s.json").write_text(stages, encoding)
    (tmp_path / "r.json").write_text(
        f'{{"pipelines": [{{"name": "c", "stages": {stages}}}]}}', encoding
    )
    expected = [{"é": datetime(2024, 1, 5, tzinfo=UTC)}]
    assert aggregate([{}], load_stages(tmp_path / "s.json")) == expected
    assert aggregate([{}], call("c"), PipelineRegistry.load(tmp_path / "r.json")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b'[\n{"$limit": 1}\n{}]', "line 3, column 1"),
        (b'["\xe9"]', "Save it as UTF-8"),
        (b'[{"$match": {"a": 1, "a": 2}}]', "field 'a' twice"),
        (b'[{"$date": "soon"}]', "date cannot be 'soon'"),
        (b"[" + b"9" * 5000 + b"]", "too many digits"),
        (b"[" * 101 + b"]" * 101, "more than 100 levels"),
        (b"[" * 200_000 + b"]" * 200_000, "more than 100 levels"),
    ],
    ids=range(8),
)
def test_unreadable_files_are_named(tmp_path, content, message):
    path = tmp_path / "stages.json"
    if content:
        path.write_bytes(content)
    with pytest.raises(DocumentDecodeError, match=f"stages.json: .*{message}"):
        load_stages(path)


def test_a_file_of_stages_holds_an_array(tmp_path):
    (tmp_path / "s.json").write_text('{"$limit": 1}')
    with pytest.raises(DocumentDefinitionError, match="an array of stages"):
        load_stages(tmp_path / "s.json")


def test_text_round_trip():
    text = '{"b": [1, 1.0, true, null, "é"], "a": {"$date": "2024-02-29T13:45:30.123Z"}}'
    assert dumps(loads(text)) == text
    second = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    for written in ["1000", '{"$numberLong": "1000"}', '"1970-01-01T01:00:01+01:00"']:
        assert loads(f'{{"$date": {written}}}') == second
    with pytest.raises(DocumentEvaluationError, match="the set at a"):
        dumps({"a": {1}})
