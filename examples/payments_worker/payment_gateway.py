"""A stand-in for a payment API, on 127.0.0.1. Like a real one, it charges once for each key."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

DECLINED_CENTS = 402
"""A payment of this amount is declined."""
BUSY_CENTS = 429
"""One of this amount is told to come back in a minute."""


class Gateway(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, on_charge=lambda payment: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/charges"
        self.charges = {}
        self._on_charge = on_charge
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def charge(self, key, payment):
        """Returns the status."""
        if payment["cents"] in (DECLINED_CENTS, BUSY_CENTS):
            return payment["cents"]
        with self._lock:
            if key not in self.charges:
                self.charges[key] = payment
                self._on_charge(payment)
        return 204


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        key = self.headers["Idempotency-Key"] or uuid4().hex
        status = self.server.charge(key, json.loads(body))
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "60")
        self.end_headers()

    def log_message(self, *_):
        pass
