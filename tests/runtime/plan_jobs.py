"""A plan's nodes for a run with a checkpoint. They keep nothing across runs but through it."""

import asyncio
from collections import Counter
from contextlib import aclosing, contextmanager

from generated_plans import ITEM_KINDS, number, walk
from plan_pipeline import Code, World

from npipeline import Position, hookimpl
from npipeline.extend import Participant, current_delivery
from npipeline.extend.checkpoints import MemoryStore


class Crash(BaseException):
    pass


class LosableStore(MemoryStore):
    @contextmanager
    def lock(self, name):
        with super().lock(name) as self.lease:
            yield self.lease


class Letters(Participant):
    """Counts the letters of the job, and publishes the count at its end."""

    def __init__(self, world):
        self.world = world

    def join_job(self, job, state):
        self.draft = list(state or [])

    def handle(self, letter, context):
        [item] = letter.item if isinstance(letter.item, list) else [letter.item]
        self.draft.append((letter.decision_node_id.rpartition("::")[2], item["label"]))
        self.world.touch("the dead-letter sink", [])

    def snapshot(self):
        return self.draft

    def commit(self, finished):
        self.world.require(not self.world.has_lost_lock, "a run committed without its lock")
        if finished:
            self.world.dead = Counter(self.draft)


class JobWorld(World):
    """`in_children` are the steps inside a composite that runs per item, of which nothing is saved."""

    def __init__(self, plan, random, *, acknowledges):
        super().__init__(acknowledges=acknowledges)
        composites = [step for step in walk(plan) if step.kind == "composite"]
        self.in_children = {inner.name for step in composites for inner in walk(step.child)}
        self.salt = str(random.random())
        self.totals = {}
        self.delivered = set()
        self.paid = set()
        self.store = LosableStore()

    def begin_run(self, disruption, moment):
        self.disruption, self.moment, self.events, self.steps = disruption, moment, 0, 0
        self.fates, self.has_lost_lock = {}, False
        self.open.clear()

    def letter_sink(self):
        return Letters(self)

    def code(self, step, caught):
        if step.kind in ITEM_KINDS and number(f"once {self.salt} {step.name}") % 3 == 0:
            return OnceCode(self, step, caught)
        return (Code if step.name in self.in_children else JobCode)(self, step, caught)

    def touch(self, name, items):
        super().touch(name, [])  # a checkpoint acknowledges items that still lie in a node
        if self.events > self.moment and self.disruption == "crash":
            raise Crash

    @hookimpl
    def npipeline_checkpoint_step(self):
        self.steps += 1
        if self.steps > self.moment and self.disruption == "crash in checkpoint":
            if self.moment % 2 == 0:
                raise Crash
            self.store.lease.is_held, self.has_lost_lock = False, True  # and the run goes on


class OnceCode(Code):
    """A node with `once=`. The store in memory saves at once, so no finished call may come again."""

    def extra_options(self):
        return {"once": lambda item: item["label"]}

    def item_call(self, work):
        def paid_work(item):
            world, call = self.world, (self.step.name, item["label"], item["origins"])
            world.require(call not in world.paid, f"{call} was paid for twice")
            if not world.has_lost_lock:
                world.paid.add(call)
            return work(item)

        return super().item_call(paid_work)


class JobCode(Code):
    def __init__(self, world, step, caught):
        super().__init__(world, step, caught)
        self.choice = number(world.salt + step.name)
        self.draft, self.total = [], 0
        self.defers = step.kind in ("sink", "batch_sink") and self.choice % 2 == 0 and not caught

    def members(self):
        step, world = self.step, self.world
        if "sink" in step.kind:
            return (Participant,), {
                "defers_writes": self.defers,
                "join_job": lambda _, job, state: setattr(self, "draft", list(state or [])),
                "snapshot": lambda _: self.snapshot_draft(),
                "commit": lambda _, finished: finished and self.publish(),
            }
        if step.kind == "source" and step.variant == "resume" and self.choice % 2:
            return (), {"open_stream": lambda _, *, position: self.pages(position)}
        if step.kind == "source" and step.variant == "resume":
            return (), {
                "snapshot": lambda _: self.given,
                "restore": lambda _, given: vars(self).update(cursor=given, given=given),
            }
        if step.kind == "transform":
            return (), {
                "snapshot": lambda _: self.total,
                "restore": lambda _, total: setattr(self, "total", total),
            }
        if step.kind == "stream" and self.choice % 2:
            return (), {"snapshot": lambda _: world.salt, "restore": lambda _, state: None}
        return (), {}

    given = 0

    def extra_options(self):
        return {"stateless": True} if self.step.kind == "stream" and not self.choice % 2 else {}

    async def snapshot_draft(self):
        await asyncio.sleep(self.choice % 3)
        return self.draft

    def publish(self):
        self.world.require(not self.world.has_lost_lock, "a run published without its lock")
        if not self.defers:
            self.world.saved[self.step.name] = list(self.draft)

    def transform(self, item):
        if self.step.kind == "transform":
            self.total += 1
            self.world.totals[self.step.name] = self.total
        return super().transform(item)

    def sink(self, item, offset=0):
        if not self.defers:
            self.draft.append(item["label"])
        else:
            delivery = current_delivery()
            row = (self.step.name, delivery.number, delivery.start + offset)
            self.world.require(delivery.number >= delivery.done_below, "a finished item came again")
            if row not in self.world.delivered:
                self.world.delivered.add(row)
                self.world.saved[self.step.name].append(item["label"])
        item["label"] = "spoiled"

    def batch_sink(self, batch):
        for offset, item in enumerate(batch):
            self.sink(item, offset)

    def source(self):
        for item in super().source():
            if not self.step.is_async:
                self.given = self.cursor
            yield item

    async def async_source(self):
        async with aclosing(super().async_source()) as items:
            async for item in items:
                self.given = self.cursor
                yield item

    async def pages(self, position):
        self.cursor = position or 0
        async with aclosing(self.async_source()) as items:
            async for item in items:
                yield item
                if number(f"{self.choice} {self.cursor}") % 3 == 0:
                    yield Position(self.cursor)
