"""Runs a piece of client code as a node, and causes real faults to compare injected ones with."""

import inspect
import selectors
import socket
import threading
from contextlib import ExitStack, suppress

from pytest_npipeline import PipelineTestHarness


def harness_for(work, **options):
    """`work` takes no arguments, and is the node "work" of a pipeline with one item."""

    async def node(item):
        return await done(work())

    def job(builder, context):
        builder.connect(
            builder.add_source([1], "read"),
            builder.add_transform(node, "work", **options),
            builder.add_sink(lambda item: None, "save"),
        )

    return PipelineTestHarness(job)


def outcome(work, target=None, **fault):
    """What `work` returns, with this fault on one of its calls."""
    harness = harness_for(work)
    if target is not None:
        harness = harness.with_fault(target, **fault)
    return harness.run().should_be_successful().output[0]


def calls_of(work):
    calls = harness_for(work).run().should_be_successful().calls
    return [f"{call.dependency}.{call.method}" for call in calls]


async def done(value):
    """Lets one piece of code drive a sync client and an async one."""
    return await value if inspect.isawaitable(value) else value


async def error_of(action):
    """What `action()` raises, or None."""
    try:
        await done(action())
    except Exception as error:
        return error
    return None


class Proxy:
    """Forwards connections to a port of this machine, and really cuts one when asked to."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._serve)
        self._cut = None
        self.port = self._listener.getsockname()[1]

    def cut_next(self, phase):
        """At the next request ("before"), or at the reply to it ("after")."""
        self._cut = phase

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._wake.close()
        self._thread.join()

    def _serve(self):
        with selectors.DefaultSelector() as selector, ExitStack() as sockets:
            for own in (self._listener, self._woken):
                selector.register(sockets.enter_context(own), selectors.EVENT_READ)
            while (key := selector.select()[0][0]).fileobj is not self._woken:
                if key.fileobj is self._listener:
                    client = sockets.enter_context(self._listener.accept()[0])
                    server = sockets.enter_context(socket.create_connection(self._target))
                    selector.register(client, selectors.EVENT_READ, (server, "before"))
                    selector.register(server, selectors.EVENT_READ, (client, "after"))
                elif not self._forward(key.fileobj, *key.data):
                    for end in (key.fileobj, key.data[0]):
                        selector.unregister(end)
                        end.close()

    def _forward(self, sender, receiver, phase):
        with suppress(OSError):
            data = sender.recv(65536)
            if data and self._cut == phase:
                self._cut = None
            elif data:
                receiver.sendall(data)
                return True
        return False
