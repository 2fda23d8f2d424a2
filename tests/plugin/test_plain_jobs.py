"""`@pytest.mark.explore(job=...)` sweeps a function that is not a pipeline."""

import re
import textwrap

import pytest

HEADER = """
import asyncio, queue, signal, sqlite3, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import pytest

class Store:
    def __init__(self):
        self.rows = []

    def add(self, row):
        self.rows.append(row)

    def upsert(self, row):
        if row not in self.rows:
            self.rows.append(row)

    async def send(self, row):
        self.rows.append(row)

    async def put(self, row):
        self.upsert(row)

@pytest.fixture
def store():
    return Store()

def naive(store):
    for row in (1, 2):
        store.add(row)

def careful(store):
    for row in (1, 2):
        store.upsert(row)
"""
QUIET = ("-p", "pytest_npipeline.plugin", "-p", "no:cacheprovider", "-p", "no:unraisableexception")


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *arguments):
        pytester.makepyfile(test_it=HEADER + textwrap.dedent(source))
        return pytester.runpytest(*QUIET, *arguments)

    return run


@pytest.fixture
def sweep(run):
    """Sweep `job`, which must leave the rows 1 and 2 in the store, and return the output."""

    def sweep(source="", marker="job=job", call="job(store)", above="", arguments=()):
        test = (
            f"\n{above}\n@pytest.mark.explore({marker})\ndef test_it(store):\n"
            f"    {call}\n    assert sorted(store.rows) == [1, 2]\n"
        )
        return run(textwrap.dedent(source) + test, *arguments)

    return sweep


@pytest.fixture
def short_stalls(monkeypatch):
    monkeypatch.setattr("pytest_npipeline._sweep.trial.STALL_TIMEOUT", 0.5)


def kinds(result):
    return re.findall(r"^(\w+)(?:, in \d+ trials?)?: .*\n    ", failures(result), re.MULTILINE)


def failures(result):
    return result.stdout.str().partition("= FAILURES =")[2].partition("= sweeps =")[0]


def passes(result, tests=1):
    result.assert_outcomes(passed=tests)
    result.stdout.re_match_lines([r".*: 0 findings in [1-9]\d* trials?"])


def test_a_repeated_write_is_found_and_told_by_the_lines_of_the_job(sweep, pytester):
    result = sweep(marker="job=naive", call="naive(store)", arguments=["--npipeline-report=r.html"])
    assert kinds(result) == ["rerun"]
    result.stdout.fnmatch_lines(
        [
            "watched: Store (2 calls)",
            "rerun, in * trials: Store.add *, and the job was run again",
            "    test_it.py:28   Store.add(1) *",
            "    Store.add took effect twice.",
            '    Store was watched as a fake.* watch={"Store": {"errors": [[]]}} spares it.',
        ]
    )
    assert not re.search(r"(?i)node|\bitem|polic|with_dependency", failures(result))
    page = (pytester.path / "r.html").read_text(encoding="utf-8")
    assert "<td>test_it.py:28</td>" in page
    assert "<th>Node" not in page


def test_a_pasted_marker_repeats_its_trial_and_lets_the_sweep_run_once_the_job_is_mended(sweep):
    found = sweep(marker="job=naive", call="naive(store)")
    [pasted] = re.findall(r"@pytest.mark.inject_fault.*", failures(found))
    result = sweep(marker="job=naive", call="naive(store)", above=pasted)
    result.stdout.fnmatch_lines(["E * assert [[]1, 1, 2] == [[]1, 2]"])
    assert "findings in" not in result.stdout.str()
    passes(
        sweep(marker="job=careful", call="careful(store)", above=pasted.replace("add", "upsert"))
    )


IMPORTER = """
class Importer:
    def __init__(self):
        self.waiting, self.count = [1, 2], 0

    def run(self, store):
        assert self.count == 0 and not hasattr(self, "began")
        self.began = True
        while self.waiting:
            self.count += 1
            store.upsert(self.waiting.pop())

    @classmethod
    def of_class(cls, store):
        careful(store)

    @staticmethod
    def static(store):
        careful(store)

def closure():
    rows, write = (1, 2), "upsert"
    def job(store, /, skip=0, *, step=1):
        for row in rows[skip::step]:
            getattr(store, write)(row)
    return job

ALIAS, CLOSURE, ONE = careful, closure(), Importer()
"""


