"""The source that reads the records of a paged JSON API."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

from npipeline import ConfigurationError, FailedItem, PipelineContext, Position, SourceNode
from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._http.endpoint import Endpoint, with_params
from npipeline.connectors._http.errors import is_transient, redacted_url
from npipeline.connectors._http.incremental import IncrementalFilter, next_job_position
from npipeline.connectors._http.page import Page, require_name
from npipeline.connectors._http.paging import (
    Pages,
    PageTracker,
    as_target,
    first_url,
    next_url,
    require_only_page,
)
from npipeline.connectors._json import RecordParser
from npipeline.connectors._rows import Row
from npipeline.extend import Job, Participant, requested_wait, require_count

if TYPE_CHECKING:
    import httpx

_FIRST_WAIT, _LONGEST_OWN_WAIT, _LONGEST_ASKED_WAIT = 0.25, 60, 3600


class HttpSource(SourceNode[Row], Participant):
    """Reads the records of a JSON API, page by page, in the server's order.

    It yields a `Position` after each page, so a restart or a resume goes on at the next one. A
    record that does not fit is one `RowError`, for the policy. A status other than 2xx raises
    `httpx.HTTPStatusError`, a failed connection one of httpx's transport errors, and a reply that
    is no page, repeats one or points to another origin a `ReplyError`. A stop ends a request or a
    wait at once. No message holds a header's value, user info, a query or a token in the path.

    Args:
        url: The first page: absolute, or a path under the client's `base_url`.
        row_type: What each record is checked against and made into. By default, a dict.
        records: The path to the list in a reply, such as "data.items". By default, the reply is it.
        paginate: How to find the next page. If it is left out, the `Link` header is followed, and a
            first reply without one must be a bare list that shows no sign of more pages.
        params: Added to the query of `url`.
        cursor: A field and a query parameter, such as `("updated_at", "since")`. Under a
            checkpoint, a job sends the last finished job's highest value, which the server must
            treat as inclusive, and gives only the records that are new or changed.
        client: An `httpx.AsyncClient`, for authentication, timeouts, proxies and TLS. It is left
            open.
        retries: How often a page is asked for again after an error that `is_transient`. It waits
            as `Retry-After` says, up to an hour, or else 0.25 s and twice as long each time.
        max_reply_size: The max_records bytes in one reply, once it is decompressed.
        max_state_items: The max_records records that may share the highest value of the cursor field.
        loads: Replaces the parser of one record's text.
    """

    def __init__(
        self,
        url: str | httpx.URL,
        row_type: type[Row] | None = None,
        *,
        records: str | None = None,
        paginate: Pages | None = None,
        params: Mapping[str, Any] | None = None,
        cursor: tuple[str, str] | None = None,
        client: httpx.AsyncClient | None = None,
        retries: int = 5,
        max_reply_size: int = 64 << 20,
        max_state_items: int = 1_000_000,
        loads: Callable[[str], Any] | None = None,
    ) -> None:
        if params is not None and not isinstance(params, Mapping):
            raise ConfigurationError(f"params must be a dict, not {kind_of(params)}.")
        if paginate is not None and not isinstance(paginate, Pages):
            raise ConfigurationError(
                "paginate takes the result of a method of Pages, such as Pages.link(), "
                f"not {kind_of(paginate)}."
            )
        require_count("retries", retries, 0)
        require_count("max_reply_size", max_reply_size)
        require_count("max_state_items", max_state_items)
        self._endpoint = Endpoint(url, client, params)
        self._records = None if records is None else require_name("records", records)
        self._pages, self._paging_is_assumed = paginate or Pages.link(), paginate is None
        self._cursor = None if cursor is None else _checked_cursor(cursor, self._pages)
        self.carries_over = cursor is not None
        self._retries = retries
        self._max_reply_size, self._max_state_items = max_reply_size, max_state_items
        self._parser = RecordParser(
            row_type, loads, "Correct it.", "For other values, pass row_type=object."
        )
        self._has_next_job = False

    def __repr__(self) -> str:
        return f"HttpSource({redacted_url(self._endpoint.url)!r})"

    async def open_stream(
        self, context: PipelineContext, *, position: dict[str, Any] | None = None
    ) -> AsyncIterator[Row | FailedItem | Position]:
        position, url, increment = position or {}, self._endpoint.url, None
        if self._cursor is not None:
            field, param = self._cursor
            max_records = self._max_state_items if self._has_next_job else None
            increment = IncrementalFilter(field, max_records, position)
            if increment.since is not None:
                url = with_params(url, {param: increment.since})
        tracker = PageTracker(self._endpoint, first_url(self._pages, url), position)
        async with self._endpoint.client() as client:
            while tracker.url is not None:
                reply, number = await self._fetch(client, tracker.url, context), tracker.number
                page = Page(reply, self._records, None if number == 1 else self._pages.path)
                tracker.advance(page, self._following(tracker.url, page, number))
                for item in self._items(page, number, increment):
                    yield item
                yield Position(tracker.state() | (increment.state() if increment else {}))

    def checkpoint_target(self) -> str:
        return json.dumps(
            [self._endpoint.target, self._records, as_target(self._pages), self._cursor]
        )

    def join_job(self, job: Job | None, state: Any) -> None:
        self._has_next_job = job is not None

    def carry_over(self, state: Any) -> Any:
        return next_job_position(state or {})

    async def _fetch(
        self, client: httpx.AsyncClient, url: httpx.URL, context: PipelineContext
    ) -> httpx.Response:
        tries, own_wait = count(1), _FIRST_WAIT
        while True:
            try:
                return await self._endpoint.send(client, "GET", url, limit=self._max_reply_size)
            except Exception as error:
                if not is_transient(error):
                    raise
                if (tried := next(tries)) > self._retries:
                    if self._retries:
                        error.args = (f"{error} It was tried {tried} times.",)
                    raise
                asked = requested_wait(error, context.clock.now())
                wait = own_wait if asked is None else min(asked, _LONGEST_ASKED_WAIT)
                context.observability.logger.info("%s Trying again in %g s.", error, wait)
            await context.clock.sleep(wait)
            own_wait = min(2 * own_wait, _LONGEST_OWN_WAIT)

    def _following(self, url: httpx.URL, page: Page, number: int) -> httpx.URL | None:
        following = next_url(self._pages, self._endpoint, url, page)
        if following is None and number == 1 and self._paging_is_assumed:
            require_only_page(page)
        return following

    def _items(
        self, page: Page, number: int, increment: IncrementalFilter | None
    ) -> Iterator[Row | FailedItem]:
        for index, (record, text) in enumerate(zip(page.records, page.texts(), strict=True), 1):
            try:
                if increment is not None and not increment.is_new(record):
                    continue
                item = self._parser.row(text)
            except InvalidValue as invalid:
                error = invalid.at(f"{page.place}, page {number:,}, record {index:,}")
                item = FailedItem({"page": number, "record": index, "raw": text}, error)
            yield item


def _checked_cursor(cursor: object, pages: Pages) -> tuple[str, str]:
    if not isinstance(cursor, tuple | list) or len(cursor) != 2:
        raise ConfigurationError(
            'cursor takes a field and a query parameter, such as ("updated_at", "since"). For a '
            "page token, pass paginate=Pages.cursor(path, param)."
        )
    field, param = (require_name("each part of cursor", name) for name in cursor)
    if param in (pages.param, pages.size_param):
        raise ConfigurationError(f"cursor= and paginate= both set {param!r}. Only one of them can.")
    return field, param
