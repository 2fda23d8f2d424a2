import asyncio
import collections
import enum
import gc
import io
import logging
import queue
import socket
import sqlite3
import threading
import types
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import MagicMock, Mock

import attrs
import pydantic
import pytest
from engine_kit import failure, line, nest, on, output, run, step, sub

from npipeline import (
    CancellationToken,
    CompositeContextConfiguration,
    InMemoryDeadLetterSink,
    NestingLimitError,
    OptimizationProfile,
    PipelineContext,
    RateLimit,
)


def copied(value):
    return PipelineContext().copy(value)


class Plain:
    def __init__(self, payload):
        self.payload = payload


class Slotted:
    __slots__ = ("payload", "unset")

    def __init__(self, payload):
        self.payload = payload


@dataclass
class Record:
    payload: Any


@dataclass(frozen=True, slots=True)
class FrozenRecord:
    payload: Any


class Row(NamedTuple):
    payload: Any


@attrs.define
class Attrs:
    payload: Any


@attrs.frozen
class FrozenAttrs:
    payload: Any


class Model(pydantic.BaseModel):
    payload: Any


class Array:
    """Like a NumPy array: it copies itself, and a comparison has no truth value."""

    def __init__(self, payload):
        self.payload = payload

    def __deepcopy__(self, memo):
        from copy import deepcopy

        return Array(deepcopy(self.payload, memo))

    def __eq__(self, other):
        raise ValueError("ambiguous")

    def __bool__(self):
        raise ValueError("ambiguous")


class Client:
    def __init__(self):
        self._lock = threading.Lock()
        self.calls = []


class SlottedClient:
    __slots__ = ("lock",)

    def __init__(self):
        self.lock = asyncio.Lock()


class Finalised:
    def __init__(self):
        self.released = []

    def __del__(self):
        self.released.append(True)


class Colour(enum.Enum):
    RED = 1


HOLDERS = [Plain, Slotted, Record, FrozenRecord, Row, Attrs, FrozenAttrs, Model, Array]
HOLDERS.append(types.SimpleNamespace)


@pytest.mark.parametrize("holder", HOLDERS)
def test_objects_are_copied_deeply_whatever_their_class(holder):
    original = holder(payload={"lines": [1]})

    duplicate = copied(original)
    duplicate.payload["lines"].append(2)

    assert type(duplicate) is holder
    assert (original.payload, duplicate.payload) == ({"lines": [1]}, {"lines": [1, 2]})


@pytest.mark.parametrize("holder", HOLDERS)
def test_clients_and_shared_objects_stay_references_inside_any_class(holder):
    client, context = Client(), PipelineContext()
    table = context.share({"big": "table"})
    original = holder(payload=[[], client, {"deep": (table,)}])

    data, same_client, deep = context.copy(original).payload

    assert data is not original.payload[0]
    assert same_client is client
    assert deep["deep"][0] is table


@pytest.mark.parametrize("holder", [Plain, Record, Attrs, Model])
@pytest.mark.parametrize("make", [Client, SlottedClient, Finalised])
def test_data_that_holds_a_client_is_copied_around_it(holder, make):
    original = holder(payload=make())

    duplicate = copied(original)

    assert duplicate is not original
    assert duplicate.payload is original.payload


@pytest.mark.parametrize(
    ("make", "inner"),
    [
        (lambda x: (x,), lambda c: c[0]),
        (lambda x: collections.deque([x], maxlen=3), lambda c: c[0]),
        (lambda x: collections.OrderedDict(k=x), lambda c: c["k"]),
        (lambda x: collections.defaultdict(list, k=x), lambda c: c["k"]),
        (lambda x: types.MappingProxyType({"k": x}), lambda c: c["k"]),
        (lambda x: {Plain(x): 1}, lambda c: next(iter(c)).payload),
        (lambda x: {Plain(x)}, lambda c: next(iter(c)).payload),
        (lambda x: frozenset({Plain(x)}), lambda c: next(iter(c)).payload),
        (lambda x: ValueError(x), lambda c: c.args[0]),
        (lambda x: pydantic.RootModel[Any](x), lambda c: c.root),
    ],
)
def test_containers_are_copied_with_their_members(make, inner):
    member = [1]
    original = make(member)

    duplicate = copied(original)

    assert type(duplicate) is type(original)
    assert inner(duplicate) == member
    assert inner(duplicate) is not member


