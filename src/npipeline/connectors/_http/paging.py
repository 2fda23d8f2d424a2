"""Finds the next page of an API, saves that position, and detects pages that repeat."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import unquote_plus

from npipeline import ConfigurationError
from npipeline._text import brief, kind_of
from npipeline.connectors._errors import require_name
from npipeline.connectors._http.endpoint import (
    Endpoint,
    fields_of,
    name_of,
    with_fields,
    with_params,
)
from npipeline.connectors._http.errors import ReplyError
from npipeline.connectors._http.page import (
    MISSING,
    Page,
    digest,
    members_of,
    value_at,
)
from npipeline.extend import require_count

if TYPE_CHECKING:
    import httpx

_MEANS_MORE = re.compile(
    r"(?:^|\.)(?:has_?more|has_?next(?:_?page)?|"
    r"next(?:_?page|_?records)?(?:_?(?:url|uri|link|cursor|token))?)$",
    re.IGNORECASE,
)
_MEANS_LAST = re.compile(r"done|is_?last(?:_?page)?", re.IGNORECASE)
_PAGING_HEADER = re.compile("page|cursor|total")


Until: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True, slots=True)
class Pages:
    """How an `HttpSource` finds the next page. Make one with a method below.

    A path is keys joined by dots, such as "meta.next". With `link`, `next_url`, `cursor` and
    `header`, the last page is the one that names no other, so an empty page is not the end.

    Each method takes `until=f`. Then the last page is the one for which `f(body)` is true, and its
    records count. `body` is the parsed JSON. If `f` is false and there is no next page, that is a
    `ReplyError`.
    """

    kind: Literal["single", "link", "next_url", "cursor", "header", "after", "numbered", "offset"]
    path: str = ""
    param: str = ""
    start: int = 0
    size_param: str = ""
    size: int = 0
    until: Until | None = None

    def __post_init__(self) -> None:
        if self.until is not None and not callable(self.until):
            raise ConfigurationError(
                "until must be a function of the reply's body, such as "
                f'lambda body: not body["has_more"], not {kind_of(self.until)}.'
            )

    @classmethod
    def single(cls, *, until: Until | None = None) -> Pages:
        """Take the first reply as the only page, whatever it says about others."""
        return cls("single", until=until)

    @classmethod
    def link(cls, *, until: Until | None = None) -> Pages:
        """Follow the `Link` header's `rel="next"`. A reply without one is the last."""
        return cls("link", until=until)

    @classmethod
    def next_url(cls, path: str, *, until: Until | None = None) -> Pages:
        """Follow the URL at `path` in the body, until that is missing, null, false or empty."""
        return cls("next_url", require_name("path", path), until=until)

    @classmethod
    def cursor(cls, path: str, param: str, *, until: Until | None = None) -> Pages:
        """Send the token at `path` back as `param`, until it is missing, null, false or empty."""
        return cls("cursor", require_name("path", path), require_name("param", param), until=until)

    @classmethod
    def header(cls, name: str, param: str, *, until: Until | None = None) -> Pages:
        """Send the value of the reply's header `name` as `param`, until it is missing or empty."""
        return cls("header", require_name("name", name), require_name("param", param), until=until)

    @classmethod
    def after(cls, field: str, param: str, *, until: Until | None = None) -> Pages:
        """Send the last record's `field` as `param`, until a page is empty.

        `field` may be a path. A last record that has no text or number there is a `ReplyError`.
        """
        return cls("after", require_name("field", field), require_name("param", param), until=until)

    @classmethod
    def numbered(cls, param: str, *, start: int | None = None, until: Until | None = None) -> Pages:
        """Send `start` as `param`, and then each next number, until a page is empty.

        `start` must be given. It is the number of the API's first page, usually 0 or 1.
        """
        if start is None:
            raise ConfigurationError(
                "Pages.numbered() needs start=, the number of the API's first page. Pass start=0 "
                "or start=1, as the API's documentation says: a wrong start=1 would lose page 0."
            )
        require_count("start", start, 0)
        return cls("numbered", param=require_name("param", param), start=start, until=until)

    @classmethod
    def offset(cls, param: str, size_param: str, size: int, *, until: Until | None = None) -> Pages:
        """Ask for `size` records, after the number that have come so far, until a page is empty.

        A short page is not the end, since a server may give fewer than it is asked for.
        """
        require_count("size", size)
        return cls(
            "offset",
            param=require_name("param", param),
            size_param=require_name("size_param", size_param),
            size=size,
            until=until,
        )


def as_target(pages: Pages) -> tuple[Any, ...]:
    """Return the paging settings that a checkpoint compares. `single` counts as `link`."""
    kind = "link" if pages.kind == "single" else pages.kind
    return kind, pages.path, pages.param, pages.start, pages.size_param, pages.size


