"""`explore()` and `fault_plans()` at the calls of fakes and client libraries."""

import contextlib
import itertools
import sqlite3
import uuid

import httpx
import pytest
import sqlalchemy
from explored_shop import RETRY, SET_ASIDE, Declined, Gateway, Ledger, on, paying, pipeline_of
from hypothesis import find, settings

from npipeline import ResiliencePolicyBuilder
from pytest_npipeline import ExplorationError, Fault, PipelineTestHarness
from pytest_npipeline.strategies import fault_plans


def payments(keyed, **options):
    gateway, ledger = Gateway(), Ledger()
    harness = PipelineTestHarness(paying(gateway, ledger, keyed, **options))
    return harness.with_dependency(gateway, "gateway").with_dependency(ledger, "ledger"), gateway


def kinds(report):
    return [finding.kind for finding in report.findings]


def faults_tried(harness, **options):
    """Each trial's injected outcomes, as (name, outcome, whether the call took effect)."""
    tried = set()

    def check(result):
        tried.update((c.name, c.outcome, c.took_effect) for c in result.calls if c.injected)

    harness.explore(check=check, **{"rerun": True, **options})
    return {each for each in tried if each[1] != "crash" and each[0] != "dead_letters.handle"}


def test_with_no_check_a_fakes_attributes_judge_and_are_put_back():
    harness, gateway = payments(keyed=False)
    charges = gateway.charges
    [finding] = harness.explore().findings
    assert finding.message == "In gateway.charges, 1 is doubled, and the run succeeded."
    assert finding.faults == (Fault("ledger.write", ConnectionError, call=0),)
    assert (gateway.charges is charges, charges) == (True, [])
    payments(keyed=True)[0].explore(rerun=True).should_be_safe().should_survive("pay")


def test_what_a_fake_is_missing_is_named():
    ledger = Ledger()

    async def pay(order):
        with contextlib.suppress(ConnectionError):
            await ledger.write(order)

    report = PipelineTestHarness(pipeline_of(pay)).with_dependency(ledger, "ledger").explore()
    assert "In ledger.rows, 1 is missing" in report.findings[0].message


def test_counters_and_databases_in_a_fake_are_put_back_too():
    class Store:
        def __init__(self):
            self._ids, self._database = itertools.count(5), sqlite3.connect(":memory:")
            self._database.execute("create table rows (n primary key)")

        def put(self, n):
            self.last_id = next(self._ids)
            with self._database:
                self._database.execute("insert into rows values (?)", [n])

    store = Store()
    with contextlib.closing(store._database):
        harness = PipelineTestHarness(pipeline_of(lambda n: store.put(n))).with_dependency(store)
        harness.explore().should_be_safe()
        assert (hasattr(store, "last_id"), next(store._ids)) == (False, 5)


def test_a_fake_that_differs_by_itself_is_refused():
    gateway = Gateway()
    harness = PipelineTestHarness(pipeline_of(lambda n: gateway.charge(uuid.uuid4())))
    with pytest.raises(ExplorationError, match=r"no fault differ: in Gateway\.charges"):
        harness.with_dependency(gateway).explore()


def test_a_check_that_notices_no_dropped_item_is_blind():
    saved = set()
    harness = PipelineTestHarness(pipeline_of(saved.add))
    assert kinds(harness.explore(check=lambda result: saved == {1, 2, 3})) == ["blind"]
    harness.explore(
        check=lambda result: saved == {1, 2, 3}, before_each=saved.clear
    ).should_be_safe()


def test_reruns_crashes_and_replay_come_only_when_asked_for():
    harness, _ = payments(keyed=False, policy=None)
    report = harness.explore().should_be_safe()
    assert (report.judged, report.unprotected) == (6, ["read", "pay"])  # only the slow calls
    assert str(report).endswith(f"; {report.trials - 6} not judged")
    assert kinds(harness.explore(rerun=True)) == ["diverged"]
    harness, _ = payments(keyed=False, policy=SET_ASIDE)
    harness.explore().should_be_safe()
    assert kinds(harness.explore(replay=True)) == ["diverged"]


def test_the_errors_of_a_call_follow_the_policies_and_refusals_come_only_before():
    gateway = Gateway()
    policy = on(TimeoutError).retry(1).on(Declined, BrokenPipeError).dead_letter().build()
    harness = PipelineTestHarness(pipeline_of(lambda n: gateway.charge(n), [1], policy=policy))

    def tried(**options):
        found = faults_tried(harness.with_dependency(gateway, **options))
        return {(error, "after" if took_effect else "before") for _, error, took_effect in found}

    both = lambda *names: set(itertools.product(names, ["before", "after"]))  # noqa: E731
    assert tried() == {
        ("Declined", "before"),
        *both("TimeoutError", "BrokenPipeError", "ConnectionError"),
    }
    assert tried(
        errors=[KeyError, OSError, ConnectionRefusedError], refusals=[KeyError, EOFError]
    ) == {
        *both("OSError"),
        *((name, "before") for name in ("KeyError", "EOFError", "ConnectionRefusedError")),
    }


