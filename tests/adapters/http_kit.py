"""Gives the tests of HTTP adapters one server, and one way to send a request with any client."""

import gzip
import http.server
import io
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import aiohttp
import httpx
import httpx2
import requests
import urllib3

SYNC_CLIENTS = ["httpx", "httpx2", "requests", "urllib3", "urllib"]
CLIENTS = [*SYNC_CLIENTS, "async httpx", "async httpx2", "aiohttp"]
BODY = b"0123456789" * 4


class Handler(http.server.BaseHTTPRequestHandler):
    """Words in the path choose the reply: cut, chunked, gzip, empty, hang-up, silent, or a status."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.path)
        words, self.close_connection = self.path.partition("?")[0].split("/"), True
        if "silent" in words:
            self.rfile.read()  # This returns when the client gives up.
        if "silent" in words or "hang-up" in words:
            return
        body = b"" if "empty" in words else self.server.body
        self.send_response(next((int(word) for word in words if word.isdigit()), 200))
        self.send_header("Connection", "close")
        self.send_header("Content-Type", "application/json")
        if "gzip" in words:
            body = gzip.compress(body, mtime=0)
            self.send_header("Content-Encoding", "gzip")
        sent = body[: len(body) // 2] if "cut" in words else body
        if "chunked" in words:
            self.send_header("Transfer-Encoding", "chunked")
            sent = b"%x\r\n%b\r\n" % (len(sent), sent) + (b"" if "cut" in words else b"0\r\n\r\n")
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(sent)

    do_GET = do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.body = BODY
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


async def send(client, method, url, *, body=None, headers=None, timeout=20, chunks=None):
    """Return the status, headers and body. With `chunks`, stream the body into that list."""
    headers, streams, size = headers or {}, chunks is not None, 5
    if client.endswith(("httpx", "httpx2")):
        library = httpx2 if client.endswith("2") else httpx
        options = {"verify": False, "trust_env": False, "timeout": timeout}
        if client.startswith("async"):
            content = _async_chunks(body) if isinstance(body, io.IOBase) else body
            async with (
                library.AsyncClient(**options) as session,
                session.stream(method, url, content=content, headers=headers) as reply,
            ):
                if streams:
                    async for chunk in reply.aiter_bytes():
                        chunks.append(chunk)
                return reply.status_code, reply.headers, streams or await reply.aread()
        with (
            library.Client(**options) as session,
            session.stream(method, url, content=body, headers=headers) as reply,
        ):
            data = chunks.extend(reply.iter_bytes()) if streams else reply.read()
            return reply.status_code, reply.headers, data
    if client == "requests":
        with requests.Session() as session:
            session.trust_env = False
            options = {"data": body, "headers": headers, "timeout": timeout, "stream": streams}
            with session.request(method, url, **options) as reply:
                data = chunks.extend(reply.iter_content(size)) if streams else reply.content
                return reply.status_code, reply.headers, data
    if client == "urllib3":
        with urllib3.PoolManager(retries=False, timeout=timeout) as pools:
            options = {"body": body, "headers": headers, "preload_content": not streams}
            reply = pools.request(method, url, **options)
            data = chunks.extend(reply.stream(size)) if streams else reply.data
            return reply.status, reply.headers, data
    if client == "urllib":
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(url, body, headers, method=method)
            reply = opener.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            data = chunks.extend(iter(lambda: reply.read(size), b"")) if streams else reply.read()
            return reply.status, reply.headers, data
    content = _async_chunks(body) if isinstance(body, io.IOBase) else body
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, url, data=content, headers=headers) as reply,
    ):
        if streams:
            async for chunk in reply.content.iter_chunked(size):
                chunks.append(chunk)
        return reply.status, reply.headers, streams or await reply.read()


async def _async_chunks(file):
    yield file.read()
