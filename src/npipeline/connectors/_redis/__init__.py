"""Redis Streams, on redis-py, which is imported only when a connector is made."""

from npipeline.connectors._redis.nodes import RedisStreamSink, RedisStreamSource

__all__ = ["RedisStreamSink", "RedisStreamSource"]
