"""Event hooks, rewriting, watchers, and the log."""

import logging
import pickle
import re
from contextlib import nullcontext

import pytest
from engine_kit import Flaky, failure, line, nest, on, output, refusing, run, step, sub

from npipeline import (
    NO_ITEM,
    CircuitBreakerOptions,
    ConfigurationError,
    InMemoryDeadLetterSink,
    NodeWatcher,
    PipelineContext,
    PipelineRunner,
    UnknownNodeError,
    hookimpl,
)
from npipeline.extend import current_work


class Journal:
    def __init__(self):
        self.events = []

    @hookimpl
    def npipeline_run_started(self, graph):
        self.events.append(("run started", graph.name))

    @hookimpl
    def npipeline_run_finished(self, report, error):
        self.events.append(("run finished", report.pipeline_name, error))

    @hookimpl
    def npipeline_node_started(self, node_id):
        self.events.append(("started", node_id))

    @hookimpl
    def npipeline_node_finished(self, node_id, report):
        self.events.append(("finished", node_id, report.status))

    @hookimpl
    def npipeline_decision(self, failure, decision):
        self.events.append((decision.action, failure.item, failure.attempt))

    @hookimpl
    def npipeline_dead_lettered(self, letter):
        self.events.append(("letter", letter.item))

    @hookimpl
    def npipeline_circuit_changed(self, node_id, state):
        self.events.append((state, node_id))

    @hookimpl
    def npipeline_item_settled(self, record):
        self.events.append(("settled", record.item, record.fate))


class Watching:
    def __init__(self, watcher, node_id="step"):
        self._watcher, self._node_id = watcher, node_id

    @hookimpl
    def npipeline_watch_node(self, node):
        return self._watcher if node.id == self._node_id else None


class Notes(NodeWatcher):
    def __init__(self):
        self.notes = []

    def received(self, item, provenance):
        self.notes.append(("received", item))

    def emitted(self, item, provenance):
        self.notes.append(("emitted", item))

    async def before(self, attempt):
        self.notes.append(("before", attempt.phase, attempt.item, attempt.number))

    async def after(self, attempt, error):
        self.notes.append(("after", type(error) if error else None))

    def child_started(self, context):
        self.notes.append(("child", context))


def test_hooks_hear_a_whole_run_in_order():
    journal, context = Journal(), PipelineContext(dead_letter_sink=InMemoryDeadLetterSink())
    node = step(
        refusing("bad"),
        policy=on(ValueError).retry(1, then="dead_letter").build(),
        circuit_breaker=CircuitBreakerOptions(failure_threshold=2),
    )

    run(line(["bad", "good"], node), context, plugins=[journal])

    assert journal.events == [
        ("run started", "main"),
        *[("started", name) for name in ("save", "step", "read")],
        *[("retry", "bad", 1), ("open", "step"), ("dead_letter", "bad", 2), ("letter", "bad")],
        ("settled", "bad", "dead_lettered"),
        *[("half_open", "step"), ("closed", "step"), ("settled", "good", "saved")],
        *[("finished", name, "completed") for name in ("read", "step", "save")],
        ("run finished", "main", None),
    ]
    assert context.observability.execution_observer.plugins == (journal,)


def test_hooks_hear_a_failure():
    journal = Journal()

    error = failure(line([1], step(refusing(1))), plugins=[journal])

    assert {("fail", 1, 1), ("finished", "step", "failed")} <= set(journal.events)
    assert journal.events[-1] == ("run finished", "main", error)


def test_a_hook_that_raises_fails_the_run_past_every_policy():
    class Broken:
        @hookimpl
        def npipeline_decision(self):
            raise RuntimeError("oops")

    skip = on(Exception).skip().build()
    definition = line([1], nest(sub(step(refusing(1), policy=skip)), policy=skip))

    assert "Mend the plugin" in str(failure(definition, plugins=[Broken()]))


class Replacing:
    def __init__(self, node_id, target):
        self._node_id, self._target = node_id, target

    @hookimpl
    def npipeline_rewrite(self, draft):
        if draft.composite_id == "child":
            draft.replace_node(self._node_id, target=self._target)


def test_a_rewrite_replaces_a_node_before_it_is_built():
    assert output([1], nest(sub(step(None))), plugins=[Replacing("child::step", str)]) == ["1"]


def test_a_rewrite_of_an_unknown_node_suggests_the_nearest():
    with pytest.raises(UnknownNodeError, match="Did you mean 'child::step'"):
        output([1], nest(sub(step(None))), plugins=[Replacing("child::stpe", str)])


