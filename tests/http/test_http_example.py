"""The nightly load on PostgreSQL. Its own tests, beside it, use SQLite."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "api_ingestion" / "ingestion.py"


@pytest.mark.slow
def test_rows_letters_and_checkpoint_in_postgresql(postgres_url, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-Werror", EXAMPLE, "--port", str(port)]
    command += ["--database", postgres_url, "--checkpoint", postgres_url]

    printed = [
        subprocess.check_output([*command, *options], text=True, cwd=tmp_path)
        for options in ([], ["--day", "2"], ["--day", "2", "--replay"])
    ]

    assert [line.split()[0] for line in printed] == ["299", "2", "1"]
    assert list(tmp_path.iterdir()) == []
