"""This package has the JSON file connectors, and the conversion of one record, which others use too."""

from npipeline.connectors._json.files import JsonLinesSink, JsonLinesSource, JsonSink, JsonSource
from npipeline.connectors._json.records import RecordParser, to_json

__all__ = ["JsonLinesSink", "JsonLinesSource", "JsonSink", "JsonSource", "RecordParser", "to_json"]
