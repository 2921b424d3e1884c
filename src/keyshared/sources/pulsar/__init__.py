"""A Pulsar subscription as a source. The client is imported only when one is made."""

from keyshared.sources.pulsar.source import PulsarSource

__all__ = ["PulsarSource"]
