"""What can be read once is never handed on twice, and one value is never taken apart."""

import csv
import dataclasses
import io

import pydantic
import pytest
from runtime_kit import Failing, chain, discard, line, on, run, run_failing, step, sub_pipeline

from npipeline import ReadOnceError

RETRY = on(OSError).retry(2, backoff=0).build()
RESTART = on(OSError).restart(2, backoff=0).build()


@dataclasses.dataclass
class Page:
    rows: object


def numbers():
    return (n for n in range(4))


HOLDERS = {
    "itself": (numbers, lambda item: item),
    "in a dict": (lambda: {"rows": numbers()}, lambda item: item["rows"]),
    "in an object": (lambda: Page(numbers()), lambda item: item.rows),
    "under map": (lambda: map(abs, numbers()), lambda item: item),
    "a csv reader": (lambda: csv.reader(["0", "1", "2"]), lambda item: (int(r[0]) for r in item)),
}
holders = pytest.mark.parametrize(("make", "rows"), HOLDERS.values(), ids=HOLDERS)


@holders
@pytest.mark.parametrize("policy", [RETRY, RESTART], ids=["retry", "restart"])
def test_no_attempt_gets_a_half_read_iterator(place, make, rows, policy):
    failing = Failing(2)
    read = step(
        "flat_map", lambda item: [failing.check(n) for n in rows(item)], "read", policy=policy
    )
    error = place.fail([make()], chain(read), ReadOnceError, "read")
    assert "can be read only once" in str(error)
    assert "had raised OSError" in str(error)


@holders
def test_branches_do_not_share_an_iterator(make, rows):
    def pipeline(b, context):
        source = b.add_source([make()], "source")
        b.connect(source, b.add_sink(discard))
        b.connect(source, b.add_sink(discard))

    run_failing(pipeline, ReadOnceError, "source")


def test_a_composite_a_stream_node_and_a_join_do_not_hand_one_on_again():
    failing = Failing(2, 2)

    async def spread(pages):
        async for page in pages:
            for n in page:
                yield failing.check(n)

    child = sub_pipeline(step("flat_map", lambda page: map(failing.check, page)))
    for middle in (
        step("stream_transform", spread, "node", policy=RESTART),
        step("composite", child, "node", policy=RETRY),
    ):
        run_failing(line([numbers()], middle, sink=discard), ReadOnceError, "node")

    def joined(b, context):
        sides = b.add_source([numbers()]), b.add_source([1, 2])
        b.connect(b.add_join(*sides, left_key=bool, right_key=bool), b.add_sink(discard))

    run_failing(joined, ReadOnceError, "join")


def test_an_open_file_is_refused_only_once_it_has_been_read(tmp_path):
    (path := tmp_path / "rows").write_text("a\nb\n")
    failing, saved = Failing("before", "b\n"), []

    def read(file):
        failing.check("before")
        return [failing.check(row) for row in file]

    with path.open() as file:
        pipeline = line([file], step("flat_map", read, policy=RETRY), sink=saved.append)
        error = run_failing(pipeline, ReadOnceError, "read")
    assert (error.report.nodes["read"].retries, saved) == (1, [])


@pytest.mark.parametrize("make", [lambda: iter([0, 1, 2]), lambda: io.BytesIO(b"0\n1\n2")])
def test_what_can_be_copied_is_given_whole(make):
    failing, saved = Failing(1), []
    read = step("flat_map", lambda rows: [failing.check(int(n)) for n in rows], policy=RETRY)
    run(line([make()], read, sink=saved.append))
    assert saved == [0, 1, 2]
    failing.left = [1]
    pipeline = line([make()], read, sink=discard)
    run_failing(pipeline, ReadOnceError, "flat_map", optimization_profile="high_throughput")


def test_a_shared_iterator_and_a_file_for_writing_are_references(tmp_path):
    serials, failing, saved = numbers(), Failing(0), []
    with (tmp_path / "log").open("w") as log:
        take = step("transform", lambda item: failing.check(next(item[0])), policy=RETRY)
        run(line([(serials, log)], take, sink=saved.append), shared=[serials])
    assert saved == [1]


class Cursor:
    def __init__(self):
        self.rows = [1]

    def __iter__(self):
        return self

    def __next__(self):
        if not self.rows:
            raise StopIteration
        return self.rows.pop()


@pytest.mark.parametrize("make", [numbers, lambda: iter([1]), Cursor])
def test_a_one_shot_source_fails_a_second_run(make):
    pipeline = line(make(), sink=discard)
    run(pipeline)
    assert "has been read before" in str(run_failing(pipeline, ReadOnceError, "source"))


def test_a_function_that_gives_the_same_generator_fails_too():
    same = numbers()
    run(pipeline := line(lambda: same, sink=discard))
    run_failing(pipeline, ReadOnceError, "source")


def test_a_refilled_cursor_and_a_source_that_resumes_run_again():
    cursor, saved = Cursor(), []
    run(pipeline := line(cursor, sink=saved.append))
    cursor.rows = [2]
    run(pipeline)
    for _ in range(2):
        run(line(cursor, sink=saved.append, on_restart="resume"))
    assert saved == [1, 2]


class Order(pydantic.BaseModel):
    id: int


@pytest.mark.parametrize("value", ["text", b"bytes", bytearray(1), {"id": 1}, Order(id=1)])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_flat_map_does_not_take_one_value_apart(place, value, concurrency):
    options = {"policy": on(Exception).skip().build(), "concurrency": concurrency}
    middle = chain(step("flat_map", lambda item: value, "node", **options))
    assert "return [value]" in str(place.fail([1], middle, TypeError, "node"))
