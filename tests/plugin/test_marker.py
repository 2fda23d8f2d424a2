"""`@pytest.mark.explore`, in pytest runs of its own."""

import re
import textwrap
from pathlib import Path

import pytest

SHOP = Path(__file__).with_name("explored_shop.py").read_text(encoding="utf-8")
HEADER = """
import asyncio
import pytest
from explored_shop import *
from npipeline import *

@pytest.fixture
def gateway():
    return Gateway()

@pytest.fixture
def ledger():
    return Ledger()
"""
# Only this plugin, and not pytest's sweep for unraisable errors, which is slower than ours.
QUIET = (
    "-p",
    "pytest_npipeline.plugin",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:unraisableexception",
    "-rs",
)


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(explored_shop=SHOP)

    def run(source, *arguments):
        pytester.makepyfile(test_it=HEADER + textwrap.dedent(source))
        return pytester.runpytest(*(arguments or QUIET), "--strict-markers")

    return run


def one_test(body, marker="", fixtures=""):
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    return (
        f"@pytest.mark.explore({marker})\n"
        f"def test_it(pipeline_harness, gateway, ledger{fixtures}):{lines}"
    )


def findings(result):
    """Each finding's kind and markers."""
    text = result.stdout.str().partition("= FAILURES =")[2].partition("= sweeps =")[0]
    blocks = re.findall(r"^(\w+)(?:, in \d+ trials?)?: .*\n((?:    .*\n)+)", text, re.MULTILINE)
    return [(kind, "\n".join(re.findall(r"@pytest.mark.*", body))) for kind, body in blocks]


def assert_found(run, source, *kinds):
    """The sweep finds just these, and each one's marker makes the test fail by itself."""
    result = run(source)
    result.assert_outcomes(failed=1)
    assert [kind for kind, _ in findings(result)] == list(kinds)
    for _, marker in findings(result):
        pasted = run(source.replace("@pytest.mark.explore", f"{marker}\n@pytest.mark.explore"))
        pasted.assert_outcomes(failed=1)
        pasted.stdout.no_fnmatch_line("*never fired*")
        pasted.stdout.no_fnmatch_line("* trials (*")
    return result


PAYMENTS = """
    harness = pipeline_harness(paying(gateway, ledger, keyed={keyed}))
    harness.with_dependency(gateway, "gateway").with_dependency(ledger, "ledger").run().should_be_successful()
    assert sorted(gateway.charges) == [1, 2, 3]
"""


def test_a_finding_of_a_double_charge_tells_its_story(run):
    source = one_test(PAYMENTS.format(keyed=False), "rerun=False, only='ledger'")
    result = assert_found(run, source, "assertion")
    result.stdout.fnmatch_lines(
        [
            "1 finding in * trials (* judged)",
            "* not judged: the run failed, and rerun=False",
            "assertion, in * trials: ledger.write failed after gateway.charge had succeeded, "
            "and 'pay' was retried",
            "    pay 1   gateway.charge(1, key=None)   ok",
            "            ledger.write(1)               ConnectionError, injected -> retry in 1 s",
            "            gateway.charge(1, key=None)   ok",
            "    test_it.py:*: assert ?1, 1, 2, 3? == ?1, 2, 3?",
            "    gateway.charge took effect twice.",
            "    Usual cure: *idempotency key or an upsert. Or, if*",
            "*at least once, assert on a set.",
            '    @pytest.mark.inject_fault("ledger.write", call=0, error=ConnectionError)',
        ]
    )


def test_the_mended_job_passes_and_the_summary_counts_its_reruns(run):
    result = run(one_test(PAYMENTS.format(keyed=True)))
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines(
        [r".*: 0 findings in (\d+) trials \(\1 judged\)", r" +\d+ trials needed a rerun"]
    )


