"""Kafka, on confluent-kafka, which is imported only when a connector is made."""

from npipeline.connectors._kafka.sink import KafkaSink
from npipeline.connectors._kafka.source import KafkaSource

__all__ = ["KafkaSink", "KafkaSource"]
