import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

httpx = pytest.importorskip("httpx")
sa = pytest.importorskip("sqlalchemy")

from customers_api import Crm, crm_on, serving  # noqa: E402
from ingestion import nightly  # noqa: E402

from npipeline import SqlDeadLetterSink, read_dead_letters  # noqa: E402
from npipeline.extend.checkpoints import list_jobs  # noqa: E402

NPIPELINE = [sys.executable, "-m", "npipeline"]
TARGET = f"{Path(__file__).with_name('ingestion.py')}:nightly"


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path / 'customers.db'}"


def saved(database):
    """The table's rows by id, with only the fields that came from the API."""
    with sa.create_engine(database, poolclass=sa.NullPool).connect() as connection:
        rows = connection.exec_driver_sql("SELECT * FROM customers").mappings()
        return {row["id"]: {k: v for k, v in row.items() if v and k != "pays"} for row in rows}


def set_aside(database):
    return [each.item["id"] for each in read_dead_letters(SqlDeadLetterSink(database, "rejects"))]


@pytest.mark.slow
@pytest.mark.explore(sample=1)
def test_no_fault_or_crash_in_three_nights_loses_a_change(pipeline_harness, database):
    crm = Crm(2, page_size=1)

    def answer(request):  # quicker than a server, over some hundreds of runs
        status, headers, body = crm.answer(str(request.url))
        return httpx.Response(status, headers=headers, json=body)

    parameters = {"database": database, "transport": httpx.MockTransport(answer)}
    harness = pipeline_harness(nightly).with_parameters(parameters).with_checkpoint()

    harness.run().should_be_successful()
    crm.save(1, day=2, country="NZ")
    harness.run().should_be_successful()
    crm.delete(2, day=3)
    harness.run().should_be_successful()

    assert saved(database) == crm.customers


def test_it_waits_as_long_as_a_429_asks(pipeline_harness, database):
    crm = Crm(4, page_size=2, retry_after=600)
    crm.busy = {"/customers", "/customers/3"}
    with serving(crm) as api:
        result = pipeline_harness(nightly).with_parameters({"api": api, "database": database}).run()

    result.should_lose_nothing().should_have_retried("enrich::profile", 1)
    assert result.duration >= 1200
    assert saved(database) == crm.customers


@pytest.mark.slow
def test_a_kill_costs_no_customer_and_repeats_no_dead_letter(database, tmp_path):
    store = str(tmp_path / "nightly.db")
    crm = Crm(30, page_size=10)
    crm.unavailable.add(7)
    pages, was_killed, give_page = [], threading.Event(), crm.page

    def page(since, after):
        pages.append(after)
        if after == 20:
            was_killed.wait()
        return give_page(since, after)

    def has_saved_two_pages():
        return 20 in pages and list_jobs(store)[0].counts["read"].emitted == 20

    crm.page = page
    with serving(crm) as api:
        command = [*NPIPELINE, "run", TARGET, "--every", "0.05", "--checkpoint", store]
        command += ["-p", f"api={api}", "-p", f"database={database}"]
        with subprocess.Popen(command) as job:
            try:
                while not has_saved_two_pages():
                    assert job.poll() is None
                    time.sleep(0.01)
            finally:
                job.kill()
                was_killed.set()
        subprocess.run(command, check=True)

    assert pages == [0, 10, 20, 20]
    assert saved(database) == {key: row for key, row in crm.customers.items() if key != 7}
    assert set_aside(database) == [7]


@pytest.mark.slow
def test_the_commands_at_the_top_of_the_example(database, tmp_path):
    def npipeline(*arguments):
        return subprocess.run([*NPIPELINE, *arguments], cwd=tmp_path, stdout=subprocess.PIPE)

    crm = Crm(0)
    with serving(crm) as api:
        for night in (1, 2, 3):
            crm.answer = crm_on(night).answer
            job = ["--checkpoint", "nightly.db", "--job", f"night-{night}"]
            npipeline("run", TARGET, *job, "-p", f"api={api}")
        replay = ["dead-letters", "replay", "customers.db", TARGET, "--table", "rejects"]
        assert npipeline(*replay, "-p", f"api={api}").returncode == 0

    runs = json.loads(npipeline("runs", "nightly.db", "--json").stdout)["runs"]
    assert [(run["job"], run["status"]) for run in runs] == [
        ("night-1", "succeeded"),
        ("night-2", "failed"),
        ("night-2", "succeeded"),
        ("night-3", "succeeded"),
    ]
    assert saved(database) == crm_on(3).customers
