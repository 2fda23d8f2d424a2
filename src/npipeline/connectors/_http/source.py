"""Defines the source that reads the records of a paged JSON API."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from typing_extensions import TypeVar

from npipeline import (
    ConfigurationError,
    FailedItem,
    PipelineContext,
    Position,
    SourceNode,
    TransformNode,
)
from npipeline.connectors._errors import require_name
from npipeline.connectors._http.each import HttpEach
from npipeline.connectors._http.endpoint import Endpoint, open_client, with_params
from npipeline.connectors._http.errors import redacted_url
from npipeline.connectors._http.incremental import IncrementalFilter, next_job_position
from npipeline.connectors._http.paging import Pages, PageTracker, as_target, first_url
from npipeline.connectors._http.reader import PageReader
from npipeline.connectors._rows import Row
from npipeline.extend import Job, Participant, require_count

if TYPE_CHECKING:
    import httpx

Record = TypeVar("Record", default=dict[str, Any])

_RETRIES, _MAX_REPLY_SIZE = 5, 64 << 20


class HttpSource(SourceNode[Row], Participant):
    """Reads the records of a JSON API, page by page, in the server's order.

    It yields a `Position` after each page, so a restart or a resume goes on at the next one. A
    record that does not fit is one `RowError`, for the policy. A status other than 2xx raises
    `httpx.HTTPStatusError`, a failed connection one of httpx's transport errors, and a reply that
    is no page, repeats one or points to another origin a `ReplyError`. A stop ends a request or a
    wait at once. No message holds a header's value, user info, a query or a token in the path.
    The node's `rate_limit=` paces requests, and the report's `retries` include those of pages.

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
        max_reply_size: The most bytes in one reply, once it is decompressed.
        max_state_items: The most records that may share the highest value of the cursor field.
        loads: Replaces the parser of one record's text.
    """

    paces_requests = True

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
        retries: int = _RETRIES,
        max_reply_size: int = _MAX_REPLY_SIZE,
        max_state_items: int = 1_000_000,
        loads: Callable[[str], Any] | None = None,
    ) -> None:
        self._reader = PageReader(
            row_type, records, paginate, params, retries, max_reply_size, loads
        )
        require_count("max_state_items", max_state_items)
        self._endpoint, self._client = Endpoint(url, client, params), client
        self._cursor = None if cursor is None else _checked_cursor(cursor, self._reader.pages)
        self.carries_over = cursor is not None
        self._max_state_items = max_state_items
        self._has_next_job = False

    @staticmethod
    def each(
        url_of: Callable[[Any], str | httpx.URL],
        /,
        row_type: type[Record] | None = None,
        *,
        records: str | None = None,
        paginate: Pages | None = None,
        params: Mapping[str, Any] | None = None,
        client: httpx.AsyncClient | None = None,
        retries: int = _RETRIES,
        max_reply_size: int = _MAX_REPLY_SIZE,
        loads: Callable[[str], Any] | None = None,
    ) -> TransformNode[Any, AsyncIterator[Record]]:
        """Return a node for `add_flat_map` that gives all the records of the URL `url_of(item)`.

        The options are those of `HttpSource`. Any error, a bad record too, fails that item whole,
        so none of its records go on. If the client has a `base_url`, a URL at another origin is a
        `RowError`. Messages leave out the URL's path, since it is made from the item.
        """
        reader = PageReader(row_type, records, paginate, params, retries, max_reply_size, loads)
        return HttpEach(url_of, reader, client)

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
        reader = self._reader
        tracker = PageTracker(self._endpoint, first_url(reader.pages, url), position)
        async with open_client(self._client) as client:
            while tracker.url is not None:
                for item in reader.rows(
                    await reader.next_page(client, tracker, context, increment is not None),
                    increment,
                ):
                    yield item
                yield Position(tracker.state() | (increment.state() if increment else {}))

    def checkpoint_target(self) -> str:
        return json.dumps(
            [
                self._endpoint.target,
                self._reader.records,
                as_target(self._reader.pages),
                self._cursor,
            ]
        )

    def join_job(self, job: Job | None, state: Any) -> None:
        self._has_next_job = job is not None

    def carry_over(self, state: Any) -> Any:
        return next_job_position(state or {})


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