def path_in_body(pages: Pages) -> str:
    """Return the path at which a reply's body names the next page, or "" if it has none."""
    return pages.path if pages.kind in ("next_url", "cursor") else ""


def first_url(pages: Pages, url: httpx.URL) -> httpx.URL:
    if pages.kind == "offset":
        return with_params(url, {pages.param: 0, pages.size_param: pages.size})
    return with_params(url, {pages.param: pages.start}) if pages.kind == "numbered" else url


def next_url(pages: Pages, endpoint: Endpoint, url: httpx.URL, page: Page) -> httpx.URL | None:
    """Return the URL of the page after `page`, which was requested as `url`, or None at the end."""
    if pages.until is None or (page.number == 1 and not page.text):
        return _named_url(pages, endpoint, url, page)
    if _is_last(pages.until, page):
        return None
    if (following := _named_url(pages, endpoint, url, page)) is None:
        raise ReplyError(
            f"{page.place}: until= is false for page {page.number:,}, but there is no next page, so "
            "records may be missing. Check until=, and the names in paginate=."
        )
    return following


def _is_last(until: Until, page: Page) -> bool:
    try:
        answer = until(json.loads(page.text or "null"))
    except Exception as error:
        raise ReplyError(
            f"{page.place}: until= raised {type(error).__name__} for page {page.number:,}. Check "
            "that the reply has what it reads."
        ) from error
    if inspect.iscoroutine(answer):  # It would count as true, and end the load at the first page.
        answer.close()
        raise ConfigurationError("until= gave a coroutine. Write it with def, not async def.")
    return bool(answer)


def _named_url(pages: Pages, endpoint: Endpoint, url: httpx.URL, page: Page) -> httpx.URL | None:
    if pages.kind == "single":
        return None
    if pages.kind == "header":
        token = page.response.headers.get(pages.path, "").strip()
        return with_params(url, {pages.param: token}) if token else None
    if pages.kind == "after":
        return with_params(url, {pages.param: _last(pages.path, page)}) if page.records else None
    if pages.kind in ("numbered", "offset"):
        step = 1 if pages.kind == "numbered" else len(page.records)
        number = int(url.params[pages.param]) + step
        return with_params(url, {pages.param: number}) if page.records else None
    if pages.kind == "link":
        found: Any = _next_link(page.response.headers.get_list("Link"))
    else:
        found = value_at(page.data, pages.path)
    if found is MISSING:
        _refuse_if_there_is_more(page, pages.path)
    if found is MISSING or found in (None, False, ""):
        return None
    if not isinstance(found, str):
        raise ReplyError(
            f"{page.place}: the reply has {kind_of(found)} at {pages.path!r}, which cannot name "
            "the next page. Correct the path."
        )
    if pages.kind == "cursor":
        return with_params(url, {pages.param: found})
    return endpoint.follow(page.response.request, found)


def _last(field: str, page: Page) -> str:
    """Return the value of `field` in the page's last record."""
    value = value_at(page.records[-1], field)
    if not isinstance(value, str) or not value:
        raise ReplyError(
            f"{page.place}: the last record of page {page.number:,} has no text or number at "
            f"{field!r}, so the next page cannot be asked for. Correct the field in Pages.after()."
        )
    return value


def require_only_page(page: Page) -> None:
    """Raise `ReplyError` if a first page with no `Link` header might not be the only page.

    This applies when `paginate=` was left out. APIs name their next page in too many ways to list,
    so we accept only a bare list with no paging headers.
    """
    status = page.response.status_code
    if status == 204:
        return
    headers = [name for name in page.response.headers if _PAGING_HEADER.search(name)]
    if isinstance(page.data, dict):
        sign = f"has the keys {brief(list(page.data), most_elements=30)}"
    elif headers:
        sign = f"has the headers {brief(headers, most_elements=30)}"
    elif status != 200:
        sign = f"has the status {status}"
    elif page.data is None:
        sign = "is null"
    else:
        return
    raise ReplyError(
        f"{page.place}: the reply may be only the first page. It {sign}, and no Link header names "
        "a next page. Pass paginate= with Pages.next_url(path), Pages.cursor(path, param), "
        "Pages.after(field, param), Pages.header(name, param), Pages.numbered(param, start=), "
        "Pages.offset(param, size_param, size) or Pages.link(). "
        "If there is only ever one page, pass Pages.single()."
    )


def _refuse_if_there_is_more(page: Page, missing_path: str) -> None:
    """Raise `ReplyError` if the body says that more pages follow, since the path is then wrong."""
    for path, value in members_of(page.data):
        if _says_more(path, value):
            raise ReplyError(
                f"{page.place}: the reply's {path!r} says that there are more pages, but it has "
                f"nothing at {missing_path!r}. Correct the path."
            )


def _says_more(path: str, value: Any) -> bool:
    if value is False:
        return bool(_MEANS_LAST.fullmatch(path))
    if not value or value == "0":
        return False
    if path == "offset":  # Airtable's is a token. Other APIs echo the number that was asked for.
        return isinstance(value, str) and not value.isdigit()
    return bool(_MEANS_MORE.search(path))


