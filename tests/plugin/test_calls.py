"""Named dependencies, `result.calls`, and the faults that can be written for a call."""

import asyncio
import contextlib
import dataclasses
import re
import threading
import types
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import explored_shop
import pytest
from explored_shop import RETRY, SET_ASIDE, Broker, Gateway, Ledger, on, paying, pipeline_of

from npipeline import ConfigurationError, Fate, UnknownNodeError
from pytest_npipeline import InjectedCrash, InjectedFault, PipelineTestHarness
from pytest_npipeline.adapters import Adapter, Operation, intercept


@pytest.fixture
def gateway():
    return Gateway()


@pytest.fixture
def charging(pipeline_harness, gateway):
    def harness(**options):
        job = pipeline_of(lambda order: gateway.charge(order), **options)
        return pipeline_harness(job).with_dependency(gateway, "gateway")

    return harness


def story(result):
    return [(str(call), call.outcome) for call in result.calls]


def test_calls_say_who_asked_what_when_and_how_it_went(pipeline_harness, gateway):
    ledger = Ledger()
    harness = pipeline_harness(paying(gateway, ledger, keyed=False)).with_input([7])
    harness = harness.with_dependency(gateway, "gateway").with_dependency(ledger, "ledger")
    calls = harness.with_fault("ledger", error=ConnectionError).run().calls
    assert [
        (c.dependency, c.method, c.args, c.node_id, c.item, c.time, c.outcome) for c in calls
    ] == [
        ("gateway", "charge", (7,), "pay", 7, 0, "ok"),
        ("ledger", "write", (7,), "pay", 7, 0, "ConnectionError"),
        ("gateway", "charge", (7,), "pay", 7, 1, "ok"),
        ("ledger", "write", (7,), "pay", 7, 1, "ok"),
    ]
    assert (calls[0].kwargs, calls[1].injected, calls[1].took_effect) == (
        {"key": None},
        True,
        False,
    )


@pytest.mark.parametrize(
    ("options", "charges"),
    [
        ({"call": 1}, [1, 3]),
        ({"call": 1, "phase": "after"}, [1, 2, 3]),
        ({"call": 1, "times": 3}, [1, 3]),  # the next calls are for another item
        ({"after": 1, "times": 2}, [1]),
        ({"item": 2}, [1, 2]),
        ({"when": lambda call: call.args == (2,)}, [1, 3]),
    ],
)
def test_options_choose_the_calls(charging, gateway, options, charges):
    harness = charging(policy=on(InjectedFault).skip().build())
    harness.with_fault("gateway.charge", expect="skip", **options).run()
    assert gateway.charges == charges


def test_an_outage_lasts_for_one_items_next_calls(charging, gateway):
    harness = charging(policy=on(OSError).retry(2, then="skip").build())
    result = harness.with_fault("gateway.charge", call=1, times=9, error=OSError).run()
    assert [call.item for call in result.calls if call.injected] == [2, 2, 2]
    assert gateway.charges == [1, 3]


@pytest.mark.parametrize(("phase", "writes"), [("before", 1), ("after", 2)])
def test_a_slow_call_is_cut_off_before_or_after_its_effect(pipeline_harness, phase, writes):
    store = mock.AsyncMock()
    job = pipeline_of(
        lambda n: store.put(n), [1], timeout=5, policy=on(TimeoutError).retry(1, 0).build()
    )
    harness = pipeline_harness(job).with_dependency(store, "store")
    result = harness.with_fault("store.put", error=None, delay=6, phase=phase, expect="retry").run()
    assert (result.duration, store.put.await_count) == (5, writes)


def test_a_sync_call_that_is_slow_only_moves_the_clock(charging):
    assert charging().with_fault("gateway", error=None, delay=30).run().duration == 30


class Pages:
    def read(self):
        yield from "abc"

    async def stream(self):
        for letter in "abc":
            yield letter


@pytest.mark.parametrize("method", ["read", "stream"])
@pytest.mark.parametrize(
    ("options", "output"),
    [({}, ""), ({"value": 2}, "ab"), ({"phase": "after"}, "abc"), ({"reply": True}, "z")],
)
def test_a_generator_can_fail_between_its_values(pipeline_harness, method, options, output):
    pages = Pages()
    harness = pipeline_harness(pipeline_of(id, lambda: getattr(pages, method)()))
    harness = harness.with_dependency(pages, "pages", replies={method: lambda: "z"})
    result = harness.with_fault(f"pages.{method}", **options).run()
    assert (result.success, result.inputs_of("read")) == ("reply" in options, list(output))
    assert [(call.method, call.node_id) for call in result.calls] == [(method, "read")]


