"""A run that has lost its lock does no harm, and an older copy of the store doubles no row."""

import fcntl
import hashlib
import json
import multiprocessing
import os
import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from npipeline import (
    Checkpoint,
    CheckpointError,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    hookimpl,
    read_dead_letters,
    replay_dead_letters,
)
from npipeline.connectors import JsonLinesSink, SqlSink
from npipeline.extend import Participant, require_lock
from npipeline.extend.checkpoints import MemoryStore, list_jobs, reset_job

ROWS = [{"n": n} for n in range(10)]
REJECT = ResiliencePolicyBuilder().on(KeyError).dead_letter().build()


class Crash(BaseException):
    pass


def crash():
    raise Crash


class AtStep:
    """Calls `action` once, just before the nth time of a checkpoint's step."""

    def __init__(self, step, action, nth=1):
        self.step, self.action, self.left = step, action, nth

    @hookimpl
    def npipeline_checkpoint_step(self, step):
        self.left -= step == self.step
        if (step, self.left) == (self.step, 0):
            self.action()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(sink, *plugins, rows=ROWS, at=None, store="ck.db", letters=None, source=None, **options):
    """`at` is `(n, action)`: the action is called just before the row n reaches the sink."""

    def watch(row):
        if at and row == {"n": at[0]}:
            at[1]()
        return row

    def job(builder, context):
        builder.connect(
            builder.add_source(rows, "read", **(source or {})),
            builder.add_transform(watch),
            builder.add_sink(sink, "save", **options),
        )

    context = PipelineContext(checkpoint=Checkpoint(store, every_items=2), dead_letter_sink=letters)
    return PipelineRunner(plugins=plugins).run(job, context)


def crashed(*arguments, **options):
    with pytest.raises(Crash):
        run(*arguments, **options)


def feed(count):
    def source(*, position):
        for n in range(position or 0, count):
            yield ROWS[n]
            yield Position(n + 1)

    return source


def lose_the_lock():
    [lock] = Path().glob("ck.db.*.lock")
    lock.unlink()


def taken_over_by(successor):
    """What happens while a run is paused: it loses its lock, and `successor` runs."""

    def pause():
        lose_the_lock()
        with ThreadPoolExecutor(1) as other:
            other.submit(successor).result()

    return pause


def loses_its_lock():
    return pytest.raises(CheckpointError, match="lost its lock")


