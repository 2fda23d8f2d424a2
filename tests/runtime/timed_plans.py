"""Seeded pipelines with windows and joins in time, compared with a batch computation.

`check(seed)` runs one. Each source, or partition, is in order but for the allowed lateness, so no
item may be late, however the graph and the schedule mix them. Only idleness can make one late, and
then it must be a dead letter and count in nothing.
"""

import asyncio
import contextlib
import itertools
import operator
from collections import Counter, defaultdict
from random import Random

from runtime_kit import on, run, step, sub_pipeline

from npipeline import (
    Checkpoint,
    InMemoryDeadLetterSink,
    LateItemError,
    PipelineContext,
    Window,
)
from npipeline.extend import Participant
from npipeline.extend.checkpoints import MemoryStore

# An event is (id, key, time, partition).
ID, KEY, TIME, PARTITION = map(operator.itemgetter, range(4))


class Crash(BaseException):
    """Ends a run at once, past every policy."""


class Events(Participant):
    """A source that resumes, and waits before some of its events."""

    resumes = True

    def __init__(self, events, trial):
        self.events, self.trial = events, trial
        self.given = 0

    def join_job(self, job, state):
        self.given = state or 0

    def snapshot(self):
        return self.given

    async def open_stream(self, context):
        while self.given < len(self.events):
            event = self.events[self.given]
            if delay := self.trial.plan.delays[ID(event)]:
                await asyncio.sleep(delay)
            self.trial.before_read(context)
            self.given += 1
            yield event
        if self.trial.plan.ending == "silence":
            await asyncio.sleep(100_000)
            context.request_stop()


class PartitionedEvents(Events):
    def partition_of(self, event):
        return PARTITION(event)

    def partitions(self):
        return {PARTITION(event): False for event in self.events[self.given :]}


class Saved:
    """A sink whose list a checkpoint saves, so that a crash repeats nothing in it."""

    def __init__(self):
        self.items = []

    def __call__(self, item):
        self.items.append(item)

    def snapshot(self):
        return list(self.items)

    def restore(self, items):
        self.items = list(items)


class Plan:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.kind = random.choice(["tumbling", "sliding", "session", "join", "join", "chain"])
        self.size, self.lateness = random.randint(2, 9), random.choice([0, 0, 3, 8])
        self.how = random.choice(["inner", "left", "right", "outer"])
        self.ending = random.choice(["end", "stop", "resume", "resume", "silence", "silence"])
        self.idle_timeout = random.choice([None, None, None, 5, 10_000])
        self.by_key = self.kind != "chain" and random.random() < 0.2
        self.acknowledges = random.random() < 0.5
        self.is_nested = random.random() < 0.2
        self.is_join = self.kind in ("join", "chain")
        self.ids = itertools.count()
        self.sources = [self._events() for _ in range(random.randint(1 + self.is_join, 3))]
        self.events = [event for events in self.sources for event in events]
        self.delays = {ID(e): random.choice([0, 0, 0, 0.1, 1, 7]) for e in self.events}
        self.dropped = {ID(e) for e in self.events if random.random() < 0.1}
        self.ways = [
            random.choices(list(_WAYS), k=random.choice([0, 0, 1, 2])) for _ in self.sources
        ]
        self.shared_way = random.choices(list(_WAYS), k=random.choice([0, 0, 1, 2]))
        self.kinds = {kind for way in (*self.ways, self.shared_way) for kind in way}
        self.interruptions = sorted(random.sample(range(1, len(self.events) + 4), 3))
        self.every_items = random.choice([1, 3, 10])
        self.partial_windows = random.random() < 0.3
        self.keyless = {ID(e) for e in self.events if random.random() < 0.15}
        self.is_partitioned = [any(map(PARTITION, events)) for events in self.sources]

    def _events(self):
        random, lanes = self.random, []
        partitions = range(1, 4) if random.random() < 0.3 and not self.by_key else [0]
        for partition in partitions:
            time, lane = random.randint(0, 40), []
            for _ in range(random.choice([0, 4, 12, 25])):
                time += random.choice([0, 1, 1, 2, 5, 12])
                behind = random.randint(0, self.lateness)
                lane.append((next(self.ids), random.choice("abc"), time - behind, partition))
            if self.by_key:  # one key after another, and each source in an order of its own
                order = random.sample("abc", 3)
                lane.sort(key=lambda event: order.index(KEY(event)))
            lanes.append(lane)
        turns = [lane for lane in lanes for _ in lane]
        if random.random() < 0.7:
            random.shuffle(turns)
        return [lane.pop(0) for lane in turns]

    def join_key(self, event):
        return None if ID(event) in self.keyless else KEY(event)

    def reaching(self, indexes, shared_way):
        """The events of these sources that no filter drops."""
        return [
            event
            for index in indexes
            for event in self.sources[index]
            if ID(event) not in self.dropped or "filter" not in (*self.ways[index], *shared_way)
        ]


