"""Builds a plan's pipeline. The faults are inside the nodes, so no plugin is needed to run it.

An item is a dict that nodes change in place, also just before they raise: a missing copy shows.
"""

import asyncio
import functools
import inspect
from collections import Counter, defaultdict
from contextlib import aclosing, contextmanager

from generated_plans import WINDOW, join_key, number

from npipeline import (
    CircuitBreakerOptions,
    FailedItem,
    LateItemError,
    RateLimit,
    ResiliencePolicyBuilder,
    Window,
)

ENOUGH = 10_000


class Transient(Exception):
    pass


class Escalated(Exception):
    pass


class Bad(Exception):
    pass


class World:
    """What the nodes did. `breaches` are promises of the engine that a node saw broken."""

    def __init__(self, *, acknowledges, disruption=None, moment=0):
        self.acknowledges, self.disruption, self.moment = acknowledges, disruption, moment
        self.context = None
        self.saved = defaultdict(list)
        self.dead = Counter()
        self.fates = {}
        self.raised = Counter()
        self.transients = Counter()
        self.open = set()
        self.busy = defaultdict(list)
        self.breaches = []
        self.events = 0

    def require(self, condition, promise):
        if not condition:
            self.breaches.append(promise)

    def letter_sink(self):
        return self

    def code(self, step, caught):
        return Code(self, step, caught)

    def touch(self, name, items):
        for item in items:
            early = [origin for origin in item["origins"] if origin in self.fates]
            self.require(not early, f"{name} got a part of {early} after its acknowledgement")
        self.events += 1
        if self.events > self.moment and self.disruption == "stop":
            self.context.request_stop()
        if self.events > self.moment and self.disruption == "cancel":
            self.context.cancellation_token.cancel()

    def handle(self, letter, context):
        [item] = letter.item if isinstance(letter.item, list) else [letter.item]
        self.touch("the dead-letter sink", [item])
        self.dead[letter.decision_node_id.rpartition("::")[2], item["label"]] += 1


