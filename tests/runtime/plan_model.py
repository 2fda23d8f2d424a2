"""What a plan must do, worked out with lists and loops. An item is its label."""

from collections import Counter, defaultdict
from typing import NamedTuple

from generated_plans import WINDOW, join_key, number, walk

FATES = ["filtered", "saved", "skipped", "dead_lettered"]
MAX_ROWS = 1500


class Row(NamedTuple):
    label: str
    origins: frozenset


class Unhandled(Exception):
    """`origins` went into an item that can never finish."""

    def __init__(self, origins):
        self.origins = origins


class TooBig(Exception):
    pass


def origins_of(rows):
    return frozenset().union(*(row.origins for row in rows))


class Model:
    """`repeated` names the steps that a composite may run more than once for an item."""

    def __init__(self):
        self.saved = defaultdict(list)
        self.dead = Counter()
        self.counts = defaultdict(Counter)
        self.fates = {}
        self.repeated = set()

    def absorb(self, child):
        self.dead += child.dead
        self.repeated |= child.repeated
        for name, labels in child.saved.items():
            self.saved[name] += labels
        for name, counts in child.counts.items():
            self.counts[name] += counts
        for origin, fate in child.fates.items():
            self.meet({origin}, fate)

    def meet(self, origins, fate):
        for origin in origins:
            self.fates[origin] = max(fate, self.fates.get(origin, fate), key=FATES.index)

    def drop(self, step, row):
        if step.bad not in ("skip", "dead_letter"):
            raise Unhandled(row.origins)
        fate = "skipped" if step.bad == "skip" else "dead_lettered"
        self.counts[step.name][fate] += 1
        self.meet(row.origins, fate)
        if step.bad == "dead_letter":
            self.dead[step.name, row.label] += 1

    def good(self, step, rows):
        for row in rows:
            if step.is_bad(row.label):
                self.drop(step, row)
        return [row for row in rows if not step.is_bad(row.label)]

    def run(self, steps, given=(), origins=None):
        """The rows that reach the last step. `origins` is set inside a child that runs per item."""
        streams = {}
        for step in steps:
            sides = [streams[port] for port in step.inputs]
            rows = [row for side in sides for row in side]
            if step.kind == "input":
                rows = list(given)
            elif step.kind == "source":
                labels = [f"{step.name}:{index}" for index in range(step.size)]
                rows = [Row(x, frozenset([x]) if origins is None else origins) for x in labels]
                self.meet(origins_of(rows), "filtered")
            if step.kind == "join":
                outputs = self.join(step, *sides)
            elif step.kind == "whole":
                outputs = self.whole(step, rows, origins)
            else:
                outputs = getattr(self, step.kind)(step, rows)
            ports = outputs if step.kind == "route" else [outputs]
            streams.update(zip(step.ports, ports, strict=True))
            self.counts[step.name].update(received=len(rows), emitted=sum(map(len, ports)))
            if sum(counts["emitted"] for counts in self.counts.values()) > MAX_ROWS:
                raise TooBig
        return outputs

    def input(self, step, rows):
        return rows

    output = input
    source = batch = good

    def transform(self, step, rows):
        return [Row(f"{row.label}/{step.name}", row.origins) for row in self.good(step, rows)]

    def filter(self, step, rows):
        rows = self.good(step, rows)
        kept = [row for row in rows if number(step.name + row.label) % 4]
        self.counts[step.name]["filtered"] += len(rows) - len(kept)
        return kept

    def distinct(self, step, rows):
        rows, firsts = self.good(step, rows), {}
        for row in rows:
            firsts.setdefault(number(row.label) % 5, row)
        self.counts[step.name]["filtered"] += len(rows) - len(firsts)
        return list(firsts.values())

    def flat_map(self, step, rows):
        return [
            Row(f"{row.label}/{step.name}.{index}", row.origins)
            for row in self.good(step, rows)
            for index in range(number(row.label) % 4)
        ]

    def sink(self, step, rows):
        rows = self.good(step, rows)
        self.saved[step.name] += [row.label for row in rows]
        self.meet(origins_of(rows), "saved")
        return rows

    stream_sink = batch_sink = sink

    def stream(self, step, rows):
        everything = origins_of(rows)
        return self.transform(step, [Row(row.label, everything) for row in rows])

    def route(self, step, rows):
        rows = self.good(step, rows)
        return [[row for row in rows if number(row.label) % 2 == side] for side in (0, 1)]

    def join(self, step, left, right):
        left, right = self.good(step, left), self.good(step, right)
        keyed = [a for a in left if number(a.label) % 10 < 7]
        pairs = [(a, b) for a in keyed for b in right if join_key(a.label) == join_key(b.label)]
        lone_left = [(a, None) for a in left if all(a != pair[0] for pair in pairs)]
        lone_right = [(None, b) for b in right if all(b != pair[1] for pair in pairs)]
        for side, lone in (("left", lone_left), ("right", lone_right)):
            if step.variant in (side, "outer"):
                pairs += lone
            else:
                self.counts[step.name]["filtered"] += len(lone)
        return [
            Row(f"({a and a.label}+{b and b.label})", origins_of(filter(None, (a, b))))
            for a, b in pairs
        ]

    def aggregate(self, step, rows):
        groups, latest = {}, float("-inf")
        for row in rows:
            time = number(row.label) % 24
            starts = step.windows(time) if step.variant else [0]
            is_late = step.variant and any(s + WINDOW + step.size <= latest for s in starts)
            if is_late or step.is_bad(row.label):
                self.drop(step, row)
                continue
            latest = max(latest, time)
            for start in starts:
                groups.setdefault((start, number(row.label) % 5 % 2), []).append(row)
        return [
            Row(f"[{start} {key} {sum(number(row.label) for row in members)}]", origins_of(members))
            for (start, key), members in sorted(groups.items(), key=lambda group: group[0][0])
        ]

    def composite(self, step, rows):
        self.note_repeats(step)
        outputs = []
        for row in rows:
            child = Model()
            try:
                outputs += child.run(step.child, [row], row.origins)
            except Unhandled:
                self.repeated |= {inner.name for inner in walk(step.child)}
                self.drop(step, row)
            else:
                self.absorb(child)
        return outputs

    def whole(self, step, rows, origins):
        self.note_repeats(step)
        if step.transient:
            everything = origins_of(rows)
            rows = [Row(row.label, everything) for row in rows]
        return self.run(step.child, rows, origins)

    def note_repeats(self, step):
        if step.transient and any(inner.transient == "escalate" for inner in walk(step.child)):
            self.repeated |= {inner.name for inner in walk(step.child)}
