import functools
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

httpx = pytest.importorskip("httpx")
sa = pytest.importorskip("sqlalchemy")

from customers_api import Crm, crm_on, serving  # noqa: E402
from ingestion import create_table, main, nightly  # noqa: E402

from npipeline import SqlDeadLetterSink, read_dead_letters  # noqa: E402
from npipeline.extend.checkpoints import list_jobs  # noqa: E402


@pytest.fixture
def database(tmp_path):
    url = f"sqlite:///{tmp_path / 'customers.db'}"
    create_table(url)
    return url


def saved(database):
    with sa.create_engine(database, poolclass=sa.NullPool).connect() as connection:
        rows = connection.exec_driver_sql("SELECT id, email, plan, updated_at FROM customers")
        return {row.id: row._asdict() for row in rows}


def set_aside(database):
    return [
        letter.item["id"] for letter in read_dead_letters(SqlDeadLetterSink(database, "rejects"))
    ]


@pytest.mark.slow
@pytest.mark.explore
def test_no_fault_or_crash_loses_a_customer(pipeline_harness, database, monkeypatch):
    crm = Crm(2, page_size=1)
    crm.busy.clear()  # the sweep brings its own 429s

    def answer(request):  # quicker than a server, over some hundreds of runs
        status, headers, body = crm.answer(str(request.url))
        return httpx.Response(status, headers=headers, json=body)

    offline = functools.partialmethod(
        httpx.AsyncClient.__init__, transport=httpx.MockTransport(answer)
    )
    monkeypatch.setattr(httpx.AsyncClient, "__init__", offline)
    harness = pipeline_harness(nightly).with_parameters(
        {"api": "http://127.0.0.1", "database": database}
    )

    harness.with_checkpoint().run().should_be_successful()

    assert saved(database) == crm.customers


def test_it_waits_as_long_as_a_429_asks(pipeline_harness, database):
    crm = Crm(4, page_size=2, retry_after=600)
    with serving(crm) as api:
        result = pipeline_harness(nightly).with_parameters({"api": api, "database": database}).run()

    result.should_lose_nothing().should_have_retried("enrich::profile", 1)
    assert result.duration >= 1200
    assert saved(database) == crm.customers


@pytest.mark.slow
def test_a_kill_costs_no_customer_and_repeats_no_letter(database, tmp_path):
    store = str(tmp_path / "nightly.db")
    crm = Crm(30, page_size=10, retry_after=0)
    crm.unavailable.add(7)
    pages, was_killed, give_page = [], threading.Event(), crm.page

    def page(since, number):
        pages.append(number)
        if number == 3:
            was_killed.wait()
        return give_page(since, number)

    def has_saved_two_pages():
        return 3 in pages and list_jobs(store)[0].positions.get("read", {}).get("page") == 3

    crm.page = page
    with serving(crm) as api:
        command = [sys.executable, "-m", "npipeline", "run"]
        command += [f"{Path(__file__).with_name('ingestion.py')}:nightly", "--every", "0.05"]
        command += ["--checkpoint", store, "-p", f"api={api}", "-p", f"database={database}"]
        with subprocess.Popen(command) as job:
            try:
                while not has_saved_two_pages():
                    assert job.poll() is None
                    time.sleep(0.01)
            finally:
                job.kill()
                was_killed.set()
        assert saved(database) == {}  # they wait for their batch, in the checkpoint
        subprocess.run(command, check=True)

    assert pages == [1, 2, 3, 3]
    assert saved(database) == {key: row for key, row in crm.customers.items() if key != 7}
    assert set_aside(database) == [7]


@pytest.mark.slow
def test_the_commands_at_the_top_of_the_example(database, tmp_path, capsys):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        options = ["--database", database, "--port", str(free.getsockname()[1])]
    options += ["--checkpoint", str(tmp_path / "nightly.db")]

    for arguments in ([], ["--day", "2"], ["--day", "2", "--replay"], ["--day", "2"]):
        main([*options, *arguments])

    assert capsys.readouterr().out.splitlines() == [
        "299 saved, 1 set aside",
        "2 saved, 0 set aside",
        "1 saved, 0 set aside",
        "0 saved, 0 set aside",
    ]
    assert saved(database) == crm_on(2).customers
