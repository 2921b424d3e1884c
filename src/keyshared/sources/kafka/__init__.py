"""Kafka topics as a pool's source."""

from keyshared.sources.kafka.source import KafkaSource

__all__ = ["KafkaSource"]
