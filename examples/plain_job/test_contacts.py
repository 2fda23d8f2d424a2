"""One ordinary test, run on the job with the bug and on the job with the fix.

pytest examples/plain_job                # the bug is an expected failure
pytest examples/plain_job --runxfail     # the bug fails the test, as it would fail yours
"""

import sqlite3
from contextlib import closing

import pytest
from contacts import sync_atomically, sync_naively

httpx = pytest.importorskip("httpx")

CONTACTS = [{"id": number, "name": f"contact {number}"} for number in (1, 2, 3)]


@pytest.fixture
def api():
    def answer(request):
        after = int(request.url.params["after"])
        return httpx.Response(200, json=CONTACTS[after : after + 2])

    with httpx.Client(transport=httpx.MockTransport(answer), base_url="https://crm.example") as api:
        yield api


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(
            "CREATE TABLE contacts (id, name); CREATE TABLE progress AS SELECT 0 AS last_id"
        )
        yield database


CAUGHT = pytest.mark.xfail(strict=True, reason="the sweep catches the lost page")


@pytest.mark.parametrize(
    "sync",
    [
        pytest.param(sync_naively, marks=[pytest.mark.explore(job=sync_naively), CAUGHT]),
        pytest.param(sync_atomically, marks=pytest.mark.explore(job=sync_atomically)),
    ],
)
def test_every_contact_is_copied_once(api, database, sync):
    sync(api, database)

    assert database.execute("SELECT id FROM contacts").fetchall() == [(1,), (2,), (3,)]
