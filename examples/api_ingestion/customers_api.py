"""A client for a paged API, and a stand-in for it on this computer that answers some calls with 429."""

import asyncio
import http.client
import http.server
import json
import threading
from contextlib import closing, contextmanager

PAGE_SIZE = 400


class RateLimited(Exception):
    def __init__(self, retry_after):
        super().__init__(f"retry after {retry_after} s")
        self.retry_after = retry_after


class CustomersApi:
    def __init__(self, port):
        self.port = port

    async def page(self, number):
        """The customers of a page. Past the last page, there are none."""
        return await asyncio.to_thread(self._get, f"/customers/{number}")

    async def score(self, customer_id):
        return await asyncio.to_thread(self._get, f"/scores/{customer_id}")

    def _get(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read()
        if response.status == 429:
            raise RateLimited(float(response.headers["Retry-After"]))
        if response.status != 200:
            raise ConnectionError(f"{path} answered {response.status}")
        return json.loads(body)


class _Server(http.server.HTTPServer):
    request_queue_size = 64


@contextmanager
def serving(customers, refuse=("/customers/1", "/scores/3"), retry_after=1):
    """Runs the stand-in, and gives its port. It refuses the first call to each path in `refuse`."""
    to_refuse = set(refuse)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, kind, number = self.path.split("/")
            start = int(number) * PAGE_SIZE
            reply = (
                customers[start : start + PAGE_SIZE] if kind == "customers" else int(number) % 100
            )
            self.send_response(429 if self.path in to_refuse else 200)
            self.send_header("Retry-After", str(retry_after))
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())
            to_refuse.discard(self.path)

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()