def test_the_sweep_runs_again_once_a_pasted_trial_passes(run):
    pasted = '@pytest.mark.inject_fault("gateway.charge", call=0, error=ConnectionError)\n'
    result = run(pasted + one_test(PAYMENTS.format(keyed=False), "only='ledger', rerun=False"))
    assert [kind for kind, _ in findings(result)] == ["assertion"]
    result.stdout.fnmatch_lines(["the trial of its inject_fault marker no longer fails*"])


BUGS = {
    "a cursor saved early": (
        "rerun",
        """
        def read():
            for order in ORDERS[len(ledger.rows):]:
                if not MENDED:
                    ledger.rows[order] = "read"
                yield order

        harness = pipeline_harness(pipeline_of(lambda n: gateway.charge(n, key=n), read))
        harness.with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a swallowed error": (
        "assertion",
        """
        def pay(order):
            try:
                gateway.charge(order, key=order)
            except ConnectionError:
                if MENDED:
                    raise

        pipeline_harness(pipeline_of(pay)).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a loop of its own that gives up in silence": (
        "assertion",
        """
        def pay(order):
            for attempt in range(40):
                try:
                    return gateway.charge(order, key=order)
                except ConnectionError:
                    if MENDED and attempt == 39:
                        raise

        pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
        """,
    ),
    "a failure inside a normal reply": (
        "assertion",
        """
        def pay(order):
            if gateway.charge(order, key=order) != "paid" and MENDED:
                raise ConnectionError

        harness = pipeline_harness(pipeline_of(pay, policy=RETRY))
        harness.with_dependency(gateway, "gateway", replies={"charge": lambda order, key: "busy"}).run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a call that is overtaken": (
        "assertion",
        """
        async def pay(value):
            await ledger.write("account", value)

        harness = pipeline_harness(pipeline_of(pay, concurrency=1 if MENDED else 3))
        harness.with_dependency(ledger, "ledger").run()
        assert ledger.rows == {"account": 3} and len(harness.without_faults().run().output) == 3
        """,
    ),
    "a replay that charges again": (
        "replay",
        """
        job = paying(gateway, ledger, keyed=MENDED, policy=SET_ASIDE)
        result = pipeline_harness(job).with_dependency(ledger, "ledger").run()
        assert sorted(gateway.charges) == [1, 2, 3]
        result.should_lose_nothing()
        """,
    ),
    "a dead letter that is lost in its write": (
        "assertion",
        """
        class Letters:
            async def handle(self, letter, context):
                try:
                    await ledger.write(letter.item)
                except ConnectionError:
                    if MENDED:
                        raise

        job = pipeline_of(lambda n: gateway.charge(n, key=n), letters=Letters(), policy=SET_ASIDE)
        pipeline_harness(job).with_dependency(gateway, "gateway").with_dependency(ledger, "letters").run()
        assert sorted(gateway.charges) == [1, 2, 3]
        """,
    ),
    "an acknowledgement before the work": (
        "rerun",
        """
        broker = Broker()

        def read():
            for message in broker.receive():
                if not MENDED:
                    broker.ack(message)
                yield message

        options = {"on_settled": broker._settled} if MENDED else {}
        harness = pipeline_harness(pipeline_of(lambda n: gateway.charge(n, key=n), read, options))
        harness.with_dependency(gateway, "gateway").with_dependency(broker, "broker").run()
        assert (gateway.charges, broker.waiting) == ([1, 2, 3], [])
        """,
    ),
    "a token that expires in the backoff": (
        "error",
        """
        def job(builder, context):
            issued = [0]

            def pay(order, context):
                if MENDED:
                    issued[0] = context.clock.monotonic()
                if context.clock.monotonic() - issued[0] > 60:
                    raise PermissionError("expired")
                gateway.charge(order, key=order)

            pipeline_of(pay, policy=on(ConnectionError).retry(3, 25).build())(builder, context)

        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "two writes that belong together": (
        "invariant",
        """
        async def pay(order):
            if not MENDED:
                await ledger.write(order)
            gateway.charge(order, key=order)
            await ledger.write(order)

        harness = pipeline_harness(pipeline_of(pay)).with_dependency(gateway, "gateway")
        harness.with_invariant(lambda: set(ledger.rows) <= set(gateway.charges)).run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a lock that an error leaves held": (
        "hang",
        """
        def job(builder, context):
            lock = asyncio.Lock()

            async def pay(order):
                await lock.acquire()
                try:
                    gateway.charge(order, key=order)
                except ConnectionError:
                    if MENDED:
                        lock.release()
                    raise
                lock.release()

            pipeline_of(pay, [1], policy=RETRY)(builder, context)

        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1]
        """,
    ),
    "a task that an error leaves running": (
        "leak",
        """
        async def pay(order):
            heartbeat = asyncio.create_task(asyncio.sleep(9000))
            try:
                gateway.charge(order, key=order)
                heartbeat.cancel()
            finally:
                if MENDED:
                    heartbeat.cancel()

        pipeline_harness(pipeline_of(pay, policy=RETRY)).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a skip of what would have passed": (
        "assertion",
        """
        policy = on(Declined if MENDED else ConnectionError).skip().build()
        harness = pipeline_harness(pipeline_of(lambda n: gateway.charge(n, key=n), policy=policy))
        harness.with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a position that is yielded too early": (
        "rerun",
        """
        def read(*, position):
            for order in ORDERS[position or 0 :]:
                yield from [order, Position(order)][:: 1 if MENDED else -1]

        harness = pipeline_harness(pipeline_of(lambda n: gateway.charge(n, key=n), read))
        harness.with_dependency(gateway, "gateway").with_checkpoint().run()
        assert gateway.charges == [1, 2, 3]
        """,
    ),
    "a total that is kept in a closure": (
        "rerun",
        """
        class Total:
            total = 0

            def __call__(self, order):
                self.total += order
                return self.total

        class SavedTotal(Total):
            def snapshot(self):
                return self.total

            def restore(self, state):
                self.total = state

        def job(builder, context):
            add = builder.add_transform(SavedTotal if MENDED else Total, "add")
            save = builder.add_sink(lambda n: gateway.charge(n, key=n))
            builder.connect(builder.add_source(ORDERS), add, save)

        pipeline_harness(job).with_dependency(gateway, "gateway").with_checkpoint().run()
        assert gateway.charges == [1, 3, 6]
        """,
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_each_kind_of_bug_is_found_and_its_cure_passes(run, name):
    kind, body = BUGS[name]
    assert_found(run, "MENDED = False\n" + one_test(body), *kind.split())
    run("MENDED = True\n" + one_test(body)).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "a call that is overtaken",
            ["*ledger.write took 1 s before its effect", "*pay 3 *ledger.write*"],
        ),
        (
            "a token that expires in the backoff",
            ["*(in its code) *PermissionError -> fail", "*Renew a token*"],
        ),
    ],
)
def test_a_finding_shows_what_else_took_part(run, name, lines):
    run("MENDED = False\n" + one_test(BUGS[name][1], "crashes=False")).stdout.fnmatch_lines(lines)


def test_a_second_fault_is_two_markers_and_a_long_outage_has_both_ends(run):
    source = "MENDED = False\n" + one_test(BUGS["a dead letter that is lost in its write"][1])
    [(_, markers)] = findings(run(source))
    assert markers.splitlines() == [
        '@pytest.mark.inject_fault("gateway.charge", call=0, error=ConnectionError)',
        '@pytest.mark.inject_fault("letters.write", call=0, error=ConnectionError)',
    ]
    body = """
        tries = []

        def pay(order):
            tries.append(order)
            gateway.charge(order, key=order)

        policy = on(ConnectionError).retry(49, 1).build()
        pipeline_harness(pipeline_of(pay, [1], policy=policy)).with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1] and len(tries) != 50
    """
    [(_, marker)] = findings(run(one_test(body)))
    assert "times=49" in marker


@pytest.mark.parametrize(
    ("body", "marker", "message"),
    [
        ("run()", "", "blind: the test passed whichever single item was silently dropped"),
        ("run().should_lose_nothing()", "", "blind: *"),
        ("run(); KEPT.append(1); assert KEPT == [1]", "", "*some state outlives the test*"),
        ("pass", "", "There is nothing to sweep*"),
        ("harness.without_faults().run()", "", "There is nothing to sweep*"),
        ("harness.with_input([]).run()", "", "There is nothing to sweep*"),
        (
            "harness.with_dependency(Broker(), 'idle').run()",
            "",
            "The dependency 'idle' got no call*",
        ),
        (
            "run(); assert len(gateway.charges) == 3",
            "rerun=False, only='read'",
            "The sweep judged no trial*",
        ),
        ("run()", "only='gatway'", "only= names 'gatway'*gateway.charge*"),
        ("run()", "reruns=False", "@pytest.mark.explore: *'reruns'. It takes rerun, replay*"),
        ("run()", "allow=['lots']", "*allow= takes assertion, *; not 'lots'*"),
        ("run()", "replay=3", "*replay is that or a list of node ids*"),
        ("run()", "max_trials=0", "*max_trials must be*"),
    ],
)
def test_a_sweep_that_shows_nothing_fails(run, body, marker, message):
    start = """
    harness = pipeline_harness(paying(gateway, ledger, keyed=True)).with_dependency(gateway, "gateway")
    run = harness.run
    """
    result = run("KEPT = []\n" + one_test(start + body, marker))
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([message])


def test_a_test_that_fails_as_written_is_not_swept(run):
    result = run(one_test(PAYMENTS.format(keyed=True).replace("[1, 2, 3]", "[]")))
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["npipeline: 1 run, *"])


def test_options_narrow_the_sweep(run):
    unkeyed = PAYMENTS.format(keyed=False)
    assert [kind for kind, _ in findings(run(one_test(unkeyed, "only='read'")))] == ["rerun"]
    [(_, marker)] = findings(run(one_test(unkeyed, "only='charge', allow='rerun'")))
    assert '"gateway.charge"' in marker
    result = run(one_test(unkeyed, "allow=['rerun', 'assertion']"))
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*found, and allowed: assertion, rerun"])


def test_past_max_trials_every_line_still_gets_every_fault(run):
    body = PAYMENTS.format(keyed=True).replace(".run()", ".with_input(range(40)).run()")
    body = body.replace("[1, 2, 3]", "list(range(40))")
    spy = body.replace("harness.with_dep", "result = harness.with_dep") + (
        "    print(*(('FAULTED', c.name, c.outcome) for c in result.calls if c.injected))"
    )
    result = run(one_test(spy, "max_trials=5"), *QUIET, "-s")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*calls were sampled by the seed, as max_trials=5*"])
    faulted = set(re.findall(r"'FAULTED', '(\S+)', '(\w+)'", result.stdout.str()))
    names, outcomes = ("gateway.charge", "ledger.write"), ("ConnectionError", "crash")
    assert faulted == {(name, outcome) for name in names for outcome in outcomes}
    assert int(re.search(r"in (\d+) trials", result.stdout.str())[1]) < 30


def test_fixtures_and_instances_are_new_and_wider_fixtures_stay_up(run):
    result = run("""
        EVENTS = []

        @pytest.fixture(scope="module")
        def wide(pipeline_harness):
            EVENTS.append("up")
            pipeline_harness(pipeline_of(abs)).run()
            yield
            EVENTS.append("down")

        @pytest.fixture
        def narrow(tmp_path, capsys, caplog, monkeypatch):
            EVENTS.append("+")
            yield tmp_path / "mark"
            EVENTS.append("-")

        class TestIt:
            @pytest.mark.explore
            @pytest.mark.parametrize("count", [1, 2])
            def test_it(self, pipeline_harness, wide, narrow, gateway, count):
                assert not narrow.exists() and not vars(self)
                narrow.touch()
                self.used = True
                job = pipeline_of(lambda n: gateway.charge(n, key=n), range(count))
                pipeline_harness(job).with_dependency(gateway).run()
                assert gateway.charges == list(range(count))

        def test_afterwards():
            pairs = len(EVENTS) // 2
            assert pairs > 12 and EVENTS == ["up", *["+", "-"] * pairs]
    """)
    result.assert_outcomes(passed=3)


def test_a_fixture_that_asserts_in_its_teardown_judges_too(run):
    source = """
@pytest.fixture
def audited(gateway):
    yield
    assert gateway.charges == [1, 2, 3]
""" + one_test(PAYMENTS.format(keyed=False).rpartition("    assert")[0], "rerun=False", ", audited")
    result = run(source)
    result.assert_outcomes(failed=1)
    assert [kind for kind, _ in findings(result)] == ["assertion", "assertion"]


def test_each_run_of_a_test_gets_faults_but_one_that_fails_anyway(run):
    body = """
        pipeline_harness(pipeline_of(lambda n: 1 / 0)).run().should_fail(ZeroDivisionError)
        pipeline_harness(pipeline_of(lambda n: gateway.charge(n, key=n))).with_dependency(gateway).run()
        pipeline_harness(pipeline_of(lambda n: gateway.charge(-n), [1])).with_dependency(gateway).run()
        assert gateway.charges == [1, 2, 3, -1]
    """
    [(_, marker)] = findings(assert_found(run, one_test(body), "rerun"))
    assert "run=2" in marker


@pytest.mark.slow
def test_the_result_describes_the_whole_job(run):
    result = run("""
        from npipeline.connectors import JsonLinesSink

        @pytest.mark.explore
        def test_letters_of_bad_items_are_neither_replayed_nor_doubled(pipeline_harness, gateway):
            def pay(order):
                gateway.charge(order, key=order)
                if order == 2:
                    raise Declined

            policy = on(ConnectionError, Declined).dead_letter().build()
            harness = pipeline_harness(pipeline_of(pay, policy=policy, idempotent=True))
            result = harness.with_dependency(gateway, errors=ConnectionError).run()
            result.should_output([1, 3]).should_have_dead_lettered("pay", 1)

        @pytest.mark.explore
        @pytest.mark.parametrize("mocked", [False, True])
        @pytest.mark.parametrize("checkpoint", [False, True])
        def test_a_file_sink_discards(pipeline_harness, tmp_path, mocked, checkpoint):
            rows = [{"n": 1}, {"n": 2}]
            job = lambda b, c: pipeline_of(JsonLinesSink(tmp_path / "out"), rows)(b, c)
            harness = pipeline_harness(job)
            harness = harness.with_mock_sinks() if mocked else harness
            (harness.with_checkpoint() if checkpoint else harness).run().should_output(rows)

        @pytest.mark.explore
        def test_a_plain_sink_takes_a_rerun_again(pipeline_harness):
            pipeline_harness(pipeline_of(abs)).run().should_output([1, 2, 3])

        class Session:
            __enter__ = __exit__ = __call__ = lambda self, *arguments: None

        @pytest.mark.explore
        def test_nobody_knows_what_a_context_manager_kept(pipeline_harness):
            pipeline_harness(pipeline_of(Session())).run().should_output([1, 2, 3])
    """)
    result.assert_outcomes(passed=6, failed=1)
    result.stdout.fnmatch_lines(["*_ test_a_plain_sink_takes_a_rerun_again _*", "rerun, in *"])
    result.stdout.fnmatch_lines(["* not judged: the test reads the output of 'pay'*"])


@pytest.mark.parametrize(
    ("marker", "outcome", "line"),
    [
        (
            "",
            "passed",
            "* not judged: the replay was refused: Node 'total' works on the whole stream*",
        ),
        ("replay=['total']", "failed", "replay, in *"),
        ("replay=False", "failed", "assertion, in *'pay' dead-lettered the item"),
    ],
)
def test_a_replay_can_be_refused_allowed_or_left_out(run, marker, outcome, line):
    body = """
        def job(builder, context):
            builder.set_dead_letter_sink(InMemoryDeadLetterSink())
            pay = builder.add_transform(lambda n: gateway.charge(n, key=n) and n, "pay", policy=SET_ASIDE)
            total = builder.add_aggregate(initial=0, accumulate=lambda a, b: a + b, name="total")
            builder.connect(builder.add_source(ORDERS), pay, total, builder.add_sink(id, idempotent=True))

        pipeline_harness(job).with_dependency(gateway).run().should_output([(None, 6)])
    """
    result = run(one_test(body, marker))
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines([line])


@pytest.mark.parametrize(
    ("mark", "arguments"),
    [("asyncio", "-p asyncio"), ("anyio", "-p anyio -p xdist -p rerunfailures -n 1 --reruns 1")],
    ids=["pytest-asyncio", "anyio, xdist and rerunfailures"],
)
def test_it_sweeps_async_tests_beside_other_plugins(pytester, run, mark, arguments):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    source = f"""
        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        class TestIt:
            @pytest.mark.{mark}
            @pytest.mark.explore(rerun=False)
            @pytest.mark.parametrize("keyed", [True, False])
            async def test_it(self, pipeline_harness, gateway, ledger, keyed):
                harness = pipeline_harness(paying(gateway, ledger, keyed))
                await harness.with_dependency(gateway).with_dependency(ledger).run_async()
                assert gateway.charges == [1, 2, 3]
    """
    pytester.makepyfile(test_it=HEADER + textwrap.dedent(source))
    result = pytester.runpytest_subprocess(*QUIET, *arguments.split())
    outcomes = result.parseoutcomes()
    assert (outcomes["passed"], outcomes["failed"]) == (1, 1)
    result.stdout.fnmatch_lines(['*inject_fault("Ledger.write", call=0, error=ConnectionError)'])


def test_a_fault_must_fire_in_each_attempt_of_rerunfailures(run):
    result = run(
        """
        ATTEMPTS = []

        @pytest.mark.flaky(reruns=1)
        @pytest.mark.inject_fault("pay")
        def test_it(pipeline_harness):
            ATTEMPTS.append(1)
            if len(ATTEMPTS) == 1:
                pipeline_harness(pipeline_of(abs)).run().should_be_successful()
    """,
        *QUIET,
        "-p",
        "rerunfailures",
    )
    assert result.parseoutcomes()["failed"] == 1
    result.stdout.fnmatch_lines(["*never fired*"])


@pytest.mark.parametrize(("assertion", "kinds"), [("assert result.success", []), ("", ["blind"])])
def test_a_drop_that_fails_the_run_is_left_for_the_test_to_notice(run, assertion, kinds):
    body = f"""
        def pairs(builder, context):
            unpack = builder.add_sink(lambda pair: (pair[0], pair[1]))
            builder.connect(builder.add_source([1, 2]), builder.add_batch(2), unpack)

        result = pipeline_harness(pairs).run()
        {assertion}
    """
    result = run(one_test(body))
    assert [kind for kind, _ in findings(result)] == kinds
    result.assert_outcomes(passed=not kinds, failed=len(kinds))


def test_a_finding_names_the_effect_on_another_service_and_a_swallowed_error_in_a_batch(run):
    body = """
        async def pay(order):
            gateway.charge(order, key=order)
            await ledger.write("head")
            await asyncio.gather(ledger.write(order), ledger.write("tail"), return_exceptions=True)

        harness = pipeline_harness(pipeline_of(pay, [1], policy=RETRY))
        harness.with_dependency(gateway, "gateway").with_dependency(ledger, "ledger").run()
        assert 1 in ledger.rows
    """
    run(one_test(body)).stdout.fnmatch_lines(
        ["*: ledger.write failed after gateway.charge had succeeded, and no policy heard of it"]
    )


def test_one_bug_is_one_finding_and_allowing_its_kind_uncovers_the_next(run):
    body = """
        harness = pipeline_harness(paying(gateway, ledger, keyed=False))
        harness.with_dependency(gateway, "gateway").with_dependency(ledger, "ledger").run()
        assert gateway.charges == ORDERS
    """
    result = assert_found(run, one_test(body, "only=['gateway', 'read']"), "assertion")
    result.stdout.fnmatch_lines(["    The same happens after a rerun, in * more trials."])
    assert_found(run, one_test(body, "only=['gateway', 'read'], allow='assertion'"), "rerun")


def test_a_loss_and_a_repeat_at_one_assertion_are_two_findings(run):
    body = """
        def pay(order):
            with contextlib.suppress(ConnectionError):
                gateway.charge(order)

        pipeline_harness(pipeline_of(pay)).with_dependency(gateway, "gateway").run()
        assert gateway.charges == ORDERS
    """
    assert_found(run, "import contextlib\n" + one_test(body), "assertion", "rerun")


def test_the_marker_for_an_error_class_of_the_test_itself_can_be_pasted(run):
    body = """
        class Busy(Exception):
            pass

        job = pipeline_of(lambda order: gateway.charge(order), policy=on(Busy).retry(1).build())
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert gateway.charges == ORDERS
    """
    result = assert_found(run, one_test(body, "rerun=False"), "assertion")
    assert 'error="test_it.test_it.<locals>.Busy"' in findings(result)[0][1]


@pytest.mark.parametrize(
    "watch", ["", ".with_dependency(gateway, errors=[lambda: Busy(5)])"], ids=["node", "factory"]
)
def test_a_trial_gets_the_error_class_that_its_own_execution_defined(run, watch):
    body = f"""
        class Busy(Exception):
            pass

        job = pipeline_of(lambda order: gateway.charge(order), policy=on(Busy).retry(1).build())
        pipeline_harness(job){watch}.run()
        assert gateway.charges == ORDERS
    """
    assert [kind for kind, _ in findings(run(one_test(body, "rerun=False")))] == ["assertion"]


def test_a_finding_shows_no_address_and_no_half_of_an_assertion(run):
    body = """
        job = pipeline_of(lambda order: gateway.charge(order, key=object()), policy=RETRY)
        pipeline_harness(job).with_dependency(gateway, "gateway").run()
        assert ORDERS == [1, 2, 3] and gateway.charges == ORDERS
    """
    run(one_test(body, "rerun=False")).stdout.fnmatch_lines(
        [
            "*gateway.charge(1, key=<object>)*",
            "*.py:*: assert ORDERS == * and gateway.charges == ORDERS",
        ]
    )


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="pytest has them from version 9")
def test_a_subtest_judges_a_trial_and_stops_a_sweep_if_it_fails_as_written(run):
    body = """
        harness = pipeline_harness(paying(gateway, ledger, keyed=False)).with_input([1])
        harness.with_dependency(gateway, "gateway").run()
        with subtests.test("once"):
            assert gateway.charges == [1]
    """
    source = one_test(body, "only='gateway', rerun=False", ", subtests")
    result = run(source)
    result.assert_outcomes(failed=1)
    assert [kind for kind, _ in findings(result)] == ["assertion"]
    run(source.replace("== [1]", "== []")).stdout.no_fnmatch_line("*state outlives*")


def test_the_output_of_a_shipped_sink_is_known_after_a_failed_run(run):
    body = """
        import httpx
        from npipeline.connectors import HttpSink

        transport = httpx.MockTransport(lambda request: httpx.Response(200))
        sink = HttpSink("http://shop.test/orders", client=httpx.AsyncClient(transport=transport))
        assert set(pipeline_harness(pipeline_of(sink, [1, 2])).run().output) == {1, 2}
    """
    result = run(one_test(body, "only='read'"))
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*not judged*")