_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LINK = re.compile(rf"<(?P<target>[^<>]*+)>(?P<parameters>(?:{_QUOTED}|[^<,\"])*+)")
_PARAMETER = re.compile(rf";\s*+(?P<name>[^\s=;]++)\s*+(?:=\s*+(?P<value>{_QUOTED}|[^;]*+))?")


def _next_link(headers: Iterable[str]) -> str | None:
    """Return the target of the first `Link` header entry (RFC 8288) whose relation is `next`.

    httpx's `Response.links` cuts a URL at a semicolon, and misses `rel="next last"` and `REL=Next`.
    Each of those would end a load early, with no error.
    """
    for header in headers:
        for link in _LINK.finditer(header):
            values = (
                each["value"] or ""
                for each in _PARAMETER.finditer(link["parameters"])
                if each["name"].lower() == "rel"
            )
            if "next" in next(values, "").strip("\"' \t").lower().split():
                return link["target"].strip()
    return None


_MAX_DIGESTS = 100_000


class PageTracker:
    """Tracks which page comes next, and detects a loop. `url` is None after the last page.

    A page is recognised by a digest of its URL and a digest of its records. A saved position keeps
    those of the last page and of pages 1, 2, 4, 8 and so on, which finds any loop across restarts.
    """

    def __init__(self, endpoint: Endpoint, first: httpx.URL, position: dict[str, Any]) -> None:
        self.endpoint = endpoint
        self._base_url = endpoint.with_client_params(endpoint.url)
        self.number: int = position.get("page", 1)
        self.url: httpx.URL | None = first
        self._sampled_digests: dict[str, int] = dict(position.get("landmarks", {}))
        self._last: list[str] = position.get("last", [])
        self._page_by_digest = dict.fromkeys(self._last, self.number - 1) | self._sampled_digests
        if "next" in position:
            self.url = position["next"] and self._restored(position["next"])

    def state(self) -> dict[str, Any]:
        return {
            "page": self.number,
            "next": self.url and self._stored(self.url),
            "last": self._last,
            "landmarks": self._sampled_digests,
        }

    def advance(self, page: Page, following: httpx.URL | None) -> None:
        """Move on to `following`. Raise `ReplyError` if it or `page` has been seen before."""
        assert self.url is not None
        address = self._url_digest(self.url)
        contents = [digest(page.records).hex()] if page.records else []
        if contents and contents[0] in self._page_by_digest:
            problem = f"has the same records as page {self._page_by_digest[contents[0]]:,}"
            raise self._repeat(page, problem)
        if following is not None:
            mark = self._url_digest(following)
            if mark == address or mark in self._page_by_digest:
                earlier = self._page_by_digest.get(mark, self.number)
                raise self._repeat(page, f"names page {earlier:,} as the next")
        if len(self._page_by_digest) > _MAX_DIGESTS:
            self._page_by_digest = dict(self._sampled_digests)
        self._last = [address, *contents]
        marks = dict.fromkeys(self._last, self.number)
        self._page_by_digest |= marks
        if self.number.bit_count() == 1:
            self._sampled_digests = self._sampled_digests | marks
        self.url, self.number = following, self.number + 1

    def _repeat(self, page: Page, problem: str) -> ReplyError:
        return ReplyError(
            f"{page.place}: page {self.number:,} {problem}, so the pages repeat. Check that "
            "paginate= has the names that the server uses."
        )

    def _url_digest(self, url: httpx.URL) -> str:
        stored = self._stored(url)
        fields = sorted(unquote_plus(each) for each in stored["query"] if isinstance(each, str))
        return digest([stored["path"], fields]).hex()

    def _stored(self, url: httpx.URL) -> dict[str, Any]:
        """Return `url` in the form that a checkpoint stores.

        A server's link often repeats the user's API key. So a query field that the base URL also
        has is stored as its name and index, without its value.
        """
        query: list[Any] = []
        for field in fields_of(url):
            name, text = name_of(field), unquote_plus(field)
            own = [unquote_plus(each) for each in self._base_fields(name)]
            query.append([name, own.index(text)] if text in own else field)
        path = url.raw_path.partition(b"?")[0].decode("ascii")
        return {"path": None if url.path == self._base_url.path else path, "query": query}

    def _restored(self, stored: dict[str, Any]) -> httpx.URL:
        fields: list[str] = []
        for field in stored["query"]:
            is_own = not isinstance(field, str)
            fields += self._base_fields(field[0])[field[1] :][:1] if is_own else [field]
        path = stored["path"]
        return with_fields(self._base_url.copy_with(path=path) if path else self._base_url, fields)

    def _base_fields(self, name: str) -> list[str]:
        return [field for field in fields_of(self._base_url) if name_of(field) == name]