@pytest.mark.parametrize(
    "make",
    [
        *(threading.Lock, threading.Event, queue.Queue, asyncio.Event, asyncio.Queue),
        *(Client, SlottedClient, Finalised, CancellationToken, InMemoryDeadLetterSink, object),
        PipelineContext,
        lambda: RateLimit(1),
        lambda: (n for n in range(3)),
        lambda: logging.getLogger("app"),
        lambda: Colour.RED,
        lambda: Colour,
        lambda: Record(threading.Lock()),
    ],
)
def test_live_resources_and_singletons_stay_references(make):
    resource = make()

    assert copied({"in": [resource]})["in"][0] is resource


def test_files_sockets_and_connections_stay_references(tmp_path):
    connection = sqlite3.connect(":memory:")
    with open(tmp_path / "f", "w") as file, socket.socket() as unconnected:
        resources = [file, unconnected, connection, Plain(unconnected)]
        assert list(map(id, copied(resources))) == list(map(id, resources))
    connection.close()


def test_no_copy_releases_what_the_original_uses():
    resource = Finalised()
    resource.released = released = PipelineContext().share([])

    PipelineContext(shared=[released]).copy(Model(payload=resource))
    gc.collect()

    assert released == []


def test_an_object_that_cannot_be_rebuilt_stays_a_reference():
    class Picky(Exception):
        def __init__(self, code, text):
            super().__init__(text)

    error = Picky(1, "no")

    assert copied([error])[0] is error


def test_cycles_and_aliases_keep_their_shape():
    lines = []
    order = Record({"a": lines, "b": lines})
    lines.append((order,))

    duplicate = copied(order)

    assert duplicate.payload["a"] is duplicate.payload["b"] is not lines
    assert duplicate.payload["a"][0][0] is duplicate


@pytest.mark.parametrize("mock_class", [Mock, MagicMock])
def test_a_mock_is_copied_like_any_fake_unless_it_is_shared(mock_class):
    kept, other = mock_class(return_value=1), mock_class(return_value=2)
    call_both = step(lambda item, context: [mock(item) for mock in context.items["mocks"]])
    child = nest(sub(call_both), context_configuration=CompositeContextConfiguration.INHERIT_ALL)

    assert output(["x"], child, items={"mocks": [kept, other]}, shared=[kept]) == [[1, 2]]
    kept.assert_called_once_with("x")
    other.assert_not_called()


@pytest.mark.parametrize("wrap", [lambda x: [x], Record, Array])
def test_a_value_nested_too_deeply_is_refused_with_the_fix(wrap):
    value = None
    for _ in range(2000):
        value = wrap(value)

    error = failure(line([value], step(id, policy=on(ValueError).retry(1).build())))

    assert isinstance(error.__cause__, NestingLimitError)
    assert "'step'" in str(error)
    assert "context.share()" in str(error)


def spoil(item):
    item.append("spoilt")
    raise ValueError


PROFILES = pytest.mark.parametrize("profile", OptimizationProfile)


@PROFILES
def test_retries_and_dead_letters_see_the_item_as_it_arrived_by_default(profile):
    seen, sink = [], InMemoryDeadLetterSink()
    policy = on(ValueError).retry(2, then="dead_letter").build()

    def note_and_spoil(item):
        seen.append(len(item))
        spoil(item)

    pipeline = line([[]], step(note_and_spoil, policy=policy))
    run(pipeline, dead_letter_sink=sink, optimization_profile=profile)

    expected = ([0, 0, 0], 0) if profile is OptimizationProfile.DEFAULT else ([0, 1, 2], 3)
    assert (seen, len(sink.letters[0].item)) == expected


@pytest.mark.parametrize("buffer", [io.BytesIO(b"photo"), io.StringIO("photo")])
def test_a_retry_reads_an_in_memory_file_from_where_it_was(buffer):
    sent = []

    def upload(item):
        sent.append(len(item.payload.read()))
        if len(sent) == 1:
            raise ConnectionError

    run(line([Record(buffer)], step(upload, policy=on(ConnectionError).retry(1).build())))

    assert sent == [5, 5]


@PROFILES
def test_broadcast_branches_have_their_own_item_by_default(profile):
    seen = []

    def fan_out(builder, context):
        source = builder.add_source([[]])
        for _ in range(2):
            builder.connect(source, builder.add_sink(seen.append))

    run(fan_out, optimization_profile=profile)

    assert (seen[0] is not seen[1]) == (profile is OptimizationProfile.DEFAULT)


def test_high_throughput_still_copies_what_a_child_inherits():
    context = PipelineContext(items={"log": []}, optimization_profile="high_throughput")
    write = step(lambda item, context: context.items["log"].append(item))
    child = nest(sub(write), context_configuration=CompositeContextConfiguration.INHERIT_ALL)

    assert run(line([1], child), context).nodes["child::step"].emitted == 1
    assert context.items == {"log": []}
