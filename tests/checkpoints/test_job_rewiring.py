"""A resume of a pipeline whose nodes are connected in another way is right, or it is refused."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
)
from npipeline._checkpoints.record import read_record
from npipeline.extend.checkpoints import MemoryStore


class Job:
    """A pipeline is written as lines of node names, and a name's first letters give its kind.

    `join(x,y)` is a join of two nodes, and `route? x` and `route! x` a condition and the rest.
    """

    def __init__(self):
        self.store, self.saved = MemoryStore(), []

    def run(self, *lines, stop_at=None, fails=False):
        def numbers(context, *, position):
            if fails:
                raise ConnectionError
            for number in range(position or 0, 6):
                yield number
                yield Position(number + 1)
                if number == stop_at:
                    context.request_stop()

        async def in_turn(context, *, position):
            for item in numbers(context, position=position):
                yield item
                await asyncio.sleep(0)

        def define(b, context):
            nodes = {}

            def child(b, context):
                start = b.add_composite_input(whole_stream=True)
                b.connect(start, add_total(b, "total"), b.add_composite_output())

            def each(b, context):
                b.connect(b.add_composite_input(), b.add_transform(same), b.add_composite_output())

            def add(name):
                if name.startswith("join"):
                    sides = map(node, name[5:-1].split(","))
                    return b.add_join(*sides, "join", left_key=same, right_key=same)
                return {
                    "in": lambda: b.add_source(in_turn, name),
                    "st": lambda: b.add_transform(same, name),
                    "to": lambda: add_total(b, name),
                    "ro": lambda: b.add_route(name),
                    "ch": lambda: b.add_composite(child, name),
                    "ea": lambda: b.add_composite(each, name),
                    "ou": lambda: b.add_sink(self.saved.append, name),
                }[name[:2]]()

            def node(name):
                name = name.rstrip("?!")
                if name not in nodes:
                    nodes[name] = add(name)
                return nodes[name]

            for first, second in (pair for line in lines for pair in pairwise(line.split())):
                if first.endswith("?"):
                    b.connect_when(node(first), node(second), lambda n: n < 4)
                elif first.endswith("!"):
                    b.connect_otherwise(node(first), node(second))
                else:
                    b.connect(node(first), node(second))

        context = PipelineContext(checkpoint=Checkpoint(self.store, "job"))
        return PipelineRunner().run(define, context)

    def rewrite(self, change):
        with self.store.lock("job") as lease:
            lease.save(change(read_record(self.store, "job", lease.data)).to_bytes())


def same(item):
    return item


def add_total(b, name):
    return b.add_aggregate(name, initial=(), accumulate=lambda items, item: (*items, item))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("join(in1,in2) out", "join(in2,in1) out", "'in1' now feeds the right side of 'join'"),
        (
            "in step1; in step2; join(step1,step2) out",
            "in step1; in step2; join(step2,step1) out",
            "'step1' no longer feeds the left side",
        ),
        (
            "in1 each; join(each,in2) out",
            "in1 each; join(in2,each) out",
            "'in1' now feeds the right side",
        ),
        (
            "join(in1,in2) out1; in3 out2",
            "join(in1,in3) out1; in2 out2",
            "'in2' no longer feeds the right side",
        ),
        ("in1 out1; in2 out2", "in1 out2; in2 out1", "'in1' now feeds 'out2'"),
        ("in1 out1; in2 out2", "in1 out1; in2 out2; in1 out2", "'in1' now feeds 'out2'"),
        (
            "in1 total1 out; in2 total2 out",
            "in2 total1 out; in1 total2 out",
            "'in1' now feeds 'total2'",
        ),
        ("in1 child out; in2 out", "in2 child out; in1 out", "'in2' now feeds 'child::total'"),
        ("in total out1; in out2", "in total out2; in out1", "'total' now feeds 'out2'"),
        ("in step total out", "in total step out", "'step' no longer feeds 'total'"),
        ("in total out", "in total out; in out", "'in' now feeds 'out'"),
        ("in out", "in total out", "aggregate 'total' was added"),
        ("in1 out; in2 out", "join(in1,in2) out", "join 'join' was added"),
        (
            "in route? total1 out; route! total2 out",
            "in route? total2 out; route! total1 out",
            "branches of the route 'route'",
        ),
    ],
)
def test_another_wiring_is_refused_and_the_old_one_resumes(before, after, message):
    whole, job = Job(), Job()
    whole.run(*before.split(";"))
    job.run(*before.split(";"), stop_at=3)
    records = dict(job.store.records())

    with pytest.raises(CheckpointError, match=message):
        job.run(*after.split(";"))

    assert job.store.records() == records
    job.run(*before.split(";"))
    assert sorted(map(repr, job.saved)) == sorted(map(repr, whole.saved))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("join(in1,in2) out", "in1 step1; join(step1,in2) step2 out"),
        ("in step1 total step2 out", "in each total out"),
        ("in step1 step2 out", "in step2 step1 out"),
        ("in1 step out; in2 out", "in2 step out; in1 out"),
        ("in route? out", "in route? out; route! step out"),
        ("in route? out1; route! out2", "route! out2; in route? out1"),
    ],
)
def test_nodes_that_hold_nothing_may_come_go_and_move(before, after):
    whole, job = Job(), Job()
    whole.run(*after.split(";"))
    job.run(*before.split(";"), stop_at=3)
    assert job.run(*after.split(";")).resumed is not None
    assert sorted(map(repr, job.saved)) == sorted(map(repr, whole.saved))


def test_a_job_in_which_no_item_has_moved_may_be_wired_in_any_way():
    job = Job()
    with pytest.raises(PipelineExecutionError):
        job.run("join(in1,in2) out", fails=True)
    assert job.run("join(in2,in1) total out").resumed is not None
    assert len(job.saved[0].value) == 6


def with_waiting_item(node_id, feeder, side=None):
    return lambda record: replace(record, waiting={node_id: [[["port", feeder, side], 99]]})


def test_an_item_that_waits_at_an_operator_outlasts_its_feeder():
    job = Job()
    job.run("in step total out", stop_at=3)
    job.rewrite(with_waiting_item("total", "step"))
    job.run("in total out")
    assert sorted(job.saved[0].value) == [0, 1, 2, 3, 4, 5, 99]


def test_an_item_that_could_belong_to_either_of_two_inputs_is_refused():
    job = Job()
    job.run("in1 step total out", "in2 total", stop_at=3)
    job.rewrite(with_waiting_item("total", "step"))
    with pytest.raises(CheckpointError, match="items from 'step' are waiting for 'total'"):
        job.run("in1 total out", "in2 total")


def test_a_node_may_not_move_past_a_waiting_item():
    job = Job()
    job.run("in step1 step2 out", stop_at=3)
    job.rewrite(lambda record: replace(record, waiting={"step2": [[None, 99]]}))
    with pytest.raises(CheckpointError, match="'step1' no longer feeds 'step2'"):
        job.run("in step2 step1 out")


def test_a_waiting_item_shows_swapped_sides_in_a_record_that_has_no_wiring():
    def as_released(record):
        nodes = {
            node_id: {key: value for key, value in shape.items() if key != "inputs"}
            for node_id, shape in record.nodes.items()
        }
        return replace(with_waiting_item("join", "in1", "left")(record), nodes=nodes)

    job = Job()
    job.run("join(in1,in2) out", stop_at=3)
    job.rewrite(as_released)
    with pytest.raises(CheckpointError, match="items from 'in1' are waiting for 'join'"):
        job.run("join(in2,in1) out")
    job.run("join(in1,in2) out")
    assert sorted(job.saved) == [(n, n) for n in range(6)]
