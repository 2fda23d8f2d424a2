import asyncio
import contextlib
import itertools
import json
import os
import sqlite3
import subprocess
import sys
import threading
import uuid

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from plugin_pipelines import around, child, double_async, line, on_any, parent, retrying

from npipeline import (
    Backoff,
    ConfigurationError,
    ResiliencePolicyBuilder,
    UnknownNodeError,
    Window,
)
from npipeline.documents import DocumentPipeline
from pytest_npipeline import ExplorationError, Fault, PipelineTestHarness, check_isolation
from pytest_npipeline.strategies import fault_plans

SKIP = on_any().skip().build()
SET_ASIDE = on_any().retry(1, Backoff.fixed(5), then="dead_letter").build()
SEEDED = settings(max_examples=40, derandomize=True, database=None, deadline=None)


class RateLimited(Exception):
    def __init__(self, retry_after, *, service):
        self.retry_after = retry_after


def harness(definition):
    return PipelineTestHarness(definition).with_mock_sinks()


def faults_tried(definition, **options):
    """The report, and the item and error type of each successful run's fault."""
    tried = []

    def note(result):
        errors = [event for event in result.timeline if event.error]
        tried.extend((event.item, type(event.error).__name__) for event in errors[:1])

    return harness(definition).explore(check=note, nodes=["work"], **options), tried


def test_each_item_gets_a_fault_once_after_and_on_every_attempt():
    report, tried = faults_tried(line(policy=SET_ASIDE))
    assert tried == [(item, "InjectedFault") for item in (1, 2, 3) for _ in range(3)]
    # Two more fail the dead-letter write, which only a fault leads to.
    assert (report.trials, report.runs, report.exhaustive) == (9 + 2, 2 + 11, True)


def test_the_errors_are_those_that_policies_name_and_one_more():
    wait = lambda failure: failure.error.retry_after  # noqa: E731
    policy = ResiliencePolicyBuilder().on(RateLimited).retry(1, wait).on_any().dead_letter().build()
    _, tried = faults_tried(line(items=[1], policy=policy))
    assert {name for _, name in tried} == {"RateLimited", "InjectedFault"}
    _, tried = faults_tried(line(items=[1], policy=policy), errors=[OSError, lambda: KeyError(1)])
    assert {name for _, name in tried} == {"OSError", "KeyError"}


def test_a_long_input_is_sampled_with_its_first_and_last_item():
    report, tried = faults_tried(line(items=range(100), policy=SKIP), sample=5)
    items = sorted({item for item, _ in tried})
    assert (len(items), items[0], items[-1], report.exhaustive) == (5, 0, 99, False)
    assert faults_tried(line(items=range(100), policy=SKIP), sample=5)[1] == tried
    assert "(sampled)" in str(report)


def test_a_finding_has_its_smallest_example_and_can_be_allowed():
    report = harness(parent(around(child(policy=SKIP)))).explore()
    [finding] = report.findings
    assert finding.faults == (Fault("enrich::inner::work", item=0),)
    assert finding.runs == 6
    report.should_be_safe(allow=["lost"])
    with pytest.raises(ConfigurationError, match="not 'loss'"):
        report.should_be_safe(allow="loss")


def test_allowing_a_cause_does_not_hide_what_follows_from_it():
    report = harness(line(policy=SKIP)).explore(check=lambda result: len(result.output) == 3)
    assert [finding.kind for finding in report.findings] == ["lost"]
    with pytest.raises(AssertionError, match="check returned False"):
        report.should_be_safe(allow=["lost"])


