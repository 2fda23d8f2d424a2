import operator
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest

from npipeline import (
    ConfigurationError,
    DeadLetterFileError,
    FailedItem,
    Fate,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    SinkNode,
    UnknownNodeError,
    read_dead_letters,
    replay_dead_letters,
    replay_dead_letters_async,
)
from npipeline.connectors import CsvSink, CsvSource, SqlSink

REJECT = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()


class World:
    """Each step adds its name to the item, unless `broken` has an error for the result."""

    def __init__(self, path):
        self.path = path
        self.broken = {}
        self.reads = 0
        self.saved = []

    def step(self, builder, name):
        def step(item):
            if f"{item} {name}" in self.broken:
                raise self.broken[f"{item} {name}"]
            return f"{item} {name}"

        return builder.add_transform(step, name, policy=REJECT)

    def source(self, builder, items="123", name="read"):
        def read():
            self.reads += 1
            return list(items)

        return builder.add_source(read, name)

    def sink(self, builder, name="save"):
        return builder.add_sink(self.saved.append, name)

    def line(self, *middle, sink=None):
        """Source, step `a`, the nodes that `middle` adds, sink."""

        def pipeline(builder, context):
            builder.connect(
                self.source(builder),
                self.step(builder, "a"),
                *(add(builder) for add in middle),
                self.sink(builder) if sink is None else builder.add_sink(sink(), "save"),
            )

        return pipeline

    def first_run(self, definition, *broken):
        self.broken = dict.fromkeys(broken, ValueError("down"))
        context = PipelineContext(dead_letter_sink=JsonLinesDeadLetterSink(self.path))
        PipelineRunner().run(definition, context)
        self.broken, self.reads = {}, 0
        self.saved.clear()

    def replay(self, definition, context=None, **options):
        return replay_dead_letters(definition, self.path, context, **options)

    def letters(self):
        return [(each.decision_node_id, each.item) for each in read_dead_letters(self.path)]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "rejects.jsonl")


def fates(report):
    return {fate: count for fate, count in report.fates.items() if count}


def nested(world, outer_whole=False, inner_whole=False, policy=None):
    def inner(builder, context):
        start = builder.add_composite_input(whole_stream=inner_whole)
        steps = world.step(builder, "c"), world.step(builder, "d")
        builder.connect(start, *steps, builder.add_composite_output())

    def outer(builder, context):
        builder.connect(
            builder.add_composite_input(whole_stream=outer_whole),
            world.step(builder, "b"),
            builder.add_composite(inner, "inner"),
            world.step(builder, "e"),
            builder.add_composite_output(),
        )

    return world.line(
        lambda builder: builder.add_composite(outer, "outer", policy=policy),
        lambda builder: world.step(builder, "f"),
    )


@pytest.mark.parametrize("outer_whole", [False, True])
@pytest.mark.parametrize("inner_whole", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        ["1 a"],
        ["1 a b c d"],
        ["1 a b c d e f"],
        ["1 a", "2 a b c d", "3 a b c d e"],
        ["1 a b", "2 a b c", "3 a b c d"],
    ],
)
def test_each_letter_goes_through_its_node_and_all_after_it_once(
    world, outer_whole, inner_whole, broken
):
    pipeline = nested(world, outer_whole, inner_whole)
    world.first_run(pipeline, *broken)
    before = world.path.read_bytes()

    report = world.replay(pipeline)

    assert sorted(world.saved) == [f"{item[0]} a b c d e f" for item in broken]
    assert fates(report) == {Fate.SAVED: len(broken)}
    assert world.reads == 0
    assert world.path.read_bytes() == before


def test_the_report_has_the_letters_and_the_nodes_that_ran(world):
    pipeline = world.line(lambda builder: world.step(builder, "b"))
    world.first_run(pipeline, "2 a b")
    nodes = world.replay(pipeline).run.nodes
    assert {name: node.emitted for name, node in nodes.items()} == {
        "(dead letters)": 1,
        "b": 1,
        "save": 1,
    }


def test_a_letter_that_fails_again_is_kept_and_only_it_is_replayed_next(world):
    pipeline = nested(world)
    world.first_run(pipeline, "1 a b c", "2 a b c")
    before = world.path.read_bytes()
    world.broken = {"2 a b c": ValueError("still down")}

    assert fates(world.replay(pipeline)) == {Fate.SAVED: 1, Fate.DEAD_LETTERED: 1}
    assert world.path.read_bytes().startswith(before)
    assert world.letters()[2:] == [("outer::inner::c", "2 a b")]

    world.broken = {}
    assert world.replay(pipeline).already_replayed == 2
    assert world.replay(pipeline).run is None
    assert world.saved == ["1 a b c d e f", "2 a b c d e f"]


