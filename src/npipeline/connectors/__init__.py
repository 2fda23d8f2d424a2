"""This package has the sources and sinks for files, databases, HTTP and brokers."""

from npipeline import SqlDeadLetterSink
from npipeline.connectors._csv import CsvSink, CsvSource
from npipeline.connectors._errors import (
    ConnectorError,
    FileFormatError,
    MissingDependencyError,
    MissingFileError,
    RecordTooLargeError,
    RowError,
)
from npipeline.connectors._http import HttpSink, HttpSource, Pages, ReplyError, is_transient
from npipeline.connectors._json import JsonLinesSink, JsonLinesSource, JsonSink, JsonSource
from npipeline.connectors._kafka.sink import KafkaSink
from npipeline.connectors._kafka.source import KafkaSource
from npipeline.connectors._messages import BrokerError, BrokerUnavailableError, Message
from npipeline.connectors._parquet import ParquetSink, ParquetSource
from npipeline.connectors._redis.nodes import RedisStreamSink, RedisStreamSource
from npipeline.connectors._sql import JSON_NULL, SqlSink, SqlSource

__all__ = [
    "JSON_NULL",
    "BrokerError",
    "BrokerUnavailableError",
    "ConnectorError",
    "CsvSink",
    "CsvSource",
    "FileFormatError",
    "HttpSink",
    "HttpSource",
    "JsonLinesSink",
    "JsonLinesSource",
    "JsonSink",
    "JsonSource",
    "KafkaSink",
    "KafkaSource",
    "Message",
    "MissingDependencyError",
    "MissingFileError",
    "Pages",
    "ParquetSink",
    "ParquetSource",
    "RecordTooLargeError",
    "RedisStreamSink",
    "RedisStreamSource",
    "ReplyError",
    "RowError",
    "SqlDeadLetterSink",
    "SqlSink",
    "SqlSource",
    "is_transient",
]