class Code:
    """One step's node. `caught` says that a composite around it handles `Escalated`."""

    def __init__(self, world, step, caught):
        self.world, self.step, self.caught = world, step, caught
        self.cursor = self.entries = 0

    def node(self, method, function):
        async def async_method(_, item):
            return await function(item)

        if method == "open_stream":
            members = {method: lambda _: function()}
        elif inspect.iscoroutinefunction(function):
            members = {method: async_method}
        else:
            members = {method: lambda _, item: function(item)}
        if self.step.has_lifecycle:
            members |= {"__aenter__": lambda _: self.enter(), "__aexit__": lambda *_: self.exit()}
        bases, own = self.members()
        return type(self.step.name, bases, members | own)()

    def members(self):
        """The bases and further members of the node's class."""
        return (), {}

    def extra_options(self):
        return {}

    async def enter(self):
        world, step = self.world, self.step
        world.require(step.name not in world.open, f"{step.name} was entered twice")
        await asyncio.sleep(number(step.name) % 2)
        self.entries += 1
        if step.transient == "restart" and self.entries % 3 == number(step.name) % 4:
            raise Transient
        world.open.add(step.name)

    async def exit(self):
        world, name = self.world, self.step.name
        world.require(name in world.open, f"{name} was exited twice")
        world.require(not world.busy[name], f"{name} was exited during a call")
        await asyncio.sleep(number(name) % 3)
        world.open.discard(name)

    @contextmanager
    def in_call(self):
        world, step = self.world, self.step
        world.require(step.name in world.open or not step.has_lifecycle, f"{step.name} is closed")
        world.busy[step.name].append(None)
        allowed = step.options.get("concurrency", ENOUGH)
        world.require(len(world.busy[step.name]) <= allowed, f"{step.name} had too many calls")
        try:
            yield
        finally:
            world.busy[step.name].pop()

    def transient_for(self, labels):
        world, step = self.world, self.step
        if step.transient == "escalate" and not self.caught:
            return None
        for label in labels:
            if world.raised[step.name, label] < step.transient_failures(label):
                world.raised[step.name, label] += 1
                world.transients[step.name] += 1
                return Escalated() if step.transient == "escalate" else Transient()
        return None

    def error_for(self, item):
        items = item if isinstance(item, list) else [item]
        self.world.touch(self.step.name, items)
        labels = [each["label"] for each in items]
        error = self.transient_for(labels) or (
            Bad() if any(map(self.step.is_bad, labels)) else None
        )
        if error:
            items[0]["label"] = "spoiled"
        return error

    def may_be_cut(self):
        """Only a cancellation or a crash interrupts a call, unless the node says it is idempotent."""
        is_a_key = self.step.kind in ("route", "join", "aggregate", "distinct")
        if is_a_key or self.step.options.get("idempotent"):
            return True
        return self.world.disruption not in (None, "stop", "early")

    def item_call(self, work):
        def call(item):
            with self.in_call():
                if error := self.error_for(item):
                    raise error
                return work(item)

        async def async_call(item):
            with self.in_call():
                try:
                    await asyncio.sleep(number(self.step.name + str(self.world.events)) % 3)
                except asyncio.CancelledError:
                    self.world.require(self.may_be_cut(), f"a call of {self.step.name} was cut")
                    raise
                error = self.error_for(item)
                if isinstance(error, Transient) and self.step.transient == "timeout":
                    await asyncio.Event().wait()
                if error:
                    raise error
                return work(item)

        return async_call if self.step.is_async else call

    def transform(self, item):
        item["label"] += f"/{self.step.name}"
        return item

    def filter(self, item):
        return number(self.step.name + item["label"]) % 4

    def flat_map(self, item):
        for index in range(number(item["label"]) % 4):
            yield {**item, "label": f"{item['label']}/{self.step.name}.{index}"}

    def sink(self, item):
        self.world.saved[self.step.name].append(item["label"])
        item["label"] = "spoiled"

    def batch_sink(self, batch):
        for item in batch:
            self.sink(item)

    def source(self):
        step = self.step
        for index in range(self.cursor if step.variant == "resume" else 0, step.size):
            label = f"{step.name}:{index}"
            with self.in_call():
                if error := self.transient_for([label]):
                    raise error
            self.cursor = index + 1
            item = {"label": label, "origins": (label,)}
            yield FailedItem(item, Bad()) if step.is_bad(label) else item

    async def async_source(self):
        for item in self.source():
            await asyncio.sleep(self.world.events % 3)
            yield item

    async def acknowledge(self, item, fate):
        world, [origin] = self.world, item["origins"]
        with self.in_call():
            world.require(origin not in world.fates, f"{origin} was acknowledged twice")
            world.fates[origin] = str(fate)
            if self.step.is_async:
                await asyncio.sleep(1)

    async def read(self, items):
        """A stream node's input, which it leaves after two items when consumers stop early."""
        count = 0
        async for item in items:
            yield item
            count += 1
            if count == 2 and self.world.disruption == "early":
                return

    async def stream(self, items):
        async with aclosing(self.read(items)) as some:
            async for item in some:
                with self.in_call():
                    self.world.touch(self.step.name, [item])
                    await asyncio.sleep(number(item["label"]) % 2)
                    if error := self.transient_for([item["label"]]):
                        item["label"] = "spoiled"
                        raise error
                bad = self.step.is_bad(item["label"])
                yield FailedItem(item, Bad()) if bad else self.transform(item)

    async def stream_sink(self, items):
        async with aclosing(self.read(items)) as some:
            async for item in some:
                with self.in_call():
                    self.world.touch(self.step.name, [item])
                    self.sink(item)


def policy_of(step):
    rules, ending = ResiliencePolicyBuilder(), step.bad or "fail"
    error = Escalated if step.child else TimeoutError if step.transient == "timeout" else Transient
    if step.transient in ("retry", "timeout"):
        rules.on(error).retry(ENOUGH, backoff=number(step.name) % 2)
    elif step.transient == "restart":
        rules.on(error).restart(ENOUGH, backoff=number(step.name) % 4)
    if step.bad is None:
        return rules.build() if step.transient else None
    if step.kind in ("batch", "batch_sink"):
        rules.on(Bad).split(then=ending)
    elif step.kind not in ("source", "stream") and number(step.name) % 3 == 0:
        rules.on(Bad, LateItemError).retry(1, backoff=1, then=ending)
    else:
        getattr(rules.on(Bad, LateItemError), ending)()
    return rules.build()