def test_a_dependency_that_gets_no_call_fails_the_sweep_but_a_compensation_does_not():
    gateway, spare = Gateway(), Gateway()

    def pay(order):
        try:
            gateway.charge(order, key=order)
        except ConnectionError:
            spare.charge(order)
            raise

    harness = PipelineTestHarness(pipeline_of(pay)).with_dependency(gateway, "gateway")
    harness.with_dependency(spare, "spare").explore()
    with pytest.raises(ExplorationError, match="'idle' got no call"):
        harness.with_dependency(Gateway(), "idle").explore()


def test_a_rule_behind_a_try_is_not_called_safe():
    gateway = Gateway()

    def pay(order):
        while True:
            with contextlib.suppress(ConnectionError):
                return gateway.charge(order, key=order)

    harness = PipelineTestHarness(pipeline_of(pay, [1], policy=RETRY))
    report = harness.with_dependency(gateway).explore()
    with pytest.raises(
        AssertionError, match=r"on\(ConnectionError\).retry\(2\) of 'pay'.*never fired"
    ):
        report.should_be_safe()
    report.should_be_safe(allow="unfired")
    harness.with_dependency(gateway, errors=[ConnectionError]).explore().should_be_safe()


def posting(policy, keyed=False, method="POST", **options):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))

    def post(order):
        headers = {"Idempotency-Key": str(order)} if keyed else {}
        url = "https://pay.test/charges?token=s3cret"
        client.request(method, url, json=order, headers=headers).raise_for_status()

    return PipelineTestHarness(pipeline_of(post, [1], policy=policy, **options))


def test_a_post_with_no_key_is_a_repeat_whatever_the_node_says():
    retry = on(httpx.TransportError).retry(1).build()
    [finding] = posting(retry, idempotent=True).explore().findings
    assert (finding.kind, finding.faults[0].phase) == ("repeated", "after")
    assert "Idempotency-Key" in str(finding)
    assert "s3cret" not in str(finding)
    with pytest.raises(AssertionError, match="reached the server twice for 1"):
        posting(retry, idempotent=True).with_faults(finding.faults).run().should_repeat_nothing()
    posting(retry, keyed=True).explore().should_be_safe()
    posting(retry, method="PUT").explore().should_be_safe()
    assert kinds(posting(None, idempotent=True).explore(rerun=True)) == ["repeated"]


def test_statuses_fire_rules_and_a_rule_that_chokes_is_a_finding():
    def when(predicate):
        return ResiliencePolicyBuilder().when(predicate)

    def is_down(error):
        return isinstance(error, httpx.HTTPStatusError) and error.response.status_code >= 500

    posting(when(is_down).retry(1).build(), keyed=True).explore().should_be_safe()
    assert kinds(posting(when(is_down).skip().build(), keyed=True).explore()) == ["lost"]
    chokes = when(lambda error: error.response.status_code >= 500).retry(1).build()
    assert kinds(posting(chokes, keyed=True).explore()) == ["error"]


def test_a_rule_gets_the_clients_rarer_error_or_a_bad_item_from_the_node():
    posting(
        on(httpx.ConnectTimeout).retry(1).on(Declined).skip().build()
    ).explore().should_be_safe()
    with pytest.raises(AssertionError, match="never fired"):  # httpx raises no such error
        posting(RETRY).explore().should_be_safe()


@pytest.mark.parametrize(
    ("action", "text"), [("retry", "twice"), ("dead_letter", "a replay would")]
)
def test_with_nothing_to_judge_sql_idempotent_does(tmp_path, action, text):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sqlalchemy.NullPool)
    rule = on(sqlalchemy.exc.OperationalError)
    policy = (rule.retry(1) if action == "retry" else rule.dead_letter()).build()

    def save(order):
        with engine.begin() as connection:
            connection.exec_driver_sql("create table if not exists rows (n)")

    [finding] = PipelineTestHarness(pipeline_of(save, [1], policy=policy)).explore().findings
    assert (finding.kind, finding.faults[0].node_id) == ("repeated", "sql.commit")
    assert text in finding.message
    job = pipeline_of(save, [1], policy=policy, idempotent=True)
    PipelineTestHarness(job).explore().should_be_safe()


def test_plans_inject_faults_into_calls_and_shrink():
    harness, gateway = payments(keyed=False)

    def doubles(plan):
        return harness.with_faults(plan).run().success and gateway.charges != [1, 2, 3]

    seeded = settings(derandomize=True, database=None, deadline=None)
    [fault] = find(fault_plans(harness), doubles, settings=seeded)
    assert (fault.call, fault.times) == (0, 1)
