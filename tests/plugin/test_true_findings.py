"""The marker blames no correct job, and every line of a finding is true."""

import re
import sys

import pytest
from explored_shop import RETRY
from test_marker import QUIET, assert_found, findings, one_test, run  # noqa: F401

# ruff: noqa: F811

IMPORTS = """
import contextlib, dataclasses, datetime, threading, time, uuid, warnings
from time import monotonic, sleep
from unittest import mock
"""


def explored(body, marker="", fixtures=""):
    return IMPORTS + one_test(body, marker, fixtures)


def assert_passes(result):
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*0 findings in*"])


# Time passes.


def test_a_backoff_moves_the_clocks_until_the_test_ends_but_not_those_of_other_threads(run):
    body = """
        def clocks():
            now = datetime.datetime.now().timestamp()
            return time.time(), now, time.monotonic(), monotonic(), time.monotonic_ns() / 1e9

        start, elsewhere = clocks(), []
        policy = on(ConnectionError).retry(1, 5000).build()
        job = pipeline_of(lambda n: gateway.charge(n, key=n), [1], policy=policy)
        result = pipeline_harness(job).with_dependency(gateway, "gateway").run()
        (thread := threading.Thread(target=lambda: elsewhere.append(time.monotonic()))).start()
        thread.join()
        print("MOVED", {round(b - a, -3) for a, b in zip(start, clocks())}, result.duration)
        assert elsewhere[0] - start[2] < 1000 and clocks()[0] > start[0]
        assert gateway.charges == [1]
    """
    source = (
        explored(body, "only='gateway', crashes=False")
        + """
def test_afterwards():
    assert time.monotonic.__self__ is time and sleep.__self__ is time
    assert time.time() - START < 1000
"""
    )
    result = run(source + "\nSTART = time.time()", *QUIET, "-s")
    result.assert_outcomes(passed=2)
    moved = set(re.findall(r"MOVED (.*)", result.stdout.str()))
    assert moved == {"{0.0} 0.0", "{5000.0} 5000.0"}


@pytest.mark.parametrize(("wait", "blocking"), [("time.sleep", False), ("sleep", True)])
def test_the_jobs_own_sleep_is_skipped_and_a_token_expires_in_it(run, wait, blocking):
    body = f"""
        def pay(order):
            expiry = time.monotonic() + 600
            while True:
                if time.monotonic() > expiry:
                    return
                try:
                    return gateway.charge(order, key=order)
                except ConnectionError:
                    {wait}(400)

        pipeline_harness(pipeline_of(pay, [1], blocking={blocking})).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
    """
    result = run(explored(body, "only='gateway', crashes=False"))
    [(_, marker)] = findings(result)
    assert "times=2" in marker


def test_a_line_on_which_the_baseline_slept_really_sleeps(run):
    body = """
        def pay(order):
            began = time.perf_counter()
            time.sleep(0.05)
            assert time.perf_counter() - began > 0.04
            gateway.charge(order, key=order)

        pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
    """
    source = explored(body, "only='gateway', crashes=False")
    assert_passes(run(source))
    pasted = '@pytest.mark.inject_fault("gateway.charge", call=0)\n@pytest.mark.explore'
    assert_passes(run(source.replace("@pytest.mark.explore", pasted)))


LEASE = """
    leases = dict()

    def pay(order):
        if leases.get(order, 0) < time.time():
            leases[order] = time.time() + {seconds}
            gateway.charge(order, key=order)

    harness = pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway")
    harness{frozen}.run()
    assert gateway.charges == [1]
"""


@pytest.mark.parametrize("frozen", ["", ".with_frozen_time('2030-01-01')"])
def test_a_lease_that_expires_within_a_day_excuses_a_trial(run, frozen):
    source = explored(LEASE.format(seconds=300, frozen=frozen), "only='gateway'")
    result = run(source)
    assert_passes(result)
    result.stdout.fnmatch_lines(["*2 trials passed only with a run a day later"])
    pasted = '@pytest.mark.inject_fault("gateway.charge", call=0)\n@pytest.mark.explore'
    assert_passes(run(source.replace("@pytest.mark.explore", pasted)))


def test_a_lease_that_never_expires_is_a_finding(run):
    assert_found(run, explored(LEASE.format(seconds=1e7, frozen=""), "only='gateway'"), "rerun")


@pytest.mark.parametrize("marker", ["", "rerun=False"])
def test_a_further_run_that_needs_no_wait_excuses_nothing(run, marker):
    body = """
        def pay(order):
            with contextlib.suppress(ConnectionError):
                gateway.charge(order, key=order)

        pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
    """
    assert_found(run, explored(body, f"only='gateway', {marker}"), "assertion")


