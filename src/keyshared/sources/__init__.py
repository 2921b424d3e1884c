"""Where a pool's messages come from."""

from keyshared.sources.errors import SourceError
from keyshared.sources.file import FileSource
from keyshared.sources.kafka import KafkaSource
from keyshared.sources.pulsar import PulsarSource

__all__ = ["FileSource", "KafkaSource", "PulsarSource", "SourceError"]
