"""Keeps every package on this machine, and gives the tests a small HTTP server."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["no_proxy"] = "*"


@pytest.fixture(autouse=True, scope="session")
def only_this_machine():
    """Refuse every other host, so that no package can reach its default address."""
    resolve = socket.getaddrinfo

    def resolve_locally(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.exit(f"A package tried to reach {host}.")
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_locally)
        yield


@pytest.fixture
def serve():
    """Return a function that serves `answer(path, headers, body)` as JSON, and returns the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            reply = json.dumps(self.server.answer(self.path, self.headers, body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    def start(answer):
        server.answer = answer
        return f"http://127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield start
        server.shutdown()