def test_the_marker_says_that_it_needs_time_machine(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "time_machine", None)
    run(explored("\n    pass")).stdout.fnmatch_lines(["*pip install time-machine"])


# A rerun starts as a new process would.


def test_rows_and_context_items_are_put_back_and_other_parameters_keep_their_changes(run):
    body = """
        @dataclasses.dataclass
        class Row:
            id: int
            prices: list

        def job(builder, context):
            def pay(row):
                if row.id not in context.items["state"]["seen"]:
                    context.items["state"]["seen"].add(row.id)
                    if row.id not in context.parameters["table"]:
                        context.parameters["table"].append(row.id)
                        context.parameters["log"].append(row.id)
                    gateway.charge(row.prices.pop(), key=row.id)

            pipeline_of(pay, context.parameters["rows"])(builder, context)

        table, log = [], []
        harness = pipeline_harness(job).with_context_item("state", {"seen": set()})
        harness = harness.with_parameters({"rows": [Row(1, [10]), Row(2, [20])], "table": table, "log": log})
        result = harness.with_dependency(gateway, "gateway").run()
        assert gateway.charges == [10, 20] and log == [1, 2]
    """
    assert_passes(run(explored(body, "only='gateway'")))
    # If the table were put back too, the rerun would hide this loss.
    lossy = body.replace(
        "                    gateway.charge(", "                        gateway.charge("
    )
    assert [kind for kind, _ in findings(run(explored(lossy, "only='gateway'")))] == ["rerun"]


@pytest.mark.parametrize(
    ("stamp", "outcome"),
    [
        ("[uuid.uuid4(), uuid.uuid4().hex, time.time_ns(), datetime.datetime.now()]", "passed"),
        ("[uuid.uuid4(), next(numbers)]", "failed"),
    ],
)
def test_rows_with_a_new_uuid_or_time_are_matched_by_their_source_item(run, stamp, outcome):
    body = f"""
        numbers = iter(range(99))

        def job(builder, context):
            stamp = builder.add_transform(lambda n: dict(even=n % 2, stamp={stamp}))
            save = builder.add_sink(id, "save", idempotent=True)
            builder.connect(builder.add_source([1, 3, 3]), stamp, save)

        assert len(pipeline_harness(job).run().output) == 3
    """
    run(explored(body, "only='save'")).assert_outcomes(**{outcome: 1})


@pytest.mark.parametrize(
    ("source", "pay", "words"),
    [
        ("ORDERS", "mock.Mock(side_effect=[1, 2, 3])", "a mock's side_effect list has run out"),
        ("(n for n in ORDERS)", "abs", "the first run read the generator of 'read'"),
        ("ORDERS", "lambda n: file.write('x') and n == 3 and file.close()", "*closed a client"),
    ],
)
def test_a_finding_says_that_a_fixture_is_used_up(run, source, pay, words):
    body = f"""
        import io
        file = io.StringIO()
        other = {pay}

        def pay(order):
            other(order)
            gateway.charge(order, key=order)

        pipeline_harness(pipeline_of(pay, {source})).with_dependency(gateway, "gateway").run()
        assert gateway.charges == ORDERS
    """
    result = run(explored(body, "only='gateway', crashes=False"))
    result.stdout.fnmatch_lines([f"*a fixture is used up: {words}*"])
    result.stdout.no_fnmatch_line("*Usual cure*")


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [("raise RuntimeError(f'{self.failed} failed')", []), ("self.failed.nonsense", ["error"])],
)
def test_a_node_that_counts_its_failures_and_raises_at_the_end_has_failed_properly(
    run, ending, kinds
):
    body = f"""
        class Pay:
            failed = 0

            def __enter__(self):
                return self

            def __call__(self, order):
                try:
                    gateway.charge(order, key=order)
                except ConnectionError:
                    self.failed += 1

            def __exit__(self, *error):
                if self.failed:
                    {ending}

        class Stream(SinkNode):
            async def consume(self, orders, context):
                with Pay() as pay:
                    async for order in orders:
                        pay(order)

        for node in (Pay, Stream):
            pipeline_harness(pipeline_of(node, [1, 2])).with_dependency(gateway, "gateway").run()
        assert sorted(gateway.charges) == [1, 2]
    """
    result = run(explored(body, "only='gateway', crashes=False"))
    assert [kind for kind, _ in findings(result)] == kinds
    result.assert_outcomes(passed=not kinds, failed=len(kinds))


# What is blind.