def _jitter(plan):
    async def wait(event):
        await asyncio.sleep(Random(repr(event)).choice([0, 0, 0.5, 3]))
        return event

    return wait


def _flaky(plan):
    failed = set()

    async def call(event):
        if ID(event) % 5 == 0 and event not in failed:
            failed.add(event)
            raise ConnectionError
        return event

    return call


def _line(*steps):
    def add(b, first, name):
        handles = [make(b, f"{name}_{n}x") for n, make in enumerate(steps)]
        b.connect(first, *handles)
        return handles[-1]

    return add


def _node(kind, *arguments, **options):
    return lambda b, name: getattr(b, f"add_{kind}")(*arguments, name, **options)


def _diamond(plan):
    def add(b, first, name):
        route = b.add_route(f"{name}_route")
        slow = b.add_transform(_jitter(plan), f"{name}_slow")
        meet = b.add_transform(_same, f"{name}_meet")
        b.connect(first, route)
        b.connect_when(route, slow, lambda event: ID(event) % 3 == 0)
        b.connect_otherwise(route, meet)
        b.connect(slow, meet)
        return meet

    return add


def _side_branch(plan):
    def add(b, first, name):
        hoard = b.add_aggregate(f"{name}_hoard", initial=0, accumulate=lambda n, _: n + 1)
        b.connect(first, hoard, b.add_sink(_same, f"{name}_aside"))
        return _line(_node("transform", _same))(b, first, name)

    return add


def _lookup(plan):
    def add(b, first, name):
        table = b.add_source(list("abc"), f"{name}_table")
        join = b.add_join(first, table, f"{name}_join", left_key=KEY, right_key=_same)
        return _line(_node("transform", operator.itemgetter(0)))(b, join, name)

    return add


class _Nothing:
    """Stops reading at once, so that what is bound for it is stranded."""

    async def transform_stream(self, events, context):
        await asyncio.sleep(2)
        return
        yield

    def snapshot(self):
        return None

    def restore(self, state):
        pass


def _dead_end(plan):
    def add(b, first, name):
        meet = b.add_transform(_same, f"{name}_meet")
        b.connect(first, meet)
        slow = _node("transform", _jitter(plan), concurrency=2)
        b.connect(_line(slow, _node("stream_transform", _Nothing()))(b, first, name), meet)
        return meet

    return add


async def _passing(events):
    async for event in events:
        yield event


class _Passing(_Nothing):
    def transform_stream(self, events, context):
        return _passing(events)


def _same(item):
    return item


def _unordered(plan):
    return step("transform", _jitter(plan), "jitter", concurrency=3, ordered=False)


_RETRY = on(ConnectionError).retry(3, backoff=20).build()
_WAYS = {
    "unordered": lambda p: _line(_node("transform", _jitter(p), concurrency=4, ordered=False)),
    "backoff": lambda p: _line(
        _node("transform", _flaky(p), concurrency=2, ordered=False, policy=_RETRY)
    ),
    "filter": lambda p: _line(_node("filter", lambda event: ID(event) not in p.dropped)),
    "batch": lambda p: _line(_node("batch", 4, max_wait=2), _node("unbatch")),
    "bulk call": lambda p: _line(
        _node("batch", 3, max_wait=2),
        _node("transform", _jitter(p), concurrency=2, ordered=False),
        _node("unbatch"),
    ),
    "flat map": lambda p: _line(_node("flat_map", lambda event: [event])),
    "per item": lambda p: _line(
        _node("composite", sub_pipeline(_unordered(p)), concurrency=2, ordered=False)
    ),
    "whole stream": lambda p: _line(
        _node("composite", sub_pipeline(_unordered(p), whole_stream=True))
    ),
    "stream": lambda p: _line(_node("stream_transform", _Passing())),
    "stateless": lambda p: _line(_node("stream_transform", _passing, stateless=True)),
    "diamond": _diamond,
    "dead end": _dead_end,
    "lookup": _lookup,
    "side branch": _side_branch,
}


