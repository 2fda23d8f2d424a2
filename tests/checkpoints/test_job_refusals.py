"""What keeps a run from going on with a job, and what does not."""

import asyncio
import datetime as dt
import io
import re
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import requests
import sqlalchemy as sa
from sqlalchemy.orm import Session, sessionmaker

from npipeline import (
    Checkpoint,
    CheckpointError,
    PipelineContext,
    PipelineRunner,
    Position,
    ResiliencePolicyBuilder,
    SourceNode,
    TransformNode,
    Window,
)
from npipeline.connectors import JsonLinesSink, SqlSource
from npipeline.extend import Participant
from npipeline.extend.checkpoints import MemoryStore, list_jobs, reset_job


class Feed(SourceNode, Participant):
    """Gives the numbers up to `end` that follow its position, and asks for a stop after `stop_at`."""

    def __init__(self, end=4, stop_at=None, url="http://127.0.0.1/a"):
        self.end, self.stop_at, self.url = end, stop_at, url

    def checkpoint_target(self):
        return self.url

    def carry_over(self, state):
        return state

    def open_stream(self, context, *, position):
        for number in range((position or 0) + 1, self.end + 1):
            yield number
            yield Position(number)
            if number == self.stop_at:
                context.request_stop()


class Total(TransformNode):
    def __init__(self, total=0):
        self.total = total

    def transform(self, item):
        return item

    def snapshot(self):
        return self.total

    def restore(self, state):
        self.total = state


class Jobs:
    def __init__(self, store):
        self.store, self.saved = store, []

    def run(self, define, parameters=None, shared=(), **options):
        checkpoint = Checkpoint(self.store, **{"name": "nightly"} | options)
        context = PipelineContext(parameters, shared=shared, checkpoint=checkpoint)
        return PipelineRunner().run(lambda builder, context: define(builder), context)

    def line(self, *middle, sink="save", **feed):
        return lambda builder: builder.connect(
            builder.add_source(Feed(**feed), "read"),
            *(add(builder) for add in middle),
            builder.add_sink(self.saved.append, sink),
        )

    def refuses(self, message, *arguments, **options):
        before = dict(self.store.records()), list(self.saved)
        with pytest.raises(CheckpointError, match=message):
            self.run(*arguments, **options)
        assert (self.store.records(), self.saved) == before


@pytest.fixture
def jobs():
    return Jobs(MemoryStore())


@dataclass
class Limits:
    most: int
    since: dt.date


class Settings:
    def __init__(self, region):
        self.region = region
        self.itself = self


class Client:
    def __init__(self):
        self.lock, self.calls = threading.Lock(), 0


@dataclass
class Picture:
    """Data that can be closed."""

    width: int

    def close(self):
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: {"nested": [{n}], "client": Client()},
        lambda n: Path(f"in/{n}.csv"),
        lambda n: Limits(n, dt.date(2026, 1, 1)),
        Settings,
        Picture,
        lambda n: io.BytesIO(bytes(n)),
        lambda n: re.compile(f"a{n}"),
        range,
        lambda n: dt.timezone(dt.timedelta(hours=n)),
    ],
)
def test_a_resume_needs_equal_parameters(jobs, make):
    jobs.run(jobs.line(stop_at=2), {"p": make(1)})
    jobs.refuses(r"'p' has another value.*ignore=\['p'\].*--ignore p", jobs.line(), {"p": make(2)})
    jobs.refuses("'p' is missing", jobs.line())
    jobs.refuses("'q' is new", jobs.line(), {"p": make(1), "q": 0})
    jobs.run(jobs.line(), {"p": make(1)})
    assert jobs.saved == [1, 2, 3, 4]


def test_references_and_ignored_parameters_do_not_count(jobs):
    def run(number, **feed):
        client, seen = Client(), [number]
        client.calls = number
        parameters = {"client": client, "f": lambda: number, "seen": seen, "token": number}
        jobs.run(jobs.line(**feed), parameters, shared=[seen], ignore="token")

    run(1, stop_at=2)
    run(2)
    assert jobs.saved == [1, 2, 3, 4]


def engine_and_its_use():
    engine = sa.create_engine("sqlite://", poolclass=sa.NullPool)

    def use():
        table = sa.Table("t", sa.MetaData(), sa.Column("n", sa.Integer))
        with engine.begin() as connection:
            table.create(connection)
            connection.execute(table.insert(), {"n": 1})

    return engine, use


def made_of_an_engine(make):
    engine, use = engine_and_its_use()
    return make(engine), use


def with_cookies(client):
    return client, lambda: client.cookies.set("session", "1")