@dataclasses.dataclass(frozen=True)
class Frozen:
    def send(self, item):
        return self.inner(item)

    def inner(self, item):
        return item


class Static:
    send = staticmethod(abs)


class Decorated:
    def send(self, item):
        return asyncio.sleep(0, item)


class Inherited(Frozen):
    pass


class Queue(deque):
    send = deque.append


@pytest.mark.parametrize(
    "make",
    [
        *(Frozen, Static, Decorated, Inherited, Queue, mock.Mock, mock.MagicMock, mock.AsyncMock),
        lambda: mock.create_autospec(Frozen, instance=True),
        lambda: mock.Mock(send=mock.AsyncMock()),
        lambda: types.SimpleNamespace(send=lambda item: item),
    ],
)
def test_any_object_is_watched_and_left_as_found(pipeline_harness, make):
    service, other = make(), make()
    before = (dict(vars(type(service))), getattr(service, "__dict__", {}).keys() | set())

    async def send(item, context):
        assert context.parameters["service"] is service
        for each in (service, other):
            if asyncio.iscoroutine(reply := each.send(item)):
                await reply

    harness = pipeline_harness(pipeline_of(send, [1], policy=RETRY)).with_dependency(service, "it")
    harness = harness.with_parameter("service", service)
    result = harness.with_fault("it.send", phase="after", error=ConnectionError).run()
    assert story(result.should_be_successful()) == [
        ("it.send(1)", "ConnectionError"),
        ("it.send(1)", "ok"),
    ]
    assert dict(vars(type(service))) == before[0]
    assert getattr(service, "__dict__", {}).keys() == before[1]


def test_a_function_a_callable_and_a_nested_mock_are_watched(pipeline_harness):
    notify, client, real = mock.Mock(), mock.Mock(), explored_shop.on

    def work(item):
        explored_shop.on(OSError), notify(item), client.chat.create(item)

    harness = pipeline_harness(pipeline_of(work, [1])).with_dependency("explored_shop.on")
    result = harness.with_dependency(notify, "notify").with_dependency(client, "client").run()
    assert [call.name for call in result.calls] == ["on", "notify", "client.chat.create"]
    assert explored_shop.on is real
    notify.assert_called_once_with(1)


def test_a_method_that_define_binds_is_watched_as_a_node(pipeline_harness):
    ledger = Ledger()
    harness = pipeline_harness(lambda b, c: pipeline_of(ledger.write, [1], timeout=1)(b, c))
    assert story(harness.with_dependency(ledger).run()) == [("Ledger.write(1)", "ok")]


def test_only_the_runs_own_tasks_and_threads_count(pipeline_harness, gateway):
    asked, answered = threading.Event(), threading.Event()

    def outsider():
        asked.wait()
        gateway.charge("outsider")
        answered.set()

    async def pay(order):
        asked.set()
        answered.wait()
        thread = threading.Thread(target=gateway.charge, args=["thread"])
        thread.start()
        thread.join()
        await asyncio.get_running_loop().run_in_executor(pool, gateway.charge, "pool")
        await asyncio.create_task(asyncio.to_thread(gateway.charge, "task"))

    with ThreadPoolExecutor(2) as pool:
        pool.submit(outsider)
        result = pipeline_harness(pipeline_of(pay, [1])).with_dependency(gateway).run()
    assert [(call.args[0], call.node_id, call.item) for call in result.calls] == [
        (name, "pay", 1) for name in ("thread", "pool", "task")
    ]


async def test_runs_that_overlap_each_see_their_own_calls(pipeline_harness):
    ledger = Ledger()
    harness = pipeline_harness(pipeline_of(lambda n: ledger.write(n))).with_dependency(ledger)
    results = await asyncio.gather(*(harness.with_input(range(n)).run_async() for n in (1, 9)))
    assert [len(result.calls) for result in results] == [1, 9]
    assert isinstance(vars(Ledger)["write"], types.FunctionType)


def test_a_call_keeps_its_arguments_as_they_were_and_prints_no_secret(pipeline_harness):
    class Client:
        def post(self, url, rows, headers):
            raise OSError(f"{url} is down")

    client = Client()

    def post(item):
        rows = [item]
        try:
            client.post(
                f"https://ann:s3cret@{'x' * 80}.test/rows?key=s3cret", rows, {"A": "s3cret"}
            )
        finally:
            rows.clear()

    result = pipeline_harness(pipeline_of(post, [1])).with_dependency(client).run()
    assert result.calls[0].args[1:] == ([1], {"A": "s3cret"})
    with pytest.raises(AssertionError) as raised:
        result.should_be_successful()
    printed = f"{result.calls} {result} {raised.value}".replace(
        'client.post(f"https://ann:s3cret', ""
    )
    assert "s3cret" not in re.sub(r"\{'x' \* 80\}.*", "", printed)


