"""`sqlite-utils upsert` loads a CSV file into a new table, and detects the columns' types."""

import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from sqlite_utils import cli


@pytest.mark.xfail(raises=pytest.fail.Exception, reason="a rerun leaves the numbers as text")
@pytest.mark.explore(job=cli.upsert.callback)
def test_every_row_is_loaded(tmp_path):
    source, target = tmp_path / "items.csv", tmp_path / "shop.db"
    source.write_text("name,stock\nbolt,10\nnut,9\n")

    arguments = ["upsert", str(target), "items", str(source), "--csv", "--pk=name"]
    result = CliRunner().invoke(cli.cli, arguments)

    assert result.exit_code == 0
    with closing(sqlite3.connect(target)) as database:
        saved = database.execute("select name, stock from items order by name").fetchall()
    assert saved == [("bolt", 10), ("nut", 9)]
