"""The places where `once=` is refused before anything runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from npipeline import (
    PipelineContext,
    PipelineRunner,
    PipelineValidationError,
    ResiliencePolicyBuilder,
    SinkNode,
)
from npipeline.connectors import SqlSink
from npipeline.extend.checkpoints import MemoryStore


def ask(item):
    return item


async def async_key(item):
    return item


class Buffering:
    def __call__(self, item): ...
    def flush(self): ...


class Counting:
    def __call__(self, item): ...
    def snapshot(self): ...
    def restore(self, state): ...


class Reading(SinkNode):
    async def consume(self, items, context): ...


class OwnStore:
    blocks = False

    def lock(self, name): ...
    def records(self): ...


def child(b, context):
    b.connect(b.add_composite_input(), b.add_transform(ask, once=str), b.add_composite_output())


def plain_child(b, context):
    b.connect(b.add_composite_input(), b.add_composite_output())


def build(nodes, store):
    def definition(b, context):
        handles = nodes(b)
        if "sink" not in repr(handles[-1]):
            handles.append(b.add_sink(print))
        b.connect(b.add_source([1]), *handles)

    return PipelineRunner().build(definition, PipelineContext(checkpoint=store))


SPLIT = ResiliencePolicyBuilder().on(OSError).split(then="skip").build()
REFUSED = {
    "cannot follow a batch": lambda b: [b.add_batch(2), b.add_sink(ask, once=str)],
    "'child::ask': once= cannot follow a batch": lambda b: [
        *(b.add_batch(2), b.add_filter(bool), b.add_composite(child))
    ],
    "Put it on the nodes in this composite": lambda b: [b.add_composite(plain_child, once=str)],
    "from the workers of 'child'": lambda b: [
        b.add_composite(child, executor=ThreadPoolExecutor())
    ],
    "automatic name 'ask_2'": lambda b: [b.add_transform(ask), b.add_transform(ask, once=str)],
    "automatic name 'child_2'": lambda b: [b.add_composite(child), b.add_composite(child)],
    r"a node with flush\(\)": lambda b: [b.add_sink(Buffering(), once=str)],
    r"a node with snapshot\(\)": lambda b: [b.add_transform(Counting(), once=str)],
    "cannot go with a SqlSink": lambda b: [b.add_sink(SqlSink("x.db", "rows"), once=str)],
    "once= is for nodes that are called once per item": lambda b: [b.add_sink(Reading(), once=str)],
    "once: it is async": lambda b: [b.add_transform(ask, once=async_key)],
    "once: .* bool is not callable.* once=lambda row": lambda b: [b.add_transform(ask, once=True)],
    "once_for= has no effect": lambda b: [b.add_transform(ask, once_for=5)],
    "once_for": lambda b: [b.add_transform(ask, once=str, once_for=0)],
    r"cannot split\(\)": lambda b: [b.add_sink(ask, once=str, policy=SPLIT)],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_place_where_it_cannot_work_is_refused(message):
    with pytest.raises(PipelineValidationError, match=message):
        build(REFUSED[message], MemoryStore())


@pytest.mark.parametrize(
    ("store", "message"), [(None, "there is no checkpoint"), (OwnStore(), "OwnStore does not have")]
)
def test_it_needs_one_of_our_stores(store, message):
    with pytest.raises(PipelineValidationError, match=f"'child::ask': once= .*{message}"):
        build(lambda b: [b.add_composite(child)], store)


def test_it_may_follow_an_unbatch():
    graph = build(
        lambda b: [b.add_batch(2), b.add_unbatch(), b.add_sink(ask, once=str)], MemoryStore()
    )
    assert graph.nodes[2].once is str
