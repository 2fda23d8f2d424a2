"""A sink on a worker never saves into a copy and reports success."""

import functools
import io
import logging
import multiprocessing
import threading
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import remote_nodes

from npipeline import (
    CompositeContextConfiguration,
    ExecutorError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)

SKIP = ResiliencePolicyBuilder().on_any().skip().build()


@pytest.fixture(scope="module", params=["thread", "process"])
def pool(request):
    spawn = multiprocessing.get_context("spawn")
    with (
        ThreadPoolExecutor(1)
        if request.param == "thread"
        else ProcessPoolExecutor(1, spawn) as made
    ):
        yield made


def run(sink, pool, *, context=None, nested=False, settled=None):
    def child(builder, context):
        start = builder.add_composite_input()
        builder.connect(start, builder.add_sink(sink, "save"))
        builder.connect(start, builder.add_composite_output())

    def pipeline(builder, context):
        fates = {} if settled is None else settled
        source = builder.add_source(
            [1, 2, 3, 4], on_settled=lambda n, fate: fates.update({n: fate})
        )
        options = {"executor": pool, "policy": SKIP}
        if nested:
            inherit = CompositeContextConfiguration.INHERIT_ALL
            composite = builder.add_composite(child, context_configuration=inherit, **options)
            builder.connect(source, composite, builder.add_sink(id))
        else:
            builder.connect(source, builder.add_sink(sink, "save", **options))

    return PipelineRunner().run(pipeline, context)


@dataclass(slots=True)
class Table:
    rows: list = field(default_factory=list)

    def insert(self, row):
        self.rows = [*self.rows, row]


class Total:
    def __init__(self):
        self.total = 0

    def __call__(self, number):
        self.total += number


class Flushing:
    def __init__(self, target):
        self.target = target

    def __enter__(self):
        self.buffer = []

    def __call__(self, row):
        self.buffer.append(row)

    def __exit__(self, *error):
        self.target.extend(self.buffer)


def put(into, row):
    into["latest"] = row


def losing_sinks():
    rows, groups, holder = [], defaultdict(list, odd=[]), SimpleNamespace(rows=set())
    text, data, total = io.StringIO(), bytearray(), 0

    async def add_up(number):
        nonlocal total
        total += number

    return {
        "closure": lambda row: rows.append(row),
        "default": lambda row, *, into=rows: into.append(row),
        "nested": lambda row: groups["odd"].append(row),
        "namespace": lambda row: holder.rows.add(row),
        "text": lambda row: print(row, file=text),
        "bytes": data.append,
        "nonlocal": add_up,
        "partial": functools.partial(put, {"latest": None}),
        "counter": functools.partial(lambda counts, row: counts.update([row]), Counter()),
        "method": Table().insert,
        "attribute": Total(),
        "on exit": Flushing([]),
    }


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("form", losing_sinks())
def test_saving_into_a_copy_fails_the_run_and_settles_nothing(pool, form, nested):
    settled = {}
    with pytest.raises(PipelineExecutionError, match=r"save' failed.*is a copy") as raised:
        run(losing_sinks()[form], pool, nested=nested, settled=settled)
    assert (type(raised.value.__cause__), settled) == (ExecutorError, {})


@pytest.mark.parametrize("nested", [False, True])
def test_a_shared_parameter_is_a_copy_too(pool, nested):
    context = PipelineContext()
    context.parameters["rows"] = context.share([])
    with pytest.raises(PipelineExecutionError, match=r"parameters\['rows'\].*is a copy"):
        run(lambda row, c: c.parameters["rows"].append(row), pool, context=context, nested=nested)


@pytest.mark.parametrize(
    "sink", [remote_nodes.collect_in_module, lambda n: remote_nodes.COLLECTED.append(n)]
)
def test_a_modules_list_is_a_copy_only_in_another_process(pool, sink, monkeypatch):
    monkeypatch.setattr(remote_nodes, "COLLECTED", [])
    if isinstance(pool, ThreadPoolExecutor):
        run(sink, pool)
        assert sorted(remote_nodes.COLLECTED) == [1, 2, 3, 4]
    else:
        with pytest.raises(PipelineExecutionError, match="COLLECTED', which on a worker"):
            run(sink, pool)


class Careful:
    """Changes much on the worker, and saves into a file."""

    def __init__(self, path):
        self.path, self.buffer, self.calls, self.nan = path, [], 0, float("nan")
        self.model, self.locks, self.log = None, {}, logging.getLogger("careful")

    def __enter__(self):
        self.seen = getattr(self, "seen", [])
        self.model = self.model or {"weights": [1]}
        self.locks.setdefault("file", threading.Lock())

    def __call__(self, row):
        self.log.debug("Saving")
        self.calls += 1
        self.seen.append(row)
        self.buffer.append(str(row))

    def __exit__(self, *error):
        with self.path.open("a") as file:
            file.writelines(self.buffer)
        self.buffer = []


def test_a_sink_may_keep_buffers_connections_and_what_it_made_on_the_worker(pool, tmp_path):
    run(Careful(tmp_path / "saved"), pool)
    assert sorted((tmp_path / "saved").read_text()) == list("1234")


def test_a_sink_may_read_what_it_was_sent(pool, tmp_path):
    names, nan = {n: [f"file {n}"] for n in range(5_000)}, float("nan")
    run(lambda n: (tmp_path / names[n][0]).write_text(str(nan)), pool)
    assert len(list(tmp_path.iterdir())) == 4