@pytest.mark.parametrize(
    ("job", "call"),
    [
        ("careful", "ALIAS(store=store)"),
        ("'test_it.careful'", "careful(store)"),
        ("'test_it:Importer.run'", "Importer().run(store)"),
        ("Importer.run", "Importer().run(store)"),
        ("Importer.of_class", "Importer.of_class(store)"),
        ("Importer.static", "Importer().static(store)"),
        ("CLOSURE", "CLOSURE(store)"),
        ("careful", "t = threading.Thread(target=careful, args=[store]); t.start(); t.join()"),
    ],
)
def test_the_job_is_found_however_it_is_reached(sweep, job, call):
    passes(sweep(IMPORTER, f"job={job}", call))


def test_a_bound_method_is_the_job_only_on_its_own_object(sweep):
    call = "Importer().run(Store()); vars(ONE).clear(); ONE.__init__(); ONE.run(store)"
    result = sweep(IMPORTER, "job=ONE.run, invariant=lambda store: store.rows is not None", call)
    passes(result)
    result.stdout.fnmatch_lines(["*watched: Store (2 calls)"])


def test_the_function_keeps_its_signature_and_is_left_as_it_was(run):
    result = run("""
        import inspect
        CODE = careful.__code__

        @pytest.mark.explore(job=careful)
        def test_it(store):
            assert list(inspect.signature(careful).parameters) == ["store"]
            careful(store)
            assert store.rows == [1, 2]

        def test_after():
            assert careful.__code__ is CODE and not vars(careful)
        """)
    passes(result, 2)


CLICK = """
import click
from click.testing import CliRunner

@click.command()
@click.pass_context
def command(context):
    careful(context.obj)
    context.exit(0)
"""
INVOKE = "CliRunner().invoke(command, obj=store)"


def test_a_click_command_is_swept_by_its_callback(sweep):
    pytest.importorskip("click")
    passes(sweep(CLICK, "job=command.callback", f"assert {INVOKE}.exit_code == 0"))
    sweep(CLICK, "job=command", INVOKE).stdout.fnmatch_lines(["*job=command.callback.*"])


def test_a_caller_that_catches_everything_cannot_hide_a_broken_invariant(sweep):
    call = "with __import__('contextlib').suppress(Exception): careful(store)"
    result = sweep(marker="job=careful, invariant=lambda store: False", call=call)
    result.stdout.fnmatch_lines(["*The invariant returned False*"])


def test_only_the_outermost_call_gets_faults_and_each_is_swept_in_turn(run):
    result = run("""
        def job(store, rows):
            if rows:
                store.add(rows[0]) if rows[0] == 3 else store.upsert(rows[0])
                job(store, rows[1:])

        @pytest.mark.explore(job=job)
        def test_it(store):
            store.add(0)
            job(store, [1, 2])
            job(store, [3])
            store.add(4)
            assert store.rows == [0, 1, 2, 3, 4]
        """)
    assert kinds(result) == ["rerun"]
    result.stdout.fnmatch_lines(["watched: Store (3 calls)", "*inject_fault(*Store.add*run=1)"])


def test_what_the_test_catches_is_not_a_fault_of_the_job(sweep):
    trials = [
        re.search(r"in (\d+) trials", sweep(marker="job=careful", call=call).stdout.str())[1]
        for call in (
            "careful(store)",
            "try: careful(store)\n    except TimeoutError: pass",
        )
    ]
    assert trials[0] == trials[1]


@pytest.mark.parametrize(
    ("failure", "success", "check"),
    [
        ("raise", "return 'done'", "assert job(store) == 'done'"),
        (
            "sys.exit(2)",
            "sys.exit(0)",
            "assert pytest.raises(SystemExit, job, store).value.code == 0",
        ),
        ("sys.exit('no luck')", "return", "job(store)"),
        ("return 1", "return 0", "assert job(store) == 0"),
    ],
)
def test_a_failed_job_is_called_again_and_the_test_gets_the_last_result(
    sweep, failure, success, check
):
    source = f"""
        def job(store):
            try:
                careful(store)
            except ConnectionError:
                {failure}
            {success}
        """
    passes(sweep(source, call=check))
    pasted = "@pytest.mark.inject_fault('Store.upsert', call=1, error=ConnectionError)"
    passes(sweep(source, call=check, above=pasted))


