"""`SqlDeadLetterSink`, on each database."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from letter_shop import REJECT, Shop

from npipeline import (
    ConfigurationError,
    DeadLetterFileError,
    Fate,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ReplayRefusedError,
    SqlDeadLetterSink,
    read_dead_letters,
    replay_dead_letters_async,
)
from npipeline.connectors import SqlSource

SAMPLE = Path(__file__).with_name("version-1.jsonl")


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'shop.db'}"


@pytest.fixture(params=["sqlite_url", "postgres_url", "mariadb_url"])
def url(request):
    return request.getfixturevalue(request.param)


def run_sql(url, statement):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        result = connection.execute(sa.text(statement))
        return [tuple(row) for row in result] if result.returns_rows else None


def items(sink):
    return [letter.item for letter in read_dead_letters(sink)]


async def test_a_table_keeps_all_that_a_file_does(url):
    import letter_models  # noqa: F401  (the sample's classes)

    letters = list(read_dead_letters(SAMPLE))
    sink = SqlDeadLetterSink(url, 'Odd "name"; --')
    async with sink:
        for letter in letters:
            await sink.handle(letter, PipelineContext())
    assert repr(list(read_dead_letters(sink))) == repr(letters)


def test_letters_are_replayed_once_and_marked_in_their_rows(url):
    shop = Shop(SqlDeadLetterSink(url, "rejects"))
    big = "\0 \N{GRINNING FACE}" * 30_000
    shop.reject(1, big, 3)
    run_sql(url, "UPDATE rejects SET item = '30' WHERE item = '3'")
    shop.interrupt(30)
    with pytest.raises(ReplayRefusedError, match=r"number 3\) to node 'save'"):
        shop.replay()

    shop.letters = SqlDeadLetterSink(url, "rejects")
    assert shop.replay(interrupted="repeat").already_replayed == 2
    assert shop.replay().run is None
    assert shop.saved == [1, big, 30, 30]
    assert run_sql(url, "SELECT DISTINCT decision_node_id, replayed, begun FROM rejects") == [
        ("check", "saved", None)
    ]


def test_a_letter_that_fails_again_waits_for_the_next_replay_across_pages(sqlite_url):
    engine = sa.create_engine(sqlite_url)
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA synchronous=OFF"))
    shop = Shop(SqlDeadLetterSink(engine, "rejects"))
    shop.reject(*range(101))
    shop.down = True
    assert shop.replay().fates[Fate.DEAD_LETTERED] == 101
    assert items(shop.letters) == [*range(101)] * 2
    engine.dispose()


def test_two_replays_of_one_table_do_not_run_at_once(url):
    shop, other = Shop(SqlDeadLetterSink(url, "rejects")), Shop(SqlDeadLetterSink(url, "rejects"))

    def second_replay(item):
        with pytest.raises(ReplayRefusedError, match="Another replay"):
            other.replay()
        shop.saved.append("refused")

    shop.reject(1)
    shop.save = second_replay
    shop.replay()
    assert (shop.saved, other.replay().already_replayed) == (["refused"], 1)


def test_a_replay_that_loses_its_connection_and_so_its_lock_sends_no_more(postgres_url):
    shop = Shop(SqlDeadLetterSink(postgres_url, "rejects"))
    shop.reject(1, 2)

    def disconnect(item):
        run_sql(
            postgres_url,
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE "
            "application_name = current_setting('application_name') AND pid <> pg_backend_pid()",
        )
        return item

    shop.check = disconnect
    with pytest.raises(PipelineExecutionError, match="connection was lost"):
        shop.replay()
    assert shop.saved == []
    del shop.check
    shop.replay()
    assert shop.saved == [1, 2]


def test_runs_can_create_and_share_a_table_at_once(url):
    sink = SqlDeadLetterSink(url, "rejects")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: Shop(sink).reject(number), range(4)))
    assert sorted(items(sink)) == [0, 1, 2, 3]


async def test_no_statement_runs_on_the_event_loop(sqlite_url):
    engine, threads = sa.create_engine(sqlite_url), set()
    shop = Shop(SqlDeadLetterSink(engine, "rejects"))
    sa.event.listen(engine, "before_cursor_execute", lambda *_: threads.add(threading.get_ident()))
    shop.items, shop.down = [1], True
    await PipelineRunner().run_async(shop.define)
    shop.down = False
    await replay_dead_letters_async(shop.define, shop.letters)
    engine.dispose()
    assert shop.saved == [1]
    assert threads
    assert threading.get_ident() not in threads


async def test_a_cancelled_write_ends_before_the_caller_goes_on(sqlite_url):
    engine, loop = sa.create_engine(sqlite_url), asyncio.get_running_loop()
    sink, may_commit = SqlDeadLetterSink(engine, "rejects"), threading.Event()

    def cancel_meanwhile(connection):
        loop.call_soon_threadsafe(writing.cancel)
        may_commit.wait(10)

    async with sink:
        sa.event.listen(engine, "commit", cancel_meanwhile)
        writing = asyncio.create_task(
            sink.handle(next(read_dead_letters(SAMPLE)), PipelineContext())
        )
        while not writing.cancelling():
            await asyncio.sleep(0)
        for _ in range(5):
            await asyncio.sleep(0)
        ended_early = writing.done()
        may_commit.set()
        with pytest.raises(asyncio.CancelledError):
            await writing
    assert (ended_early, items(sink)) == (False, [None])
    engine.dispose()


def test_an_engine_in_memory_is_used_on_its_own_thread():
    engine = sa.create_engine("sqlite://")
    shop = Shop(SqlDeadLetterSink(engine, "rejects"))
    shop.reject(1)
    shop.replay()
    engine.dispose()
    assert shop.saved == [1]


def test_letters_can_go_to_the_sqlite_file_that_the_source_reads(tmp_path):
    path = tmp_path / "shop.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES ('a'), ('b'), ('c')")
        database.executemany("INSERT INTO t VALUES (?)", [(n,) for n in range(2000)])
        database.commit()
    sink = SqlDeadLetterSink(path, "rejects")

    def define(builder, context):
        source = builder.add_source(SqlSource(path, table="t", batch_size=1))
        builder.connect(source, builder.add_sink(lambda row: int(row["n"]), policy=REJECT))

    PipelineRunner().run(define, PipelineContext(dead_letter_sink=sink))
    assert items(sink) == [{"n": "a"}, {"n": "b"}, {"n": "c"}]


def test_a_table_of_something_else_is_left_alone(url):
    run_sql(url, "CREATE TABLE people (id INTEGER)")
    shop = Shop(SqlDeadLetterSink(url, "people"))
    with pytest.raises(PipelineExecutionError, match="something other than dead letters"):
        shop.reject(1)
    assert run_sql(url, "SELECT * FROM people") == []
    with pytest.raises(DeadLetterFileError, match="There is no table 'rejects'"):
        Shop(SqlDeadLetterSink(url, "rejects")).replay()


def test_a_failed_write_fails_the_run_and_shows_no_item_or_password(postgres_url):
    shop = Shop(SqlDeadLetterSink(postgres_url, "rejects"))
    shop.reject()
    run_sql(postgres_url, "ALTER TABLE rejects ADD CHECK (length(item) < 3)")
    with pytest.raises(PipelineExecutionError, match="Cannot write dead letters to") as failed:
        shop.reject("private")
    for secret in ("private", sa.make_url(postgres_url).password):
        assert secret not in f"{failed.value} {shop.letters!r}"


def test_misuse_is_named(tmp_path, sqlite_url):
    with pytest.raises(DeadLetterFileError, match="no SQLite file"):
        Shop(SqlDeadLetterSink(sqlite_url, "rejects")).replay()
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ConfigurationError, match="would be gone"):
        SqlDeadLetterSink("sqlite://", "rejects")
    with pytest.raises(ConfigurationError, match="table is a name"):
        SqlDeadLetterSink(sqlite_url, None)
    with pytest.raises(ConfigurationError, match="SqlDeadLetterSink") as refused:
        items("postgresql://me:hunter2@127.0.0.1/shop")
    assert "hunter2" not in str(refused.value)

    shop = Shop(SqlDeadLetterSink(sqlite_url, "rejects"))
    shop.reject(1)
    run_sql(sqlite_url, "UPDATE rejects SET item = 'one'")
    with pytest.raises(DeadLetterFileError, match="number 1: its item is not JSON"):
        items(shop.letters)


def test_without_sqlalchemy_the_sink_says_what_to_install():
    code = (
        "import sys; sys.modules['sqlalchemy'] = None; import npipeline;"
        "npipeline.SqlDeadLetterSink('shop.db', 'rejects')"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "npipeline[sql]"' in ended.stderr.splitlines()[-1]
