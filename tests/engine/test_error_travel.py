"""An error that is raised on a worker reaches the driver's policy with its state."""

import dataclasses
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import multidict
import psycopg2.errors
import pydantic
import pytest
import sqlalchemy
import yarl
from engine_kit import line, run, step

from npipeline import ResilienceDecision


@dataclasses.dataclass(frozen=True)
class Declined(Exception):
    code: int


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted(Exception):
    code: int
    reason: str | None = None


class Misfit(json.JSONDecodeError):
    """Inherits a `__reduce__` that does not suit its constructor."""

    def __init__(self, code):
        super().__init__("bad", "{", 0)
        self.code = code
        self.lock = threading.Lock()


class Rejected(ExceptionGroup):
    def __new__(cls, errors, code):
        return super().__new__(cls, "rejected", errors)

    def __init__(self, errors, code):
        self.code = code


class Missing(FileNotFoundError):
    def __init__(self, name):
        super().__init__(2, "gone", name)


def raised_by(action):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        action()
    return caught.value


def from_psycopg2():
    error = psycopg2.errors.UniqueViolation("duplicate")
    error.__setstate__({"pgcode": "23505", "pgerror": "ERROR: duplicate"})
    return error


def from_aiohttp():
    headers = multidict.CIMultiDictProxy(multidict.CIMultiDict({"Retry-After": "5"}))
    url = yarl.URL("http://127.0.0.1/")
    request = aiohttp.RequestInfo(url, "GET", headers, url)
    return aiohttp.ClientResponseError(request, (), status=429, headers=headers)


def from_httpx():
    request = httpx.Request("GET", "http://127.0.0.1/")
    return raised_by(httpx.Response(503, request=request).raise_for_status)


def caused():
    error = sqlalchemy.exc.IntegrityError("insert", {}, from_psycopg2())
    error.__cause__ = Declined(402)
    return error


def circular():
    error = ValueError("again")
    error.parts = [error]
    return error


CASES = {
    "frozen": (lambda: Declined(402), lambda e: e.code),
    "slots": (lambda: Slotted(code=402), lambda e: (e.code, e.reason)),
    "misfit": (lambda: Misfit(402), lambda e: (e.code, e.lineno)),
    "group": (lambda: Rejected([Declined(402)], 7), lambda e: (e.code, e.exceptions[0].code)),
    "os": (lambda: Missing("a.csv"), lambda e: (e.errno, e.filename)),
    "unicode": (lambda: raised_by(b"\xff".decode), lambda e: (e.object, e.start)),
    "process": (lambda: subprocess.CalledProcessError(returncode=3, cmd="x"), lambda e: e.cmd),
    "psycopg2": (from_psycopg2, lambda e: (e.pgcode, e.pgerror)),
    "aiohttp": (from_aiohttp, lambda e: (e.headers["retry-after"], e.request_info.method)),
    "httpx": (from_httpx, lambda e: (e.response.status_code, e.request.method)),
    "sqlalchemy": (caused, lambda e: (e.orig.pgcode, e.__cause__.code)),
    "circular": (circular, lambda e: e.parts[0] is e),
    "pydantic": (
        lambda: raised_by(lambda: pydantic.TypeAdapter(int).validate_python("x")),
        lambda e: e.errors(),
    ),
}


def raise_case(name):
    raise CASES[name][0]()


@pytest.mark.parametrize("name", CASES)
def test_an_error_comes_back_with_its_type_text_and_state(name):
    make, state_of = CASES[name]
    seen = []

    class Looking:
        def decide(self, failure):
            seen.append(failure.error)
            return ResilienceDecision.skip()

    with ThreadPoolExecutor(1) as pool:
        run(line([name], step(raise_case, executor=pool, policy=Looking())))

    [error], original = seen, make()
    assert (type(error), str(error)) == (type(original), str(original))
    assert state_of(error) == state_of(original)
