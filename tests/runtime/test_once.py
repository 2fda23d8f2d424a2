"""`once=` in one store of each kind: what is called, what is reused, and what fails."""

import asyncio
import hashlib
import json
import sqlite3
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from job_kit import Crash, crash_on
from runtime_kit import (
    Failing,
    LoopClock,
    discard,
    in_virtual_time,
    line,
    now,
    on,
    slow,
    step,
    sub_pipeline,
)

from npipeline import (
    Checkpoint,
    CheckpointError,
    CircuitBreakerOptions,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    OptimizationProfile,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    RateLimit,
    ReplayRefusedError,
    replay_dead_letters_async,
)
from npipeline.extend.checkpoints import MemoryStore, list_jobs, reset_job

DAY = 24 * 3600


@dataclass
class Answer:
    words: list


class CalendarClock(LoopClock):
    def __init__(self, days):
        self.start = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days)
        self.seconds = 0

    def monotonic(self):
        self.seconds = now()  # a store's thread has no loop to ask
        return self.seconds

    def now(self):
        return self.start + timedelta(seconds=self.seconds)


class Shop:
    """Runs jobs in one store. `calls` has each item for which `ask` was called."""

    def __init__(self, store):
        self.store, self.calls, self.output = store, [], []
        self.letters, self.day = InMemoryDeadLetterSink(), 0
        self.profile = OptimizationProfile.DEFAULT

    def ask(self, item):
        self.calls.append(item)
        return item

    def asking(self, work=None, kind="transform", name="ask", **options):
        return step(kind, work or self.ask, name, **{"once": repr, **options})

    def context(self, name="job"):
        checkpoint = Checkpoint(self.store, name, every=10 * DAY)
        return PipelineContext(
            checkpoint=checkpoint, dead_letter_sink=self.letters, optimization_profile=self.profile
        )

    def run(self, items, *steps, name="job"):
        self.output.clear()
        return self.run_definition(line(items, *steps, sink=self.output.append), name)

    def run_definition(self, definition, name="job"):
        runner = PipelineRunner(clock=CalendarClock(self.day))
        return in_virtual_time(runner.run_async(definition, self.context(name)))

    def replay(self, definition, path, context=None):
        context, clock = context or self.context(), CalendarClock(self.day)
        return in_virtual_time(replay_dead_letters_async(definition, path, context, clock=clock))

    def saved(self):
        if isinstance(self.store, MemoryStore):
            return sum(map(len, self.store._results.values()))
        return self.sql("SELECT count(*) FROM npipeline_results")[0][0]

    def sql(self, statement):
        url = self.store if isinstance(self.store, str) else f"sqlite:///{self.store}"
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.fetchall() if result.returns_rows else None


@pytest.fixture
def shop():
    return Shop(MemoryStore())


@pytest.fixture
def sqlite_shop(tmp_path):
    return Shop(tmp_path / "jobs.db")


@pytest.fixture
def postgres_shop(postgres_url):
    return Shop(postgres_url)


@pytest.fixture(params=["shop", "sqlite_shop", "postgres_shop"])
def any_shop(request):
    return request.getfixturevalue(request.param)


def into_sink(items, sink, **options):
    return lambda b, _: b.connect(b.add_source(items), b.add_sink(sink, "pay", **options))


def test_a_later_job_gets_the_saved_results(any_shop):
    ask = any_shop.asking(lambda n: Answer([any_shop.ask(n)]))
    assert any_shop.run([1, 2], ask).nodes["ask"].reused == 0
    counts = any_shop.run([1, 2, 3], ask).nodes["ask"]
    assert any_shop.calls == [1, 2, 3]
    assert any_shop.output == [Answer([1]), Answer([2]), Answer([3])]
    assert (counts.received, counts.emitted, counts.reused) == (3, 3, 2)


def test_the_warning_of_a_resume_says_that_saved_results_are_used(shop, caplog):
    steps = shop.asking(), step("transform", crash_on(1))
    with pytest.raises(Crash):
        shop.run(range(2), *steps)
    shop.run(range(2), *steps)
    assert "'ask' (only those with no saved result), 'sink'\n" in caplog.text


def test_a_resume_repeats_no_call_that_had_returned(any_shop):
    steps = any_shop.asking(), step("transform", crash_on(3))
    with pytest.raises(Crash):
        any_shop.run(range(6), *steps)
    report = any_shop.run(range(6), *steps)
    assert report.resumed is not None
    assert any_shop.calls == any_shop.output == list(range(6))


