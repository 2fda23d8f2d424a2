"""A replay adds its rows to a local CSV or JSON Lines file, in one rename."""

import os

import pytest

from npipeline import (
    Checkpoint,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    replay_dead_letters,
)
from npipeline import connectors as c
from npipeline.extend.checkpoints import MemoryStore

REJECT = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()


class Export:
    """Has run once, with the rows 2 and 4 dead-lettered. All its runs share one sink object."""

    def __init__(self, folder, name="out.csv", format="Csv", shape="plain", **options):
        self.path, self.letters = folder / name, folder / "rejects.jsonl"
        self.format, self.shape, self.options = format, shape, options
        self.sink = getattr(c, f"{format}Sink")(self.path)
        self.run(rejecting="24")

    def pipeline(self, builder, context):
        def check(row):
            if row["id"] in self.rejecting:
                raise ValueError("down")
            self.on_row(row["id"], context)
            return row

        def child(builder, context):
            start = builder.add_composite_input()
            builder.connect(start, builder.add_composite_output())
            builder.connect(start, builder.add_sink(self.sink, "save", **self.options))

        nodes = [
            builder.add_source([{"id": id} for id in "1234"], "read"),
            builder.add_transform(check, "check", policy=REJECT, idempotent=True),
        ]
        if self.shape == "composite":
            nodes += [builder.add_composite(child, "inner"), builder.add_sink(lambda row: None)]
        else:
            nodes += [builder.add_batch(2)] if self.shape == "batch" else []
            nodes += [builder.add_sink(self.sink, "save", **self.options)]
        builder.connect(*nodes)

    def run(self, rejecting=""):
        self.rejecting, self.on_row = rejecting, lambda id, context: None
        context = PipelineContext(dead_letter_sink=JsonLinesDeadLetterSink(self.letters))
        PipelineRunner().run(self.pipeline, context)

    def replay(self, on_row=lambda id, context: None, **options):
        self.rejecting, self.on_row = "", on_row
        return replay_dead_letters(self.pipeline, self.letters, **options)

    def ids(self):
        assert not [*self.path.parent.glob(".npipeline-*")]
        path = self.path.parent if "{part}" in self.path.name else self.path
        options = {"pattern": "out-*"} if path.is_dir() else {}
        source = getattr(c, f"{self.format}Source")(path, **options)
        return "".join(row["id"] for row in source.open_stream(PipelineContext()))


@pytest.mark.parametrize("name", ["out", "out.gz"])
@pytest.mark.parametrize("format", ["Csv", "JsonLines"])
def test_a_replay_adds_its_rows_once_and_the_next_run_replaces_them(tmp_path, format, name):
    export = Export(tmp_path, name, format)
    export.replay()
    assert export.ids() == "1324"
    assert export.replay().already_replayed == 2
    export.run()
    assert export.ids() == "1234"


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"note,id\r\nx,1", b"note,id\r\nx,1\r\n,2\r\n,4\r\n"), (b"\n", b"id\r\n2\r\n4\r\n")],
)
def test_the_rows_follow_the_files_own_header(tmp_path, old, new):
    export = Export(tmp_path)
    export.path.write_bytes(old)
    export.replay()
    assert export.path.read_bytes() == new


@pytest.mark.parametrize(("name", "format"), [("o", "Json"), ("o", "Parquet"), ("o.zip", "Csv")])
def test_other_files_are_refused(tmp_path, name, format):
    export = Export(tmp_path, name, format)
    with pytest.raises(ReplayRefusedError, match="'save' would replace"):
        export.replay()
    assert export.ids() == "13"


def test_a_failed_replay_adds_nothing_and_can_simply_be_run_again(tmp_path):
    def fail(id, context):
        if id == "4":
            raise KeyError("boom")

    export = Export(tmp_path)
    with pytest.raises(PipelineExecutionError, match="boom"):
        export.replay(fail)
    assert export.ids() == "13"
    export.replay()
    assert export.ids() == "1324"


def test_a_stopped_replay_adds_the_rows_so_far(tmp_path):
    export = Export(tmp_path)
    export.replay(lambda id, context: context.request_stop())
    assert export.ids().startswith("132")
    export.replay()
    assert export.ids() == "1324"


def test_a_file_that_another_writer_replaces_is_not_overwritten(tmp_path):
    export = Export(tmp_path)
    with pytest.raises(PipelineExecutionError, match="Something else changed"):
        export.replay(lambda id, context: export.path.write_text("other,id\n,9\n"))
    assert export.ids() == "9"
    export.replay(interrupted="repeat")
    assert export.ids() == "924"


@pytest.mark.parametrize(
    "options",
    [{}, {"shape": "batch"}, {"shape": "composite"}, {"idempotent": True}, {"name": "out-{part}"}],
    ids=str,
)
@pytest.mark.parametrize("answer", ["skip", "repeat"])
def test_after_a_crash_at_the_rename_the_next_replay_asks(tmp_path, monkeypatch, options, answer):
    export, replace = Export(tmp_path, **options), os.replace

    def crash(old, new):
        if answer == "skip":
            replace(old, new)
        raise OSError("crash")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", crash)
        with pytest.raises(PipelineExecutionError, match="crash"):
            export.replay()
    with pytest.raises(ReplayRefusedError, match=r"save'.*interrupted") as refusal:
        export.replay()
    assert "idempotent=True" not in str(refusal.value)
    export.replay(interrupted=answer)
    assert export.ids() == "1324"


class Nights:
    """Runs jobs under one checkpoint. Each writes the file that it is given the name of."""

    def __init__(self, folder, source):
        self.folder, self.source, self.store = folder, source, MemoryStore()
        self.letters = folder / "rejects.jsonl"

    def pipeline(self, builder, context):
        def check(n):
            if n in context.parameters["rejecting"]:
                raise ValueError("down")
            return {"n": n}

        builder.connect(
            builder.add_source(self.source, "read"),
            builder.add_transform(check, "check", policy=REJECT, idempotent=True),
            builder.add_sink(c.CsvSink(self.folder / context.parameters["file"]), "save"),
        )

    def context(self, file="out.csv", rejecting=()):
        return PipelineContext(
            {"file": file, "rejecting": rejecting},
            checkpoint=Checkpoint(self.store),
            dead_letter_sink=JsonLinesDeadLetterSink(self.letters),
        )

    def run(self, **parameters):
        return PipelineRunner().run(self.pipeline, self.context(**parameters))

    def replay(self, **options):
        replay_dead_letters(self.pipeline, self.letters, self.context(), **options)
        return "".join((self.folder / "out.csv").read_text().split()[1:])


def test_a_row_that_a_later_job_has_written_is_not_added_again(tmp_path):
    nights = Nights(tmp_path, [1, 2, 3])
    nights.run(rejecting=[2])
    last = nights.run(rejecting=[3])

    with pytest.raises(ReplayRefusedError, match=r"older than the last job.*--allow save"):
        nights.replay()
    assert nights.replay(runs=[last.run_id]) == "123"
    assert nights.replay(allow=["save"]) == "1232"


def test_a_later_job_that_wrote_another_file_is_no_obstacle(tmp_path):
    nights = Nights(tmp_path, [1, 2, 3])
    nights.run(rejecting=[2])
    nights.run(file="other.csv")
    assert nights.replay() == "132"


def test_a_later_job_that_only_added_new_rows_is_no_obstacle(tmp_path):
    def two_more(*, position):
        for n in range(position or 0, (position or 0) + 2):
            yield n + 1
            yield Position(n + 1)

    nights = Nights(tmp_path, two_more)
    nights.run(rejecting=[2])
    nights.run()
    assert nights.replay() == "1342"