@pytest.mark.parametrize(
    "make",
    [
        engine_and_its_use,
        lambda: made_of_an_engine(Session),
        lambda: made_of_an_engine(sessionmaker),
        lambda: with_cookies(httpx.Client(transport=httpx.MockTransport(print))),
        lambda: with_cookies(httpx.AsyncClient(transport=httpx.MockTransport(print))),
        lambda: with_cookies(requests.Session()),
    ],
    ids=["engine", "session", "sessionmaker", "httpx", "async httpx", "requests"],
)
def test_a_client_does_not_count_however_it_has_been_used(jobs, make):
    def parameters(region="eu"):
        return {"client": client, "settings": {"client": client, "region": region}}

    client, use = make()
    jobs.run(jobs.line(stop_at=2), parameters())
    use()
    jobs.refuses("'settings' has another value", jobs.line(), parameters("us"))
    jobs.run(jobs.line(in_a_child(lambda b: b.add_transform(int), False)), parameters())
    assert jobs.saved == [1, 2, 3, 4]


def table(name):
    return sa.Table(name, sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True))


def query(least):
    return sa.select(rows := table("t")).where(rows.c.n > least)


@pytest.mark.parametrize(("make", "same", "other"), [(table, "t", "u"), (query, 1, 2)])
def test_a_table_or_query_counts_by_its_sql_and_values(jobs, make, same, other):
    jobs.run(jobs.line(stop_at=2), {"p": make(same)})
    jobs.refuses("'p' has another value", jobs.line(), {"p": make(other)})
    str(used := make(same))
    assert jobs.run(jobs.line(), {"p": used}).resumed is not None


class Cache:
    def __init__(self, size):
        self.size = size


def test_a_digest_in_which_a_client_counted_still_fits(jobs, monkeypatch):
    """Release 0.2.0 took a client with no lock for data, as is done here before it has `close`."""
    jobs.run(jobs.line(stop_at=2), {"p": [Cache(1), "eu"]})
    monkeypatch.setattr(Cache, "close", print, raising=False)
    jobs.refuses("'p' has another value", jobs.line(), {"p": [Cache(1), "us"]})
    assert jobs.run(jobs.line(), {"p": [Cache(1), "eu"]}).resumed is not None


def test_parameters_and_targets_are_kept_only_as_salted_digests(jobs):
    other = Jobs(MemoryStore())
    for each in (jobs, other):
        each.run(each.line(stop_at=2, url="http://127.0.0.1/?key=hunter2"), {"password": "hunter2"})
    mine, theirs = (each.store.records()["nightly"] for each in (jobs, other))
    assert b"hunter2" not in mine
    digests = set(re.findall(rb"[0-9a-f]{64}", mine))
    assert len(digests) == 3  # the checksum, the parameter and the target
    assert not any(digest in theirs for digest in digests)


def test_a_source_or_sink_that_is_new_or_points_elsewhere_is_refused(jobs, tmp_path):
    jobs.run(jobs.line(stop_at=2))
    jobs.refuses("source 'read' points elsewhere", jobs.line(url="http://127.0.0.1/b"))
    jobs.refuses("sink 'store' was added", jobs.line(sink="store"))

    def with_another_source(builder):
        save = builder.add_sink(jobs.saved.append, "save")
        builder.connect(builder.add_source(Feed(), "read"), save)
        builder.connect(builder.add_source([9], "more"), save)

    jobs.refuses("(?s)source 'more' was added.*checkpoint reset STORE nightly", with_another_source)
    reset_job(jobs.store, "nightly")
    jobs.run(jobs.line(url="http://127.0.0.1/b"))
    assert jobs.saved == [1, 2, 1, 2, 3, 4]


def total(builder):
    return builder.add_transform(Total(5), "total")


def windows(size, name="total"):
    return lambda builder: builder.add_aggregate(
        name, initial=0, accumulate=max, window=Window.tumbling(size), timestamp=float
    )


def in_a_child(add, whole_stream=True):
    def child(builder, context):
        start = builder.add_composite_input(whole_stream=whole_stream)
        builder.connect(start, add(builder), builder.add_composite_output())

    return lambda builder: builder.add_composite(child, "child")


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (total, lambda b: b.add_transform(int), "'total' has saved state, and is gone"),
        (total, lambda b: b.add_transform(int, "total"), "another kind: transform, where"),
        (total, windows(10), "another kind: aggregate"),
        (windows(10), windows(20), "another window: size=20.*where it had size=10"),
        (in_a_child(total), in_a_child(total, False), "'child::total' has saved state"),
    ],
)
def test_saved_state_needs_its_node(jobs, before, after, message):
    jobs.run(jobs.line(before, stop_at=2))
    jobs.refuses(message, jobs.line(after))
    assert jobs.run(jobs.line(before)).resumed is not None