@pytest.mark.parametrize(
    ("orders", "assertion"),
    [
        ("range(60)", "assert 7 in gateway.charges or len(gateway.charges) > 9"),
        ("[1, 1, 1]", "assert set(gateway.charges) == {1}"),
        ("[1, 1, 2, 2]", "{n: n for n in gateway.charges}[1]"),
    ],
)
def test_a_test_that_notices_the_loss_of_many_or_of_equal_items_is_not_blind(
    run, orders, assertion
):
    body = f"""
        job = pipeline_of(lambda n: gateway.charge(n, key=n), {orders})
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        {assertion}
    """
    assert_passes(run(explored(body, "only='gateway', sample=1")))


# A finding is true in every line.


@pytest.mark.parametrize("early", [False, True], ids=["swallowed", "marked early"])
def test_four_bugs_are_four_findings(run, early):
    guard = (
        "if ({0}) not in seen and not seen.add({0}):"
        if early
        else "with contextlib.suppress(ConnectionError):"
    )
    calls = "".join(
        f"\n            {guard.format(n)} gateway.charge({n}, key={n})" for n in range(4)
    )
    body = f"""
        seen = set()

        def pay(order):{calls}

        pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway").run()
        assert len(gateway.charges) == 4
    """
    markers = [marker for _, marker in findings(run(explored(body)))]
    assert sorted(re.search(r"call=(\d)", each)[1] for each in markers) == list("0123")


def test_no_cure_is_printed_if_the_calls_point_to_none(run):
    body = """
        job = pipeline_of(lambda n: gateway.charge(n, key=n), [1], policy=RETRY)
        pipeline_harness(job).with_dependency(gateway, "gateway").run().should_have_no_errors()
        assert gateway.charges == [1]
    """
    result = run(explored(body, "only='gateway', rerun=False"))
    assert len(findings(result)) == 1
    result.stdout.no_fnmatch_line("*Usual cure*")
    result.stdout.no_fnmatch_line("*took effect twice*")


@pytest.mark.parametrize("is_watched", [True, False])
def test_the_cure_for_an_early_mark_needs_a_call_that_saved_one(run, is_watched):
    body = f"""
        async def pay(order):
            if order not in ledger.rows:
                await ledger.write(order) if {is_watched} else ledger.rows.setdefault(order)
                gateway.charge(order, key=order)

        harness = pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway")
        (harness.with_dependency(ledger) if {is_watched} else harness).run()
        assert gateway.charges == [1]
    """
    result = run(explored(body, "only='gateway'"))
    assert [kind for kind, _ in findings(result)] == ["rerun"]
    assert ("Usual cure: Save a cursor" in result.stdout.str()) == is_watched


def test_a_repeat_after_a_swallowed_compensation_points_to_the_swallowed_error(run):
    body = """
        async def pay(order):
            gateway.charge(order)
            try:
                await ledger.write(order)
            except ConnectionError:
                with contextlib.suppress(ConnectionError):
                    gateway.refund(order)
                raise

        harness = pipeline_harness(pipeline_of(pay, [1], policy=RETRY)).with_dependency(ledger, "ledger")
        harness.with_dependency(gateway, "gateway", refusals=[ConnectionError]).run()
        assert gateway.charges == [1]
    """
    result = run(explored(body, "only=['ledger', 'refund'], rerun=False"))
    result.stdout.fnmatch_lines(["*Usual cure: Let the error reach*", "*inject_fault(*refund*"])


def test_explore_shows_two_long_outputs_where_they_differ(pipeline_harness):
    def job(builder, context):
        attempts = []
        pad = builder.add_transform(
            lambda n: attempts.append(n) or [*range(50), len(attempts)], policy=RETRY
        )
        builder.connect(builder.add_source([1]), pad, builder.add_sink(id))

    assert "they differ at [50]: 2 != 1" in " ".join(str(pipeline_harness(job).explore()).split())