def test_after_a_crash_no_call_takes_effect_and_no_policy_hears(pipeline_harness, gateway):
    events = []

    class Buffering(contextlib.AbstractContextManager):
        def __exit__(self, *error):
            gateway.charge("flushed")

        async def __call__(self, order):
            try:
                await asyncio.sleep(order)
                gateway.charge(order)
            except BaseException:
                with contextlib.suppress(BaseException):
                    gateway.charge("compensation")
                raise OSError from None

    job = pipeline_of(Buffering, concurrency=3, policy=on(Exception).skip().build())
    harness = pipeline_harness(job).with_invariant(lambda: events.append("invariant"))
    harness = harness.with_dependency(gateway, on_disconnect=lambda: events.append("disconnect"))
    result = (
        harness.with_fault("gateway", call=1, crash=True).run().should_fail(InjectedCrash, "pay")
    )
    assert (gateway.charges, result.node_errors, events) == ([1], [], ["disconnect", "invariant"])


async def test_a_crash_in_a_task_that_nobody_awaits_ends_the_run_and_its_tasks(
    pipeline_harness, gateway
):
    tasks = []

    async def later(seconds):
        with contextlib.suppress(InjectedCrash):
            await asyncio.sleep(seconds)
            gateway.charge(seconds)

    async def pay(order):
        tasks.extend(asyncio.create_task(later(seconds)) for seconds in (0, 1000))
        await asyncio.Event().wait()

    harness = pipeline_harness(pipeline_of(pay)).with_dependency(gateway, "gateway")
    (await harness.with_fault("gateway", crash=True).run_async()).should_fail(InjectedCrash)
    assert tasks[1].cancelled()


def test_a_node_with_no_call_can_crash_too(pipeline_harness):
    result = pipeline_harness(pipeline_of(id)).with_fault("pay", item=1, crash=True).run()
    result.should_fail(InjectedCrash).should_output([1])


def test_a_reliable_method_gets_no_fault_but_a_crash_stops_it(pipeline_harness, gateway):
    def pay(order):
        try:
            gateway.charge(order)
        finally:
            gateway.refund(order)

    harness = pipeline_harness(pipeline_of(pay, [1])).with_dependency(
        gateway, "g", reliable="refund"
    )
    assert story(harness.with_fault("g", times=None, phase="after").run())[1] == (
        "g.refund(1)",
        "ok",
    )
    harness.with_fault("g.charge", phase="after", crash=True).run()
    assert gateway.charges == [1]


def test_the_engines_own_calls_get_faults_unless_they_make_watched_ones(charging, gateway):
    broker = Broker([1])
    harness = charging(
        source=broker.receive, source_options={"on_settled": broker._settled}, policy=SET_ASIDE
    )
    result = (
        harness.with_fault("gateway", error=ConnectionError).with_fault("read.on_settled").run()
    )
    assert [call.name for call in result.calls] == [
        "gateway.charge",
        "dead_letters.handle",
        "read.on_settled",
    ]
    assert (result.success, broker.waiting) == (False, [1])
    calls = harness.with_dependency(broker, "broker").run().calls
    assert [(call.name, call.node_id, call.item) for call in calls][1:] == [
        ("broker.ack", "read", 1)
    ]


def test_a_dropped_item_is_acknowledged_as_filtered(charging, gateway):
    fates = {}
    harness = charging(source_options={"on_settled": lambda item, fate: fates.update({item: fate})})
    result = harness.with_fault("read", item=1, drop=True).run()
    assert (gateway.charges, fates[2], list(result.nodes)) == (
        [1, 3],
        Fate.FILTERED,
        ["read", "pay"],
    )


def test_run_picks_one_of_the_tests_runs(charging):
    harness = charging().with_fault("gateway", run=1)
    assert [harness.run().success for _ in range(3)] == [True, False, True]


