"""A stand-in for a CRM's API, on this computer. It answers the first call to some paths with 429.

/customers?since=TIME&page=N   who has changed at or after that time, oldest first
/customers/ID                  one customer, as of now
"""

import http.server
import json
import threading
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, urlencode, urlsplit


class Crm:
    def __init__(self, count, page_size=100, retry_after=1):
        self.page_size = page_size
        self.retry_after = retry_after
        self.customers = {}
        self.unavailable = set()
        """The ids of the customers whose profiles give 404."""
        self.busy = {"page 2", "/customers/3"}
        for number in range(1, count + 1):
            self.save(number, day=1)

    def save(self, number, day, plan="free"):
        self.customers[number] = {
            "id": number,
            "email": f"c{number}@example.com",
            "plan": plan,
            "updated_at": f"2026-03-{day:02}T12:00:00Z",
        }

    def answer(self, target):
        """The status, headers and body for a GET."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        is_list = url.path == "/customers"
        call = f"page {query.get('page', 1)}" if is_list else url.path
        if call in self.busy:
            self.busy.remove(call)
            return 429, {"Retry-After": str(self.retry_after)}, {"error": "slow down"}
        if is_list:
            return self.page(query.get("since", ""), int(query.get("page", 1)))
        number = int(url.path.removeprefix("/customers/"))
        if number in self.unavailable:
            return 404, {}, {"error": "this profile is being rebuilt"}
        return 200, {}, self.customers[number]

    def page(self, since, number):
        changes = sorted((row["updated_at"], row["id"]) for row in self.customers.values())
        changes = [{"id": key, "updated_at": time} for time, key in changes if time >= since]
        end = number * self.page_size
        link = f'<?{urlencode({"since": since, "page": number + 1})}>; rel="next"'
        headers = {"Link": link} if end < len(changes) else {}
        return 200, headers, {"data": changes[end - self.page_size : end]}


def crm_on(day):
    """On day 1 it has 300 customers, and profile 7 is broken. On day 2 that is mended."""
    crm = Crm(300)
    if day == 1:
        crm.unavailable.add(7)
    else:
        crm.save(42, day=2, plan="pro")
        crm.save(301, day=2)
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