@pytest.mark.parametrize(
    ("kind", "work", "expected"),
    [
        ("transform", lambda n: None, [None] * 3),
        ("filter", lambda n: n % 2 and object(), [1]),
        ("flat_map", lambda n: (n for _ in range(n)), [1, 2, 2]),
    ],
)
def test_an_empty_result_is_a_result_too(shop, kind, work, expected):
    for _ in range(2):
        shop.run(range(3), shop.asking(lambda n: work(shop.ask(n)), kind))
        assert (shop.calls, shop.output) == ([0, 1, 2], expected)


def test_each_item_gets_its_own_copy(shop):
    def spoil(answer):
        answer.words.append("more")
        return answer

    shop.run([1, 1, 1], shop.asking(lambda n: Answer([n])), step("transform", spoil))
    assert shop.output == [Answer([1, "more"])] * 3


def test_a_changed_row_is_asked_again_but_in_a_sink_the_key_decides(shop):
    rows = [{"id": 1, "a": 1}, {"id": 1, "a": 2}, {"a": 1, "id": 1}]
    shop.run(rows, shop.asking(once=lambda row: row["id"]))
    assert (shop.calls, shop.output) == (rows[:2], rows)

    paid = []
    pay = into_sink(rows, lambda row: paid.append(row) or object(), once=lambda row: row["id"])
    counts = shop.run_definition(pay).nodes["pay"]
    assert (paid, counts.emitted, counts.reused) == (rows[:1], 3, 2)


@pytest.mark.parametrize("profile", OptimizationProfile)
def test_the_item_counts_as_it_was_before_the_call(shop, profile):
    shop.profile = profile
    failing = Failing(1)

    def ask(row):
        row["answer"] = shop.ask(row["id"])
        failing.check(row["id"])
        return row

    for _ in range(2):
        shop.run([{"id": 1}], shop.asking(ask, policy=on(OSError).retry(1).build()))
        assert (shop.calls, shop.output) == ([1, 1], [{"id": 1, "answer": 1}])


def test_results_belong_to_a_key_a_node_and_a_name(any_shop):
    any_shop.run([1], any_shop.asking())
    any_shop.run([1], any_shop.asking(once=lambda n: (n, "version 2")))
    any_shop.run([1], any_shop.asking(name="other"))
    any_shop.run([1], any_shop.asking(), name="other")
    any_shop.run([1], any_shop.asking(kind="filter"))
    assert len(any_shop.calls) == 5
    any_shop.run([1], any_shop.asking(lambda n: "changed code"))
    assert any_shop.output == [1]


def test_concurrent_twins_share_one_call_and_others_do_not_wait(any_shop):
    report = any_shop.run([1, 1, 2, 1], any_shop.asking(slow(5, any_shop.ask), concurrency=4))
    assert (sorted(any_shop.calls), any_shop.output) == ([1, 2], [1, 1, 2, 1])
    assert (report.duration, report.nodes["ask"].reused) == (5, 2)


def test_an_error_is_not_remembered_so_a_twin_makes_its_own_call(shop):
    ask = shop.asking(slow(1, Failing(1).check), concurrency=3, policy=on(OSError).skip().build())
    counts = shop.run([1, 1, 1], ask).nodes["ask"]
    assert (shop.output, counts.skipped, counts.reused) == ([1, 1], 1, 1)


def test_a_part_of_a_flat_maps_outputs_is_not_remembered(shop):
    failing = Failing(1)

    def pages(n):
        yield "first"
        yield failing.check(n)

    shop.run([1, 1], shop.asking(pages, "flat_map", policy=on(OSError).skip().build()))
    assert shop.output == ["first", 1]


def test_a_call_that_timed_out_is_repeated(shop):
    async def ask(n):
        shop.ask(n)
        await asyncio.sleep(9 if shop.calls == [1] else 0)
        return n

    shop.run([1, 1], shop.asking(ask, timeout=2, policy=on(TimeoutError).retry(1).build()))
    assert (shop.calls, shop.output) == ([1, 1], [1, 1])


def test_a_saved_result_waits_for_no_rate_limit_or_breaker(shop):
    shop.run(range(5), shop.asking())
    assert shop.run(range(5), shop.asking(rate_limit=RateLimit(1))).duration == 0
    ask = shop.asking(
        Failing(9).check,
        circuit_breaker=CircuitBreakerOptions(1, open_duration=60),
        policy=on(OSError).skip().build(),
    )
    report = shop.run([9, *range(5)], ask)
    assert (report.nodes["ask"].circuit_opens, report.duration) == (1, 0)


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (lambda row: row.get("id"), ValueError),
        (lambda row: row["id"], KeyError),
        (lambda row: next(iter(row)), StopIteration),
    ],
)
def test_an_item_without_a_key_goes_to_the_policy(shop, key, error):
    shop.run([{}, {"id": 0}], shop.asking(once=key, policy=on(error).dead_letter().build()))
    assert shop.calls == [{"id": 0}]
    assert [(each.item, type(each.error)) for each in shop.letters.letters] == [({}, error)]