def test_code_policies_and_stateless_nodes_may_change(jobs):
    jobs.run(jobs.line(lambda b: b.add_transform(abs), in_a_child(total, False), stop_at=2))
    skip = ResiliencePolicyBuilder().on_any().skip().build()
    tenfold = [lambda b: b.add_transform(lambda n: n * 10, policy=skip)] * 2
    jobs.run(jobs.line(*tenfold, total))
    assert jobs.saved == [1, 2, 300, 400]


def test_a_node_with_state_needs_a_name_that_stays(jobs):
    unnamed = [lambda builder: builder.add_transform(Total())] * 2
    jobs.refuses("'Total_2'.*Give it a name", jobs.line(*unnamed))

    def child(builder, context):
        steps = (add(builder) for add in unnamed)
        builder.connect(builder.add_composite_input(), *steps, builder.add_composite_output())

    jobs.run(jobs.line(lambda builder: builder.add_composite(child)))
    assert jobs.saved == [1, 2, 3, 4]


def test_a_waiting_item_needs_the_node_that_it_waits_for(jobs):
    retry = ResiliencePolicyBuilder().on_any().retry(1, backoff=3600).build()

    def failing(item):
        if item == 1:
            raise ConnectionError
        return item

    def step(function, **options):
        return lambda builder: builder.add_transform(lambda n: function(n), **options)

    async def until_it_is_saved():
        define = jobs.line(step(failing, policy=retry))
        context = PipelineContext(checkpoint=Checkpoint(jobs.store, "nightly", every=0.001))
        run = asyncio.create_task(PipelineRunner().run_async(lambda b, _: define(b), context))
        while b'"waiting":{"' not in jobs.store.records().get("nightly", b""):
            assert not run.done()
            await asyncio.sleep(0)
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(until_it_is_saved())
    jobs.refuses("saved items waiting for it, and is gone", jobs.line())
    jobs.refuses("may now belong to another node", jobs.line(step(int), step(int)))
    jobs.run(jobs.line(step(int)))
    assert jobs.saved == [1, 2, 3, 4]


def test_a_node_whose_state_holds_nothing_may_go(jobs):
    jobs.run(jobs.line(lambda b: b.add_transform(Total({"seen": set()}), "total"), stop_at=2))
    jobs.refuses("another kind", jobs.line(windows(10)))
    jobs.run(jobs.line())
    assert jobs.saved == [1, 2, 3, 4]


def test_state_that_cannot_be_stored_names_its_node_and_place(jobs):
    define = jobs.line(lambda b: b.add_transform(Total({"a": [threading.Lock()]}), "total"))
    with pytest.raises(
        CheckpointError, match=r"node 'total', state.*\['a'\]\[0\] is a _thread.lock"
    ):
        jobs.run(define, every_items=1)


