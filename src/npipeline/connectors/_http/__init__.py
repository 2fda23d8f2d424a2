"""The HTTP source and sink import httpx only when one of them is created."""

from npipeline.connectors._http.errors import ReplyError
from npipeline.connectors._http.paging import Pages
from npipeline.connectors._http.sink import HttpSink
from npipeline.connectors._http.source import HttpSource
from npipeline.extend import is_transient

__all__ = ["HttpSink", "HttpSource", "Pages", "ReplyError", "is_transient"]