def test_no_restart_is_tried_for_a_bad_key(shop):
    with pytest.raises(PipelineExecutionError, match="a restart does not mend a bad item"):
        shop.run([1], shop.asking(once=lambda n: None, policy=on(ValueError).restart(3).build()))


@pytest.mark.parametrize(
    ("item", "options", "place"),
    [
        (1, {"work": lambda n: {"raw": threading.Lock()}}, r"result\['raw'\]"),
        (1, {"once": lambda n: object()}, "key"),
        ([object()], {"once": len}, r"item\[0\]"),
    ],
)
def test_what_cannot_be_stored_fails_the_run_past_every_policy(shop, item, options, place):
    skip = on(Exception).skip().build()
    child = sub_pipeline(shop.asking(policy=skip, **options))
    with pytest.raises(PipelineExecutionError, match=f"cannot store it: the {place} is a") as error:
        shop.run([item], step("composite", child, "child", policy=skip))
    assert (error.value.node_id, shop.calls) == ("child::ask", [])


def test_a_default_policy_cannot_split_the_list_of_a_sink(shop):
    def pay(lines):
        if len(lines) > 1:
            raise OSError

    def definition(b, context):
        b.set_resilience_policy(on(OSError).split(then="skip").build())
        into_sink([[1, 2]], pay, once=lambda lines: "order")(b, context)

    with pytest.raises(PipelineExecutionError, match="second half of a list"):
        shop.run_definition(definition)


def test_a_result_is_saved_before_the_next_item_takes_its_place(any_shop):
    begun, unsaved = [], []

    async def ask(n):
        begun.append(n)
        unsaved.append(len(begun) - any_shop.saved())
        await asyncio.sleep(n % 3)

    child = sub_pipeline(any_shop.asking(ask, concurrency=3))
    any_shop.run(range(12), step("composite", child, "child", concurrency=8))
    assert max(unsaved) == 3


def test_concurrent_calls_share_a_commit(sqlite_shop):
    def commits():  # SQLite counts them in its header
        return int.from_bytes(sqlite_shop.store.read_bytes()[24:28])

    ask = sqlite_shop.asking(slow(1), concurrency=250)
    sqlite_shop.run([-1], ask)
    before = commits()
    sqlite_shop.run(range(250), ask)
    assert commits() - before < 12
    assert sqlite_shop.run(range(250), ask).nodes["ask"].reused == 250


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_failing_run_lets_the_calls_under_way_finish_and_saves_them(any_shop, timeout):
    failing = Failing(0)

    async def ask(n):
        await asyncio.sleep(n + 1)
        return any_shop.ask(failing.check(n))

    asking = any_shop.asking(ask, concurrency=4, timeout=timeout)
    with pytest.raises(PipelineExecutionError):
        any_shop.run(range(8), asking)
    assert any_shop.calls == [1, 2, 3]
    any_shop.run(range(8), asking)
    assert sorted(any_shop.calls) == any_shop.output == list(range(8))


@pytest.mark.parametrize("on_executor", [False, True])
def test_a_call_that_cannot_be_interrupted_is_saved_however_slow(
    shop, monkeypatch, tmp_path, on_executor
):
    monkeypatch.setattr("npipeline._runtime.calls.options.GRACE_SECONDS", 0)
    begun = tmp_path / "begun"

    def ask(n):
        if n == 1:
            begun.touch()
            time.sleep(0.1)  # a thread takes no virtual time
            return n
        while not begun.exists():
            time.sleep(0.001)
        raise OSError

    with ThreadPoolExecutor(2) as pool:
        asking = shop.asking(ask, concurrency=2, executor=pool if on_executor else None)
        with pytest.raises(PipelineExecutionError):
            PipelineRunner().run(line([0, 1], asking, sink=discard), shop.context())
    assert shop.saved() == 1


@pytest.mark.parametrize(("options", "idempotent"), [({}, False), ({"idempotent": True}, True)])
def test_once_makes_idempotent_false_by_default(shop, options, idempotent):
    graph = PipelineRunner().build(line([], shop.asking(**options), sink=discard), shop.context())
    assert graph.nodes[1].idempotent is idempotent


