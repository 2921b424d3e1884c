"""Reading the keys inside a batch: every codec, damage, and decompression bombs."""

import base64
import random
import tracemalloc
import zlib

import cramjam
import pytest

from keyshared.broker.wire.batches import MESSAGES_MAX, UNPACKED_BYTES_MAX, batch_keys
from keyshared.broker.wire.entries import read_entry
from keyshared.broker.wire.protocol import Metadata, SingleMetadata
from tests.broker import raw


def unfinished_zlib(data):
    stream = zlib.compressobj()
    return stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH)


CODECS = {
    "none": (0, bytes),
    "lz4": (1, lambda data: cramjam.lz4.compress_block(data, store_size=False)),
    "zlib": (2, zlib.compress),
    "zlib as Java writes it": (2, unfinished_zlib),
    "zstd": (3, cramjam.zstd.compress),
    "snappy": (4, cramjam.snappy.compress_raw),
}
COMPRESSING = [name for name in CODECS if name != "none"]


def message(body=b"body", **fields):
    single = SingleMetadata(**{"payload_size": len(body)} | fields).SerializeToString()
    return len(single).to_bytes(4) + single + body


def batch(messages, codec="none", **fields):
    number, compress = CODECS[codec]
    plain = b"".join(messages)
    true = {
        "compression": number,
        "uncompressed_size": len(plain),
        "num_messages_in_batch": len(messages),
    }
    return Metadata(**true | fields), memoryview(bytes(compress(plain)))


def keys_of(messages, codec="none", **fields):
    return list(batch_keys(*batch(messages, codec, **fields)))


A, B = message(partition_key=b"a"), message(partition_key=b"b")


@pytest.mark.parametrize("codec", CODECS)
def test_each_message_gives_the_key_that_it_would_be_routed_by(codec):
    messages = [
        A,
        message(partition_key=b"a", ordering_key=b"\xff"),
        message(),
        message(partition_key=base64.b64encode(b"\x00\x01"), partition_key_b64_encoded=True),
        message(b"", partition_key=b""),
    ]
    assert keys_of(messages, codec) == [b"a", b"\xff", None, b"\x00\x01", b""]


def test_an_entry_that_is_no_batch_has_no_inner_keys():
    assert list(batch_keys(Metadata(), memoryview(A))) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"encryption_keys": [b"key"]},
        {"compression": 5},
        {"compression": -1},
        {"num_messages_in_batch": -1},
    ],
    ids=str,
)
def test_a_batch_that_cannot_be_opened_has_no_keys(fields):
    assert keys_of([A, B], **fields) == []


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\x00\x00",
        b"\x00\x00\x00\x00",
        b"\xff\xff\xff\xff" + B,
        b"\x00\x00\x00\x02\xff\xff" + B,
        B[:-1],
        message(payload_size=-8) + B,
    ],
)
def test_keys_end_at_the_damage(damage):
    assert keys_of([A, damage], num_messages_in_batch=2**31 - 1) == [b"a"]


def test_no_more_messages_are_read_than_the_batch_claims_or_the_limit_allows():
    assert keys_of([A, B], num_messages_in_batch=1) == [b"a"]
    assert len(keys_of([A] * (MESSAGES_MAX + 1))) == MESSAGES_MAX


@pytest.mark.parametrize("codec", COMPRESSING)
def test_a_batch_as_large_as_the_largest_message_is_read(codec):
    assert keys_of([message(bytes(5 * 2**20), partition_key=b"a"), B], codec) == [b"a", b"b"]


@pytest.mark.parametrize("codec", COMPRESSING)
def test_a_bomb_is_not_unpacked_whatever_size_it_claims(codec):
    size = 3 * UNPACKED_BYTES_MAX
    metadata, payload = batch([message(bytes(size)), B], codec)
    for claim in (0, 1, UNPACKED_BYTES_MAX, metadata.uncompressed_size, 2**32 - 1):
        metadata.uncompressed_size = claim
        tracemalloc.start()
        try:
            assert list(batch_keys(metadata, payload)) == []
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < size  # zlib holds its output twice for a moment.


@pytest.mark.parametrize("codec", CODECS)
def test_mutated_batches_never_raise(codec):
    rng = random.Random(codec)
    metadata, payload = batch([A, B] * 10, codec)
    counts = set()
    for _ in range(1000):
        mutant = bytearray(payload[: rng.choice([len(payload), rng.randrange(1, len(payload))])])
        mutant[rng.randrange(len(mutant))] = rng.randrange(256)
        counts.add(len(list(batch_keys(metadata, memoryview(mutant)))))
    assert {0, 20} <= counts <= set(range(21))


@pytest.mark.parametrize(
    ("inner", "is_mixed"),
    [
        ([{"partition_key": b"a"}] * 3, False),
        ([{"partition_key": b"a"}, {"partition_key": b"ab"}, {"partition_key": b"a"}], True),
        ([{"partition_key": b"a", "ordering_key": b"%d" % n} for n in range(3)], True),
    ],
)
def test_counting_the_key_agrees_with_parsing(inner, is_mixed):
    singles = (SingleMetadata(payload_size=0, **it).SerializeToString() for it in inner)
    data = raw.entry(b"".join(map(raw.sized, singles)), num_messages_in_batch=3, partition_key=b"a")
    assert (read_entry(data)[0].mixed_by is not None) == is_mixed
