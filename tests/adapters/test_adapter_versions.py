"""An adapter says when it cannot watch the installed library."""

import pymysql
import pytest
from adapter_kit import calls_of

from pytest_npipeline._interception.adapters import ADAPTERS

[PYMYSQL] = [adapter for adapter in ADAPTERS if adapter.module == "pymysql"]


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: adapter.module)
def test_the_installed_libraries_are_supported(adapter):
    assert adapter.unsupported() is None


def test_an_old_version_is_reported_and_left_alone(monkeypatch):
    monkeypatch.setattr(pymysql, "VERSION_STRING", "0.10.1")
    real = pymysql.Connection.commit
    assert (
        PYMYSQL.unsupported() == "pymysql 0.10.1 is installed, and the harness needs 1.1 or later"
    )
    with PYMYSQL.patch():
        assert pymysql.Connection.commit is real


def test_a_missing_method_is_reported_and_does_not_stop_a_run(monkeypatch):
    monkeypatch.delattr(pymysql.cursors.Cursor, "callproc")
    assert "has no Cursor.callproc" in PYMYSQL.unsupported()
    assert calls_of(lambda: None) == []
