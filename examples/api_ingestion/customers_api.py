"""A stand-in for a CRM's API, on this computer. `python customers_api.py NIGHT` serves it.

/customers?since=TIME&after=CHANGE   who has changed at or after that time, oldest first
/customers/ID                        one customer as of now, or {"id": ID, "deleted": true}
"""

import http.server
import json
import sys
import threading
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, urlsplit


class Crm:
    def __init__(self, count, page_size=100, retry_after=1):
        self.page_size = page_size
        self.retry_after = retry_after
        self.customers = {}
        self.changes = {}
        """The latest change of each customer, oldest first."""
        self.last_change = 0
        self.unavailable = set()
        """The ids of the customers whose profiles give 404."""
        self.busy = set()
        """The paths that answer their next call with 429."""
        self.pages_left = None
        """If this is a number, the API refuses the token after that many pages."""
        for number in range(1, count + 1):
            self.save(number, day=1)

    def save(self, number, day, plan="free", **fields):
        email = f"c{number}@example.com"
        self.customers[number] = {"id": number, "email": email, "plan": plan, **fields}
        self._note_change(number, day)

    def delete(self, number, day):
        del self.customers[number]
        self._note_change(number, day)

    def _note_change(self, number, day):
        self.last_change += 1
        self.changes.pop(number, None)
        time = f"2026-03-{day:02}T12:00:00.{self.last_change:06}Z"
        self.changes[number] = {"id": number, "change": self.last_change, "updated_at": time}

    def answer(self, target):
        """The status, headers and body for a GET."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path in self.busy:
            self.busy.remove(url.path)
            return 429, {"Retry-After": str(self.retry_after)}, {"error": "slow down"}
        if url.path == "/customers":
            return self.page(query.get("since", ""), int(query.get("after", 0)))
        number = int(url.path.removeprefix("/customers/"))
        if number in self.unavailable:
            return 404, {}, {"error": "this profile is being rebuilt"}
        return 200, {}, self.customers.get(number, {"id": number, "deleted": True})

    def page(self, since, after):
        if self.pages_left == 0:
            return 401, {}, {"error": "the token has expired"}
        if self.pages_left is not None:
            self.pages_left -= 1
        rest = [
            c for c in self.changes.values() if c["updated_at"] >= since and c["change"] > after
        ]
        return 200, {}, {"data": rest[: self.page_size], "has_more": len(rest) > self.page_size}


def crm_on(night):
    """The CRM as it is on night 1, 2 or 3."""
    crm = Crm(300)
    if night == 1:
        crm.busy = {"/customers", "/customers/3"}
        crm.unavailable.add(7)
        return crm
    for number in range(151, 301):
        crm.save(number, day=2, plan="pro", country="NZ")
    if night == 2:
        crm.pages_left = 1
    else:
        crm.delete(42, day=3)
    return crm


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        status, headers, data = self.server.crm.answer(self.path)
        body = json.dumps(data).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):  # a client that was killed
            super().handle()

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(crm, port=0):
    """Serves `crm` on 127.0.0.1, and gives its URL."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.crm = crm
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


if __name__ == "__main__":
    with serving(crm_on(int(sys.argv[1])), 8765) as url, suppress(KeyboardInterrupt):
        print(f"Serving on {url}. Ctrl-C ends it.")
        threading.Event().wait()
