"""JSON files, and the reading and writing of one record, which other connectors use too."""

from npipeline.connectors._json.encoding import to_json
from npipeline.connectors._json.records import RecordParser
from npipeline.connectors._json.sinks import JsonLinesSink, JsonSink
from npipeline.connectors._json.sources import JsonLinesSource, JsonSource

__all__ = ["JsonLinesSink", "JsonLinesSource", "JsonSink", "JsonSource", "RecordParser", "to_json"]
