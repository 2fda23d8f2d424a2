"""The nightly load on PostgreSQL. Its own tests, beside it, use SQLite."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

EXAMPLE = Path(__file__).parents[2] / "examples" / "api_ingestion"


@pytest.mark.slow
def test_rows_dead_letters_and_checkpoint_in_postgresql(postgres_url, tmp_path):
    stand_in = runpy.run_path(str(EXAMPLE / "customers_api.py"))
    crm = stand_in["Crm"](0)
    with stand_in["serving"](crm) as api:
        options = [f"{EXAMPLE / 'ingestion.py'}:nightly", "--checkpoint", postgres_url]
        options += ["-p", f"api={api}", "-p", f"database={postgres_url}"]

        def npipeline(*arguments):
            command = [sys.executable, "-Werror", "-m", "npipeline", *arguments, *options]
            return subprocess.call(command, cwd=tmp_path)

        codes = []
        for night in (1, 2, 3):
            crm.answer = stand_in["crm_on"](night).answer
            codes.append(npipeline("run", "--job", f"night-{night}"))
        codes.append(npipeline("dead-letters", "replay", postgres_url, "--table", "rejects"))

    with sa.create_engine(postgres_url, poolclass=sa.NullPool).connect() as connection:
        counts = connection.exec_driver_sql("SELECT count(*), count(country) FROM customers").one()
    assert (codes, counts) == ([0, 1, 0, 0], (299, 150))
    assert list(tmp_path.iterdir()) == []