def test_again_repeats_settled_letters(world):
    world.first_run(world.line(), "1 a")
    world.replay(world.line())
    world.replay(world.line(), again=True)
    assert world.saved == ["1 a", "1 a"]


def test_a_nested_letter_that_an_outer_policy_rejects_stays_a_letter_for_its_node(world):
    pipeline = nested(world, policy=ResiliencePolicyBuilder().on(KeyError).dead_letter().build())
    world.first_run(pipeline, "1 a b c", "2 a")
    world.broken = {"1 a b c d e": KeyError(), "2 a b": KeyError()}

    world.replay(pipeline)
    assert sorted(world.letters()[2:]) == [("outer", "2 a"), ("outer::inner::c", "1 a b")]

    world.broken = {}
    world.replay(pipeline)
    assert sorted(world.saved) == ["1 a b c d e f", "2 a b c d e f"]


def test_the_pipelines_own_sink_gets_new_letters_and_is_opened_once(world):
    events = []

    class Opened(InMemoryDeadLetterSink):
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *details):
            events.append([letter.item for letter in self.letters])

    world.first_run(nested(world), "1 a b c")
    world.broken = {"1 a b c": ValueError()}
    world.replay(nested(world), PipelineContext(dead_letter_sink=Opened()))
    assert events == ["enter", ["1 a b"]]


def test_a_failed_replay_carries_on_where_it_ended(world):
    pipeline = world.line()
    world.first_run(pipeline, "1 a", "2 a", "3 a")
    world.broken = {"2 a": KeyError()}
    with pytest.raises(PipelineExecutionError):
        world.replay(pipeline)

    world.broken = {}
    world.replay(pipeline, interrupted="repeat")
    assert world.saved == ["1 a", "2 a", "3 a"]


async def test_a_stopped_replay_leaves_its_letters_unfinished(world):
    context = PipelineContext(dead_letter_sink=JsonLinesDeadLetterSink(world.path))
    world.broken = {"1 a": ValueError()}
    await PipelineRunner().run_async(world.line(), context)

    context.request_stop()
    report = await replay_dead_letters_async(world.line(), world.path, context)

    assert report.run.stopped
    assert fates(report) == {Fate.UNFINISHED: 1}


def test_other_branches_are_neither_fed_nor_opened(world, tmp_path):
    def pipeline(builder, context):
        source = world.source(builder, [{"n": 1}])
        builder.connect(source, builder.add_sink(CsvSink(tmp_path / "all.csv")))
        builder.connect(source, world.step(builder, "a"), world.sink(builder))

    world.first_run(pipeline, "{'n': 1} a")
    world.replay(pipeline)
    assert world.saved == ["{'n': 1} a"]
    assert (tmp_path / "all.csv").read_text().split() == ["n", "1"]


def test_a_letter_on_a_side_branch_of_a_child_does_not_come_out_of_it(world):
    def child(builder, context):
        start = builder.add_composite_input()
        builder.connect(start, builder.add_composite_output())
        builder.connect(start, world.step(builder, "audit"), world.sink(builder))

    pipeline = world.line(lambda builder: builder.add_composite(child))
    world.first_run(pipeline, "1 a audit")
    world.replay(pipeline)
    assert world.saved == ["1 a audit"]


def test_a_split_batch_returns_as_a_batch(world):
    def save(batch):
        if world.broken and "2" in batch:
            raise ValueError
        world.saved.append(batch)

    def pipeline(builder, context):
        split = ResiliencePolicyBuilder().on_any().split(then="dead_letter").build()
        sink = builder.add_sink(save, policy=split)
        builder.connect(world.source(builder), builder.add_batch(3), sink)

    world.first_run(pipeline, "anything")
    world.replay(pipeline)
    assert world.saved == [["2"]]


def test_what_a_source_could_not_read_is_never_fed_downstream(world):
    def pipeline(builder, context):
        rows = ["1", FailedItem({"line": 3, "text": "a,,"}, ValueError())]
        source = builder.add_source(rows, "read", policy=REJECT)
        builder.connect(source, world.step(builder, "a"), world.sink(builder))

    world.first_run(pipeline, "1 a")
    assert world.replay(pipeline).from_sources == 1
    assert world.saved == ["1 a"]
    with pytest.raises(ReplayRefusedError, match="'read' is a source"):
        world.replay(pipeline, nodes=["read"])


def test_a_remote_file_sink_never_replaces_the_first_runs_output(world, tmp_path):
    def saving_to(name):
        return world.line(
            lambda builder: builder.add_transform(lambda item: {"item": item}),
            sink=lambda: CsvSink(f"memory://{tmp_path / name}"),
        )

    world.first_run(saving_to("out.csv"), "2 a")
    with pytest.raises(ReplayRefusedError, match=r"'save' would replace .*out\.csv"):
        world.replay(saving_to("out.csv"), allow=["save"])
    world.replay(saving_to("more.csv"))

    for name, expected in {"out.csv": ["1 a", "3 a"], "more.csv": ["2 a"]}.items():
        rows = CsvSource(f"memory://{tmp_path / name}").open_stream(PipelineContext())
        assert [row["item"] for row in rows] == expected