def test_a_watcher_sees_each_item_once_and_every_attempt():
    watcher = Notes()
    node = step(Flaky(OSError), policy=on(OSError).retry(1).build())

    run(line([7], node), plugins=[Watching(watcher)])

    assert watcher.notes == [
        *[("before", "open", NO_ITEM, 1), ("after", None)],
        ("received", 7),
        *[("before", "item", 7, 1), ("after", OSError)],
        *[("before", "item", 7, 2), ("after", None)],
        ("emitted", 7),
        *[("before", "close", NO_ITEM, 1), ("after", None)],
    ]


class OnlyPhasesWithCode(Notes):
    sees_empty_phases = False


def phases(watcher):
    return [note[1] for note in watcher.notes if note[0] == "before"]


def test_a_watcher_may_do_without_the_phases_that_run_no_code():
    class Connected(nullcontext):
        def __call__(self, item):
            return item

    bare, connected, beside = OnlyPhasesWithCode(), OnlyPhasesWithCode(), Notes()

    run(line([7], step(abs)), plugins=[Watching(bare)])
    run(line([7], step(Connected())), plugins=[Watching(connected)])
    run(line([7], step(abs)), plugins=[Watching(OnlyPhasesWithCode()), Watching(beside)])

    assert phases(bare) == ["item"]
    assert phases(connected) == phases(beside) == ["open", "item", "close"]


def test_a_before_that_is_set_on_the_instance_is_called():
    watcher, notes = NodeWatcher(), Notes()
    watcher.before = notes.before

    run(line([7], step(abs)), plugins=[Watching(watcher)])

    assert phases(notes) == ["open", "item", "close"]


@pytest.mark.parametrize(
    ("node_id", "items", "purposes"),
    [
        ("step", [7, 8], ["item", "item"]),
        ("read", lambda: iter([7, 8]), ["read"] * 4 + ["close"] * 2),
        ("read", [7, 8], []),
    ],
)
def test_a_watcher_hears_each_wait_for_user_code_and_what_it_is_for(node_id, items, purposes):
    began, ended, between = [], [], []

    class Calls(NodeWatcher):
        sees_empty_phases = False

        def call_began(self):
            began.append(current_work())

        def call_ended(self):
            ended.append(current_work())

        def emitted(self, item, provenance):
            between.append(current_work())

    run(line(items, step(abs)), plugins=[Watching(Calls(), node_id)])

    assert [(work.node_id, work.purpose) for work in began] == [(node_id, p) for p in purposes]
    assert ended == began
    assert between == [None, None]


def test_a_run_that_a_watched_node_starts_is_not_part_of_its_work():
    seen = []

    async def run_another(item):
        seen.append(current_work().node_id)
        await PipelineRunner().run_async(line([1], sink=lambda _: seen.append(current_work())))

    run(line([7], step(run_another)), plugins=[Watching(NodeWatcher())])

    assert seen == ["step", None]


def test_a_watcher_of_a_composite_is_given_each_child_context():
    watcher, child = Notes(), sub(step(lambda item, context: context))

    contexts = output([1, 2], nest(child), plugins=[Watching(watcher, "child")])

    assert [note[1] for note in watcher.notes if note[0] == "child"] == contexts


def test_a_watchers_error_counts_as_the_nodes_own():
    class Refusing(NodeWatcher):
        async def before(self, attempt):
            if attempt.item == 1:
                raise OSError

    node = Flaky()
    skipping = step(node, policy=on(OSError).skip().build())

    assert output([1, 2], skipping, plugins=[Watching(Refusing())]) == node.calls == [2]


class SyncBefore(NodeWatcher):
    def before(self, attempt):
        pass


class AsyncEmitted(NodeWatcher):
    async def emitted(self, item, provenance):
        pass


@pytest.mark.parametrize(
    ("watcher", "text"),
    [
        (SyncBefore(), "SyncBefore.before must be async"),
        (AsyncEmitted(), "AsyncEmitted.emitted must be sync"),
        (Notes, "Return an instance of a NodeWatcher"),
    ],
)
def test_a_malformed_watcher_is_refused_rather_than_skipping_every_item(watcher, text):
    with pytest.raises(ConfigurationError, match=text):
        output([1], step(str, policy=on(Exception).skip().build()), plugins=[Watching(watcher)])


class Mistyped:
    @hookimpl
    def npipeline_run_start(self): ...


class WrongArgument:
    @hookimpl
    def npipeline_run_started(self, pipeline): ...


class Async:
    @hookimpl
    async def npipeline_run_started(self): ...


class HalfMarked(Journal):
    def npipeline_decision(self): ...


