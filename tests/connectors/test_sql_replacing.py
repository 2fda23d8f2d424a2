"""With `replace=True`, a table holds either its old rows or exactly those of a finished job."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    Position,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    hookimpl,
    replay_dead_letters,
)
from npipeline.connectors import HttpSource, JsonLinesSink, Pages, SqlSink, SqlSource
from npipeline.extend.checkpoints import MemoryStore, list_jobs, reset_job

OLD, NEW = [100, 101], [1, 2, 3, 4, 5]
LAST_PHASES = ("publishing", "finished")
SPLIT = ResiliencePolicyBuilder().on(sa.exc.IntegrityError).split(then="dead_letter").build()
RESTART = ResiliencePolicyBuilder().on(sa.exc.OperationalError).restart(1, Backoff.fixed(0)).build()


class Crash(BaseException):
    pass


def crash(*_):
    raise Crash


class AtStep:
    """Calls `action` just before the nth step of the checkpoints, or the nth that has this name."""

    def __init__(self, nth, name=None, action=crash):
        self.left, self.name, self.action = nth, name, action

    @hookimpl
    def npipeline_checkpoint_step(self, step):
        if self.name in (None, step):
            self.left -= 1
            if self.left == 0:
                self.action()


@pytest.fixture(params=[False, True], ids=["no checkpoint", "checkpoint"])
def store(request):
    return MemoryStore() if request.param else None


def fill(db):
    db.do("CREATE TABLE IF NOT EXISTS t (n INT NOT NULL)")
    db.do("DELETE FROM t")
    db.do("INSERT INTO t (n) VALUES (100), (101)")
    return db


def stored(db):
    return sorted(row["n"] for row in db.do("SELECT n FROM t"))


def staging(db):
    return [name for name in sa.inspect(db.engine).get_table_names() if "staging" in name]


def load(database, store=None, *plugins, rows=NEW, at=None, letters=None, policy=None, **options):
    """`at` is `(n, action)`. The action is called with the context when the number n passes."""

    def as_row(n, context):
        if at and n == at[0]:
            at[1](context)
        return n if isinstance(n, dict) else {"n": n}

    def job(builder, context):
        url = getattr(database, "url", database) if hasattr(database, "do") else database
        sink = SqlSink(url, **{"table": "t", "replace": True} | options)
        builder.connect(
            builder.add_source(rows, "read"),
            builder.add_transform(as_row),
            builder.add_sink(sink, "save", policy=policy),
        )

    checkpoint = store and Checkpoint(store, every_items=2)
    context = PipelineContext(checkpoint=checkpoint, dead_letter_sink=letters)
    return PipelineRunner(plugins=plugins).run(job, context)


def crashed(*arguments, **options):
    with pytest.raises(Crash):
        load(*arguments, **options)


def phase(store):
    return next((job.phase for job in list_jobs(store)), None)


def before_statement(db, start, action):
    """Returns an engine that calls `action` before the first statement that begins with `start`."""
    engine, actions = sa.create_engine(db.url, poolclass=sa.NullPool), [action]

    @sa.event.listens_for(engine, "before_cursor_execute")
    def act(connection, cursor, statement, *_):
        if statement.startswith(start) and actions:
            actions.pop()()

    return engine


def lose_connection():
    raise sa.exc.OperationalError(None, None, OSError("the connection was lost"))


def test_readers_see_the_old_rows_until_the_end(any_driver, store):
    db, seen = fill(any_driver), []
    db.do("CREATE VIEW v AS SELECT * FROM t")
    db.do("CREATE INDEX by_n ON t (n)")
    load(db, store, AtStep(1, "commit", lambda: seen.append(stored(db))))
    assert (stored(db), len(db.do("SELECT * FROM v")), staging(db)) == (NEW, 5, [])
    assert seen == ([OLD] if store else [])
    assert [index["name"] for index in sa.inspect(db.engine).get_indexes("t")] == ["by_n"]
    load(db, store, rows=[7, 7])
    assert stored(db) == [7, 7]


@pytest.mark.parametrize("ending", ["failure", "stop", "cancellation"])
def test_a_job_that_does_not_finish_leaves_the_old_rows(ending, db, store):
    def end(context):
        if ending == "failure":
            raise ValueError
        (context.request_stop if ending == "stop" else context.cancellation_token.cancel)()

    fill(db)
    if ending == "stop":
        assert load(db, store, rows=range(100_000), at=(3, end)).stopped
    else:
        with pytest.raises((PipelineExecutionError, PipelineCancelledError)):
            load(db, store, at=(3, end))
    assert (stored(db), len(staging(db))) == (OLD, 1 if store else 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"upsert_on": "n", "create": True}])
def test_a_crash_at_any_step_leaves_the_old_rows_or_the_new(options, db):
    db.do("CREATE TABLE t (n INT PRIMARY KEY)")
    rows = [1, 2, {"n": 3, "new": "field"} if options else 3]
    for step in itertools.count(1):
        store = MemoryStore()
        fill(db)
        try:
            load(db, store, AtStep(step), rows=rows, **options)
            break
        except Crash:
            assert stored(db) in ([OLD, [1, 2, 3]] if phase(store) in LAST_PHASES else [OLD])
            if phase(store) != "finished":
                load(db, store, rows=rows, **options)
        assert (stored(db), staging(db)) == ([1, 2, 3], []), step
    assert step > 6


def test_a_failed_replacement_keeps_the_old_rows_and_is_tried_again(db, store):
    engine = before_statement(fill(db), "DELETE FROM npipeline_staging", lose_connection)
    with pytest.raises(PipelineExecutionError, match="connection was lost"):
        load(engine, store)
    assert (stored(db), len(staging(db))) == (OLD, 1 if store else 0)
    load(engine, store)
    assert (stored(db), staging(db)) == (NEW, [])


def test_a_restart_of_the_sink_keeps_the_staged_rows(db, store):
    engine, inserts = sa.create_engine(fill(db).url, poolclass=sa.NullPool), itertools.count()

    @sa.event.listens_for(engine, "before_cursor_execute")
    def fail_the_third(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO npipeline_staging") and next(inserts) == 2:
            lose_connection()

    assert load(engine, store, policy=RESTART).nodes["save"].restarts == 1
    assert stored(db) == NEW


def test_a_staging_table_that_cannot_be_dropped_is_only_a_warning(sqlite, caplog):
    load(before_statement(fill(sqlite), "DROP", lose_connection))
    assert stored(sqlite) == NEW
    assert f"{staging(sqlite)[0]} is left over" in caplog.text


def test_a_bad_row_meets_the_policy(db, store):
    db.do("""CREATE TABLE t (
        n INT PRIMARY KEY, code INT, name VARCHAR(9) NOT NULL DEFAULT 'none',
        twice INT GENERATED ALWAYS AS (n * 2) STORED, CHECK (n > 0))""")
    db.do("CREATE UNIQUE INDEX one_code ON t (code)")
    rows = [{"n": 1, "code": 1}, 1, {"n": 2, "code": 1}, {"n": 3, "name": None}, -4, 5]
    letters = InMemoryDeadLetterSink()
    load(db, store, rows=rows, policy=SPLIT, letters=letters)
    assert len(letters.letters) == 4
    assert db.do("SELECT n, name, twice FROM t ORDER BY n") == [
        {"n": 1, "name": "none", "twice": 2},
        {"n": 5, "name": "none", "twice": 10},
    ]


def test_postgres_keeps_its_grants_and_its_sequence(any_postgres):
    db = any_postgres
    db.do('CREATE TABLE "T 5%" ("Id%" INT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n INT)')
    db.do('GRANT SELECT ON "T 5%" TO PUBLIC')
    load(db, table="T 5%", schema=db.url.username)
    db.do('INSERT INTO "T 5%" (n) VALUES (6)')
    assert [row["Id%"] for row in db.do('SELECT * FROM "T 5%" ORDER BY n')] == [*NEW, 6]
    assert db.do("""SELECT has_table_privilege('public', '"T 5%"', 'SELECT') AS may""")[0]["may"]


def test_a_table_of_the_users_own_and_a_connection(db):
    table = sa.Table("t", sa.MetaData(), sa.Column("n", sa.Integer))
    with fill(db).engine.connect() as connection:
        load(connection, table=table)
    assert (stored(db), staging(db)) == (NEW, [])


def test_a_missing_table_is_made_and_gains_columns(db, store):
    load(db, store, rows=[1, {"n": 2, "a": "x"}], create=True)
    load(db, store, rows=[3, {"n": 4, "b": "y"}], create=True)
    assert db.do("SELECT * FROM t ORDER BY n") == [
        {"n": 3, "a": None, "b": None},
        {"n": 4, "a": None, "b": "y"},
    ]


def test_a_crash_between_the_changes_of_the_two_tables(db):
    store, options = MemoryStore(), {"rows": [1, {"n": 2, "a": "x"}], "create": True}
    crashed(before_statement(fill(db), "ALTER TABLE npipeline_staging", crash), store, **options)
    assert stored(db) == OLD
    load(db, store, **options)
    assert db.do("SELECT * FROM t ORDER BY n") == [{"n": 1, "a": None}, {"n": 2, "a": "x"}]


@pytest.mark.parametrize("rows", [[], [None]])
def test_a_job_with_no_row_finishes_and_its_run_fails(rows, db, store):
    with pytest.raises(PipelineExecutionError, match="gave no row"):
        load(fill(db), store, rows=rows, policy=SPLIT, letters=InMemoryDeadLetterSink())
    assert (stored(db), staging(db)) == (OLD, [])
    assert store is None or phase(store) == "finished"


def test_a_total_over_items_that_were_all_dropped_replaces_nothing(sqlite, store):
    class Count:
        async def __call__(self, items):
            yield {"n": len([item async for item in items])}

        def snapshot(self):  # No checkpoint is taken before the end.
            return None

        def restore(self, state):
            pass

    def job(builder, context):
        skip = ResiliencePolicyBuilder().on(ValueError).skip().build()
        builder.connect(
            builder.add_source(texts),
            builder.add_transform(lambda text: int(text), policy=skip),
            builder.add_stream_transform(Count()),
            builder.add_sink(sink),
        )

    sink, texts = replacing(fill(sqlite)), ["x", "y"]
    with pytest.raises(PipelineExecutionError, match="gave no row"):
        PipelineRunner().run(job, PipelineContext(checkpoint=store and Checkpoint(store)))
    assert (stored(sqlite), staging(sqlite)) == (OLD, [])

    texts.append("7")
    PipelineRunner().run(job, PipelineContext(checkpoint=store and Checkpoint(store)))
    assert stored(sqlite) == [1]


def test_other_sinks_publish_though_the_table_got_no_row(sqlite, tmp_path):
    def job(builder, context):
        builder.connect(builder.add_source([{}]), builder.add_sink(JsonLinesSink(tmp_path / "a")))
        builder.connect(builder.add_source([]), builder.add_sink(replacing(sqlite, create=True)))

    with pytest.raises(PipelineExecutionError, match="gave no row"):
        PipelineRunner().run(job)
    assert (tmp_path / "a").exists()


def test_a_finished_job_is_not_run_again(sqlite):
    def job(builder, context):
        builder.connect(builder.add_source([{"n": 1}]), builder.add_sink(replacing(fill(sqlite))))

    checkpoint = Checkpoint(MemoryStore(), job="monday")
    PipelineRunner().run(job, PipelineContext(checkpoint=checkpoint))
    assert PipelineRunner().run(job, PipelineContext(checkpoint=checkpoint)).already_finished
    assert stored(sqlite) == OLD


@pytest.mark.parametrize("step", [(2, "commit"), (1, "finish")])
def test_a_resume_is_refused_without_its_staging_table(step, db):
    crashed(fill(db), store := MemoryStore(), AtStep(*step))
    before = stored(db)
    db.do(f"DROP TABLE {staging(db)[0]}")
    with pytest.raises(CheckpointError, match=r"staging table .* is missing"):
        load(db, store)
    assert (stored(db), staging(db)) == (before, [])


@pytest.mark.parametrize("keys", [None, "n"])
@pytest.mark.parametrize("first", [False, True])
def test_a_job_is_finished_as_it_began(first, keys, sqlite):
    sqlite.do("CREATE TABLE t (n INT PRIMARY KEY)")
    crashed(sqlite, store := MemoryStore(), AtStep(2, "commit"), replace=first, upsert_on=keys)
    with pytest.raises(CheckpointError, match=f"began with replace={first}"):
        load(sqlite, store, replace=not first, upsert_on=keys)


def test_a_new_job_drops_only_what_its_name_left(db):
    crashed(fill(db), store := MemoryStore(), AtStep(2, "commit"))
    left = staging(db)
    load(db, rows=[9])
    assert staging(db) == left
    reset_job(store, list_jobs(store)[0].name)
    load(db, store, rows=[7])
    assert (stored(db), staging(db)) == ([7], [])


def taken_over_by(folder, successor):
    """What happens while a run is paused: it loses its lock, and `successor` runs."""

    def pause(*_):
        for lock in Path(folder).glob("ck.db.*.lock"):
            lock.unlink()
        with ThreadPoolExecutor(1) as other:
            other.submit(successor).result()

    return pause


@pytest.mark.parametrize("statement", ["INSERT INTO npipeline_staging", "LOCK TABLE"])
def test_a_woken_run_does_not_undo_later_jobs(statement, postgres, tmp_path):
    def finish_and_do_the_next():
        load(postgres, store, upsert_on="n")
        load(postgres, store, rows=[8], upsert_on="n")

    postgres.do("CREATE TABLE t (n INT PRIMARY KEY)")
    store, pause = tmp_path / "ck.db", taken_over_by(tmp_path, finish_and_do_the_next)
    with pytest.raises(PipelineExecutionError):
        load(before_statement(postgres, statement, pause), store, upsert_on="n")
    assert (stored(postgres), staging(postgres)) == ([8], [])


def test_a_woken_run_does_not_publish(postgres, tmp_path):
    engine = before_statement(fill(postgres), "DELETE FROM t", taken_over_by(tmp_path, list))
    with pytest.raises(PipelineExecutionError, match="lost its lock"):
        load(engine, tmp_path / "ck.db")
    assert stored(postgres) == OLD


def test_a_woken_run_does_not_drop_the_next_jobs_staging_table(mariadb, tmp_path):
    def start_another_job():
        reset_job(store, list_jobs(store)[0].name)
        crashed(mariadb, store, AtStep(2, "commit"))

    store, pause = tmp_path / "ck.db", taken_over_by(tmp_path, start_another_job)
    with pytest.raises(PipelineExecutionError, match="lost its lock"):
        load(before_statement(fill(mariadb), "SHOW FULL TABLES", pause), store)
    load(mariadb, store)
    assert stored(mariadb) == NEW


def test_no_other_writer_gets_in_while_the_rows_move(postgres):
    def insert():
        with pytest.raises(Exception, match="lock timeout"):
            postgres.do("SET lock_timeout = 1; INSERT INTO t VALUES (0)")
        assert stored(postgres) == OLD

    load(before_statement(fill(postgres), "INSERT INTO t ", insert))
    assert stored(postgres) == NEW


def test_a_table_that_a_foreign_key_refers_to_is_refused(db, store):
    def refer(*_):
        db.do("CREATE TABLE u (n INT, FOREIGN KEY (n) REFERENCES t (n) ON DELETE CASCADE)")

    db.do("CREATE TABLE t (n INT PRIMARY KEY)")
    for at in (
        (5, refer),
        (1, crash),
    ):  # The key appears during a job, and is there before the next.
        with pytest.raises(PipelineExecutionError, match="'u' has a foreign key"):
            load(fill(db), store and MemoryStore(), at=at)
        assert stored(db) == OLD


def test_what_has_no_transactions_or_is_no_table_is_refused(mariadb, sqlite):
    mariadb.do("CREATE TABLE t (n INT) ENGINE = MyISAM")
    with pytest.raises(PipelineExecutionError, match="no transactions"):
        load(mariadb)
    sqlite.do("CREATE VIEW t AS SELECT id AS n FROM people")
    with pytest.raises(PipelineExecutionError, match="plain table"):
        load(sqlite)


def replacing(db, table="t", **options):
    return SqlSink(db.url, table, replace=True, **options)


def from_position(*, position):
    yield {"n": 1}
    yield Position(1)


def api(**options):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=[{"n": 1}]))
    client = httpx.AsyncClient(transport=transport)
    return HttpSource("http://127.0.0.1/", client=client, paginate=Pages.link(), **options)


def table_source(db, **options):
    return SqlSource(db.url, "SELECT 1 AS n", **options)


@pytest.mark.parametrize(
    ("source", "carries_over"),
    [
        (lambda db: from_position, True),
        (lambda db: table_source(db, cursor="n"), True),
        (lambda db: api(cursor=("n", "since")), True),
        (table_source, False),
        (lambda db: api(), False),
    ],
)
def test_a_source_whose_position_carries_over_is_refused(source, carries_over, sqlite, store):
    fill(sqlite)
    if carries_over and store:
        with pytest.raises(PipelineValidationError, match="position carries over"):
            load(sqlite, store, rows=source(sqlite))
    else:
        load(sqlite, store, rows=source(sqlite))
    assert stored(sqlite) == (OLD if carries_over and store else [1])


def test_only_the_sources_that_feed_the_sink_count(sqlite):
    def job(builder, context):
        queue = builder.add_source([{"n": 2}], "queue", on_settled=lambda item, fate: None)
        sink = builder.add_sink(replacing(sqlite))
        builder.connect(builder.add_source([{"n": 1}]), sink)
        builder.connect(queue, sink if context.parameters["joined"] else builder.add_sink(len))

    fill(sqlite)
    with pytest.raises(PipelineValidationError, match="after 'queue', which acknowledges"):
        PipelineRunner().run(job, PipelineContext(parameters={"joined": True}))
    PipelineRunner().run(job, PipelineContext(parameters={"joined": False}))
    assert stored(sqlite) == [1]


@pytest.mark.parametrize(
    ("whole_stream", "policy", "problem"),
    [(False, None, "runs per item"), (True, RESTART, "restart would repeat"), (True, None, None)],
)
def test_in_a_composite(whole_stream, policy, problem, sqlite):
    def child(builder, context):
        rows = builder.add_composite_input(whole_stream=whole_stream)
        builder.connect(rows, builder.add_sink(replacing(sqlite)))
        builder.connect(rows, builder.add_composite_output())

    def job(b, context):
        rows = b.add_source([{"n": 1}, {"n": 2}])
        b.connect(rows, b.add_composite(child, policy=policy), b.add_sink(len))

    fill(sqlite)
    if problem:
        with pytest.raises(PipelineValidationError, match=problem):
            PipelineRunner().run(job)
    else:
        PipelineRunner().run(job)
    assert stored(sqlite) == (OLD if problem else [1, 2])


def test_another_sink_of_the_table_or_an_executor_is_refused(sqlite):
    def job(builder, context):
        rows = builder.add_source([{"n": 1}])
        builder.connect(rows, builder.add_sink(replacing(sqlite), executor=pool))
        builder.connect(rows, builder.add_sink(SqlSink(sqlite.url, "T", schema="main"), "twin"))
        builder.connect(rows, builder.add_sink(SqlSink(sqlite.url, "people"), "other"))

    with ThreadPoolExecutor(1) as pool, pytest.raises(PipelineValidationError) as refusal:
        PipelineRunner().run(job)
    words = ("on an executor", "beside 'twin'", "'other'")
    assert [each in str(refusal.value) for each in words] == [True, True, False]


def test_a_replay_is_refused(sqlite, tmp_path):
    def job(builder, context):
        rows = builder.add_source([{"n": 1}, {"n": None}])
        builder.connect(rows, builder.add_sink(replacing(sqlite), policy=SPLIT))

    fill(sqlite)
    letters = JsonLinesDeadLetterSink(tmp_path / "letters.jsonl")
    PipelineRunner().run(job, PipelineContext(dead_letter_sink=letters))
    with pytest.raises(ReplayRefusedError, match="has replace=True"):
        replay_dead_letters(job, letters.path, PipelineContext(dead_letter_sink=letters))
    assert stored(sqlite) == [1]


def test_the_option_shows_on_the_sink_and_not_in_its_target(sqlite):
    plain, sink = SqlSink(sqlite.url, "t"), replacing(sqlite, create=True)
    assert (plain.replaces, sink.replaces) == (False, True)
    assert plain.checkpoint_target() == sink.checkpoint_target()
