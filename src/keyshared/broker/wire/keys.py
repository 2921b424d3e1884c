"""The key by which Pulsar routes a message."""

import base64
import binascii

from keyshared.broker.wire.protocol import Wire

_UNREADABLE = b"NONE_KEY"


def own_key(metadata: Wire) -> bytes | None:
    """The key that an entry's metadata, or that of one message in a batch, names."""
    key: bytes
    if metadata.HasField("ordering_key"):
        key = metadata.ordering_key
    elif metadata.HasField("partition_key"):
        key = metadata.partition_key
        if metadata.partition_key_b64_encoded:
            try:
                key = base64.b64decode(key, validate=True)
            except binascii.Error:
                key = _UNREADABLE
    else:
        return None
    return key


def spreading_key(metadata: Wire) -> bytes:
    """Stands in for a missing key, so that such messages go to all consumers."""
    if metadata.HasField("producer_name") and metadata.HasField("sequence_id"):
        return b"%b-%d" % (metadata.producer_name, metadata.sequence_id)
    return _UNREADABLE