def options_of(step):
    options = {**step.options, "policy": policy_of(step)}
    if "rate_limit" in options:
        options["rate_limit"] = RateLimit(options["rate_limit"])
    if "circuit_breaker" in options:
        options["circuit_breaker"] = CircuitBreakerOptions(
            options["circuit_breaker"], open_duration=2, max_open_duration=None
        )
    if step.transient == "timeout":
        options["timeout"] = 10
    return options


def merged(label, items):
    return {"label": label, "origins": tuple({o: 0 for item in items for o in item["origins"]})}


def pair_to_item(pair):
    a, b = pair
    return merged(f"({a and a['label']}+{b and b['label']})", filter(None, pair))


def group_to_item(group):
    total = sum(number(item["label"]) for item in group.value)
    return merged(f"[{getattr(group, 'start', 0)} {group.key} {total}]", group.value)


def define(world, steps, builder, context, *, caught=False, nested=False):
    if not nested:
        world.context = context
        builder.set_dead_letter_sink(world.letter_sink())
    ports = {}
    for step in steps:
        inputs = [ports[port] for port in step.inputs]
        first, lasts = add(builder, world.code(step, caught), inputs, nested)
        for handle in inputs if step.kind != "join" else ():
            builder.connect(handle, first)
        ports.update(zip(step.ports, lasts, strict=True))


def add(b, code, inputs, nested):
    """The step's first handle, and the handle of each of its ports."""
    step, world = code.step, code.world
    name, kind, options = step.name, step.kind, options_of(step) | code.extra_options()
    match kind:
        case "input":
            line = [b.add_composite_input(name, whole_stream=bool(step.variant))]
        case "output":
            line = [b.add_composite_output(name)]
        case "source":
            if world.acknowledges and not nested:
                options["on_settled"] = code.acknowledge
            node = code.node("open_stream", code.async_source if step.is_async else code.source)
            line = [b.add_source(node, name, on_restart=step.variant, **options)]
        case "transform" | "filter" | "flat_map" | "sink":
            node = code.node("__call__", code.item_call(getattr(code, kind)))
            line = [getattr(b, f"add_{kind}")(node, name, **options)]
        case "stream":
            node = code.node("transform_stream", code.stream)
            line = [b.add_stream_transform(node, name, **options)]
        case "stream_sink":
            line = [b.add_sink(code.node("consume", code.stream_sink), name)]
        case "batch" | "batch_sink":
            line = [
                b.add_batch(step.size, f"{name} batch", max_wait=(None, 0, 2)[number(name) % 3])
            ]
            node = code.node("__call__", code.item_call(code.batch_sink if "sink" in kind else len))
            if kind == "batch":
                line += [b.add_filter(node, name, **options), b.add_unbatch()]
            else:
                line += [b.add_sink(node, name, **options)]
        case "composite" | "whole":
            caught = code.caught or step.transient is not None
            child = functools.partial(define, world, step.child, caught=caught, nested=True)
            line = [b.add_composite(child, name, **options)]
        case "join":
            key = code.item_call(lambda item: join_key(item["label"]))
            keys = {"left_key": key, "right_key": key, "how": step.variant}
            line = [b.add_join(*inputs, name, **keys, **options), b.add_transform(pair_to_item)]
        case "aggregate":
            if step.variant:
                stride = WINDOW if step.variant == "tumbling" else WINDOW // 2
                options["window"] = Window.sliding(WINDOW, stride, allowed_lateness=step.size)
                options["timestamp"] = lambda item: number(item["label"]) % 24
            key = code.item_call(lambda item: number(item["label"]) % 5 % 2)
            node = b.add_aggregate(
                name, key=key, initial=[], accumulate=lambda items, x: [*items, x], **options
            )
            line = [node, b.add_transform(group_to_item)]
        case "distinct":
            key = code.item_call(lambda item: number(item["label"]) % 5)
            line = [b.add_distinct(key, name, **options)]
        case "route":
            route, branches = b.add_route(name, **options), [b.add_filter(bool) for _ in (0, 1)]
            b.connect_when(
                route, branches[0], code.item_call(lambda x: number(x["label"]) % 2 == 0)
            )
            b.connect_otherwise(route, branches[1])
            return route, branches
    if len(line) > 1:
        b.connect(*line)
    return line[0], line[-1:]
