"""The Kafka connectors use confluent-kafka, which is imported only when one of them is created."""
