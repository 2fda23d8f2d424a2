"""Knows which page is next, in a form that holds no secret, and notices a page that repeats."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_plus

from npipeline.connectors._http.endpoint import Endpoint, fields_of, name_of, with_fields
from npipeline.connectors._http.failures import ReplyError
from npipeline.connectors._http.page import Page, digest

if TYPE_CHECKING:
    import httpx

_MOST_MARKS = 100_000


class Trail:
    """The way through the pages of one job. `url` is the next one's, or None after the last.

    A page has two marks: digests of its address and of its records. A position keeps those of the
    last page, and of pages 1, 2, 4, 8 and so on, which is enough to end any loop across restarts.
    """

    def __init__(self, endpoint: Endpoint, first: httpx.URL, position: dict[str, Any]) -> None:
        self._own = endpoint.with_client_params(endpoint.url)
        self.number: int = position.get("page", 1)
        self.url: httpx.URL | None = first
        self._landmarks: dict[str, int] = dict(position.get("landmarks", {}))
        self._last: list[str] = position.get("last", [])
        self._marks = dict.fromkeys(self._last, self.number - 1) | self._landmarks
        if "next" in position:
            self.url = position["next"] and self._restored(position["next"])

    def state(self) -> dict[str, Any]:
        return {
            "page": self.number,
            "next": self.url and self._stored(self.url),
            "last": self._last,
            "landmarks": self._landmarks,
        }

    def go_on(self, page: Page, following: httpx.URL | None) -> None:
        """Raises `ReplyError` if `page` has come before, or `following` has."""
        assert self.url is not None
        address = self._mark(self.url)
        contents = [digest(page.records).hex()] if page.records else []
        if contents and contents[0] in self._marks:
            problem = f"has the same records as page {self._marks[contents[0]]:,}"
            raise self._repeat(page, problem)
        if following is not None:
            mark = self._mark(following)
            if mark == address or mark in self._marks:
                earlier = self._marks.get(mark, self.number)
                raise self._repeat(page, f"names page {earlier:,} as the next")
        if len(self._marks) > _MOST_MARKS:
            self._marks = dict(self._landmarks)
        self._last = [address, *contents]
        marks = dict.fromkeys(self._last, self.number)
        self._marks |= marks
        if self.number.bit_count() == 1:
            self._landmarks = self._landmarks | marks
        self.url, self.number = following, self.number + 1

    def _repeat(self, page: Page, problem: str) -> ReplyError:
        return ReplyError(
            f"{page.place}: page {self.number:,} {problem}, so the pages repeat. Check that "
            "paginate= has the names that the server uses."
        )

    def _mark(self, url: httpx.URL) -> str:
        stored = self._stored(url)
        fields = sorted(unquote_plus(each) for each in stored["query"] if isinstance(each, str))
        return digest([stored["path"], fields]).hex()

    def _stored(self, url: httpx.URL) -> dict[str, Any]:
        """A server's link often echoes our API key. So our own fields are stored by name alone."""
        query: list[Any] = []
        for field in fields_of(url):
            name, text = name_of(field), unquote_plus(field)
            own = [unquote_plus(each) for each in self._own_fields(name)]
            query.append([name, own.index(text)] if text in own else field)
        path = url.raw_path.partition(b"?")[0].decode("ascii")
        return {"path": None if url.path == self._own.path else path, "query": query}

    def _restored(self, stored: dict[str, Any]) -> httpx.URL:
        fields: list[str] = []
        for field in stored["query"]:
            is_own = not isinstance(field, str)
            fields += self._own_fields(field[0])[field[1] :][:1] if is_own else [field]
        path = stored["path"]
        return with_fields(self._own.copy_with(path=path) if path else self._own, fields)

    def _own_fields(self, name: str) -> list[str]:
        return [field for field in fields_of(self._own) if name_of(field) == name]
