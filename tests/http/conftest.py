import http.server
import json
import socket
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from npipeline import (
    Checkpoint,
    Clock,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import RowError


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        request = SimpleNamespace(
            method=self.command,
            target=self.path,
            path=url.path,
            query=dict(parse_qsl(url.query)),
            headers=self.headers,
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        self.server.requests.append(request)
        reply = self.server.answer(request)
        status, body, headers = (*reply, {})[:3] if isinstance(reply, tuple) else (200, reply, {})
        if status is None:  # the body is all that is sent, and then the server hangs up
            self.wfile.write(body)
            self.close_connection = True
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """`answer(request)` gives a body, or a status, a body and perhaps headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []

    def replies(self, *replies):
        """Gives these in turn, and the last for ever."""
        left = list(replies)
        self.answer = lambda request: left.pop(0) if left[1:] else left[0]

    @property
    def targets(self):
        return [request.target for request in self.requests]

    def handle_error(self, *_):
        """A client that has seen enough hangs up."""


@pytest.fixture
def server():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def closed_port():
    """Bound, so that it is nobody else's, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class HastyClock(Clock):
    def __init__(self):
        self.waits = []

    def monotonic(self):
        return super().monotonic() + sum(self.waits)

    async def sleep(self, seconds):
        if seconds == 12345:  # the interval of checkpoints, which is never to end
            await super().sleep(seconds)
        self.waits.append(seconds)


@pytest.fixture
def run():
    """Runs a source into a sink, with each `RowError` set aside and no real wait."""

    def run(source, sink=None, checkpoint=None, policy=None, sink_policy=None):
        result = SimpleNamespace(items=[], error=None, waits=(clock := HastyClock()).waits)
        letters = InMemoryDeadLetterSink()
        policy = policy or ResiliencePolicyBuilder().on(RowError).dead_letter().build()

        def load(builder, context):
            builder.set_dead_letter_sink(letters)
            builder.connect(
                builder.add_source(source, "read", policy=policy),
                builder.add_sink(sink or result.items.append, "save", policy=sink_policy),
            )

        try:
            result.report = PipelineRunner(clock=clock).run(
                load, PipelineContext(checkpoint=checkpoint)
            )
        except PipelineExecutionError as error:
            result.failure, result.error = error, error.__cause__
        result.letters = list(letters.letters)
        return result

    return run


@pytest.fixture
def store(tmp_path):
    return Checkpoint(tmp_path / "jobs.db", every=12345, every_items=1)