def published():
    files = sorted(Path().glob("out*"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def stored(db):
    return db.do("SELECT n FROM t ORDER BY n")


@pytest.fixture
def other_process(monkeypatch):
    """Lets two runs in this process write one file, as those of two processes could."""

    class Forgetful(set):
        def add(self, identity):
            pass

    monkeypatch.setattr("npipeline.connectors._files.file_outputs._being_written", Forgetful())


@pytest.mark.parametrize("in_composite", [False, True])
def test_a_woken_run_does_not_upsert_over_its_successor(db, in_composite):
    def load(name, pause=None):
        def child(builder, context):
            rows = builder.add_composite_input()
            builder.connect(rows, builder.add_sink(SqlSink(db.url, "people", upsert_on="id")))
            builder.connect(rows, builder.add_composite_output())

        def fetch(key):
            if pause:
                pause()
            return {"id": key, "name": name}

        def job(b, context):
            start = b.add_source([1]), b.add_transform(fetch)
            if in_composite:
                b.connect(*start, b.add_composite(child), b.add_sink(len))
            else:
                b.connect(*start, b.add_sink(SqlSink(db.url, "people", upsert_on="id")))

        PipelineRunner().run(job, PipelineContext(checkpoint="ck.db"))

    with pytest.raises(PipelineExecutionError, match="lost its lock"):
        load("stale", taken_over_by(lambda: load("fresh")))
    assert db.do("SELECT name FROM people") == [{"name": "fresh"}]


def test_an_upsert_is_not_committed_once_the_stores_connection_has_ended(postgres_url, sqlite):
    def end_the_connection():
        with sa.create_engine(postgres_url, poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid <> "
                "pg_backend_pid() AND application_name = current_setting('application_name')"
            )

    sqlite.do("CREATE TABLE t (n INT PRIMARY KEY)")
    with loses_its_lock():
        run(SqlSink(sqlite.url, "t", upsert_on="n"), store=postgres_url, at=(2, end_the_connection))
    assert stored(sqlite) == ROWS[:2]


@pytest.mark.parametrize("target", ["out", "out-{part}"])
@pytest.mark.usefixtures("other_process")
def test_a_run_that_is_paused_as_it_clears_drafts_leaves_its_successors(target, monkeypatch):
    # The successor ends with a draft that only its checkpoint knows.
    pauses = [taken_over_by(lambda: crashed(JsonLinesSink(target), AtStep("commit", crash, 2)))]
    list_folder = os.listdir

    def list_late(path):
        if pauses:
            pauses.pop()()
        return list_folder(path)

    crashed(JsonLinesSink(target), at=(3, crash))
    arm = AtStep("commit", lambda: monkeypatch.setattr(os, "listdir", list_late))
    with loses_its_lock():
        run(JsonLinesSink(target), arm)
    assert not pauses
    run(JsonLinesSink(target))
    assert published() == ROWS


def test_a_woken_run_neither_commits_nor_acknowledges():
    events = []

    class Publishing(Participant):
        def __call__(self, row):
            pass

        def commit(self, finished):
            events.append("commit")

    source = {"on_settled": lambda row, fate: events.append("acknowledge")}
    for step, expected in (("commit", []), ("acknowledge", ["commit"])):
        with loses_its_lock():
            run(Publishing(), AtStep(step, lose_the_lock), source=source)
        assert events == expected
        reset_job("ck.db", "job")


def test_a_woken_run_does_not_repeat_the_acknowledgements_of_an_earlier_run():
    acknowledged = []
    options = {"rows": feed(4), "source": {"on_settled": lambda *both: acknowledged.append(both)}}
    crashed(len, AtStep("acknowledge", crash), **options)
    with loses_its_lock():
        run(len, AtStep("acknowledge", lose_the_lock), **options)
    assert acknowledged == []


LETTERS = {
    "file": lambda: JsonLinesDeadLetterSink("letters"),
    "table": lambda: SqlDeadLetterSink("letters", "rejects"),
}


def reject(row):
    raise KeyError


@pytest.mark.parametrize("kind", LETTERS)
def test_a_run_that_is_paused_before_it_writes_letters_writes_none(kind):
    letters = LETTERS[kind]()
    write = letters._write
    letters._write = lambda *arguments: (lose_the_lock(), write(*arguments))
    with loses_its_lock():
        run(reject, letters=letters, policy=REJECT)
    assert list(read_dead_letters(LETTERS[kind]())) == []
    run(reject, letters=LETTERS[kind](), policy=REJECT)
    assert [letter.item for letter in read_dead_letters(LETTERS[kind]())] == ROWS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_take_the_lock_for_lost():
    def fork(row):
        worker = multiprocessing.get_context("fork").Process(target=require_lock)
        worker.start()
        worker.join()
        codes.append(worker.exitcode)

    codes = []
    run(fork, rows=ROWS[:1])
    assert codes == [0]


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr("npipeline.extend.databases.Database.lock_waits", (0.01, 0.02))
    monkeypatch.setattr("npipeline._storage.files.WARN_AFTER_SECONDS", 0.01)
    monkeypatch.setattr("npipeline._storage.files.GIVE_UP_AFTER_SECONDS", 0.02)


@pytest.mark.usefixtures("short_waits")
def test_a_run_says_that_it_waits_for_a_transaction_and_gives_up(db, caplog):
    impatient = {
        "sqlite": {"timeout": "0.01"},
        "mysql": {"init_command": "SET innodb_lock_wait_timeout = 0"},
    }
    url = db.url.update_query_dict(impatient.get(db.kind, {}))
    with db.engine.begin() as paused:
        paused.exec_driver_sql("INSERT INTO people VALUES (1, 'stale')")
        with pytest.raises(PipelineExecutionError, match="an earlier run which is paused"):
            run(SqlSink(url, "people", upsert_on="id"), rows=[{"id": 1, "name": "fresh"}])
    assert "still waiting" in caplog.text
    run(SqlSink(url, "people", upsert_on="id"), rows=[{"id": 1, "name": "fresh"}])
    assert db.do("SELECT name FROM people") == [{"name": "fresh"}]


@pytest.mark.usefixtures("short_waits")
def test_a_run_says_that_it_waits_for_a_dead_letter_file_and_gives_up(caplog):
    with open("letters", "ab") as paused:
        fcntl.flock(paused, fcntl.LOCK_EX)
        with pytest.raises(PipelineExecutionError, match="Another process has locked"):
            run(reject, letters=LETTERS["file"](), policy=REJECT)
    assert "Waiting to write dead letters" in caplog.text


def test_a_store_that_a_paused_run_keeps_locked_is_named_as_such(monkeypatch):
    monkeypatch.setattr("npipeline._storage.sqlite_store._BUSY_SECONDS", 0)
    run(len)
    with closing(sqlite3.connect("ck.db")) as paused:
        paused.execute("BEGIN EXCLUSIVE")
        with pytest.raises(CheckpointError, match="a run that was paused while it saved"):
            run(len)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("SET synchronous_commit = off", "on 5s 1min"),
        ("SET synchronous_commit = remote_apply", "remote_apply 5s 1min"),
        ("SET lock_timeout = '9s'", "on 9s 1min"),
    ],
)
def test_a_commit_under_a_checkpoint_is_durable_and_limited(given, expected, any_postgres):
    db = any_postgres
    db.do(f"ALTER ROLE current_user {given}")
    db.do("""CREATE TABLE t (n INT, settings TEXT DEFAULT concat_ws(' ',
        current_setting('synchronous_commit'), current_setting('lock_timeout'),
        current_setting('idle_in_transaction_session_timeout')))""")
    run(SqlSink(db.url, "t"), rows=ROWS[:1])
    assert db.do("SELECT settings FROM t") == [{"settings": expected}]


