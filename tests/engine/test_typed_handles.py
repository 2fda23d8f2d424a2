"""mypy accepts nodes that fit, and rejects exactly the lines marked `# unfit`."""

import re
import subprocess
import sys

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from unittest.mock import Mock
from npipeline import *

@dataclass
class Order:
    id: int
class RushOrder(Order): ...

def parse(text: str) -> Order: return Order(int(text))
async def label(order: Order, context: PipelineContext) -> str: return str(order.id)
def is_big(order: Order) -> bool: return order.id > 9
def digits(text: str) -> Iterator[int]: yield from map(int, text)
def save(order: Order) -> None: ...
def save_all(orders: list[Order]) -> None: ...
async def show(text: str) -> None: ...
def rush() -> Iterator[RushOrder]: yield RushOrder(1)
async def lines(context: PipelineContext) -> AsyncIterator[str]: yield "1"
async def names(orders: AsyncIterator[Order]) -> AsyncIterator[str]: yield "1"
def scale(factor: int, order: Order) -> Order: return order
def untyped(item): return item
def untyped_with_context(item, context): return item
async def untyped_async(item): return item
def untyped_source(): yield 1
async def untyped_stream(items): yield 1

class Read(SourceNode[Order]):
    def open_stream(self, context: PipelineContext) -> list[Order]: return []
class Name(TransformNode[Order, str]):
    async def transform(self, item: Order, context: PipelineContext) -> str: return ""
class Store(SinkNode[Order]):
    async def consume(self, items: AsyncIterator[Order], context: PipelineContext) -> None: ...
class Loose(TransformNode):
    def transform(self, item, context): return item
class Child(PipelineDefinition):
    def define(self, builder, context): ...

def define(b: PipelineBuilder, context: PipelineContext) -> None:
    saved: list[Order] = []
    b.connect(b.add_source(["1"]), b.add_transform(parse), b.add_filter(is_big), b.add_sink(save))
    b.connect(b.add_source(lines), b.add_transform(parse), b.add_transform(label), b.add_sink(show))
    b.connect(b.add_source(Read), b.add_transform(Name), b.add_flat_map(digits), b.add_sink(print))
    b.connect(b.add_source(Read()), b.add_stream_transform(names), b.add_sink(show))
    b.connect(b.add_source(rush), b.add_sink(Store))
    b.connect(b.add_source(rush), b.add_sink(saved.append))
    b.connect(b.add_source(rush), b.add_batch(5), b.add_sink(save_all))
    b.connect(b.add_source(rush), b.add_batch(5), b.add_unbatch(), b.add_sink(save))
    b.connect(b.add_source(rush), b.add_transform(partial(scale, 2)), b.add_sink(save))
    b.connect(b.add_source(rush), b.add_composite(Child), b.add_composite(define), b.add_sink(show))
    b.connect(b.add_composite_input(), b.add_transform(parse), b.add_composite_output())
    b.connect(b.add_source(range(3)), b.add_transform(str), b.add_sink(show))
    b.connect(b.add_source(["1"]), b.add_transform(int), b.add_sink(print))
    b.connect(b.add_source(["a"]), b.add_transform(str.upper), b.add_sink(show))
    b.connect(b.add_source([1]), b.add_transform(Order), b.add_sink(save))
    b.connect(b.add_source(untyped_source), b.add_transform(untyped), b.add_sink(untyped))
    b.connect(b.add_source([1]), b.add_transform(untyped_with_context), b.add_sink(save))
    b.connect(b.add_source([1]), b.add_transform(untyped_async), b.add_sink(untyped_async))
    b.connect(b.add_source([1]), b.add_stream_transform(untyped_stream), b.add_sink(save))
    b.connect(b.add_source([1]), b.add_filter(untyped), b.add_flat_map(untyped), b.add_sink(save))
    b.connect(b.add_source([1]), b.add_transform(Loose), b.add_transform(Mock()), b.add_sink(save))
    b.connect(b.add_source([1]), b.add_transform(lambda n: n + 1), b.add_sink(lambda n: print(n)))
    b.connect(b.add_source([1]), b.add_transform(lambda n, c: n * c.items["k"]), b.add_sink(print))
    b.connect(b.add_source(rush), b.add_filter(lambda o: o.id > 1), b.add_sink(save))
    b.connect(b.add_source(rush), b.add_flat_map(lambda o: [o, o]), b.add_sink(save))
    b.connect(b.add_source(lambda: ["a"]), b.add_sink(show))
    b.connect(b.add_source(lambda c: c.parameters["rows"]), b.add_sink(show))
    source = b.add_source([1])
    bump = b.add_transform(lambda n: n + 1)
    keep = b.add_filter(lambda n: n > 1)
    twice = b.add_flat_map(lambda n: [n, n])
    sink = b.add_sink(lambda n: print(n.real))
    b.connect(source, bump, keep, twice, sink)
    route = b.add_route()
    b.connect_when(route, b.add_sink(save), lambda order: order.id > 1)
    b.connect_when(route, b.add_sink(print), is_big)
    b.add_join(b.add_source(rush), source, left_key=lambda o: o.id, right_key=lambda n: n)
    ResiliencePolicyBuilder().on(OSError).retry(3, backoff=lambda f: f.error.retry_after).build()

    b.connect(b.add_source([1]), b.add_sink(show))  # unfit
    b.connect(b.add_source(rush), b.add_transform(parse), b.add_sink(save))  # unfit
    b.connect(b.add_source(lines), b.add_transform(parse), b.add_sink(show))  # unfit
    b.connect(b.add_source(rush), b.add_transform(label), b.add_sink(save))  # unfit
    b.connect(b.add_source(Read), b.add_transform(Name), b.add_sink(Store))  # unfit
    b.connect(b.add_source(lines), b.add_filter(is_big), b.add_sink(save))  # unfit
    b.connect(b.add_source(lines), b.add_flat_map(digits), b.add_sink(show))  # unfit
    b.connect(b.add_source(rush), b.add_stream_transform(names), b.add_sink(save))  # unfit
    b.connect(b.add_source(rush), b.add_batch(5), b.add_sink(save))  # unfit
    orders, texts = b.add_source(Read), b.add_sink(show)
    b.connect(orders, texts)  # unfit
    b.add_transform(parse, timeuot=5)  # unfit
"""


def test_mypy_rejects_exactly_the_connections_that_do_not_fit(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent")
    lines = dict(enumerate(PROGRAM.splitlines(), start=1))

    # In this process, mypy would leave millions of objects for a later test's garbage collection.
    printed = subprocess.run(
        [
            *(sys.executable, "-m", "mypy"),
            *("--config-file", str(tmp_path / "mypy.ini")),
            *("--cache-dir", str(tmp_path / "cache")),
            str(tmp_path / "program.py"),
        ],
        capture_output=True,
        text=True,
        check=False,
    ).stdout

    rejected = {lines[int(number)] for number in re.findall(r"program.py:(\d+): error", printed)}
    assert rejected == {text for text in lines.values() if text.endswith("# unfit")}, printed