@pytest.mark.parametrize(("failure", "success"), [("1", "2"), ("True", "False"), ("'x'", "0")])
def test_any_other_result_is_no_failure(sweep, failure, success):
    source = f"""
        def job(store):
            try:
                careful(store)
            except ConnectionError:
                return {failure}
            return {success}
        """
    assert kinds(sweep(source)) == ["assertion"]
    pasted = "@pytest.mark.inject_fault('Store.upsert', call=1, error=ConnectionError)"
    sweep(source, above=pasted).stdout.fnmatch_lines(["E * assert [[]1] == [[]1, 2]"])


LOCKING = """
def job(store):
    store.runs = getattr(store, "runs", 0) + 1
    if getattr(store, "locked", False):
        raise RuntimeError(f"locked in run {store.runs}")
    store.locked = True
    careful(store)
    store.locked = False

def unlock(store):
    store.upsert(1)
    store.locked = False

async def unlock_async(store):
    unlock(store)
"""


def test_a_job_is_called_again_three_times_with_its_arguments_as_they_are(sweep):
    sweep(LOCKING).stdout.fnmatch_lines(["*All 3 reruns failed.", "*RuntimeError*locked in run 4*"])


@pytest.mark.parametrize("recover", ["unlock", "unlock_async", "'test_it.unlock'"])
def test_recover_is_called_before_the_rerun(sweep, recover):
    passes(sweep(LOCKING, f"job=job, recover={recover}"))


def test_recover_follows_a_successful_run_too_and_gets_no_fault(sweep):
    source = """
        def job(store):
            for row in (1, 2):
                try:
                    store.upsert(row)
                except ConnectionError:
                    pass  # The next tick takes it.
        """
    assert kinds(sweep(source)) == ["assertion"]
    for_ever = "@pytest.mark.inject_fault('Store.upsert', error=ConnectionError, times=None)"
    passes(sweep(source, "job=job, recover=job", above=for_ever))


def test_recover_is_shown_in_a_finding_and_its_failure_is_one(sweep):
    result = sweep(marker="job=careful, recover=naive", call="careful(store)")
    result.stdout.fnmatch_lines(["    -- recover --", "    test_it.py:28 *Store.add(1)*"])
    result = sweep(marker="job=careful, recover=lambda store: 1 / 0", call="careful(store)")
    result.stdout.fnmatch_lines(["    recover= failed.", "*ZeroDivisionError*"])


def test_a_reaper_gets_its_turn_once_the_lease_has_expired(sweep):
    source = """
        def job(store):
            if getattr(store, "lease", None) is None:
                store.lease = time.time() + 600
                careful(store)
                store.lease = None

        def reap(store):
            if store.lease is not None and store.lease < time.time():
                store.lease = None
        """
    result = sweep(source, "job=job, recover=reap")
    passes(result)
    result.stdout.fnmatch_lines(["*passed only with a run a day later"])


def test_an_invariant_is_checked_after_a_failed_run(sweep):
    marker = "job=careful, invariant=lambda store: len(store.rows) != 1"
    assert kinds(sweep(marker=marker, call="careful(store)")) == ["invariant"]


def test_data_on_self_that_another_argument_holds_stays(sweep):
    source = """
        class Importer:
            def __init__(self, rows):
                self.rows = rows

            def run(self, store):
                naive(store)
        """
    result = sweep(source, "job=Importer.run", "Importer(store.rows).run(store)")
    assert kinds(result) == ["rerun"]


BILLING = """
CHARGES = []

def charge(order):
    CHARGES.append(order)

class Gateway:
    def pay(self, order):
        CHARGES.append(order)

GATEWAY = Gateway()

def job(gateway):
    CHARGES.clear()
    charge(1), GATEWAY.pay(2), gateway.pay(3)
"""
BILLING_TEST = """
    import billing

    @pytest.fixture
    def gateway():
        billing.CHARGES.clear()
        return billing.Gateway()

    @pytest.mark.explore(job=billing.job, {})
    def test_it(gateway):
        billing.job(gateway)
        assert billing.CHARGES == [1, 2, 3]
    """


