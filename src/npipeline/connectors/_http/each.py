"""Defines the flat map that reads a paged URL for each item."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from npipeline import ConfigurationError, FailedItem, PipelineContext, TransformNode
from npipeline._text import kind_of
from npipeline.connectors._errors import RowError
from npipeline.connectors._http.endpoint import ClientHolder, Endpoint
from npipeline.connectors._http.errors import PATH_IS_DATA, origin_of
from npipeline.connectors._http.paging import PageTracker, first_url
from npipeline.connectors._http.reader import PageReader
from npipeline.connectors._rows import Row

if TYPE_CHECKING:
    import httpx


class HttpEach(ClientHolder, TransformNode[Any, AsyncIterator[Row]]):
    """The node that `HttpSource.each` returns. It keeps nothing from one item to the next."""

    idempotent = True
    paces_requests = True

    def __init__(
        self,
        url_of: Callable[[Any], str | httpx.URL],
        reader: PageReader,
        client: httpx.AsyncClient | None,
    ) -> None:
        if not callable(url_of):
            raise ConfigurationError(
                "HttpSource.each() takes a function that gives an item's URL, such as "
                f'lambda order: f"/orders/{{order.id}}/lines", not {kind_of(url_of)}.'
            )
        super().__init__(client)
        self._url_of, self._reader = url_of, reader

    def __repr__(self) -> str:
        return "HttpSource.each(...)"

    async def transform(self, item: Any, context: PipelineContext) -> AsyncIterator[Row]:
        client, reader = self._client("HttpSource.each()", "add_flat_map"), self._reader
        endpoint = self._endpoint(item)
        tracker = PageTracker(endpoint, first_url(reader.pages, endpoint.url), {})
        while tracker.url is not None:
            token = PATH_IS_DATA.set(True)
            try:
                page = await reader.next_page(client, tracker, context)
            finally:
                PATH_IS_DATA.reset(token)
            for row in reader.rows(page):
                if type(row) is FailedItem:
                    raise row.error
                yield row

    def _endpoint(self, item: Any) -> Endpoint:
        import httpx

        url, client = self._url_of(item), self._given
        if not isinstance(url, str | httpx.URL) or url == "":
            found = "empty text" if url == "" else kind_of(url)
            raise RowError(f"HttpSource.each(): the function gave {found}. Give a URL or a path.")
        try:
            endpoint = Endpoint(url, client, self._reader.params)
        except ConfigurationError as error:
            raise RowError(f"HttpSource.each(): the item's {error}") from None
        base = client.base_url if client is not None and client.base_url.host else endpoint.url
        if origin_of(endpoint.url) != origin_of(base):
            raise RowError(
                f"HttpSource.each(): the item's URL is not at {origin_of(base)}, the origin of the "
                "client's base_url, so the credentials are not sent there. Give a path, or use a "
                "client without base_url."
            )
        return endpoint