@pytest.mark.parametrize(("options", "days"), [({}, 7), ({"once_for": timedelta(2)}, 2)])
def test_a_result_is_used_while_it_is_young_and_then_deleted(any_shop, options, days):
    ask = any_shop.asking(**options)
    any_shop.run([1, 2], ask)
    any_shop.day = days - 0.01
    any_shop.run([1, 3], ask)
    assert (any_shop.calls, any_shop.saved()) == ([1, 2, 3], 3)
    any_shop.day = days
    any_shop.run([1, 1, 3], ask)
    assert (any_shop.calls, any_shop.saved()) == ([1, 2, 3, 1], 2)


def test_a_result_expires_and_is_replaced_within_a_run(any_shop):
    pause = step("transform", slow(6))
    any_shop.run([1] * 4, any_shop.asking(once_for=10), pause)
    assert any_shop.calls == [1, 1]


def test_a_long_run_deletes_as_it_goes(shop):
    shop.run(range(9), shop.asking(once_for=60), step("transform", slow(3600)))
    assert shop.saved() == 1


def test_the_present_once_for_decides_and_a_removed_node_keeps_its_last(any_shop):
    any_shop.run([1], any_shop.asking(once_for=DAY), any_shop.asking(name="old", once_for=3 * DAY))
    any_shop.run([1], any_shop.asking(once_for=DAY), name="other")
    for any_shop.day, saved in ((2, 3), (4, 2)):
        report = any_shop.run([1], any_shop.asking(once_for=5 * DAY))
        assert (report.nodes["ask"].reused, any_shop.saved()) == (1, saved)


def test_a_reset_keeps_the_results(any_shop):
    any_shop.run([1], any_shop.asking())
    reset_job(any_shop.store, "job")
    any_shop.run([1], any_shop.asking())
    assert any_shop.calls == [1]


def test_the_record_stays_at_version_1_without_reused(sqlite_shop):
    sqlite_shop.run([1, 1], sqlite_shop.asking())
    head, body = map(
        json.loads, sqlite_shop.sql("SELECT data FROM npipeline_checkpoints")[0][0].splitlines()
    )
    assert (head["version"], sqlite_shop.sql("PRAGMA user_version")) == (1, [(1,)])
    assert "reused" not in body["counts"]["ask"]
    assert list_jobs(sqlite_shop.store)[0].counts["ask"].emitted == 2


def test_a_store_gets_the_table_only_when_it_is_needed(sqlite_shop):
    tables = "SELECT name FROM sqlite_master WHERE name = 'npipeline_results'"
    sqlite_shop.run([1])
    assert sqlite_shop.sql(tables) == []
    sqlite_shop.run([1], sqlite_shop.asking())
    assert len(sqlite_shop.sql(tables)) == 1


def test_the_digest_of_a_saved_result_never_changes(sqlite_shop):
    sqlite_shop.run([{"id": 1}], sqlite_shop.asking(lambda row: "yes", once=lambda row: row["id"]))
    digest = hashlib.sha256(b"['job','ask',1,'transform',{'id':1}]").digest()
    data = zlib.crc32(b'"yes"').to_bytes(4) + b'"yes"'
    assert sqlite_shop.sql("SELECT digest, data FROM npipeline_results") == [(digest, data)]


@pytest.mark.parametrize("data", ["CAST(replace(data, '1', '2') AS BLOB)", "7", "x'00000000'"])
def test_a_damaged_result_fails_the_run(sqlite_shop, data):
    sqlite_shop.run([1], sqlite_shop.asking())
    with closing(sqlite3.connect(sqlite_shop.store)) as store, store:
        store.execute(f"UPDATE npipeline_results SET data = {data}")
    with pytest.raises(CheckpointError, match="saved result: it is damaged"):
        sqlite_shop.run([1], sqlite_shop.asking(policy=on(Exception).skip().build()))


def test_a_result_whose_class_has_changed_fails_the_run(shop, monkeypatch):
    shop.run([1], shop.asking(Answer))
    changed = dataclass(type("Answer", (), {"__annotations__": {"text": str}}))
    monkeypatch.setitem(globals(), "Answer", changed)
    with pytest.raises(CheckpointError, match=r"no longer has.*new version in the key"):
        shop.run([1], shop.asking())


