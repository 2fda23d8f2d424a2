"""The ways in which an API says where its next page is."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, Literal

from npipeline import ConfigurationError
from npipeline.connectors._errors import brief, kind_of, require_positive
from npipeline.connectors._http.endpoint import Endpoint, with_params
from npipeline.connectors._http.failures import ReplyError
from npipeline.connectors._http.links import next_link
from npipeline.connectors._http.page import MISSING, Page, members_of, require_name, value_at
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


@dataclass(frozen=True, slots=True)
class Pages:
    """How an `HttpSource` finds the next page. Make one with a method below.

    A path is keys joined by dots, such as "meta.next". With `link`, `next_url` and `cursor`, the
    last page is the one that names no other, so an empty page is not the end.
    """

    kind: Literal["single", "link", "next_url", "cursor", "numbered", "offset"]
    path: str = ""
    param: str = ""
    start: int = 0
    size_param: str = ""
    size: int = 0

    @classmethod
    def single(cls) -> Pages:
        """Take the first reply as the only page, whatever it says about others."""
        return cls("single")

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
    def numbered(cls, param: str, *, start: int | None = None) -> Pages:
        """Send `start` as `param`, and then each next number, until a page is empty.

        `start` must be given. It is the number of the API's first page, usually 0 or 1.
        """
        if start is None:
            raise ConfigurationError(
                "Pages.numbered() needs start=, the number of the API's first page. Pass start=0 "
                "or start=1, as the API's documentation says: a wrong start=1 would lose page 0."
            )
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


def as_target(pages: Pages) -> tuple[Any, ...]:
    """What a checkpoint compares. A change between the default, `link` and `single` is allowed."""
    return astuple(Pages.link() if pages.kind == "single" else pages)


def first_url(pages: Pages, url: httpx.URL) -> httpx.URL:
    if pages.kind == "offset":
        return with_params(url, {pages.param: 0, pages.size_param: pages.size})
    return with_params(url, {pages.param: pages.start}) if pages.kind == "numbered" else url


def next_url(pages: Pages, endpoint: Endpoint, url: httpx.URL, page: Page) -> httpx.URL | None:
    """What follows `page`, which was asked for as `url`. None after the last."""
    if pages.kind == "single":
        return None
    if pages.kind in ("numbered", "offset"):
        step = 1 if pages.kind == "numbered" else len(page.records)
        number = int(url.params[pages.param]) + step
        return with_params(url, {pages.param: number}) if page.records else None
    if pages.kind == "link":
        found: Any = next_link(page.response.headers.get_list("Link"))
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


def refuse_unless_whole(page: Page) -> None:
    """Check a first page that has no link to a next one, when `paginate=` was left out.

    APIs name their next page in too many ways to list, so we accept only a reply that has no room
    to name one.
    """
    status = page.response.status_code
    if status == 204:
        return
    headers = [name for name in page.response.headers if _PAGING_HEADER.search(name)]
    if isinstance(page.data, dict):
        sign = f"has the keys {brief(list(page.data))}"
    elif headers:
        sign = f"has the headers {brief(headers)}"
    elif status != 200:
        sign = f"has the status {status}"
    elif page.data is None:
        sign = "is null"
    else:
        return
    raise ReplyError(
        f"{page.place}: the reply may be only the first page. It {sign}, and no Link header names "
        "a next page. Pass paginate= with Pages.next_url(path), Pages.cursor(path, param), "
        "Pages.numbered(param, start=), Pages.offset(param, size_param, size) or Pages.link(). "
        "If there is only ever one page, pass Pages.single()."
    )


def _refuse_if_there_is_more(page: Page, missing_path: str) -> None:
    """A mistake in `paginate=` must not pass the first page off as the whole."""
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
