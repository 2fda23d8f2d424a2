"""Fetches pages, with retries, and makes rows of their records, for the source and the flat map."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

from npipeline import ConfigurationError, FailedItem, PipelineContext
from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue, require_name
from npipeline.connectors._http.endpoint import Endpoint
from npipeline.connectors._http.incremental import IncrementalFilter
from npipeline.connectors._http.page import Page
from npipeline.connectors._http.paging import (
    Pages,
    PageTracker,
    next_url,
    path_in_body,
    require_only_page,
)
from npipeline.connectors._json import RecordParser
from npipeline.extend import is_transient, requested_wait, require_count, wait_to_retry

if TYPE_CHECKING:
    import httpx

_FIRST_WAIT, _LONGEST_OWN_WAIT, _LONGEST_ASKED_WAIT = 0.25, 60, 3600


class PageReader:
    """Checks and holds the options that `HttpSource` and `HttpSource.each` share."""

    def __init__(
        self,
        row_type: Any,
        records: str | None,
        paginate: Pages | None,
        params: Mapping[str, Any] | None,
        retries: int,
        max_reply_size: int,
        loads: Callable[[str], Any] | None,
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
        self.params = dict(params or {})
        self.records = None if records is None else require_name("records", records)
        self.pages, self._paging_is_assumed = paginate or Pages.link(), paginate is None
        self._retries, self._max_reply_size = retries, max_reply_size
        self._parser = RecordParser(
            row_type, loads, "Correct it.", "For other values, pass row_type=object."
        )

    async def next_page(
        self,
        client: httpx.AsyncClient,
        tracker: PageTracker,
        context: PipelineContext,
        marks_numbers: bool = False,
    ) -> Page:
        """Fetch the page that `tracker` is at, and move it on to the one after that."""
        endpoint, url = tracker.endpoint, tracker.url
        assert url is not None
        reply = await self._fetch(client, endpoint, url, context)
        page = Page(reply, tracker.number, self.records, path_in_body(self.pages), marks_numbers)
        following = next_url(self.pages, endpoint, url, page)
        if following is None and page.number == 1 and self._paging_is_assumed:
            require_only_page(page)
        tracker.advance(page, following)
        return page

    def rows(self, page: Page, increment: IncrementalFilter | None = None) -> Iterator[Any]:
        """Yield a row for each record that is new, or a `FailedItem` if it does not fit."""
        for index, (record, text) in enumerate(
            zip(page.records, page.records.texts, strict=True), 1
        ):
            try:
                if increment is not None and not increment.is_new(record):
                    continue
                item = self._parser.row(text)
            except InvalidValue as invalid:
                error = invalid.at(f"{page.place}, page {page.number:,}, record {index:,}")
                item = FailedItem({"page": page.number, "record": index, "raw": text}, error)
            yield item

    async def _fetch(
        self,
        client: httpx.AsyncClient,
        endpoint: Endpoint,
        url: httpx.URL,
        context: PipelineContext,
    ) -> httpx.Response:
        tries, own_wait = count(1), _FIRST_WAIT
        while True:
            try:
                return await endpoint.send(client, "GET", url, limit=self._max_reply_size)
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
            await wait_to_retry(context, wait, is_asked=asked is not None)
            own_wait = min(2 * own_wait, _LONGEST_OWN_WAIT)