@pytest.mark.parametrize("fixture", ["sqlite_shop", "postgres_shop"])
def test_a_run_that_lost_its_lock_saves_no_result_over_its_successors(request, fixture):
    shop = request.getfixturevalue(fixture)

    def lose_lock_and_answer(n):
        if fixture == "sqlite_shop":
            next(shop.store.parent.glob("*.lock")).unlink()
        else:
            shop.sql(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks JOIN pg_stat_activity USING "
                "(pid) WHERE locktype = 'advisory' AND application_name = current_schema()"
            )
        with ThreadPoolExecutor(1) as other:
            definition = line([n], shop.asking(lambda n: "successor"), sink=discard)
            runner = PipelineRunner(clock=CalendarClock(0))
            other.submit(runner.run, definition, shop.context()).result()
        return "stale"

    with pytest.raises(CheckpointError, match="lost its lock"):
        shop.run([1], shop.asking(lose_lock_and_answer, policy=on(Exception).skip().build()))
    shop.run([1], shop.asking())
    assert shop.output == ["successor"]


@pytest.mark.parametrize("whole_stream", [False, True])
def test_a_composite_that_runs_again_does_not_pay_again(any_shop, whole_stream):
    child = sub_pipeline(
        any_shop.asking(), step("transform", Failing(2).check), whole_stream=whole_stream
    )
    policy = on(OSError).restart(1) if whole_stream else on(OSError).retry(1)
    any_shop.run([1, 2, 3], step("composite", child, "child", policy=policy.build()))
    assert any_shop.calls == any_shop.output == [1, 2, 3]


def test_on_an_executor_no_more_than_concurrency_results_are_unsaved(sqlite_shop, tmp_path):
    log, store = tmp_path / "log", sqlite_shop.store

    def ask(n):
        with log.open("a") as file:
            file.write("x")
        begun = len(log.read_text())
        with closing(sqlite3.connect(store)) as connection:
            return (
                begun - connection.execute("SELECT count(*) FROM npipeline_results").fetchone()[0]
            )

    with ThreadPoolExecutor(2) as pool:
        key = lambda n, lock=threading.Lock(): n  # noqa: E731, B008 - no worker could be sent this
        asking = sqlite_shop.asking(ask, executor=pool, concurrency=2, once=key)
        definition = line(range(20), asking, sink=sqlite_shop.output.append)
        for reused in (0, 20):
            report = PipelineRunner().run(definition, sqlite_shop.context())
            assert report.nodes["ask"].reused == reused
    assert len(log.read_text()) == 20
    assert max(sqlite_shop.output) <= 2


@pytest.fixture
def failed_composite(any_shop, tmp_path):
    """The definition and the file of a job whose composite dead-lettered 2, after asking for it."""
    path, failing = tmp_path / "letters.jsonl", Failing(2)
    any_shop.letters = JsonLinesDeadLetterSink(path)
    child = sub_pipeline(any_shop.asking(), step("transform", failing.check, "check"))
    composite = step("composite", child, "child", policy=on(OSError).dead_letter().build())
    definition = line([1, 2], composite, sink=lambda n: any_shop.output.append(n))
    any_shop.run_definition(definition)
    return definition, path


def test_a_replay_reuses_results_and_holds_the_lock(any_shop, failed_composite):
    class Output(list):
        def append(self, item):
            with pytest.raises(CheckpointError, match="in use"):
                reset_job(any_shop.store, "job")
            super().append(item)

    any_shop.output, jobs = Output(), list_jobs(any_shop.store)
    report = any_shop.replay(*failed_composite)
    assert (any_shop.calls, any_shop.output) == ([1, 2], [2])
    assert report.run.nodes["child::ask"].reused == 1
    assert list_jobs(any_shop.store) == jobs


@pytest.mark.parametrize("any_shop", ["shop"], indirect=True)
def test_a_replay_is_refused_without_the_checkpoint_or_after_the_results_expired(
    any_shop, failed_composite
):
    context = any_shop.context()
    any_shop.day = 8
    with pytest.raises(ReplayRefusedError, match="already have had its item: 'child::ask'"):
        any_shop.replay(*failed_composite, context)
    context.checkpoint = None
    with pytest.raises(PipelineValidationError, match="also for a replay"):
        any_shop.replay(*failed_composite, context)


def test_a_later_job_reuses_what_a_replay_paid_for(shop, tmp_path):
    path, failing = tmp_path / "letters.jsonl", Failing(1)
    shop.letters = JsonLinesDeadLetterSink(path)
    policy = on(OSError).dead_letter().build()
    definition = line(
        [1], shop.asking(lambda n: shop.ask(failing.check(n)), policy=policy), sink=discard
    )
    shop.run_definition(definition)
    shop.replay(definition, path)
    assert shop.run_definition(definition).nodes["ask"].reused == 1
    assert shop.calls == [1]