@pytest.mark.parametrize(
    ("watch", "watched"),
    [
        ("'gateway'", "gateway (1 call)"),
        ("['billing.charge', 'billing.GATEWAY']", "charge (1 call), GATEWAY (1)"),
        ("{'billing.Gateway.pay': {'name': 'pay', 'errors': [TimeoutError]}}", "pay (2 calls)"),
    ],
)
def test_watch_names_fixtures_functions_and_objects(run, pytester, watch, watched):
    pytester.makepyfile(billing=BILLING)
    result = run(BILLING_TEST.format(f"watch={watch}"))
    passes(result)
    result.stdout.fnmatch_lines([f"*watched: {watched}"])


def test_a_job_with_no_watched_call_is_unseen(run, pytester):
    pytester.makepyfile(billing=BILLING)
    result = run(BILLING_TEST.format(""))
    result.stdout.fnmatch_lines(["watched: no calls", "unseen: the job made no watched call*"])
    run(BILLING_TEST.format("allow='unseen'")).stdout.fnmatch_lines(["*judged no trial*"])


def test_a_subprocess_is_unseen(sweep):
    source = "import subprocess\ndef job(store):\n    careful(store); subprocess.run('true')\n"
    result = sweep(source, "job=job, only='Store', sample=1, crashes=False")
    result.stdout.fnmatch_lines(["unseen: the job used a subprocess*", "*with watch=, so that*"])


def test_the_hint_spares_an_unnamed_fake(sweep):
    marker = 'job=naive, crashes=False, watch={"Store": {"errors": [], "refusals": [OSError]}}'
    result = sweep(marker=marker, call="naive(store)")
    result.stdout.fnmatch_lines(["1 finding in 2 trials*", "*error=OSError)"])


def test_a_test_that_checks_nothing_is_blind(run):
    source = "@pytest.mark.explore(job=naive)\ndef test_it(store):\n    naive(store)\n"
    result = run(source)
    result.stdout.fnmatch_lines(["blind: the test passed when the job was not run at all"])
    assert not re.search(r"\bitem", failures(result))


def test_an_installed_job_is_told_by_its_own_lines(sweep, pytester):
    folder = pytester.mkdir("site-packages")
    (folder / "tap.py").write_text("def main(store):\n    store.upsert(1)\n    store.add(2)\n")
    pytester.syspathinsert(folder)
    result = sweep("import tap", "job=tap.main", "tap.main(store)")
    result.stdout.fnmatch_lines(["    tap.py:2 *Store.upsert(1)*", "    tap.py:3 *Store.add(2)*"])


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("", "*names no job*@pytest.mark.explore(job=sync.main)*"),
        ("'test_it.careful'", "*by keyword, as in explore(job=sync.main)*"),
        ("watch='store'", "*need a job, as in explore(job=sync.main, watch=...)*"),
        ("job=naive", "*never called its job, naive*"),
        ("job=3", "*Name the job, and do not call it. Write job=sync.main*"),
        ("job=len", "*not a builtin_function_or_method. Write job=sync.main*"),
        ("job=Store", "*not a class*job=Store.run*"),
        ("job=functools.partial(careful)", "*not a partial*"),
        ("job=functools.cache(careful)", "*job=careful.__wrapped__*"),
        ("job=lambda: (yield)", "*is a generator*"),
        ("job='test_it.carefull'", "*job= names 'test_it.carefull', which was not found*"),
        ("job=careful, recover=3", "*recover= takes a function, not a int. Write recover=lambda*"),
        ("job=careful, invariant=lambda: 1", "*job's arguments*invariant=lambda arg1: ...*"),
        ("job=careful, watch='stoer'", "*'stoer', which was not found*The test has*store*"),
        ("job=careful, watch='store.nothing'", "*'store.nothing', which was not found*"),
        ("job=careful, watch=[Store()]", "*fixture names, not a Store. Write watch=*"),
        ("job=careful, watch={'store': [OSError]}", "*to a dict of options. Write watch=*"),
        (
            "job=careful, watch={'store': {'error': 1}}",
            "*no option 'error'. It takes name, errors*",
        ),
        ("job=careful, watch={'store': {'reliable': 'x'}}", "*watch=('store')*no method 'x'*"),
        ("job=careful, watch=['store', 'Store']", "*two things in watch= are called*"),
        ("job=careful, watch='test_it.naive'", "*The dependency 'naive' got no call*"),
    ],
)
def test_a_mistake_gets_an_error_that_shows_the_right_form(sweep, marker, message):
    result = sweep("import functools", marker, "careful(store)")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([message])


