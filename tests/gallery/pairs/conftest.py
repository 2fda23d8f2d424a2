import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import pytest
import sqlalchemy as sa


def pytest_generate_tests(metafunc):
    if not metafunc.config.pluginmanager.has_plugin("variants"):  # test_pairs.py chooses its own
        metafunc.parametrize("fixed", [False, True], ids=["buggy", "fixed"])


@pytest.fixture
def engine():
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool)
    yield engine
    engine.dispose()


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.received[self.headers.get("Idempotency-Key") or uuid4()] = body
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def listening():
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def server(listening):
    """A real server, which keeps in `received` one body for each idempotency key."""
    listening.received = {}
    return listening
