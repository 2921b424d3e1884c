"""A broker for tests of code that uses Pulsar. Under pytest, ask for `keyshared_broker`."""

from keyshared.testing.broker import Broker, MixedBatchWarning

__all__ = ["Broker", "MixedBatchWarning"]