def test_a_read_or_a_statement_that_was_rolled_back_is_not_called_a_repeated_write(run):
    body = """
        import contextlib, sqlite3
        db = sqlite3.connect(":memory:")
        db.execute("create table t(n)")

        def save(order):
            db.execute("select 1")
            with db:
                db.execute("insert into t values (?)", (order,))
            gateway.charge(order, key=order)

        retry = on(ConnectionError, sqlite3.OperationalError).retry(1).build()
        harness = pipeline_harness(pipeline_of(save, [1], policy=retry))
        with contextlib.closing(db):
            result = harness.with_dependency(gateway, "gateway", errors=[ConnectionError]).run()
            rows = db.execute("select n from t").fetchall()
        assert rows == [(1,)] and not result.node_errors
    """
    refused = run(explored(body, "only='sql', rerun=False"))
    assert findings(refused)
    refused.stdout.no_fnmatch_line("*took effect twice*")
    committed = run(explored(body, "only='gateway', rerun=False"))
    committed.stdout.fnmatch_lines(["    sql.execute took effect twice."])


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ("[*range(50), {'id': COUNT}]", "at [50]['id']: 2 != 1"),
        ("[*range(50), *[0] * COUNT]", "at [51]: 0 != nothing"),
        ("'a' * 99 + str(COUNT) + 'b' * 99", "at [84:]: 'aaaaaaaaaaaaaaa2b"),
        ("{*range(50), -COUNT}", "in what only one has: {-2} != {-1}"),
    ],
)
def test_two_long_values_are_shown_where_they_differ(run, shape, place):
    body = f"""
        job = pipeline_of(lambda n: gateway.charge(n), [1], policy=RETRY)
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        got, expected = ({shape} for COUNT in (len(gateway.charges), 1))
        assert got == expected
    """
    assert f"They differ {place}" in run(explored(body, "only='gateway', rerun=False")).stdout.str()


RACES = {
    "items": "pipeline_of(pay, [1, 2], concurrency=2)",
    "threads of one item": "pipeline_of(pay_both, [0])",
}


@pytest.mark.parametrize("race", RACES)
def test_a_pasted_marker_finds_the_same_call_if_threads_race(run, race):
    body = f"""
        from concurrent.futures import ThreadPoolExecutor
        turn = threading.Event()

        def pay(order):
            if order != FIRST:
                turn.wait(0.5)
            try:
                gateway.charge(order, key=order)
            except ConnectionError:
                if order != 2:
                    raise
            finally:
                turn.set()

        def pay_both(_):
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(pay, [1, 2]))

        pipeline_harness({RACES[race]}).with_dependency(gateway, "gateway").run()
        assert sorted(gateway.charges) == [1, 2]
    """
    source = explored(body, "only='gateway', rerun=False, allow='blind'")
    [(_, marker)] = findings(run("FIRST = 1\n" + source))
    pasted = run(
        "FIRST = 2\n" + source.replace("@pytest.mark.explore", f"{marker}\n@pytest.mark.explore")
    )
    pasted.stdout.fnmatch_lines(["E *assert ?1? == ?1, 2?"])
    pasted.stdout.no_fnmatch_line("* trials (*")


def test_a_pasted_trial_that_cannot_be_judged_does_not_keep_the_sweep_off(run):
    body = """
        job = pipeline_of(lambda n: gateway.charge(n, key=n), [1], policy=RETRY)
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
    """
    pasted = '@pytest.mark.inject_fault("gateway.charge", call=0, error=Declined)\n'
    assert_passes(run(pasted + one_test(body, "rerun=False")))


# Replays, skips and transactions.


def test_a_dead_letter_of_the_baseline_does_not_stop_a_replay_from_being_judged(run):
    body = """
        from npipeline.connectors import JsonLinesSource, RowError
        (path := tmp_path / "in.jsonl").write_text(f"{{ {next(NUMBERS)}\\n" + '{"id": 1}')
        source, options = JsonLinesSource(path), {"policy": on(RowError).dead_letter().build()}
        job = pipeline_of(lambda row: gateway.charge(row["id"]), source, options, policy=SET_ASIDE)
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
    """
    source = "NUMBERS = iter(range(999))\n" + explored(
        body, "only='gateway', crashes=False", ", tmp_path"
    )
    result = run(source)
    assert [kind for kind, _ in findings(result)] == ["replay"]
    result.stdout.no_fnmatch_line("*not judged*")