def test_the_store_and_a_dead_letter_table_commit_durably(postgres):
    postgres.do("ALTER ROLE current_user SET synchronous_commit = off")
    options = {"store": postgres.url, "letters": SqlDeadLetterSink(postgres.url, "rejects")}
    run(len, **options)
    for table in ("rejects", "npipeline_checkpoints"):
        postgres.do(
            f"ALTER TABLE {table} ADD CHECK (current_setting('synchronous_commit') = 'on') NOT VALID"
        )
    run(reject, policy=REJECT, **options)
    assert len(postgres.do("SELECT * FROM rejects")) == len(ROWS)


@pytest.fixture(params=["parts", "sqlite", "postgres", "mariadb"])
def target(request):
    """What makes a sink that would take a row twice, and what gives its rows."""
    if request.param == "parts":
        return lambda: JsonLinesSink("out-{part}"), published
    db = request.getfixturevalue(request.param)
    db.do("CREATE TABLE t (n INT)")
    return lambda: SqlSink(db.url, "t"), lambda: stored(db)


@contextmanager
def then_refused_from_an_older_store(sink, rows_in, match="does not know of", **options):
    """Puts back the store as it was before the block, and in the end the latest one."""
    shutil.copy("ck.db", "older")
    yield
    shutil.copy("ck.db", "latest")
    shutil.copy("older", "ck.db")
    before = rows_in()
    with pytest.raises(CheckpointError, match=match):
        run(sink(), AtStep("commit", crash), **options)  # refused before anything is done
    assert rows_in() == before
    shutil.copy("latest", "ck.db")


@pytest.mark.parametrize("first_crash", [0, 3])
def test_an_older_copy_of_an_unfinished_job_is_refused(target, first_crash):
    sink, rows_in = target
    crashed(sink(), at=(first_crash, crash))
    with then_refused_from_an_older_store(sink, rows_in):
        crashed(sink(), at=(7, crash))
    run(sink())
    assert rows_in() == ROWS


@pytest.mark.parametrize("empty_batches", [0, 4])  # with some, the copy has no waiting part
def test_an_older_copy_is_refused_once_the_job_has_finished(target, empty_batches):
    (sink, rows_in), rows = target, [*ROWS[:2], *[[]] * empty_batches, *ROWS[2:]]
    crashed(sink(), rows=rows, at=(3, crash))
    with then_refused_from_an_older_store(sink, rows_in, "older copy", rows=rows):
        run(sink(), rows=rows)
    assert rows_in() == ROWS


def check_an_incremental_load(sink, rows_in):
    for count in (2, 4):
        run(sink(), rows=feed(count))
        with then_refused_from_an_older_store(sink, rows_in, rows=feed(10)):
            run(sink(), rows=feed(count + 2))
    run(sink(), rows=feed(10))
    assert rows_in() == ROWS
    reset_job("ck.db", "job")
    run(sink(), rows=feed(10))


