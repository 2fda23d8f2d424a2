"""The ways in which an API says where its next page is."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from npipeline.connectors._errors import kind_of, require_positive
from npipeline.connectors._http.endpoint import Endpoint, with_params
from npipeline.connectors._http.failures import ReplyError
from npipeline.connectors._http.links import next_link
from npipeline.connectors._http.page import MISSING, Page, members_of, require_name, value_at
from npipeline.extend import require_count

if TYPE_CHECKING:
    import httpx

_MEANS_MORE = re.compile(
    r"(?:^|\.)(?:has_?more|has_?next(?:_?page)?|next(?:_?page)?(?:_?(?:url|link|cursor|token))?)$",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Pages:
    """How an `HttpSource` finds the next page. Make one with a method below.

    A path is keys joined by dots, such as "meta.next". With `link`, `next_url` and `cursor`, the
    last page is the one that names no other, so an empty page is not the end.
    """

    kind: Literal["link", "next_url", "cursor", "numbered", "offset"]
    path: str = ""
    param: str = ""
    start: int = 0
    size_param: str = ""
    size: int = 0

    @classmethod
    def link(cls) -> Pages:
        """Follow the `Link` header's `rel="next"`. A reply without one is the last."""
        return cls("link")

    @classmethod
    def next_url(cls, path: str) -> Pages:
        """Follow the URL at `path` in the body, until that is missing, null, false or empty."""
        return cls("next_url", require_name("path", path))

    @classmethod
    def cursor(cls, path: str, param: str) -> Pages:
        """Send the token at `path` back as `param`, until it is missing, null, false or empty."""
        return cls("cursor", require_name("path", path), require_name("param", param))

    @classmethod
    def numbered(cls, param: str, *, start: int = 1) -> Pages:
        """Send `start` as `param`, and then each next number, until a page is empty."""
        require_count("start", start, 0)
        return cls("numbered", param=require_name("param", param), start=start)

    @classmethod
    def offset(cls, param: str, size_param: str, size: int) -> Pages:
        """Ask for `size` records, after the number that have come so far, until a page is empty.

        A short page is not the end, since a server may give fewer than it is asked for.
        """
        return cls(
            "offset",
            param=require_name("param", param),
            size_param=require_name("size_param", size_param),
            size=require_positive("size", size),
        )


def first_url(pages: Pages, url: httpx.URL) -> httpx.URL:
    if pages.kind == "offset":
        return with_params(url, {pages.param: 0, pages.size_param: pages.size})
    return with_params(url, {pages.param: pages.start}) if pages.kind == "numbered" else url


def next_url(pages: Pages, endpoint: Endpoint, url: httpx.URL, page: Page) -> httpx.URL | None:
    """What follows `page`, which was asked for as `url`. None after the last."""
    if pages.kind in ("numbered", "offset"):
        step = 1 if pages.kind == "numbered" else len(page.records)
        number = int(url.params[pages.param]) + step
        return with_params(url, {pages.param: number}) if page.records else None
    if pages.kind == "link":
        found: Any = next_link(page.response.headers.get_list("Link"))
    else:
        found = value_at(page.data, pages.path)
    if found is MISSING:
        refuse_if_there_is_more(page, f"it has nothing at {pages.path!r}", "Correct the path")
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


def refuse_if_there_is_more(page: Page, problem: str, fix: str) -> None:
    """A mistake in `paginate=` must not pass the first page off as the whole."""
    for path, value in members_of(page.data):
        if value and value != "0" and _MEANS_MORE.search(path):
            raise ReplyError(
                f"{page.place}: the reply's {path!r} says that there are more pages, but "
                f"{problem}. {fix}."
            )