def test_findings_are_relative_to_the_run_without_faults():
    policy = ResiliencePolicyBuilder().on(ZeroDivisionError).skip().build()

    def pipeline(builder, context):
        builder.connect(
            builder.add_source([0, 1, 2]),
            builder.add_transform(lambda n: 2 // n, policy=policy),
            builder.add_transform(abs, "work", policy=SKIP),
            builder.add_filter(lambda n: n == 2),
            builder.add_sink(print),
        )

    [finding] = harness(pipeline).explore(errors=OSError, nodes="work").findings
    assert (finding.kind, finding.runs) == ("lost", 2)  # only the item that the filter keeps


def test_unprotected_counts_only_the_errors_that_policies_name():
    policy = ResiliencePolicyBuilder().on(OSError).retry(1).on(KeyError).fail().build()
    report = harness(parent(child(policy=policy))).explore().should_survive("enrich::work")
    assert report.unprotected == ["read", "enrich", "save"]
    with pytest.raises(AssertionError, match=r'inject_fault\("save", item=0\)'):
        report.should_survive("enrich::work", "save")
    with pytest.raises(AssertionError, match="Nothing is known about 'enrich::input'"):
        report.should_survive("enrich::input")
    with pytest.raises(UnknownNodeError):
        report.should_survive("wrok")
    with pytest.raises(ConfigurationError):
        report.should_survive()


def test_a_node_that_no_item_reaches_is_not_called_safe():
    def pipeline(builder, context):
        route = builder.add_route()
        builder.connect(builder.add_source([1]), route)
        builder.connect_when(route, builder.add_sink(print, "refunds"), lambda n: n < 0)
        builder.connect_otherwise(route, builder.add_sink(print, "sales"))

    with pytest.raises(AssertionError, match="No item reached 'refunds'"):
        harness(pipeline).explore().should_be_safe()
    harness(pipeline).explore(nodes=["route", "sales"]).should_be_safe()


def test_sound_pipelines_of_every_kind_of_node_give_no_finding():
    async def jittery(number):
        await asyncio.sleep(number % 3)
        return number

    async def running_max(items):
        best = 0
        async for item in items:
            yield (best := max(best, item))

    def pairs(builder, context):
        source = builder.add_composite_input(whole_stream=True)
        builder.connect(source, builder.add_batch(2), builder.add_composite_output())

    def pipeline(builder, context):
        builder.set_resilience_policy(SET_ASIDE)
        totals = {}

        def running_total(number):
            return totals.setdefault(number, number + max(totals.values(), default=0))

        def save():
            return builder.add_sink(print, idempotent=True)

        read = builder.add_source([1, 2, 3, 4])
        mixed = builder.add_transform(jittery, concurrency=3, ordered=False)
        builder.connect(read, mixed, builder.add_batch(2, max_wait=1), save())
        builder.connect(mixed, builder.add_batch(3), builder.add_transform(sum), save())
        many = builder.add_flat_map(lambda n: [n, n + 10])
        builder.connect(read, many, builder.add_transform(running_total), save())
        join = builder.add_join(read, mixed, left_key=abs, right_key=abs, how="outer")
        builder.connect(join, save())
        windows = builder.add_aggregate(
            initial=0, accumulate=max, window=Window.sliding(2, 1), timestamp=abs
        )
        builder.connect(read, windows, save())
        restart = on_any().restart(1).build()
        maxima = builder.add_stream_transform(running_max, policy=restart)
        builder.connect(read, maxima, builder.add_composite(pairs), builder.add_unbatch(), save())
        twice = builder.add_composite(child(double_async), concurrency=2)
        builder.connect(read, twice, save())

    harness(pipeline).explore(sample=3).should_be_safe()


async def pass_on(items):
    async for item in items:
        yield item


@pytest.mark.parametrize("mended", [False, True])
@pytest.mark.parametrize("mixer", ["batch", "stream after", "stream before", "page"])
def test_stale_state_shows_where_outputs_mix_with_the_dropped_item(mixer, mended):
    def pipeline(builder, context):
        basket = []

        def collect(number):
            basket[:] = [number] if mended else [*basket, number]
            return number

        def bill(number):
            total = sum(basket)
            basket.clear()
            return total

        steps = [builder.add_source([[1, 2, 3]] if mixer == "page" else [1, 2, 3])]
        steps += [builder.add_flat_map(list)] if mixer == "page" else []
        steps += [builder.add_stream_transform(pass_on)] if mixer == "stream before" else []
        steps += [
            builder.add_transform(collect),
            builder.add_transform(abs, "work", policy=on_any().dead_letter().build()),
            builder.add_transform(bill),
        ]
        steps += [builder.add_batch(2)] if mixer == "batch" else []
        steps += [builder.add_stream_transform(pass_on)] if mixer == "stream after" else []
        builder.connect(*steps, builder.add_sink(print))

    found = [(each.kind, each.node_id) for each in harness(pipeline).explore(nodes="work").findings]
    assert found == ([] if mended else [("diverged", "bill")])


@pytest.mark.parametrize("items", [[1, 2, 3, 4], [1, 0, 3, 4]])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_split_that_sets_one_element_aside_is_no_finding(items, rebuilt):
    def pipeline(builder, context):
        split = on_any().split(then="dead_letter").build()
        builder.connect(
            builder.add_source(items),
            builder.add_batch(4),
            *([builder.add_transform(list)] if rebuilt else []),
            builder.add_transform(lambda batch: [12 // n for n in batch], "work", policy=split),
            builder.add_sink(print),
        )

    harness(pipeline).explore(nodes="work").should_be_safe()


@pytest.mark.parametrize("per_document", [False, True])
def test_a_document_step_that_passes_its_input_on_loses_nothing(per_document):
    step = {"pipeline": [{"$set": {"b": 1}}], "onError": "skip", "perDocument": per_document}

    def explore(step):
        definition = DocumentPipeline([{"$subPipeline": [step]}, {"$match": {"a": 1}}])
        return harness(definition).with_input([{"a": 1}, {"a": 2}]).explore()

    assert explore(step).should_be_safe().unprotected == ["$match"]
    branches = explore({"parallel": [step, {"pipeline": [{"$skip": 1}]}]})
    assert [finding.kind for finding in branches.findings] == ["lost"]
    assert branches.unprotected == ["$skip", "$merge", "$match"]


def test_a_change_of_order_counts_only_where_order_is_guaranteed():
    def pipeline(builder, context):
        attempts = itertools.count()

        def pair(number):
            return [number, -number][:: 1 if next(attempts) == 0 else -1]

        builder.connect(
            builder.add_source([1]),
            builder.add_flat_map(pair, "work", policy=retrying()),
            builder.add_sink(print, concurrency=context.parameters["concurrency"]),
        )

    def kinds(concurrency):
        report = harness(pipeline).with_parameter("concurrency", concurrency).explore()
        return [finding.kind for finding in report.findings]

    assert (kinds(1), kinds(2)) == (["diverged"], [])


def test_normalize_removes_what_always_differs():
    stamped = harness(line(lambda n: {"n": n, "id": uuid.uuid4()}, policy=retrying()))
    with pytest.raises(ExplorationError, match="Two runs with no fault differ"):
        stamped.explore()
    stamped.explore(normalize=lambda row: row.pop("id") and row).should_be_safe()


async def async_check(result=None):
    pass


@pytest.mark.parametrize(
    ("definition", "options", "error", "message"),
    [
        (line(lambda n: 1 / 0), {}, ExplorationError, "fails with no fault injected"),
        (line(items=[]), {}, ExplorationError, "no item reaches a sink"),
        (line(), {"check": lambda r: r.should_fail()}, ExplorationError, "check failed at line"),
        (line(), {"check": async_check}, ExplorationError, "would never run"),
        (line(), {"before_each": async_check}, ExplorationError, "before_each= is async"),
        (line(), {"nodes": []}, ExplorationError, "no node or no error"),
        (line(), {"nodes": ["wrok"]}, UnknownNodeError, "Did you mean 'work'"),
        (line(), {"sample": 0}, ConfigurationError, "sample must be"),
        (
            line(policy=ResiliencePolicyBuilder().on(UnicodeTranslateError).skip().build()),
            {},
            ExplorationError,
            "cannot make one",
        ),
        (
            line(policy=on_any().retry(1, lambda failure: failure.error.wait).build()),
            {},
            ExplorationError,
            "which the harness made up",
        ),
    ],
)
def test_a_sweep_that_would_show_nothing_is_refused(definition, options, error, message):
    with pytest.raises(error, match=message):
        harness(definition).explore(**options)


def test_a_blocked_thread_lock_is_a_hang_and_ends_that_nodes_sweep():
    def pipeline(builder, context):
        lock = threading.Lock()
        builder.connect(
            builder.add_source([1, 2, 3]),
            builder.add_transform(lambda n: lock.acquire(), "take"),
            builder.add_transform(abs, "work", policy=on_any().dead_letter().build()),
            builder.add_transform(lambda n: lock.release()),
            builder.add_sink(print),
        )

    report = harness(pipeline).explore(nodes=["work"], stall_timeout=0.2)
    assert [(each.kind, each.node_id) for each in report.findings] == [("hang", "take")]
    assert (report.runs, report.exhaustive) == (3, False)


def test_a_marker_names_its_error_so_that_it_can_be_pasted():
    def error_in(error):
        return Fault("work", error).marker.removeprefix('@pytest.mark.inject_fault("work", error=')

    assert error_in(OSError) == "OSError)"
    assert error_in(RateLimited) == "RateLimited)"
    assert error_in(sqlite3.IntegrityError) == '"sqlite3.IntegrityError")'
    assert error_in(json.JSONDecodeError) == '"json.decoder.JSONDecodeError")'
    factories = [lambda: RateLimited(5, service="a"), lambda: RateLimited(9, service="b")]
    assert error_in(factories[1]) == "lambda: RateLimited(9, service='b'))"
    assert error_in(lambda: OSError(5, "I/O")) == "OSError(5, 'I/O'))"


def test_should_repeat_nothing_needs_something_that_could_repeat():
    harness(line()).run().should_repeat_nothing()
    with pytest.raises(AssertionError, match="the run shows nothing"):
        harness(line(items=[])).run().should_repeat_nothing()


SOUND = harness(parent(child(double_async, timeout=1, policy=retrying(1)), policy=SET_ASIDE))


@SEEDED
@given(fault_plans(SOUND, nodes=["enrich", "enrich::work"]))
def test_drawn_plans_need_not_fire(plan):
    SOUND.with_faults(plan).run().should_lose_nothing(allow_dead_letters=True)


def test_a_plan_shrinks_to_the_fewest_faults():
    class Session(contextlib.nullcontext):
        def __call__(self, item):
            return item

    subject = harness(line(Session, policy=SKIP))

    def loses_two(plan):
        return subject.with_faults(plan).run().nodes["work"].skipped >= 2

    plan = find(fault_plans(subject), loses_two, settings=settings(SEEDED, max_examples=300))
    assert [(fault.node_id, fault.times, fault.phase) for fault in plan] == [
        ("work", 1, "before")
    ] * 2


class Client:
    def __init__(self):
        self.lock, self.last = threading.Lock(), None


def test_isolation_sees_inside_what_cannot_be_copied():
    def remember(number, context):
        context.items["client"].last = number

    with pytest.raises(AssertionError, match=r"items\['client'\] was changed"):
        check_isolation(child(remember), st.integers(), items={"client": Client()})


def test_isolation_sees_an_item_fail_only_after_another():
    def sub_pipeline(builder, context):
        tokens = ["once"]
        child(lambda number: tokens.pop())(builder, context)

    with pytest.raises(AssertionError, match=r"the items \[0, 0\].*in one run they fail"):
        check_isolation(sub_pipeline, st.integers(), before_each=int)


def test_isolation_lets_a_whole_stream_child_see_all_items_and_normalizes():
    def total(builder, context):
        source = builder.add_composite_input(whole_stream=True)
        fold = builder.add_aggregate(initial=0, accumulate=max)
        builder.connect(source, fold, builder.add_composite_output())

    check_isolation(total, st.integers(), max_examples=5)
    stamped = child(lambda number: (number, uuid.uuid4()))
    check_isolation(stamped, st.integers(), normalize=lambda pair: pair[0], max_examples=5)
    with pytest.raises(AssertionError, match="normalize="):
        check_isolation(stamped, st.integers())


def test_isolation_does_not_pass_what_it_could_not_check():
    with pytest.raises(AssertionError, match=r"could compare no outputs.*ZeroDivisionError"):
        check_isolation(child(lambda number: 1 / 0), st.integers(), max_examples=5)
    with pytest.raises(ConfigurationError, match="takes a sub-pipeline"):
        check_isolation(line(), st.integers())
    with pytest.raises(ConfigurationError, match="Hypothesis strategy"):
        check_isolation(child(), [1, 2])
    with pytest.raises(ExplorationError, match="before_each= is async"):
        check_isolation(child(), st.integers(), before_each=async_check)


async def test_a_sweep_in_an_async_test_says_what_to_do():
    with pytest.raises(ConfigurationError, match="a test that is not async"):
        harness(line()).explore()


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_a_long_sweep_shows_progress_on_a_terminal(pytester):
    pytester.makepyfile("""
        from pytest_npipeline._sweep import progress

        def test_it(pipeline_harness, monkeypatch):
            monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
            pipeline_harness(lambda b, c: b.connect(b.add_source([1], "read"), b.add_sink(id))).explore()
    """)
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:asyncio"]
    subprocess.run(command, stdout=terminal, check=True)
    shown = os.read(screen, 65536)
    os.close(terminal)
    os.close(screen)
    assert b"exploring 1/4, at 'read'" in shown


def test_an_item_that_a_rerun_leaves_out_is_found(pipeline_harness):
    seen = set()

    def is_new(item):
        """Marks the item before it is saved, so a rerun passes over one that failed."""
        return item not in seen and not seen.add(item)

    def job(builder, context):
        builder.connect(
            builder.add_source([1, 2], "read"),
            builder.add_filter(is_new, "new"),
            builder.add_sink(lambda item: None, "save", idempotent=True),
        )

    report = pipeline_harness(job).explore(nodes="save", rerun=True, before_each=seen.clear)
    assert [(each.kind, each.message) for each in report.findings] == [
        ("diverged", "In what 'save' took over all the runs, 1 is missing.")
    ]
