"""The source and the sink for JSON over HTTP. httpx is imported only when one is made."""

from npipeline.connectors._http.failures import ReplyError, is_transient
from npipeline.connectors._http.sink import HttpSink

__all__ = ["HttpSink", "ReplyError", "is_transient"]