def _along(plan, b, handle, way, name):
    for index, kind in enumerate(way):
        handle = _WAYS[kind](plan)(b, handle, f"{name}_way{index}")
    return handle


def _merged(b, handles, name):
    if len(handles) == 1:
        return handles[0]
    meet = b.add_transform(_same, name)
    for handle in handles:
        b.connect(handle, meet)
    return meet


def _window(plan):
    size, lateness = plan.size, plan.lateness
    if plan.kind == "session":
        return {"window": Window.session(size, lateness), "merge": operator.add}
    step = max(1, size // 3) if plan.kind == "sliding" else size
    return {"window": Window.sliding(size, step, allowed_lateness=lateness)}


def _pair_as_event(pair):
    events = [event for event in pair if event]
    return tuple(event and ID(event) for event in pair), KEY(events[0]), max(map(TIME, events)), 0


class Trial:
    """One plan's runs, up to the one that is not interrupted."""

    def __init__(self, plan):
        self.plan, self.letters, self.store = plan, InMemoryDeadLetterSink(), MemoryStore()
        self.acknowledged, self.reads, self.has_crashed = [], 0, False

    def run(self):
        plan = self.plan
        while True:
            checkpoint = None
            if plan.ending == "resume":
                checkpoint = Checkpoint(self.store, "job", every=3, every_items=plan.every_items)
            context = PipelineContext(dead_letter_sink=self.letters, checkpoint=checkpoint)
            with contextlib.suppress(Crash):
                report = run(self._define, context)
                if not (report.stopped and checkpoint):
                    return report

    def before_read(self, context):
        self.reads += 1
        if self.plan.ending in ("stop", "resume") and self.reads in self.plan.interruptions:
            if self.plan.ending == "resume" and self.reads % 3:
                self.has_crashed = True
                raise Crash
            context.request_stop()

    def _define(self, b, context):
        plan, handles = self.plan, []
        self.saved = Saved()
        acknowledge = (
            (lambda event, _: self.acknowledged.append(event)) if plan.acknowledges else None
        )
        for index, events in enumerate(plan.sources):
            kind = PartitionedEvents if plan.is_partitioned[index] else Events
            source = kind(events, self)
            handle = b.add_source(source, f"source{index}", on_settled=acknowledge)
            handles.append(_along(plan, b, handle, plan.ways[index], f"source{index}"))
        last = self._join(b, handles) if plan.is_join else self._aggregate(b, handles)
        b.connect(last, b.add_sink(self.saved, "saved"))

    def _options(self):
        return {
            "watermark_by": KEY if self.plan.by_key else None,
            "idle_timeout": self.plan.idle_timeout,
            "policy": on(LateItemError).dead_letter().build(),
        }

    def _add_window(self, b, window):
        return b.add_aggregate(
            "window",
            key=KEY,
            timestamp=TIME,
            initial=list,
            accumulate=lambda ids, event: [*ids, ID(event)],
            partial_windows=self.plan.partial_windows,
            **window,
            **self._options(),
        )

    def _aggregate(self, b, handles):
        plan = self.plan
        if plan.shared_way:
            handles = [_along(plan, b, _merged(b, handles, "all"), plan.shared_way, "all")]
        child = sub_pipeline(lambda b: self._add_window(b, _window(plan)), whole_stream=True)
        last = b.add_composite(child) if plan.is_nested else self._add_window(b, _window(plan))
        for handle in handles:
            b.connect(handle, last)
        return last

    def _join(self, b, handles):
        plan = self.plan
        join = b.add_join(
            handles[0],
            _along(plan, b, _merged(b, handles[1:], "right"), plan.shared_way, "right"),
            "join",
            left_key=plan.join_key,
            right_key=plan.join_key,
            how=plan.how,
            within=plan.size,
            left_timestamp=TIME,
            right_timestamp=TIME,
            allowed_lateness=plan.lateness,
            **self._options(),
        )
        if plan.kind != "chain":
            return join
        window = self._add_window(
            b, {"window": Window.tumbling(10, allowed_lateness=plan.lateness)}
        )
        b.connect(join, b.add_transform(_pair_as_event), window)
        return window


def batch_windows(events, size, step):
    groups = defaultdict(list)
    for event in events:
        for start in range(TIME(event) - size, TIME(event) + 1):
            if start % step == 0 and TIME(event) < start + size:
                groups[KEY(event), start, start + size].append(ID(event))
    return groups


def batch_sessions(events, gap):
    groups = {}
    for key in set(map(KEY, events)):
        runs = []
        for event in sorted((e for e in events if KEY(e) == key), key=TIME):
            if not runs or TIME(event) >= TIME(runs[-1][-1]) + gap:
                runs.append([])
            runs[-1].append(event)
        groups |= {(key, TIME(r[0]), TIME(r[-1]) + gap): list(map(ID, r)) for r in runs}
    return groups


def batch_pairs(lefts, rights, within, how, key=KEY):
    pairs = [
        (left, right)
        for left in lefts
        for right in rights
        if key(left) is not None
        and key(left) == key(right)
        and abs(TIME(left) - TIME(right)) <= within
    ]
    matched = {event for pair in pairs for event in pair}
    if how in ("left", "outer"):
        pairs += [(left, None) for left in lefts if left not in matched]
    if how in ("right", "outer"):
        pairs += [(None, right) for right in rights if right not in matched]
    return pairs


def _expected(plan, late):
    def on_time(events):
        return [event for event in events if event not in late]

    indexes = range(len(plan.sources))
    if plan.is_join:
        sides = (
            on_time(plan.reaching([0], ())),
            on_time(plan.reaching(indexes[1:], plan.shared_way)),
        )
        pairs = batch_pairs(*sides, plan.size, plan.how, plan.join_key)
        if plan.kind == "join":
            return Counter(pairs)
        groups = batch_windows(on_time(map(_pair_as_event, pairs)), 10, 10)
    elif plan.kind == "session":
        groups = batch_sessions(on_time(plan.reaching(indexes, plan.shared_way)), plan.size)
    else:
        step = int(_window(plan)["window"].step)
        groups = batch_windows(on_time(plan.reaching(indexes, plan.shared_way)), plan.size, step)
    return Counter((*place, *sorted(ids, key=repr)) for place, ids in groups.items())


def _overdue(plan, expected):
    """The windows that the slowest source has passed. None for a plan whose watermark may lag."""
    if plan.is_join or plan.by_key or any(plan.is_partitioned) or "bulk call" in plan.kinds:
        return Counter()
    lanes = [plan.reaching([index], plan.shared_way) for index in range(len(plan.sources))]
    watermark = min(max(map(TIME, events), default=-1000) for events in lanes)
    return Counter(window for window in expected if window[2] + plan.lateness <= watermark)


def check(seed):
    """Raises `AssertionError` if the pipeline of this seed differs from the batch computation."""
    plan = Plan(seed)
    if plan.idle_timeout == 5 and plan.ending in ("stop", "resume"):
        plan.idle_timeout = 10_000  # what is late would depend on the moment of the interruption
    trial = Trial(plan)
    report = trial.run()
    late = {letter.item for letter in trial.letters.letters}
    assert not late or plan.idle_timeout == 5, f"late: {late}"

    outputs = trial.saved.items
    if plan.kind != "join":
        complete = [window for window in outputs if not (window.partial and plan.partial_windows)]
        outputs = [(w.key, w.start, w.end, *sorted(w.value, key=repr)) for w in complete]
    expected = _expected(plan, late)
    if plan.ending == "silence" and plan.idle_timeout is None:
        assert not _overdue(plan, expected) - Counter(outputs), "a window did not close in time"
    if report.stopped and not (plan.ending == "silence" and plan.idle_timeout):
        assert not Counter(outputs) - expected, "a stop passed off a part as complete"
    else:
        assert Counter(outputs) == expected, (
            Counter(outputs) - expected,
            expected - Counter(outputs),
        )
    acknowledged = Counter(trial.acknowledged)
    if plan.acknowledges and not (report.stopped or trial.has_crashed or "dead end" in plan.kinds):
        assert acknowledged == Counter(plan.events)
    assert max(acknowledged.values(), default=1) == 1
