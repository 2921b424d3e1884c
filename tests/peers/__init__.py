"""Real Kafka and Pulsar servers for tests and benchmarks, on free loopback ports."""

from tests.peers.kafka import running_kafka
from tests.peers.pulsar import running_pulsar

__all__ = ["running_kafka", "running_pulsar"]