def test_a_sql_sink_adds_the_letters_to_its_table(world, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("create table items (item text)")
        pipeline = world.line(
            lambda builder: builder.add_transform(lambda item: {"item": item}),
            sink=lambda: SqlSink(f"sqlite:///{tmp_path / 'db'}", "items"),
        )
        world.first_run(pipeline, "2 a")
        world.replay(pipeline)
        assert list(database.execute("select * from items")) == [("1 a",), ("3 a",), ("2 a",)]


def test_a_users_sink_that_is_opened_for_each_run_needs_consent(world):
    class Collect(SinkNode):
        async def consume(self, items, context):
            world.saved += [item async for item in items]

    pipeline = world.line(sink=Collect)
    world.first_run(pipeline, "2 a")
    with pytest.raises(ReplayRefusedError, match=r"may replace .*--allow save"):
        world.replay(pipeline)
    world.replay(pipeline, allow="save")
    assert world.saved == ["2 a"]


def totalling(world, whole_stream):
    def total(builder, context):
        builder.connect(
            builder.add_composite_input(whole_stream=whole_stream),
            builder.add_aggregate("sum", initial="", accumulate=operator.add),
            builder.add_composite_output(),
        )

    return world.line(lambda builder: builder.add_composite(total, "total"))


def test_a_total_over_only_the_letters_needs_consent(world):
    pipeline = totalling(world, whole_stream=True)
    world.first_run(pipeline, "2 a")
    with pytest.raises(ReplayRefusedError, match="'total::sum' works on the whole stream"):
        world.replay(pipeline)
    world.replay(pipeline, allow=["total"])
    assert world.saved == [(None, "2 a")]


def test_a_total_for_each_item_is_complete_and_needs_none(world):
    pipeline = totalling(world, whole_stream=False)
    world.first_run(pipeline, "2 a")
    world.replay(pipeline)
    assert world.saved == [(None, "2 a")]


def with_side_source(world, whole_stream):
    def child(builder, context):
        start, step = (
            builder.add_composite_input(whole_stream=whole_stream),
            world.step(builder, "b"),
        )
        builder.connect(start, step, builder.add_composite_output())
        builder.connect(world.source(builder, "x"), step)

    return world.line(lambda builder: builder.add_composite(child, "child"))


def test_a_source_in_a_whole_stream_child_is_not_read_again(world):
    pipeline = with_side_source(world, whole_stream=True)
    world.first_run(pipeline, "1 a")
    world.replay(pipeline)
    assert world.saved == ["1 a b"]


def test_a_source_in_a_per_item_child_is_read_only_for_items_that_never_got_there(world):
    pipeline = with_side_source(world, whole_stream=False)
    world.first_run(pipeline, "1 a", "2 a b")
    with pytest.raises(ReplayRefusedError, match="one node at a time"):
        world.replay(pipeline)

    assert world.replay(pipeline, nodes=["child::b"]).not_selected == 1
    assert world.saved == ["2 a b"]
    world.replay(pipeline)
    assert sorted(world.saved) == ["1 a b", "2 a b", "x b"]


def joining(world, how="inner", diamond=False, key=operator.itemgetter(0)):
    def pipeline(builder, context):
        first, left, right = (world.step(builder, name) for name in "alr")
        builder.connect(world.source(builder), first, left)
        builder.connect(first if diamond else world.source(builder, "12", "table"), right)
        join = builder.add_join(
            left, right, "join", left_key=key, right_key=key, how=how, policy=REJECT
        )
        builder.connect(join, world.sink(builder))

    return pipeline


@pytest.mark.parametrize(("diamond", "match", "reads"), [(False, "2 r", 1), (True, "2 a r", 0)])
def test_a_join_needs_consent_and_then_finds_its_match(world, diamond, match, reads):
    pipeline = joining(world, diamond=diamond)
    world.first_run(pipeline, "2 a")
    with pytest.raises(ReplayRefusedError, match="--allow join"):
        world.replay(pipeline)
    world.replay(pipeline, allow=["join"])
    assert (world.saved, world.reads) == ([("2 a l", match)], reads)


@pytest.mark.parametrize(
    ("options", "broken", "message"),
    [
        ({"how": "outer"}, ["2 a"], "without repeating items"),
        ({"diamond": True}, ["2 a l"], "without repeating items"),
        ({}, ["2 a", "1 r"], "both sides of the join"),
        ({"key": int}, [], "which side they came from"),
    ],
)
def test_a_join_that_would_repeat_or_miss_items_is_always_refused(world, options, broken, message):
    pipeline = joining(world, **options)
    world.first_run(pipeline, *broken)
    with pytest.raises(ReplayRefusedError, match=message):
        world.replay(pipeline, allow=["join"])
    assert world.saved == []


@pytest.mark.parametrize(
    ("idempotent", "allow", "message"),
    [
        (None, [], "would get the same items again: 'charge'"),
        (False, ["join"], "without repeating items"),
    ],
)
def test_a_replay_minds_the_effects_on_the_other_side_of_a_join(world, idempotent, allow, message):
    def pipeline(builder, context):
        left, right = (
            world.step(builder, "a"),
            builder.add_transform(str, "charge", idempotent=idempotent),
        )
        builder.connect(world.source(builder), left)
        builder.connect(world.source(builder, name="other"), right)
        join = builder.add_join(left, right, "join", left_key=min, right_key=min)
        builder.connect(join, world.sink(builder))

    world.first_run(pipeline, "2 a")
    with pytest.raises(ReplayRefusedError, match=message):
        world.replay(pipeline, allow=allow)


def test_letters_of_another_pipeline_stay_out(world):
    def renamed(builder, context):
        world.line()(builder, context)

    world.first_run(world.line(), "1 a")
    with pytest.raises(ReplayRefusedError, match="letters of 'pipeline', and none of 'renamed'"):
        world.replay(renamed)
    world.first_run(renamed, "2 a")

    assert world.replay(renamed).not_selected == 1
    world.replay(renamed, written_by="pipeline")
    assert world.saved == ["2 a", "1 a"]


@dataclass
class Order:
    id: int


def test_a_class_of_a_script_is_found_in_the_pipelines_module(world):
    def pipeline(builder, context):
        source = world.source(builder, [Order(1)])
        builder.connect(source, world.step(builder, "a"), world.sink(builder))

    world.first_run(pipeline, "Order(id=1) a")
    world.path.write_text(world.path.read_text().replace(f"{__name__}:", "__main__:"))
    world.replay(pipeline)
    assert world.saved == ["Order(id=1) a"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda line: line, "an earlier line has the same id"),
        (lambda line: line.replace('_id":"a"', '_id":"aa"'), "no node 'aa'. Did you mean 'a'"),
        (
            lambda line: line.replace('"id":"', '"id":"x').replace('"1"}', '{"$type":"date"}}'),
            "not a valid date",
        ),
    ],
)
def test_one_bad_letter_stops_the_replay_before_it_starts(world, edit, message):
    world.first_run(world.line(), "1 a")
    line = world.path.read_text()
    world.path.write_text(line + edit(line))
    with pytest.raises((DeadLetterFileError, ReplayRefusedError), match=f"line 2: .*{message}"):
        world.replay(world.line())
    assert world.saved == []


