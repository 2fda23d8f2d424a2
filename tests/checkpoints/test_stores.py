"""The stores: their locks, their atomic saves, and what they refuse to open."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import sqlalchemy as sa

from npipeline import Checkpoint, CheckpointError, ConfigurationError
from npipeline.extend.checkpoints import MemoryStore, list_jobs, reset_job


@pytest.fixture
def sqlite(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture
def memory():
    return MemoryStore()


@pytest.fixture(params=["sqlite", "postgres_url"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", "postgres_url", "memory"])
def store(request):
    return opened(request.getfixturevalue(request.param))


def opened(place):
    return Checkpoint(place).store


def run_sql(place, statement):
    url = place if "://" in str(place) else f"sqlite:///{place}"
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def save(store, data, name="nightly"):
    with store.lock(name) as lease:
        lease.save(data)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_name_keeps_its_last_record(store):
    odd = "x'; DROP TABLE npipeline_checkpoints; -- :name %s é/.."
    with store.lock("nightly") as lease, store.lock(odd) as other:
        assert lease.data is None
        lease.save(b"one")
        other.save(b"\0\xff")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lease.save, b"two").result()
    assert store.records() == {"nightly": b"two", odd: b"\0\xff"}

    with store.lock("nightly") as lease:
        assert lease.data == b"two"
        lease.delete()
    assert list(store.records()) == [odd]


def test_a_name_in_use_is_refused_until_it_is_released(store):
    with store.lock("nightly") as lease:
        lease.save(b"one")
        with pytest.raises(CheckpointError, match=r"'nightly' .* is in use"):
            reset_job(store, "nightly")
        lease.save(b"two")
    with pytest.raises(CheckpointError, match="lost its lock"):
        lease.save(b"late")
    assert store.records() == {"nightly": b"two"}
    reset_job(store, "nightly")
    assert list_jobs(store) == []


def test_runs_under_different_names_can_set_up_a_store_at_once(place):
    names = list("abcd")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: save(opened(place), b"x", name), names))
    assert list(opened(place).records()) == names


HOLDER = """
import os, sys
from npipeline import Checkpoint, CheckpointError

store = Checkpoint(sys.argv[1]).store
print("ready", flush=True)
input()
try:
    with store.lock("nightly") as lease:
        lease.save(b"%d" % os.getpid())
        if os.fork() == 0:
            print("holding", flush=True)
            sys.stdin.read()  # a worker that outlives its parent, until the test closes the pipe
            os._exit(0)
        os.wait()
except CheckpointError as error:
    print("in use" if "in use" in str(error) else error, flush=True)
"""


@contextmanager
def holder(place):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", HOLDER, place], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_one_of_two_processes_wins_and_its_lock_dies_with_it_despite_a_forked_worker(place):
    with holder(place) as first, holder(place) as second:
        racers = [first, second]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
        for racer in racers:
            racer.stdin.write("go\n")
        said = {racer.stdout.readline().strip(): racer for racer in racers}
        assert said.keys() == {"holding", "in use"}
        with pytest.raises(CheckpointError, match="in use"):
            save(opened(place), b"third")

        said["holding"].kill()
        said["holding"].wait()
        with opened(place).lock("nightly") as lease:
            assert lease.data == b"%d" % said["holding"].pid


def take_the_lock_away(place):
    if "://" in str(place):
        run_sql(
            place,
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE "
            "application_name = current_setting('application_name') AND pid <> pg_backend_pid()",
        )
    else:
        [lock_file] = place.parent.glob("*.lock")
        lock_file.unlink()


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_run_that_lost_its_lock_saves_nothing_even_before_its_successor_has(place, has_saved):
    store = opened(place)
    with ExitStack() as successor:
        with store.lock("nightly") as paused:
            if has_saved:
                paused.save(b"old")
            take_the_lock_away(place)
            lease = successor.enter_context(store.lock("nightly"))
            for _ in range(3):  # it must not reconnect, either
                with pytest.raises(CheckpointError, match="lost its lock"):
                    paused.save(b"stale")
        with pytest.raises(CheckpointError, match="in use"):
            save(store, b"third")
        lease.save(b"new")
    assert store.records() == {"nightly": b"new"}


@pytest.mark.parametrize(
    "change",
    ["UPDATE npipeline_checkpoints SET revision = 'other'", "DELETE FROM npipeline_checkpoints"],
)
def test_a_record_that_changed_behind_the_lock_is_not_overwritten(place, change):
    with opened(place).lock("nightly") as lease:
        lease.save(b"one")
        run_sql(place, change)
        with pytest.raises(CheckpointError, match="something else has changed"):
            lease.save(b"two")
    assert b"two" not in opened(place).records().values()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}])
def test_an_engine_is_left_open_with_no_lock_in_its_pool(postgres_url, driver, options):
    engine = sa.create_engine(
        sa.make_url(postgres_url).set(drivername=f"postgresql+{driver}"), **options
    )
    try:
        save(opened(engine), b"one")
        save(opened(postgres_url), b"two")
        assert opened(engine).records() == {"nightly": b"two"}
    finally:
        engine.dispose()


def test_a_database_error_shows_neither_the_password_nor_the_state(postgres_url):
    wrong = sa.make_url(postgres_url).set(password="hunter2")
    with pytest.raises(CheckpointError, match="Cannot use the checkpoint store") as refused:
        save(opened(wrong), b"")
    assert "hunter2" not in f"{refused.value} {Checkpoint(wrong)!r}"

    save(opened(postgres_url), b"ok")
    run_sql(postgres_url, "ALTER TABLE npipeline_checkpoints ADD CHECK (length(data) < 3)")
    with pytest.raises(CheckpointError, match="violates check") as refused:
        save(opened(postgres_url), b"private")
    assert "private" not in str(refused.value)


def test_a_table_of_something_else_is_refused(postgres_url):
    run_sql(postgres_url, "CREATE TABLE npipeline_checkpoints (other TEXT)")
    with pytest.raises(CheckpointError, match="begin with npipeline_ are npipeline's"):
        save(opened(postgres_url), b"")


FULL_DISK = """
import os, resource, signal, sys
from npipeline import Checkpoint, CheckpointError

