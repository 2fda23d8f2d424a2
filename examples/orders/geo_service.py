"""A client for a geo service, and a small stand-in for that service on this computer."""

import asyncio
import http.client
import http.server
import threading
from contextlib import closing, contextmanager
from urllib.parse import quote, unquote

REGIONS = {"N1": "north", "N7": "north", "S2": "south"}


class UnknownAddress(Exception):
    pass


class SessionExpired(Exception):
    pass


class GeoClient:
    def __init__(self, port):
        self.port = port
        self.session = ""

    async def log_in(self):
        self.session = await asyncio.to_thread(self._get, "/session")

    async def log_out(self):
        self.session = ""

    async def region_of(self, postcode):
        return await asyncio.to_thread(self._get, f"/regions/{quote(postcode, safe='')}")

    def _get(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", path, headers={"Session": self.session})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise {401: SessionExpired, 404: UnknownAddress}.get(response.status, ConnectionError)(
                text
            )
        return text


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        postcode = unquote(self.path.removeprefix("/regions/"))
        if self.path == "/session":
            status, text = 200, "open"
        elif self.headers["Session"] != "open":
            status, text = 401, "log in first"
        elif postcode in REGIONS:
            status, text = 200, REGIONS[postcode]
        else:
            status, text = 404, f"no region has the postcode {postcode}"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """Runs the stand-in, and gives its port."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()