def test_state_whose_class_has_changed_is_refused(jobs, monkeypatch):
    jobs.run(jobs.line(lambda b: b.add_transform(Total(Limits(1, None)), "total"), stop_at=2))

    @dataclass
    class Fewer:
        most: int

    monkeypatch.setitem(globals(), "Limits", Fewer)
    jobs.refuses("node 'total', state.* has the field 'since'", jobs.line(total))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"running"', b'"finished"', "is damaged.*checkpoint reset"),
        (b'{"version"', b"[", "is damaged"),
        (b'"version":1', b'"version":2', "newer format"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused_and_can_be_reset(jobs, old, new, message):
    jobs.run(jobs.line(stop_at=2))
    with jobs.store.lock("nightly") as lease:
        lease.save(lease.data.replace(old, new))
    jobs.refuses(message, jobs.line())
    reset_job(jobs.store, "nightly")
    assert jobs.run(jobs.line()).resumed is None


def test_a_second_run_on_a_name_is_refused_and_another_name_is_not(jobs):
    other = Jobs(jobs.store)

    async def meanwhile(item):
        await asyncio.to_thread(other.refuses, "'nightly' .* is in use", other.line())
        await asyncio.to_thread(other.run, other.line(end=1), name="hourly")

    jobs.run(jobs.line(lambda builder: builder.add_transform(meanwhile), end=1))
    assert [job.name for job in list_jobs(jobs.store)] == ["hourly", "nightly"]


def test_a_position_carries_over_even_through_a_job_with_nothing_new(jobs):
    for day, end in enumerate([2, 2, 3]):
        assert jobs.run(jobs.line(end=end), {"day": day}).resumed is None
    assert jobs.saved == [1, 2, 3]
    [job] = list_jobs(jobs.store)
    assert (job.phase, job.positions, job.counts["save"].emitted) == ("finished", {"read": 3}, 1)


def test_a_finished_job_of_that_name_is_not_run_again(jobs):
    jobs.run(jobs.line(end=1), job="monday")
    jobs.run(jobs.line(end=2), job="tuesday")
    jobs.run(jobs.line(stop_at=3), job="wednesday")
    for name in ("monday", "tuesday"):
        assert jobs.run(jobs.line(), job=name).already_finished
    jobs.refuses("asks for the job 'thursday'.*as the job 'wednesday'", jobs.line(), job="thursday")
    [job] = list_jobs(jobs.store)
    assert (job.job, job.phase, job.earlier_jobs) == ("wednesday", "running", ("monday", "tuesday"))
    assert job.positions == {"read": 3}

    jobs.run(jobs.line())
    assert jobs.run(jobs.line(end=9), job="wednesday").already_finished
    assert jobs.saved == [1, 2, 3, 4]


def test_a_carried_position_needs_its_source_and_its_query(jobs):
    jobs.run(jobs.line())
    jobs.refuses("its query or URL has changed", jobs.line(url="http://127.0.0.1/b"))
    jobs.refuses(
        "'read' has a position from the last job, and is gone",
        lambda builder: builder.connect(
            builder.add_source(Feed(), "load"), builder.add_sink(print)
        ),
    )


@pytest.mark.parametrize("window", [windows(10), in_a_child(windows(10))])
def test_a_carried_position_may_not_feed_a_window(jobs, window):
    jobs.run(jobs.line(window))
    jobs.refuses("feeds the window '(child::)?total'.*with a stop", jobs.line(window))
    assert jobs.run(jobs.line(in_a_child(windows(10), False), end=5)).nodes["save"].emitted == 1


def joining(right, sink, how="inner"):
    def define(builder):
        sides = builder.add_source(Feed(), "left"), builder.add_source(right, "right")
        join = builder.add_join(*sides, "join", left_key=int, right_key=int, how=how)
        builder.connect(
            join, builder.add_transform(lambda pair: {"pair": pair}), builder.add_sink(sink)
        )

    return define


def test_carried_positions_may_feed_only_one_side_of_a_join(jobs):
    jobs.run(joining(Feed(), jobs.saved.append))
    jobs.refuses("both sides of the join 'join'", joining(Feed(), jobs.saved.append))


def test_a_lookup_that_starts_over_is_fine_unless_its_own_rows_reach_the_file(jobs, tmp_path):
    sink = JsonLinesSink(tmp_path / "out.jsonl")
    for _ in range(2):
        jobs.run(joining([1, 2], sink, "left"))
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 4
    jobs.refuses("also takes 'right', which starts over", joining([1, 2], sink, "outer"))


def test_a_file_may_not_take_both_an_increment_and_a_source_that_starts_over(jobs, tmp_path):
    def define(rows, second):
        def connect(builder):
            paths = dict.fromkeys(["a", second])
            sinks = {name: builder.add_sink(JsonLinesSink(tmp_path / name), name) for name in paths}
            as_row = builder.add_transform(lambda n: {"n": n})
            builder.connect(builder.add_source(Feed(), "read"), as_row, sinks["a"])
            builder.connect(builder.add_source(rows, "again"), sinks[second])

        return connect

    jobs.run(define([], "a"))
    jobs.run(define([{"n": 0}], "a"))  # it gave nothing before, so nothing repeats
    jobs.refuses("file sink 'a' .* also takes 'again'", define([{"n": 0}], "a"))
    for _ in range(2):
        jobs.run(define([{"n": 0}], "b"))
    assert [len((tmp_path / name).read_text().splitlines()) for name in "ab"] == [5, 1]


def test_a_source_with_a_lag_needs_idempotent_sinks(jobs, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript("CREATE TABLE t (id, at); INSERT INTO t VALUES (1, 100)")

    def define(**options):
        source = SqlSource(tmp_path / "shop.db", table="t", cursor="at", key="id", lag=5)
        return lambda builder: builder.connect(
            builder.add_source(source), builder.add_sink(jobs.saved.append, "save", **options)
        )

    jobs.refuses("lag=.*'save' would save them twice", define())
    jobs.run(define(idempotent=True))
    assert jobs.saved == [{"id": 1, "at": 100}]


def test_a_record_does_not_grow_with_checkpoints_or_jobs(jobs):
    sizes = []
    for end in (10, 100):
        jobs.run(jobs.line(total, end=end), every_items=1)
        sizes.append(len(jobs.store.records()["nightly"]))
    assert abs(sizes[1] - sizes[0]) < 20


def test_a_job_resumes_from_postgres(postgres_url):
    jobs = Jobs(Checkpoint(postgres_url).store)
    jobs.run(jobs.line(stop_at=2), {"day": 1})
    jobs.refuses("'day' has another value", jobs.line(), {"day": 2})
    assert jobs.run(jobs.line(), {"day": 1}).resumed.nodes["save"].emitted == 2
    assert jobs.saved == [1, 2, 3, 4]