def test_a_job_that_fails_with_no_fault_or_only_returns_a_coroutine_is_refused(sweep):
    source = "def job(store):\n    careful(store); 1 / 0\n"
    result = sweep(source, call="pytest.raises(ZeroDivisionError, job, store)")
    result.stdout.fnmatch_lines(["*every call of the job failed with no fault*"])
    result = sweep("def job(store):\n    return store.put(1)\n", call="asyncio.run(job(store))")
    result.stdout.fnmatch_lines(["*job() only returns a coroutine*"])


def test_a_sync_job_runs_on_the_tests_thread_with_no_loop_and_time_passes(sweep):
    passes(
        sweep("""
        def job(store):
            assert threading.current_thread() is threading.main_thread()
            pytest.raises(RuntimeError, asyncio.get_running_loop)
            began = time.time()
            try:
                careful(store)
            except ConnectionError:
                time.sleep(3600)
                if time.time() - began >= 3600:
                    raise
        """)
    )


ASYNC = """
async def put(store, row):
    for attempt in range(3):
        try:
            return await asyncio.wait_for(store.{}(row), 60)
        except (ConnectionError, TimeoutError):
            await asyncio.sleep(3600)
    raise RuntimeError("gave up")

async def job(store):
    await asyncio.gather(put(store, 1), put(store, 2))

def main(store):
    asyncio.run(job(store))
"""


@pytest.mark.parametrize(
    ("job", "call"), [("job", "asyncio.run(job(store))"), ("main", "main(store)")]
)
def test_async_code_waits_in_virtual_time(sweep, job, call):
    passes(sweep(ASYNC.format("put"), f"job={job}", call))
    assert "assertion" in kinds(sweep(ASYNC.format("send"), f"job={job}", call))


def test_an_async_job_is_swept_in_an_async_test_whose_loop_is_left_as_it_was(run):
    pytest.importorskip("pytest_asyncio")
    test = """
@pytest.mark.asyncio
@pytest.mark.explore(job=job)
async def test_it(store):
    loop = asyncio.get_running_loop()
    await job(store)
    assert sorted(store.rows) == [1, 2]
    assert type(loop) is asyncio.SelectorEventLoop
"""
    passes(
        run(
            ASYNC.format("put") + test,
            "-p",
            "pytest_asyncio.plugin",
            "-o",
            "asyncio_default_fixture_loop_scope=function",
        )
    )


def test_a_task_that_outlives_a_successful_job_is_a_leak(sweep):
    source = """
        async def job(store):
            heartbeat = asyncio.create_task(asyncio.Event().wait())
            try:
                await store.put(1), await store.put(2)
            except ConnectionError:
                return careful(store)
            heartbeat.cancel()
        """
    assert kinds(sweep(source, call="asyncio.run(job(store))")) == ["leak"]


@pytest.mark.parametrize(
    ("job", "call"), [("job", "asyncio.run(job(store))"), ("main", "main(store)")]
)
def test_a_wait_that_nothing_can_end_is_a_hang(sweep, job, call):
    source = """
        async def job(store):
            try:
                careful(store)
            except ConnectionError:
                await asyncio.Event().wait()

        def main(store):
            asyncio.run(job(store))
        """
    assert kinds(sweep(source, f"job={job}, sample=1", call)) == ["hang"]


def test_a_main_that_uses_the_pipeline_runner_is_swept(sweep):
    source = """
        from npipeline import PipelineRunner, ResiliencePolicyBuilder, RateLimit

        def job(store):
            retry = ResiliencePolicyBuilder().on(ConnectionError).retry(2, backoff=600).build()

            def define(builder, context):
                save = builder.add_sink(
                    lambda row: store.{}(row), policy=retry, rate_limit=RateLimit(1, per=3600)
                )
                builder.connect(builder.add_source([1, 2]), save)

            PipelineRunner().run(define)
        """
    passes(sweep(source.format("upsert")))
    assert "assertion" in kinds(sweep(source.format("add")))