@pytest.mark.parametrize("answer", [False, 0, [], ""])
def test_an_invariant_holds_outside_a_sweep_too(charging, answer):
    async def asynchronous():
        return answer

    for invariant in (lambda: answer, asynchronous):
        with pytest.raises(AssertionError, match="The invariant returned"):
            charging().with_invariant(invariant).run()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((abs,), {}, "Give its dotted path"),
        ((Gateway,), {}, "pass Gateway()"),
        (([],), {}, "a subclass of list"),
        (("explored_shop.nothing",), {}, "as for mock.patch"),
        (("explored_shop.Gateway",), {}, "is not a function"),
        ((Gateway(), "gateway"), {}, "Two dependencies are called 'gateway'"),
        ((Ledger(),), {"reliable": ["wirte"]}, "has no method 'wirte'"),
        ((Ledger(),), {"replies": {"write": 503}}, "holds functions"),
        ((Ledger(),), {"errors": [str]}, "not an exception"),
        ((Ledger(),), {"on_disconnect": 1}, "on_disconnect is a function"),
    ],
)
def test_a_dependency_that_cannot_work_is_refused(charging, arguments, options, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        charging().with_dependency(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gatway", {}, "Did you mean 'gateway'"),
        ("gatway.charge", {}, "names no dependency"),
        ("pay", {"call": 0}, "names no dependency"),
        ("pay", {"drop": True}, "takes a source"),
        ("gateway", {"status": 503}, "is no HTTP call"),
        ("gateway", {"reply": True}, "no replies="),
        ("gateway", {"crash": True, "error": OSError}, "exclude each other"),
        ("gateway", {"call": 0, "phase": "open"}, "only the phases"),
        ("gateway", {"call": -1}, "call must be a whole number"),
    ],
)
def test_a_fault_on_a_call_that_cannot_work_is_refused(charging, name, options, message):
    with pytest.raises((ConfigurationError, UnknownNodeError), match=message):
        charging().with_fault(name, **options).run()


def test_a_fault_on_a_method_that_is_never_called_lists_the_calls(pytester):
    pytester.makepyfile("""
        from unittest.mock import Mock

        def test_it(pipeline_harness):
            api = Mock()
            harness = pipeline_harness(lambda b, c: b.connect(b.add_source([1]), b.add_sink(api.put)))
            harness.with_dependency(api, "api").with_fault("api.post").run()
    """)
    result = pytester.runpytest("-p", "no:asyncio")
    result.stdout.fnmatch_lines(["*never fired*no call has that name*were: api.put."])


def test_a_plugin_can_add_an_adapter(request):
    class Publish(Operation):
        def errors(self, phase):
            return [BrokenPipeError]

    def patch():
        real = Gateway.charge

        def charge(self, order):
            return intercept(Publish("bus", "publish", [order]), lambda: real(self, order))

        return mock.patch.object(Gateway, "charge", charge)

    class Plugin:
        def pytest_npipeline_adapters(self):
            return [Adapter("explored_shop", "bus", patch), Adapter("not_imported", "x", None)]

    gateway, plugins = Gateway(), request.config.pluginmanager
    plugins.register(plugin := Plugin())
    request.addfinalizer(lambda: plugins.unregister(plugin))
    harness = PipelineTestHarness(pipeline_of(lambda order: gateway.charge(order)))
    harness.with_fault("bus.publish", call=2).run().should_fail(BrokenPipeError)
    assert gateway.charges == [1, 2]


@pytest.mark.parametrize(
    "holder", [types.SimpleNamespace, dataclasses.make_dataclass("Sdk", ["v1"])]
)
def test_an_object_with_no_methods_stands_for_its_parts(pipeline_harness, gateway, holder):
    ledger = Ledger()
    sdk = holder(v1=types.SimpleNamespace(charges=gateway, books=ledger))
    sdk.v1.parent = sdk
    harness = pipeline_harness(paying(gateway, ledger, keyed=False)).with_input([7])
    harness = harness.with_dependency(ledger, "ledger")
    harness = harness.with_dependency(sdk, "sdk", reliable=["v1.charges.refund"])
    result = harness.with_fault("sdk.v1.charges.charge", error=ConnectionError).run()
    assert [(call.name, call.outcome) for call in result.calls] == [
        ("sdk.v1.charges.charge", "ConnectionError"),
        ("sdk.v1.charges.charge", "ok"),
        ("ledger.write", "ok"),
    ]


def test_the_helper_of_an_object_with_methods_is_not_watched(pipeline_harness, gateway):
    gateway.books = ledger = Ledger()
    harness = pipeline_harness(paying(gateway, ledger, keyed=False)).with_input([7])
    calls = harness.with_dependency(gateway, "gateway").run().calls
    assert [call.name for call in calls] == ["gateway.charge"]


def test_item_counts_the_items_that_made_no_call(pipeline_harness, gateway):
    job = pipeline_of(lambda order: order == 1 or gateway.charge(order), policy=SET_ASIDE)
    harness = pipeline_harness(job).with_dependency(gateway, "gateway")

    harness.with_fault("gateway", item=1, error=ConnectionError).run()

    assert gateway.charges == [3]