with Checkpoint(sys.argv[1]).store.lock("nightly") as lease:
    lease.save(b"small")
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        lease.save(b"x" * 1_000_000)
    except CheckpointError as error:
        print(error)
"""


@pytest.mark.parametrize(("action", "code"), [("SIG_IGN", 0), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_full_disk_or_a_kill_in_mid_save_leaves_the_last_record(sqlite, action, code):
    command = [sys.executable, "-c", FULL_DISK, sqlite, action]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == code
    assert ("free space" in ended.stdout) == (code == 0)
    assert opened(sqlite).records() == {"nightly": b"small"}
    save(opened(sqlite), b"next")
    assert list(sqlite.parent.iterdir()) == [sqlite]


def test_a_store_that_is_removed_during_a_run_is_not_started_anew(sqlite):
    with opened(sqlite).lock("nightly") as lease:
        sqlite.unlink()
        with pytest.raises(CheckpointError, match="Cannot use the checkpoint store"):
            lease.save(b"one")
    assert not sqlite.exists()


def test_a_store_is_as_big_as_its_last_record(sqlite):
    with opened(sqlite).lock("nightly") as lease:
        lease.save(b"x" * 10_000)
        size = sqlite.stat().st_size
        for length in [500_000, *[10_000] * 10]:
            lease.save(b"y" * length)
    assert sqlite.stat().st_size == size


def test_one_store_under_two_spellings_has_one_lock(sqlite, tmp_path):
    (tmp_path / "link.db").symlink_to(sqlite)
    with opened(sqlite).lock("nightly"):
        for spelling in (tmp_path / "link.db", f"sqlite:///{sqlite}"):
            with pytest.raises(CheckpointError, match="in use"):
                save(opened(spelling), b"")


def another_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE people (name TEXT)")


def newer(path):
    save(opened(path), b"x")
    run_sql(path, "PRAGMA user_version = 2")


def cut_short(path):
    save(opened(path), b"x" * 20_000)
    os.truncate(path, 10_000)


def with_a_bad_index(path):
    save(opened(path), b"x")
    path.write_bytes(path.read_bytes().replace(b"nightly", b"nightlz", 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("\n"), "is not a checkpoint store"),
        (lambda path: path.write_text("id,name\n" * 100), "is not a checkpoint store"),
        (another_database, "database of something else"),
        (newer, "newer format .version 2.*Upgrade"),
        (cut_short, "is damaged"),
        (with_a_bad_index, "is damaged"),
    ],
)
def test_a_file_that_is_no_sound_store_is_refused_and_left_alone(sqlite, make, message):
    make(sqlite)
    before = files_in(sqlite.parent)
    with pytest.raises(CheckpointError, match=message):
        save(opened(sqlite), b"")
    with pytest.raises(CheckpointError, match=message):
        list_jobs(sqlite)
    assert files_in(sqlite.parent) == before


def test_no_damaged_byte_hides_a_record_or_escapes_as_another_error(sqlite):
    save(opened(sqlite), b"x" * 50)
    sound = sqlite.read_bytes()
    used = [offset for offset, byte in enumerate(sound) if byte]
    for offset in random.Random(1).sample(used, 150):
        sqlite.write_bytes(sound[:offset] + bytes([sound[offset] ^ 0x81]) + sound[offset + 1 :])
        with suppress(CheckpointError), opened(sqlite).lock("nightly") as lease:
            assert lease.data is not None


def test_a_path_that_cannot_be_a_store_is_named(tmp_path, sqlite):
    with pytest.raises(CheckpointError, match="There is no checkpoint store"):
        list_jobs(sqlite)
    assert not sqlite.exists()
    with pytest.raises(CheckpointError, match="not a checkpoint store"):
        save(opened(tmp_path), b"")
    sqlite.touch()
    with pytest.raises(CheckpointError, match="Cannot use the checkpoint store"):
        save(opened(sqlite / "below.db"), b"")

    save(opened(sqlite), b"an empty file is a new store")
    save(opened(tmp_path / "new" / "jobs.db"), b"and a folder is made")
    with pytest.raises(CheckpointError, match=r"no checkpoint 'daily' .* It has 'nightly'"):
        reset_job(sqlite, "daily")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": ":memory:"}, "must outlive its process"),
        ({"store": "sqlite://"}, "must outlive its process"),
        ({"store": True}, "not a bool"),
        ({"store": "s3://bucket/jobs.db"}, "does not know this database URL"),
        ({"store": "mysql://127.0.0.1/jobs"}, "cannot be kept in mysql"),
        ({"store": "postgresql+asyncpg://127.0.0.1/jobs"}, "is async"),
        ({"name": ""}, "name= takes one line of text"),
        ({"job": 20260314}, "job= takes one line of text"),
        ({"every": 0}, "every"),
        ({"every_items": 0}, "every_items"),
        ({"ignore": 1}, "names of parameters"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ConfigurationError, match=message):
        Checkpoint(**{"store": "jobs.db"} | options)


def test_a_local_store_needs_no_extra_and_the_package_loads_no_store(sqlite):
    code = (
        "import sys; before = set(sys.modules); import npipeline;"  # coverage may have loaded sqlite3
        "assert not any('sqlite' in name for name in sys.modules.keys() - before);"
        "npipeline.Checkpoint(sys.argv[1]); assert 'sqlalchemy' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code, sqlite]).returncode == 0