def test_the_threads_of_a_job_get_faults(sweep):
    source = """
        def job(store):
            with ThreadPoolExecutor(2) as pool:
                futures = [pool.submit(lambda row=row: store.upsert(row)) for row in (1, 2)]
            {}
        """
    passes(sweep(source.format("[future.result() for future in futures]")))
    assert kinds(sweep(source.format("pass"))) == ["assertion"]


CRASH = "@pytest.mark.inject_fault('Store.upsert', crash=True)"
WAITING = """
from concurrent.futures import Future

def job(store):
    if hasattr(store, "thread"):
        assert {is_gone}
        return careful(store)
    if not CRASHES:
        return careful(store)
    CRASHES.pop()

    def wait():
        {wait}
        store.rows.append("woken")

    store.thread = threading.Thread(target=wait, daemon=True)
    store.thread.start()
    worker = threading.Thread(target=careful, args=[store])
    worker.start()
    wait()

CRASHES = [1]
"""


@pytest.mark.parametrize(
    "wait",
    [
        "queue.Queue().get()",
        "threading.Event().wait(3600)",
        "Future().result()",
        "while True: time.sleep(1)",
    ],
)
def test_a_crash_ends_the_threads_that_wait(sweep, wait):
    passes(sweep(WAITING.format(wait=wait, is_gone="not store.thread.is_alive()"), above=CRASH))


def test_any_other_wait_after_a_crash_lasts_until_the_stall_and_is_no_finding(sweep, short_stalls):
    source = """
        def job(store):
            done = queue.SimpleQueue()
            threading.Thread(target=lambda: done.put(careful(store))).start()
            done.get()
        """
    passes(sweep(source, "job=job, sample=1, watch={'store': {'errors': []}}"))


def test_a_job_that_uses_the_alarm_is_still_caught_when_it_hangs(sweep, short_stalls):
    source = """
        def job(store):
            signal.alarm(0)
            try:
                careful(store)
            except ConnectionError:
                while True:
                    time.sleep(1)
        """
    result = sweep(source)
    assert kinds(result) == ["hang"]
    result.stdout.fnmatch_lines(["*stuck in 'test_it.py:*': the job has made no progress*"])


@pytest.mark.parametrize(("daemon", "found"), [(True, []), (False, ["hang"])])
def test_a_failed_job_takes_its_daemon_threads_with_it(sweep, short_stalls, daemon, found):
    source = f"""
        def job(store):
            assert not (hasattr(store, "thread") and store.thread.is_alive())
            done = threading.Event()
            store.thread = threading.Thread(target=done.wait, daemon={daemon})
            store.thread.start()
            careful(store)
            done.set()
            store.thread.join()
        """
    result = sweep(source)
    assert kinds(result) == found
    result.assert_outcomes(passed=int(daemon), failed=len(found))


def test_a_failed_job_loses_its_open_transaction(run):
    result = run("""
        def job(database):
            database.execute("insert into rows values (1)")
            database.execute("insert into rows values (2)")
            database.commit()

        @pytest.mark.explore(job=job, only="sql.execute")
        def test_it():
            database = sqlite3.connect(":memory:")
            database.execute("create table rows (id)")
            try:
                job(database)
                assert database.execute("select * from rows").fetchall() == [(1,), (2,)]
            finally:
                database.close()
        """)
    passes(result)


def test_a_rerun_does_not_hide_a_failed_assertion_in_a_fake(sweep):
    source = """
        class Gateway:
            has_paid = False

            def pay(self):
                assert not self.has_paid, "paid twice"
                self.has_paid = True

        GATEWAY = Gateway()

        def job(store):
            GATEWAY.has_paid = False
            for _ in range(2):
                try:
                    GATEWAY.pay()
                    return careful(store)
                except ConnectionError:
                    pass
            raise RuntimeError("gave up")
        """
    result = sweep(source)
    assert kinds(result) == ["error"]
    result.stdout.fnmatch_lines(["*An assertion in a fake failed."])


def test_a_slow_call_outlasts_the_jobs_own_timeout(sweep):
    source = """
        async def job(store):
            for row in (1, 2):
                try:
                    async with asyncio.timeout(60):
                        await store.send(row)
                except TimeoutError:
                    await store.send(row)
        """
    marker = "job=job, crashes=False, watch={'store': {'errors': []}}"
    result = sweep(source, marker, "asyncio.run(job(store))")
    result.stdout.fnmatch_lines(["assertion, *store.send took 61 s after its effect*"])


