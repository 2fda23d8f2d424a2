"""A replay never saves an item twice without being told to."""

import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from letter_shop import Shop

from npipeline import (
    ConfigurationError,
    DeadLetterFileError,
    Fate,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    read_dead_letters,
    replay_dead_letters_async,
)
from npipeline.connectors import JsonLinesSink
from npipeline.documents import DocumentPipeline
from npipeline.extend.dead_letters import MemoryLetters, check_storable, stored_letters


@pytest.fixture(params=["file", "table"])
def shop(request, tmp_path):
    if request.param == "table":
        return Shop(SqlDeadLetterSink(tmp_path / "shop.db", "rejects"))
    return Shop(JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl"))


def test_equal_letters_of_two_runs_need_a_choice_of_run(shop):
    first, second = shop.reject(1), shop.reject(1, 2)
    with pytest.raises(ReplayRefusedError, match=f" 1; .* 2.*'save'.*--run {second}"):
        shop.replay()
    assert shop.saved == []

    shop.replay(runs=[second])
    for options in ({}, {"runs": [first]}, {"allow": ["save"]}):
        with pytest.raises(ReplayRefusedError, match=f"run {second} has been replayed"):
            shop.replay(**options)
    assert shop.saved == [1, 2]

    shop.replay(runs=[first, second])
    assert shop.saved == [1, 2, 1]


def test_equal_letters_of_one_run_and_different_ones_of_two_are_replayed(shop):
    shop.reject(1, 1)
    shop.reject(2, True)
    shop.replay()
    assert repr(shop.saved) == "[1, 1, 2, True]"


def test_a_letter_that_failed_again_is_not_taken_for_a_copy(shop):
    shop.reject(1)
    shop.down = True
    shop.replay()
    shop.down = False
    with pytest.raises(ReplayRefusedError, match="equal items"):
        shop.replay(again=True)
    shop.replay()
    assert shop.saved == [1]


def test_the_order_of_a_set_or_dict_hides_no_copy(shop):
    shop.reject({"a": {0, 8}, "b": {1: 1, 2: 2}})
    shop.reject({"b": {2: 2, 1: 1}, "a": {8, 0}})
    with pytest.raises(ReplayRefusedError, match="equal items"):
        shop.replay()


def test_batches_that_overlap_are_copies(shop):
    shop.batch = 2
    shop.reject(1, 2)
    shop.reject(2, 3)
    with pytest.raises(ReplayRefusedError, match="equal items"):
        shop.replay()


def test_an_idempotent_sink_takes_copies_and_interrupted_letters(shop):
    shop.options = {"idempotent": True}
    shop.reject(1)
    shop.reject(1)
    shop.interrupt(1)
    shop.replay()
    assert shop.saved == [1, 1, 1]


def test_a_transform_that_says_nothing_gets_no_item_twice(shop):
    shop.options, shop.check_options = {"idempotent": True}, {}
    shop.reject(1)
    shop.interrupt(1)
    advice = "If a second call of 'check' is harmless, give that node idempotent=True"
    with pytest.raises(ReplayRefusedError, match=f"--interrupted repeat.*{advice}"):
        shop.replay()
    shop.replay(interrupted="repeat")

    shop.reject(2)
    shop.reject(2)
    with pytest.raises(ReplayRefusedError, match=f"equal items.*{advice}"):
        shop.replay()
    assert shop.saved == [1, 1]

    shop.check_options = {"idempotent": True}
    shop.replay()
    assert shop.saved == [1, 1, 2, 2]


def test_a_refusal_names_a_node_that_is_known_to_have_effects(shop):
    shop.check_options = {}
    shop.reject(1)
    shop.reject(1)
    with pytest.raises(ReplayRefusedError, match="node 'save' would get both") as raised:
        shop.replay()
    assert "idempotent=True" not in str(raised.value)


async def passing(items):
    async for item in items:
        yield item


def paying_child(builder, context):
    start, end = builder.add_composite_input(), builder.add_composite_output()
    builder.connect(start, builder.add_transform(abs, "pay"), end)


def followed_by_a_sink(shop, add):
    def wrap(builder):
        first = add(builder)
        builder.connect(first, builder.add_sink(shop.save, idempotent=True))
        return first

    return wrap


@pytest.mark.parametrize(
    "add",
    [
        lambda b, pool: b.add_filter(bool, "pay"),
        lambda b, pool: b.add_flat_map(lambda n: [n], "pay"),
        lambda b, pool: b.add_stream_transform(passing, "pay", stateless=True),
        lambda b, pool: b.add_composite(paying_child, "pay"),
        lambda b, pool: b.add_composite(paying_child, "pay", executor=pool),
    ],
    ids=["filter", "flat map", "stream", "child", "child on an executor"],
)
def test_any_step_with_user_code_may_have_effects(shop, add):
    with ThreadPoolExecutor(1) as pool:
        shop.wrap = followed_by_a_sink(shop, lambda builder: add(builder, pool))
        shop.reject(1)
        shop.lost = [1]
        with pytest.raises(PipelineExecutionError):
            shop.replay(allow=["pay"])
        with pytest.raises(ReplayRefusedError, match=r"pay'.*--interrupted"):
            shop.replay()


def test_the_stages_of_a_document_pipeline_have_no_effects(shop):
    stages = DocumentPipeline([{"$set": {"m": 2}}, {"$match": {"m": 2}}])
    shop.wrap = followed_by_a_sink(shop, lambda builder: builder.add_composite(stages, "stages"))
    shop.reject({"n": 1})
    shop.reject({"n": 1})
    shop.replay(allow=["stages"])
    assert shop.saved == [{"n": 1, "m": 2}] * 2


def in_a_child(shop, whole_stream):
    def child(builder, context):
        start = builder.add_composite_input(whole_stream=whole_stream)
        builder.connect(start, builder.add_sink(shop.save, "save"))
        builder.connect(start, builder.add_composite_output())

    def wrap(builder):
        composite = builder.add_composite(child, "child")
        builder.connect(composite, builder.add_sink(lambda item: None, idempotent=True))
        return composite

    return wrap


@pytest.mark.parametrize("place", ["root", "per item", "whole stream", "concurrent"])
def test_a_letter_that_reached_a_node_with_effects_is_not_sent_again_unasked(shop, place):
    if place == "concurrent":
        shop.options = {"concurrency": 2}
    elif place != "root":
        shop.wrap = in_a_child(shop, place == "whole stream")
    shop.reject(1)
    shop.interrupt(1)

    for options in ({}, {"allow": ["check"]}):
        with pytest.raises(ReplayRefusedError, match=r" 1\).*save'.*--interrupted repeat"):
            shop.replay(**options)
    assert shop.saved == [1]
    assert shop.replay(interrupted="repeat").fates[Fate.SAVED] == 1
    assert shop.saved == [1, 1]

    shop.reject(2)
    shop.reject(2)
    with pytest.raises(ReplayRefusedError, match="equal items"):
        shop.replay()


def test_the_other_letters_can_go_on_without_the_interrupted_one(shop):
    shop.reject(1, 2, 3)
    shop.interrupt(2)
    report = shop.replay(interrupted="skip")
    assert shop.saved == [1, 2, 3]
    assert (report.already_replayed, report.not_selected) == (1, 1)
    assert [each.replayed for each in stored_letters(shop.letters)] == [True, False, True]
    with pytest.raises(ConfigurationError, match="interrupted must be one of"):
        shop.replay(interrupted=True)


def test_a_file_sink_discards_its_draft_so_its_letters_can_come_again(shop, tmp_path):
    out = tmp_path / "out.jsonl"
    shop.wrap = lambda builder: builder.add_sink(JsonLinesSink(out))
    shop.reject({"n": 1}, {"n": 2})
    out.unlink()
    shop.check = lambda item: 1 / (2 - item["n"]) and item
    with pytest.raises(PipelineExecutionError):
        shop.replay()
    del shop.check
    shop.replay()
    assert list(map(json.loads, out.read_text().splitlines())) == [{"n": 1}, {"n": 2}]


def test_an_open_file_has_no_draft_so_its_letters_may_have_been_written(shop):
    shop.wrap = lambda builder: builder.add_sink(JsonLinesSink(io.BytesIO()), "save")
    shop.reject({"n": 1}, {"n": 2})
    shop.check = lambda item: item if item["n"] == 1 else {"n": object()}
    with pytest.raises(PipelineExecutionError):
        shop.replay()
    with pytest.raises(ReplayRefusedError, match="--interrupted"):
        shop.replay()


def test_a_policy_cannot_skip_a_letter_because_the_journal_failed(tmp_path, monkeypatch):
    shop = Shop(JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl"))
    shop.options = {"policy": ResiliencePolicyBuilder().on_any().skip().build()}
    shop.reject(1)
    outages, fsync = [OSError(28, "No space left on device")], os.fsync

    def failing_once(descriptor):
        if outages:
            raise outages.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_once)
    with pytest.raises(PipelineExecutionError, match="No space left"):
        shop.replay()
    assert shop.saved == []
    shop.replay(interrupted="repeat")
    assert shop.saved == [1]


def test_a_version_1_journal_opens_whole(tmp_path):
    shop = Shop(JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl"))
    shop.reject(1, 2)
    first = next(stored_letters(shop.letters)).id
    (tmp_path / "rejects.jsonl.replayed").write_text(
        f'{{"version":1,"id":"{first}","fate":"saved"}}\n'
    )
    assert shop.replay().already_replayed == 1
    assert shop.saved == [2]


UNLOADING = """
import sys, npipeline
from letter_shop import Shop

for number in range(2):
    loaded = set(sys.modules)
    from fractions import Fraction
    shop = Shop(npipeline.JsonLinesDeadLetterSink(f"{sys.argv[1]}/{number}"))
    shop.reject(Fraction(1, 3))
    shop.replay()
    assert shop.saved == [Fraction(1, 3)]
    for name in set(sys.modules) - loaded:
        del sys.modules[name]
"""


def test_a_replay_works_after_its_modules_were_unloaded_as_pytester_does(tmp_path):
    command = [sys.executable, "-c", UNLOADING, tmp_path]
    assert subprocess.run(command, cwd=os.path.dirname(__file__)).returncode == 0


@dataclass(frozen=True)
class Frozen(ValueError):
    code: int


class Mute(ValueError):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "parts"),
    [
        (Frozen(7), ["7"]),
        (Mute(), []),
        (
            ExceptionGroup("both", [ValueError("a"), ExceptionGroup("in", [Mute()])]),
            ["both", "ValueError: a", "Mute"],
        ),
    ],
    ids=["frozen", "mute", "group"],
)
def test_an_awkward_error_is_recorded(shop, error, parts):
    shop.error = error
    shop.reject(1)
    [letter] = read_dead_letters(shop.letters)
    assert letter.error.type_name == type(error).__name__
    assert all(part in str(letter.error) for part in parts)


async def test_letters_in_memory_go_through_the_real_replay_unencoded(tmp_path):
    shop, item = Shop(InMemoryDeadLetterSink()), object()
    shop.items, shop.down = [item, 2], True
    await PipelineRunner().run_async(shop.define)
    letters = MemoryLetters(shop.letters.letters)
    shop.down, shop.lost = False, [2]

    with pytest.raises(PipelineExecutionError):
        await replay_dead_letters_async(shop.define, letters, PipelineContext())
    assert (shop.saved, letters.fates) == ([item, 2], [Fate.SAVED, None])
    with pytest.raises(ReplayRefusedError, match="--interrupted"):
        await replay_dead_letters_async(shop.define, letters)

    real = JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl")
    check_storable(real, letters.letters[1])
    check_storable(shop.letters, letters.letters[0])
    with pytest.raises(DeadLetterFileError, match=r"item is a builtins\.object"):
        check_storable(real, letters.letters[0])
    assert list(tmp_path.iterdir()) == []
