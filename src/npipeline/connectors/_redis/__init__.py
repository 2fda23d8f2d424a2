"""Redis Streams, on redis-py, which is imported only when a connector is made."""

from npipeline.connectors._redis.sink import RedisStreamSink
from npipeline.connectors._redis.source import RedisStreamSource

__all__ = ["RedisStreamSink", "RedisStreamSource"]
