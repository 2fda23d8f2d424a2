"""Random pipelines as plain data. `plan_model` predicts them, and `plan_pipeline` builds them."""

import itertools
import math
import zlib
from dataclasses import dataclass, field

ITEM_KINDS = ("transform", "filter", "flat_map")
LINEAR_KINDS = (*ITEM_KINDS, "composite")
ALL_KINDS = (*LINEAR_KINDS, *LINEAR_KINDS, "whole", "stream", "route", "batch", "join", "aggregate")
WINDOW = 6


def number(text):
    return zlib.crc32(text.encode()) >> 4


def join_key(label):
    """The last three are missing keys, which match nothing."""
    return (0, 1, 2, 3, "four", (5, 5), 6.5, None, math.nan, (5, None))[number(label) % 10]


@dataclass
class Step:
    """`transient` is how an error that goes away is met; `bad`, how one that stays is.

    With `transient="escalate"` the node leaves it to a composite around it.
    """

    name: str
    kind: str
    inputs: list[str]
    in_order: bool = True
    is_async: bool = False
    has_lifecycle: bool = False
    transient: str | None = None
    bad: str | None = None
    options: dict = field(default_factory=dict)
    size: int = 0
    variant: str = ""
    child: list["Step"] = field(default_factory=list)

    @property
    def ports(self):
        return [f"{self.name}.0", f"{self.name}.1"] if self.kind == "route" else [self.name]

    def is_bad(self, label):
        return self.bad is not None and number(f"bad {self.name} {label}") % 5 == 0

    def transient_failures(self, label):
        return (0, 0, 0, 1, 2)[number(f"flaky {self.name} {label}") % 5] if self.transient else 0

    def windows(self, time):
        """The starts of the windows that hold `time`."""
        step = WINDOW if self.variant == "tumbling" else WINDOW // 2
        return [start for start in range(-WINDOW, time + 1, step) if time < start + WINDOW]


def walk(steps):
    for step in steps:
        yield step
        yield from walk(step.child)


class Planner:
    def __init__(self, random, *, nodes, items, linear):
        self.random, self.nodes, self.items, self.linear = random, nodes, items, linear
        self.serial = itertools.count()

    def chance(self, share):
        return self.random.random() < share

    def level(self, depth=0, *, whole=False, per_item=False, in_order=True):
        random = self.random
        if depth:
            steps = [self.new("input", [], in_order=in_order, variant="whole" if whole else "")]
        else:
            steps = [self.source(depth)]
        if not self.linear and (per_item or not depth) and self.chance(0.3):
            steps.append(self.source(depth))
        order = {step.name: step.in_order for step in steps}
        for _ in range(random.randint(0, 3) if depth else self.nodes):
            kind = random.choice(LINEAR_KINDS if self.linear else ALL_KINDS)
            if kind in ("composite", "whole") and depth >= 2:
                kind = "transform"
            ports = list(order)
            inputs = ports[-1:]
            if kind == "join":
                inputs = random.choices(ports, k=2)
            elif not self.linear and self.chance(0.4):
                inputs = random.sample(ports, min(len(ports), random.randint(1, 2)))
            step = self.new(kind, inputs, in_order=len(inputs) == 1 and order[inputs[0]])
            self.furnish(step, depth, per_item)
            steps.append(step)
            order.update(dict.fromkeys(step.ports, step.in_order))
        used = {port for step in steps for port in step.inputs}
        loose = [port for port in order if port not in used]
        while loose:
            inputs = [loose.pop() for _ in range(random.randint(1, len(loose)))]
            is_output = depth and not loose
            kinds = ("sink", "sink", "stream_sink") + (() if self.linear else ("batch_sink",))
            kind = "output" if is_output else random.choice(kinds)
            steps.append(self.new(kind, inputs, in_order=len(inputs) == 1 and order[inputs[0]]))
            if not is_output:
                self.furnish(steps[-1], depth, per_item)
        return steps

    def new(self, kind, inputs, **fields):
        return Step(f"{kind}{next(self.serial)}", kind, inputs, **fields)

    def source(self, depth):
        return self.new(
            "source",
            [],
            size=self.random.randint(0, 2) if depth else self.items,
            is_async=self.chance(0.5),
            has_lifecycle=self.chance(0.4),
            transient=self.random.choice([None, "restart"]),
            bad=self.ending(depth),
            variant="replay" if depth else self.random.choice(["replay", "resume"]),
        )

    def ending(self, depth):
        if self.chance(0.15 if depth else 0.03):
            return "fail"
        return self.random.choice([None, None, "skip", "dead_letter"])

    def furnish(self, step, depth, per_item):
        random, kind = self.random, step.kind
        step.is_async = self.chance(0.6)
        step.has_lifecycle = kind not in ("route", "join", "aggregate") and self.chance(0.35)
        step.bad = self.ending(depth)
        if kind in (*ITEM_KINDS, "sink", "batch", "batch_sink"):
            step.transient = random.choice(
                [None, "retry", "restart", "timeout", *["escalate"] * depth * 3]
            )
            step.size = random.randint(1, 4)
            if step.transient == "timeout":
                step.is_async = True
            self.item_options(step)
            if kind == "filter" and step.size > 2 and step.in_order and not self.linear:
                # This draws no random number, so the seeds that a soak has found keep their plans.
                step.kind, step.options, step.has_lifecycle = "distinct", {}, False
                if step.transient in ("restart", "timeout"):
                    step.transient = "retry"
        elif kind == "stream":
            step.transient = random.choice([None, "restart", "escalate"])
        elif kind in ("route", "join"):
            step.transient = random.choice([None, "retry", "escalate"])
            step.variant = random.choice(["inner", "left", "right", "outer"])
        elif kind == "aggregate":
            step.variant = random.choice(["", "tumbling", "sliding"])
            # Which items are late depends on their order.
            step.size = random.randint(0, 20) if step.in_order and step.bad else 1000
        elif kind == "stream_sink":
            step.bad = None
        else:
            self.nest(step, depth, per_item)

    def item_options(self, step):
        if not step.child and number(f"idempotent {step.name} {step.size}") % 4 == 0:
            step.options["idempotent"] = True
        if not self.linear and self.chance(0.4):
            step.options["concurrency"] = self.random.randint(1, 4)
            step.is_async = step.is_async or self.chance(0.8)
            step.options["ordered"] = step.kind not in ("sink", "batch_sink") and self.chance(0.7)
            step.in_order &= step.options["ordered"]
        if self.chance(0.1):
            step.options["circuit_breaker"] = self.random.randint(1, 2)
        if self.chance(0.1):
            step.options["rate_limit"] = self.random.randint(1, 3)

    def nest(self, step, depth, per_item):
        whole = step.kind == "whole"
        step.child = self.level(
            depth + 1,
            whole=whole,
            per_item=per_item or not whole,
            in_order=step.in_order or not whole,
        )
        step.in_order &= step.child[-1].in_order
        can_restart = all(inner.kind != "stream_sink" for inner in walk(step.child))
        if whole:
            step.bad = None
            # A replay must give the same outputs in the same order.
            if can_restart and step.in_order and self.chance(0.6):
                step.transient = "restart"
        else:
            step.transient = self.random.choice([None, "retry", "restart" if can_restart else None])
            self.item_options(step)
