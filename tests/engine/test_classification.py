"""Odd callables are called as they need, also when the same code is built again with a difference."""

import functools
import inspect
import sys
from collections.abc import Awaitable
from typing import Generic, TypeVar
from unittest.mock import MagicMock

import pandas
import pytest
from engine_kit import Drain, identity, line, output, problems, step

from npipeline import PipelineContext, PipelineRunner, TransformNode, hookimpl

T = TypeVar("T")


async def double(item):
    return item * 2


async def twice(item, *, context):
    yield item
    yield item


class Doubling:
    async def __call__(self, item):
        return item * 2


class StaticDoubling:
    __call__ = staticmethod(double)


class PartialDoubling:
    async def times(self, item, factor):
        return item * factor

    __call__ = functools.partialmethod(times, factor=2)


class Promise:
    def __init__(self, item):
        self.item = item

    def __await__(self):
        return double(self.item).__await__()


class Disguised(functools.partial):
    def __call__(self, item):
        return item * 2


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


def annotated(item) -> Awaitable[int]:
    return double(item)


@pytest.mark.parametrize(
    "node",
    [
        *(Doubling, Doubling(), StaticDoubling(), PartialDoubling(), Promise, annotated),
        *(functools.partial(Doubling()), decorated(double), lambda item: double(item)),
        functools.partial(lambda item, work: work(item), work=double),
        lambda item, *, context: double(item),
    ],
)
def test_what_may_be_async_takes_a_timeout(node):
    assert output([1, 2], step(node, timeout=5)) == [2, 4]


@pytest.mark.parametrize(
    "node", [Disguised(double), MagicMock(spec=identity), decorated(identity), str, abs]
)
def test_what_is_sync_takes_no_timeout_whatever_it_claims(node):
    [problem] = problems(line([], step(node, timeout=5)))

    assert "cannot interrupt a sync call" in problem


def test_an_async_generator_takes_a_timeout_but_is_no_transform():
    assert output([1], lambda builder: builder.add_flat_map(twice, timeout=5)) == [1, 1]
    assert "it is a generator" in problems(line([], step(twice)))[0]


def test_a_decorator_that_supplies_an_argument_is_not_given_the_context():
    def price(item, rates):
        return rates[item]

    @functools.wraps(price)
    def with_rates(item):
        return price(item, {"tea": 3})

    assert output(["tea"], step(with_rates)) == [3]


def test_a_data_frame_is_made_from_each_item():
    [frame] = output([[{"a": 1}, {"a": 2}]], step(pandas.DataFrame))

    assert frame["a"].tolist() == [1, 2]


def test_a_node_class_is_built_also_if_it_is_generic_or_a_collection():
    class Seen(list, TransformNode, Generic[T]):
        def transform(self, item, context):
            self.append(item)
            return len(self)

    assert output(["a", "b"], step(Seen)) == output(["a", "b"], step(Seen[str])) == [1, 2]


def test_a_partial_of_a_node_class_is_refused():
    class Saving(Drain):
        def __init__(self, path, mode="w"):
            pass

    [problem] = problems(line([], sink=functools.partial(Saving, "out.csv")))

    assert "Pass an instance: Saving(...)" in problem


def test_the_same_code_is_called_by_its_present_defaults_and_binding():
    def second(first, second=None):
        return second

    context, bound = PipelineContext(), type("Holder", (), {"second": second})().second

    assert output([1], step(second), context=context) == [None]
    second.__defaults__ = None
    assert output([1], step(second), context=context) == [context]
    assert output([1], step(bound), context=context) == [1]


def test_the_same_source_takes_a_position_only_while_its_default_is_none():
    def resume_kind(default):
        def pages(*, position=default):
            return []

        return PipelineRunner().build(line(pages)).nodes[0].resume_kind

    assert [resume_kind(default) for default in (None, 5, None)] == ["position", None, "position"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14")
def test_an_annotation_may_name_what_was_imported_only_for_typing():
    names = {"hookimpl": hookimpl, "TransformNode": TransformNode, "saved": []}
    program = """
def read(context: Missing) -> Missing: return [1]
def pair(item: Missing.Order, context: len[Missing]): return item, type(context).__name__
class Node(TransformNode):
    def transform(self, item: Missing, context: Missing) -> Missing: return item
class Plugin:
    @hookimpl
    def npipeline_run_started(self, graph: Missing): saved.append(graph.name)
def job(b: Missing, context: Missing):
    route = b.add_route()
    b.connect(b.add_source(read), b.add_transform(pair), b.add_transform(Node), route)
    def accept(item: Missing) -> Missing: return True
    b.connect_when(route, b.add_sink(saved.append), accept)
"""
    exec(program, names)

    PipelineRunner(plugins=[names["Plugin"]()]).run(names["job"])

    assert names["saved"] == ["job", (1, "PipelineContext")]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="markcoroutinefunction is new in 3.12")
def test_a_function_that_is_marked_as_async_counts_as_async():
    async def work(item):
        return item

    def marked(item):
        return work(item)

    assert output([1], step(inspect.markcoroutinefunction(marked), timeout=5)) == [1]
