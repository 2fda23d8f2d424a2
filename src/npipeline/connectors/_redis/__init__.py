"""The Redis Streams connectors use redis-py, which is imported only when one of them is created."""