@pytest.mark.parametrize(
    ("job", "call"), [("job", "asyncio.run(job(store))"), ("main", "main(store)")]
)
def test_a_timeout_is_not_skipped_while_a_thread_does_real_work(sweep, job, call):
    source = """
        async def job(store):
            await asyncio.wait_for(asyncio.to_thread(threading.Event().wait, 0.05), 60)
            careful(store)

        def main(store):
            asyncio.run(job(store))
        """
    passes(sweep(source, f"job={job}, sample=1", call))


def test_the_arguments_in_a_finding_are_those_at_the_time_of_the_call(sweep):
    source = """
        def job(store):
            buffer = [1, 2]
            store.add(buffer)
            buffer.clear()
            store.rows[:] = [1, 2] * len(store.rows)
        """
    sweep(source).stdout.fnmatch_lines(["*test_it.py:* Store.add([[]1, 2])*"])


ON_POSTGRES = """
import psycopg

URL = {url!r}

@pytest.fixture
def rows():
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute("drop table if exists rows; create table rows (id int primary key)")
        yield lambda: connection.execute("select id from rows order by id").fetchall()

INSERT = "insert into rows values (%s) on conflict do nothing"

@pytest.mark.explore(job="test_it.job")
def test_it(rows):
    job()
    assert rows() == [(1,), (2,)]
"""


@pytest.fixture
def on_postgres(run, postgres_url):
    pytest.importorskip("psycopg")
    url = "postgresql://" + postgres_url.partition("://")[2]
    return lambda job: run(ON_POSTGRES.format(url=url) + textwrap.dedent(job))


def test_a_crash_frees_the_locks_of_an_async_connection_in_a_sync_job(on_postgres):
    result = on_postgres("""
        KEPT = []

        async def work():
            KEPT.append(connection := await psycopg.AsyncConnection.connect(URL))
            for row in (1, 2):
                await connection.execute(INSERT, [row])
            await connection.commit()

        def job():
            asyncio.run(work())

        def teardown_module():
            for connection in KEPT:
                connection.pgconn.finish()
        """)
    passes(result)


def test_going_on_without_a_rollback_is_an_error_though_a_rerun_heals_it(on_postgres):
    result = on_postgres("""
        def job():
            failures = 0
            with psycopg.connect(URL) as connection:
                for row in (1, 2):
                    try:
                        connection.execute(INSERT, [row])
                    except (psycopg.errors.DeadlockDetected, psycopg.errors.InFailedSqlTransaction):
                        failures += 1
            return failures
        """)
    assert kinds(result) == ["error"]
    result.stdout.fnmatch_lines(["*Usual cure: Roll back after an error*"])


def test_a_job_that_ignores_an_error_status_is_told_to_check_it(sweep):
    source = """
        import httpx

        def job(store):
            def server(request):
                store.upsert(int(request.content))
                return httpx.Response(201)

            with httpx.Client(transport=httpx.MockTransport(server)) as client:
                for row in ("1", "2"):
                    client.post("http://127.0.0.1/rows", content=row)
        """
    result = sweep(source, "job=job, only='http'")
    assert kinds(result) == ["assertion"]
    result.stdout.fnmatch_lines(["*Usual cure: Check the reply's status*"])


def test_a_timeout_is_not_skipped_while_a_socket_may_answer(sweep):
    source = """
        import socket

        async def job(store):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(False)
                threading.Timer(0.05, theirs.close).start()
                await asyncio.wait_for(asyncio.get_running_loop().sock_recv(ours, 1), 60)
            careful(store)
        """
    passes(sweep(source, "job=job, sample=1", "asyncio.run(job(store))"))


def test_a_crash_in_one_task_ends_the_others(sweep):
    source = """
        async def job(store):
            task = asyncio.create_task(store.put(1))
            await asyncio.sleep(60)
            store.rows.append(2)
            await task
        """
    marker = "job=job, watch={'store': {'errors': []}}"
    passes(sweep(source, marker, "asyncio.run(job(store))"))


def test_a_fault_marker_alone_says_that_it_needs_the_job(run):
    result = run("@pytest.mark.inject_fault('Store.add')\ndef test_it(store):\n    naive(store)\n")
    result.stdout.fnmatch_lines(["*never fired*@pytest.mark.explore(job=...)*"])
