"""Nodes and helpers that workers import by name."""

import ipaddress
import os
import signal
import sys


class Rejected(Exception):
    """Pickle's default cannot rebuild this one, nor send its handle."""

    def __init__(self, number, *, retry_after=0):
        super().__init__(f"{number} was rejected")
        self.retry_after = retry_after
        self.handle = sys.stdout


def square_but_not_sevens(number):
    if number % 7 == 0:
        raise Rejected(number, retry_after=0.0)
    return number * number


def die_once_at(marker, number, item):
    if item == number and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def refuse_all_but_loopback(event, arguments):
    """An audit hook. By default Dask looks for a route to a public address; it must never do so here."""
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(
        arguments[1], tuple
    ):
        host = arguments[1][0]
        if host != "localhost" and not (host and ipaddress.ip_address(host).is_loopback):
            os.write(2, f"{event} to {host!r} was refused\n".encode())
            os._exit(70)


COLLECTED = []


def collect_in_module(item):
    COLLECTED.append(item)
