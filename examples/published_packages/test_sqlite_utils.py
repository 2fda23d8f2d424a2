"""`sqlite-utils insert` and `upsert` load a CSV file in two batches."""

import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from sqlite_utils import cli


def load(command, folder):
    (folder / "items.csv").write_text("id,name\n1,bolt\n2,nut\n3,washer\n")
    paths = [str(folder / "shop.db"), "items", str(folder / "items.csv")]
    result = CliRunner().invoke(cli.cli, [command, *paths, "--csv", "--pk=id", "--batch-size=2"])
    assert result.exit_code == 0
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        return [name for (name,) in database.execute("select name from items order by id")]


@pytest.mark.explore(job=cli.upsert.callback)
def test_upsert_loads_every_row(tmp_path):
    assert load("upsert", tmp_path) == ["bolt", "nut", "washer"]