def test_two_replays_of_one_file_do_not_run_at_once(world):
    def second_replay(item):
        with pytest.raises(ReplayRefusedError, match="Another replay"):
            world.replay(world.line())
        return "refused"

    world.first_run(world.line(), "1 a")
    world.replay(world.line(lambda builder: builder.add_transform(second_replay)))
    assert world.saved == ["refused"]


def test_misuse_is_named(world):
    with pytest.raises(DeadLetterFileError, match="No such file"):
        world.replay(world.line())
    assert list(world.path.parent.iterdir()) == []

    world.first_run(world.line(), "1 a")
    with pytest.raises(UnknownNodeError, match="Did you mean 'save'"):
        world.replay(world.line(), allow=["safe"])
    with pytest.raises(ConfigurationError, match="no option 'node'"):
        world.replay(world.line(), node="a")


def test_a_journal_that_cannot_be_trusted_stops_the_replay(world):
    world.first_run(world.line(), "1 a")
    journal = world.path.with_name("rejects.jsonl.replayed")
    journal.write_text("[]\n")
    with pytest.raises(DeadLetterFileError, match="line 1: it names no dead letter"):
        world.replay(world.line())
    journal.unlink()
    journal.mkdir()
    with pytest.raises(DeadLetterFileError, match="from being replayed twice"):
        world.replay(world.line())


def test_one_runs_letters_can_be_chosen(world):
    world.first_run(world.line(), "1 a")
    world.first_run(world.line(), "1 a", "2 a")
    last_run = [*read_dead_letters(world.path)][-1].run_id

    assert world.replay(world.line(), runs=[last_run]).not_selected == 1
    assert world.saved == ["1 a", "2 a"]
    with pytest.raises(ReplayRefusedError, match="no dead letter of the run 'other'"):
        world.replay(world.line(), runs=["other"])