@pytest.mark.parametrize(
    ("plugin", "text"),
    [
        (Journal, "pass Journal()"),
        (object(), "implements no hook"),
        (Mistyped(), "The hooks are npipeline_rewrite"),
        (WrongArgument(), "pipeline"),
        (Async(), "would never be awaited"),
        (HalfMarked(), "does not mark npipeline_decision"),
    ],
)
def test_a_plugin_that_would_not_be_heard_is_refused(plugin, text):
    with pytest.raises(ConfigurationError, match=re.escape(text)):
        PipelineRunner(plugins=[plugin])


def test_no_item_stays_itself_in_another_process():
    assert pickle.loads(pickle.dumps(NO_ITEM)) is NO_ITEM
    assert repr(NO_ITEM) == "NO_ITEM"


def test_every_decision_is_logged_and_no_item_is(caplog):
    caplog.set_level(logging.DEBUG, "npipeline")
    policy = on(OSError).retry(1, 2, then="restart").on(KeyError).split(then="skip")
    policy = policy.on(ValueError).dead_letter().build()
    node = Flaky(OSError("down"), OSError, KeyError, KeyError, ValueError, TypeError)

    failure(
        line([["card 1", "card 2"], ["card 3"]], step(node, policy=policy)),
        dead_letter_sink=InMemoryDeadLetterSink(),
    )

    assert [(r.node_id, r.decision, r.levelname) for r in caplog.records] == [
        *[("step", decision, "INFO") for decision in ("retry", "restart", "split")],
        *[("step", decision, "WARNING") for decision in ("skip", "dead_letter")],
        ("step", "fail", "ERROR"),
    ]
    assert (
        caplog.messages[0] == "Node 'step', attempt 1, raised OSError: down. Decision: retry in 2 s"
    )
    assert not [record for record in caplog.records if "card" in repr(vars(record))]


def test_without_logging_set_up_a_skip_is_printed_and_a_failure_only_raised(capsys):
    node = step(Flaky(OSError, KeyError), policy=on(OSError).skip().build())

    failure(line([1, 2], node), logger=logging.Logger("has no handlers"))

    assert capsys.readouterr().err == "Node 'step', attempt 1, raised OSError. Decision: skip\n"


def test_the_contexts_logger_hears_children_and_breakers(caplog):
    caplog.set_level(logging.INFO, "app")
    node = step(Flaky(OSError), circuit_breaker=CircuitBreakerOptions(failure_threshold=1))

    output(
        [1], nest(sub(node), policy=on(OSError).retry(1).build()), logger=logging.getLogger("app")
    )

    assert [(r.name, r.node_id, r.levelname) for r in caplog.records] == [
        ("app", "child::step", "WARNING"),  # open
        ("app", "child::step", "INFO"),  # no error yet: its composite decides next
        ("app", "child", "INFO"),
        ("app", "child::step", "INFO"),  # half open
        ("app", "child::step", "INFO"),  # closed
    ]


def test_new_instances_of_the_same_plugins_are_called_alike():
    class Plain:
        def __init__(self, heard):
            self.heard = heard

        @hookimpl
        def npipeline_run_started(self, graph):
            self.heard.append((type(self).__name__, graph.name))

    class Later(Plain):
        pass

    class First(Plain):
        @hookimpl(tryfirst=True)
        def npipeline_run_started(self, context, graph):
            super().npipeline_run_started(graph)

    class Around(Plain):
        @hookimpl(wrapper=True)
        def npipeline_run_started(self, graph):
            results = yield
            super().npipeline_run_started(graph)
            return results

    for classes, order in [
        ((First, Plain, Later), ["First", "Later", "Plain"]),
        ((Plain, Around), ["Plain", "Around"]),
    ] * 2:
        heard = []
        run(line([]), plugins=[cls(heard) for cls in classes])
        assert heard == [(name, "main") for name in order]


def test_a_hook_that_an_instance_or_its_class_gains_is_called():
    class Growing(Journal):
        pass

    heard, own = [], Growing()
    run(line([]), plugins=[Growing()])

    own.npipeline_rewrite = hookimpl(lambda draft: heard.append("instance"))
    run(line([]), plugins=[own])
    Growing.npipeline_rewrite = hookimpl(lambda self: heard.append("class"))
    run(line([]), plugins=[Growing()])

    assert heard == ["instance", "class"]


def test_a_hook_that_a_base_class_gains_or_replaces_is_called():
    class Base(Journal):
        pass

    class Derived(Base):
        pass

    heard = []
    run(line([]), plugins=[Derived()])

    Base.npipeline_rewrite = hookimpl(lambda self: heard.append("gained"))
    run(line([]), plugins=[Derived()])
    Base.npipeline_rewrite = hookimpl(lambda self, draft: heard.append(draft.name))
    run(line([]), plugins=[Derived()])

    assert heard == ["gained", "main"]