@pytest.mark.slow
def test_an_incremental_load_is_refused_from_the_store_of_an_earlier_job(target):
    check_an_incremental_load(*target)


def test_a_file_is_not_added_to_from_the_store_of_an_earlier_job():
    check_an_incremental_load(lambda: JsonLinesSink("out"), published)
    assert len(list(Path().glob(".*"))) == 1


def test_a_last_part_that_its_reader_took_does_not_block_the_resume():
    crashed(JsonLinesSink("out-{part}"), AtStep("finish", crash), rows=ROWS[:3])
    assert published() == ROWS[:3]
    for part in Path().glob("out*"):
        part.unlink()
    run(JsonLinesSink("out-{part}"), rows=ROWS[:3])
    assert os.listdir() == ["ck.db"]


@pytest.mark.parametrize("was_taken", [False, True])
def test_a_part_that_version_0_2_0_published_is_known(was_taken):
    crashed(JsonLinesSink("out-{part}"), at=(3, crash))
    with Checkpoint("ck.db").store.lock("job") as lease:
        record = json.loads(lease.data.splitlines()[1])
        state = record["states"]["save"]["state"]
        del state["marked"]
        body = json.dumps(record).encode()
        head = json.dumps({"version": 1, "sha256": hashlib.sha256(body).hexdigest()})
        lease.save(head.encode() + b"\n" + body)
    [mark], [part] = Path().glob(".*.published"), Path().glob("out*")
    mark.unlink()
    if was_taken:
        [(_, (draft, *_))] = state["waiting"]
        Path(f"{draft}.published").touch()
        part.unlink()
    run(JsonLinesSink("out-{part}"))
    assert (published(), list(Path().glob(".*"))) == (ROWS[2 * was_taken :], [])


def test_a_failure_to_clean_up_does_not_fail_a_finished_job(caplog):
    class Untidy(Participant):
        def __call__(self, row):
            pass

        def clean_up(self):
            raise OSError("read-only")

    run(Untidy())
    assert "'save' could not clean up" in caplog.text


class LosingTheLastReply(MemoryStore):
    """Its leases have no `check`, as those of a user's own store need not."""

    def __init__(self, saves):
        super().__init__()
        self.saves = saves

    @contextmanager
    def lock(self, name):
        store = self

        class Lease:
            def save(self, data):
                is_last = b'"finished"' in data
                if store.saves or not is_last:
                    real.save(data)
                if is_last:
                    raise CheckpointError("the connection was lost")

        with super().lock(name) as real:
            Lease.data = real.data
            yield Lease()


def test_a_run_finds_out_that_its_last_save_took_effect():
    assert run(len, store=LosingTheLastReply(saves=True)).nodes["save"].emitted == len(ROWS)


def test_a_last_save_that_cannot_be_confirmed_warns_against_a_blind_rerun():
    store = LosingTheLastReply(saves=False)
    with pytest.raises(CheckpointError, match=r"may have been saved.*only if it is unfinished"):
        run(len, store=store)
    assert list_jobs(store)[0].phase == "publishing"


def test_a_run_whose_job_was_finished_by_its_successor_does_not_ask_for_a_rerun():
    report = run(len, AtStep("finish", taken_over_by(lambda: (run(len), run(len)))))
    assert report.nodes["save"].emitted == len(ROWS)


@pytest.mark.parametrize("kind", LETTERS)
def test_stores_and_dead_letters_are_created_for_their_owner_only(kind):
    modes = {}

    def look(row):
        modes.update({file.name: stat.S_IMODE(file.stat().st_mode) for file in Path().iterdir()})

    def job(builder, context):
        builder.connect(builder.add_source(ROWS), builder.add_sink(look, "save"))

    umask = os.umask(0o022)
    try:
        run(lambda row: reject(look(row)), rows=ROWS[:1], letters=LETTERS[kind](), policy=REJECT)
        replay_dead_letters(job, LETTERS[kind]())
    finally:
        os.umask(umask)
    assert len(modes) == 4  # the store and the letters, a lock file, and a journal or another lock
    assert set(modes.values()) == {0o600}
    os.chmod("ck.db", 0o660)
    run(len)
    assert stat.S_IMODE(os.stat("ck.db").st_mode) == 0o660
