"""`github-to-sqlite commits` imports a history of two pages."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
import responses
from click.testing import CliRunner
from github_to_sqlite import cli

REPO = "https://api.github.com/repos/acme/shop"


def commit(sha):
    author = {"name": "acme", "email": "acme@example.com", "date": "2024-01-01T00:00:00Z"}
    details = {"message": sha, "author": author, "committer": author}
    return {"sha": sha, "commit": details, "author": None, "committer": None}


@pytest.fixture
def github(monkeypatch):
    """The package has no setting for its address, so `responses` answers every request."""
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    monkeypatch.setattr(cli, "time", SimpleNamespace(sleep=lambda seconds: None))
    repo = {"id": 1, "name": "shop", "owner": {"id": 1, "login": "acme"}, "license": None}
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        mock.get(REPO, json={**repo, "full_name": "acme/shop", "description": ""})
        link = {"Link": f'<{REPO}/commits?page=2>; rel="next"'}
        mock.get(f"{REPO}/commits?per_page=100", json=[commit("new")], headers=link)
        mock.get(f"{REPO}/commits?page=2", json=[commit("old")])
        yield


# `only=` saves time. Without it, faults in saving page 2 show the same loss.
@pytest.mark.xfail(raises=pytest.fail.Exception, reason="a rerun never fetches page 2")
@pytest.mark.explore(job=cli.commits.callback, only="http")
def test_every_commit_is_imported(github, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    result = CliRunner().invoke(cli.cli, ["commits", "github.db", "acme/shop"])

    assert result.exit_code == 0
    with closing(sqlite3.connect("github.db")) as database:
        saved = database.execute("select sha from commits order by sha").fetchall()
    assert saved == [("new",), ("old",)]