@pytest.mark.parametrize(
    ("error", "is_a_loss"),
    [
        ("ValueError('bad')", False),
        ("sqlite3.OperationalError('database is locked')", True),
        ("smtplib.SMTPDataError(554, b'never')", False),
    ],
)
def test_a_skip_is_by_design_only_for_an_error_that_is_not_transient(run, error, is_a_loss):
    body = f"""
        import smtplib, sqlite3, urllib.error
        job = pipeline_of(lambda n: gateway.charge(n, key=n), [1], policy=on(type({error})).skip().build())
        pipeline_harness(job).with_dependency(gateway, "gateway", errors=[lambda: {error}]).run()
        assert gateway.charges == [1]
    """
    result = run(explored(body, "only='gateway'"))
    assert bool(findings(result)) == is_a_loss
    assert ("skipped the item by design" in result.stdout.str()) != is_a_loss


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_missing_rollback_is_an_error_although_a_replay_heals_it(run, postgres_url, rolls_back):
    body = f"""
        import sqlalchemy as sa
        from sqlalchemy.orm import Session
        engine = sa.create_engine({postgres_url!r}, poolclass=sa.NullPool)
        with engine.begin() as setup:
            setup.exec_driver_sql("drop table if exists t; create table t(n int primary key)")

        def job(builder, context):
            builder.add_resource(session := Session(engine), "session")

            def save(n):
                try:
                    session.execute(sa.text("insert into t values (:n) on conflict do nothing"), dict(n=n))
                    session.commit()
                except sa.exc.SQLAlchemyError:
                    if {rolls_back}:
                        session.rollback()
                    raise

            policy = on(sa.exc.SQLAlchemyError).dead_letter().build()
            pipeline_of(save, [1, 2], policy=policy)(builder, context)

        pipeline_harness(job).run()
        with engine.begin() as check:
            assert check.exec_driver_sql("select count(*) from t").scalar() == 2
    """
    result = run(explored(body, "only='sql.execute', crashes=False"))
    assert [kind for kind, _ in findings(result)] == ([] if rolls_back else ["error"])
    if not rolls_back:
        result.stdout.fnmatch_lines(["*nobody rolled back*", "*Usual cure: Roll back*"])


# Trials leave no trace in pytest.

SAFE = """
    job = pipeline_of(lambda n: gateway.charge(n, key=n), [1])
    result = pipeline_harness(job).with_dependency(gateway, "gateway").run()
"""


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="pytest has them from version 9")
def test_trials_add_no_subtest_warning_or_junit_entry(run, pytester):
    body = f"""{SAFE}
    warnings.warn(UserWarning(uuid.uuid4().hex))
    record_testsuite_property("mark", 1)
    with subtests.test("once"):
        assert gateway.charges == [1]
    """
    source = explored(body, "", ", subtests, record_testsuite_property")
    result = run(source, *QUIET, "-v", "-Wdefault", "--junitxml=out.xml")
    result.stdout.fnmatch_lines(["*0 findings in*", "*1 passed, 1 warning, 1 subtests passed*"])
    junit = (pytester.path / "out.xml").read_text()
    assert (junit.count('name="mark"'), re.search(r'tests="(\d+)"', junit)[1]) == (1, "2")


def test_a_warning_that_is_an_error_still_fails_a_trial(run):
    body = f"""{SAFE}
    if result.node_errors:
        warnings.warn(UserWarning("careful"))
    assert gateway.charges == [1]
    """
    run(explored(body), *QUIET, "-Werror::UserWarning").stdout.fnmatch_lines(
        ["*UserWarning: careful"]
    )


def test_a_finalizer_that_fails_during_a_trial_is_not_blamed_on_its_fault(pytester):
    pytester.makepyfile("""
        import pytest

        class Leaked:
            def __del__(self):
                raise OSError("left over by some other test")

        class Store:
            rows = ()

            def save(self):
                self.rows = [1]

        def job(store):
            try:
                store.save()
            except Exception:
                Leaked()
                raise

        @pytest.mark.explore(job=job)
        def test_it():
            job(store := Store())
            assert store.rows == [1]
    """)
    assert_passes(pytester.runpytest_subprocess("-Werror", "-p", "no:asyncio"))


def test_trials_neither_update_nor_count_as_snapshots(run, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # syrupy reports nothing in a worker
    source = explored(SAFE + "    assert gateway.charges == snapshot", "", ", snapshot")
    updated = run(source, *QUIET, "-p", "syrupy", "--snapshot-update")
    updated.stdout.fnmatch_lines(["*not swept, because its trials would update the snapshots"])
    compared = run(source, *QUIET, "-p", "syrupy")
    assert_passes(compared)
    compared.stdout.fnmatch_lines(["1 snapshot passed."])


@pytest.mark.skipif(sys.platform == "win32", reason="pytest-timeout uses a signal")
@pytest.mark.parametrize("func_only", [False, True])
@pytest.mark.parametrize("caught", ["()", "BaseException"])
def test_the_failure_of_pytest_timeout_ends_the_test_and_is_no_finding(
    run, pytester, func_only, caught
):
    body = f"""{SAFE}
    import signal
    if result.node_errors:
        print("ALARM")
        with contextlib.suppress({caught}):
            signal.raise_signal(signal.SIGALRM)
    assert gateway.charges == [1]
    """
    source = IMPORTS + f"@pytest.mark.timeout(600, func_only={func_only})\n" + one_test(body)
    result = run(source, *QUIET, "-s", "-p", "pytest_timeout")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Timeout*", "The sweep was stopped early, with 0 findings*"])
    assert result.stdout.str().count("ALARM") == 1
