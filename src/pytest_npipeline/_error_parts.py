"""Supplies the constructor arguments for errors of well-known libraries, so that rules can read them.

Each function imports its library, so it is called only for a class from that library.
"""

from __future__ import annotations

import errno
import io
import os
import string
import sys
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, TypeAlias

Parts: TypeAlias = dict[str, Any]
"""Values for an error's constructor, by the names of its parameters."""

MODEL_SDKS = ("openai", "anthropic")
_HOST = "service.invalid"
_URL = f"https://{_HOST}/"
_STATUS = HTTPStatus.SERVICE_UNAVAILABLE
_HEADERS = {"Retry-After": "1", "Content-Type": "application/json"}


def parts_for(cls: type, message: str) -> Parts:
    """Return the arguments for a class that comes from a known library, or derives from one that does."""
    for base in cls.__mro__:
        if (parts := _LIBRARIES.get(base.__module__.partition(".")[0])) is not None:
            return parts(cls, message)
    return {}


def refused() -> ConnectionRefusedError:
    return ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def status_of_sdk_error(cls: type) -> int | None:
    """Return the status for which the OpenAI or Anthropic SDK raises this class, if there is one."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    if bases.isdisjoint((sdk, "APIStatusError") for sdk in MODEL_SDKS):
        return None
    return getattr(cls, "status_code", 500)


def _httpx(package: str, cls: type, message: str) -> Parts:
    httpx, status = sys.modules[package], status_of_sdk_error(cls) or _STATUS.value
    request = httpx.Request("GET", _URL)
    response = httpx.Response(status, headers=_HEADERS, json={}, request=request)
    return {"request": request, "response": response}


def _model_sdk(sdk: str, cls: type, message: str) -> Parts:
    package = "httpx2" if hasattr(sys.modules[f"{sdk}._exceptions"], "httpx2") else "httpx"
    return _httpx(package, cls, message) | {"body": None}


def _urllib(cls: type, message: str) -> Parts:
    from http.client import HTTPMessage

    headers = HTTPMessage()
    for name, value in _HEADERS.items():
        headers[name] = value
    reply = {"url": _URL, "code": _STATUS.value, "hdrs": headers, "fp": io.BytesIO(b"{}")}
    return reply | {"msg": _STATUS.phrase, "reason": refused()}


def _http_client(cls: type, message: str) -> Parts:
    return {"partial": b""} if cls.__name__ == "IncompleteRead" else {}


def _urllib3(cls: type, message: str) -> Parts:
    import urllib3

    pool = urllib3.HTTPSConnectionPool(_HOST, 443)
    return {"pool": pool, "conn": pool, "url": "/", "reason": refused(), "partial": 0}


def _smtplib(cls: type, message: str) -> Parts:
    # These are the codes of a wrong password, an unknown address, and a server that is too busy.
    code = 535 if "Authentication" in cls.__name__ else 550 if "Refused" in cls.__name__ else 421
    recipients = {f"someone@{_HOST}": (code, message.encode())}
    return {"code": code, "msg": message.encode(), "recipients": recipients}


def _requests(cls: type, message: str) -> Parts:
    import requests

    response = requests.Response()
    response.request = requests.Request("GET", _URL).prepare()
    response.status_code, response.reason, response.url = _STATUS.value, _STATUS.phrase, _URL
    response.headers.update(_HEADERS)
    response._content = b"{}"
    # In requests itself, a connection error has no response.
    is_unanswered = issubclass(cls, requests.ConnectionError | requests.Timeout)
    return {"request": response.request, "response": None if is_unanswered else response}


def _aiohttp(cls: type, message: str) -> Parts:
    import aiohttp
    from multidict import CIMultiDict, CIMultiDictProxy
    from yarl import URL

    url, key_type = URL(_URL), aiohttp.client_reqrep.ConnectionKey
    key: Any = dict.fromkeys(key_type._fields) | {"host": _HOST, "port": 443}
    return {
        "request_info": aiohttp.RequestInfo(url, "GET", CIMultiDictProxy(CIMultiDict()), url),
        "history": (),
        "status": _STATUS.value,
        "message": message,
        "headers": CIMultiDictProxy(CIMultiDict(_HEADERS)),
        "connection_key": key_type(**key | {"is_ssl": True, "ssl": True}),
        "os_error": refused(),
        "certificate_error": refused(),
        "url": url,
    }


def _botocore(cls: type, message: str) -> Parts:
    from botocore.exceptions import ClientError  # type: ignore[import-untyped]

    if not issubclass(cls, ClientError):
        fields = (field for _, field, _, _ in string.Formatter().parse(getattr(cls, "fmt", "")))
        return {field: _URL if "url" in field else message for field in fields if field}
    # A client's own classes, such as `client.exceptions.NoSuchKey`, are named after their codes.
    code, status = ("ServiceUnavailable", 503) if cls is ClientError else (cls.__name__, 400)
    metadata = {"HTTPStatusCode": status, "HTTPHeaders": {}, "RequestId": "0", "RetryAttempts": 0}
    reply = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": metadata}
    return {"error_response": reply, "operation_name": "Call"}


def _sqlalchemy(cls: type, message: str) -> Parts:
    return {"statement": None, "params": None, "orig": Exception(message)}


_LIBRARIES: dict[str, Callable[[type, str], Parts]] = {
    **{package: partial(_httpx, package) for package in ("httpx", "httpx2")},
    **{sdk: partial(_model_sdk, sdk) for sdk in MODEL_SDKS},
    "urllib": _urllib,
    "http": _http_client,
    "urllib3": _urllib3,
    "smtplib": _smtplib,
    "requests": _requests,
    "aiohttp": _aiohttp,
    "botocore": _botocore,
    "sqlalchemy": _sqlalchemy,
}
