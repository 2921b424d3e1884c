"""What the official Python client's producers can count on."""

import random
import time
from datetime import timedelta

import pulsar
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from pulsar import CompressionType, ConsumerType
from pulsar.schema import Integer, JsonSchema, Record, String, StringSchema

from tests.broker.clients import BATCHING, WAIT, Topic, ours_only, position
from tests.broker.server import running_broker

CODECS = ["NONE", "LZ4", "ZLib", "ZSTD", "SNAPPY"]
KINDS = ["Exclusive", "Failover", "Shared", "KeyShared"]


@pytest.fixture
def deduplicated(tmp_path):
    with running_broker(tmp_path, "--deduplication") as broker, Topic(broker) as topic:
        yield topic


def test_receipts_come_in_order_and_name_the_ids_that_consumers_see(topic):
    numbers = topic.publish(["k"] * 1500)
    assert list(topic.receipts) == numbers
    ids = list(topic.receipts.values())
    assert ids == sorted(set(ids))

    consumer = topic.subscribe(kind=ConsumerType.Exclusive)
    assert consumer.take(1500) == numbers
    assert [position(message.message_id()) for message in consumer.held.values()] == ids


def test_interleaved_producers_each_keep_their_order(topic):
    producers = {key: topic.producer() for key in "abc"}
    assert len({producer.producer_name() for producer in producers.values()}) == 3
    for key in "abc" * 100:
        topic.send([key], producers[key])
    for key, producer in producers.items():
        topic.publish([key], producer)
    assert len(set(topic.receipts.values())) == 303
    topic.finish(topic.subscribe())


@pytest.mark.parametrize("payload", [b"", bytes(range(256))], ids=["empty", "every byte"])
def test_a_message_arrives_as_it_was_sent(topic, payload):
    topic.producer(producer_name="till-7").send(
        payload,
        properties={"città": "Zürich"},
        partition_key="注文",
        ordering_key="lane",
        event_timestamp=1234,
    )
    message = topic.subscribe().raw.receive(WAIT)
    assert message.data() == payload
    assert message.properties() == {"città": "Zürich"}
    assert (message.partition_key(), message.ordering_key()) == ("注文", "lane")
    assert (message.producer_name(), message.event_timestamp()) == ("till-7", 1234)
    assert message.topic_name() == f"persistent://public/default/{topic.name}"


@ours_only
def test_short_and_full_names_mean_one_topic(topic):
    # Pulsar would want the other tenant and namespace to be made first.
    for prefix in ["other/space/", "", "public/default/", "persistent://public/default/"]:
        topic.client.create_producer(prefix + topic.name).send(b"%d" % len(prefix))
    assert topic.subscribe(kind=ConsumerType.Exclusive).take(3) == [0, 15, 28]


def test_a_producer_name_is_taken_until_its_producer_closes(topic):
    first = topic.producer(producer_name="till")
    with pytest.raises(pulsar.ProducerBusy):
        topic.producer(producer_name="till")
    first.close()
    assert topic.publish(["k"], topic.producer(producer_name="till")) == [0]


def test_a_batch_is_one_entry(topic):
    numbers = topic.publish(["k"] * 25, topic.producer(**BATCHING, batching_max_messages=10))
    ledger, first, _ = topic.receipts[0]
    assert list(topic.receipts.values()) == [(ledger, first + n // 10, n % 10) for n in numbers]
    assert topic.subscribe().take(25) == numbers


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_larger_than_the_receiver_queue_still_arrives(topic, kind):
    numbers = topic.publish(["k"] * 150, topic.producer(**BATCHING, batching_max_messages=50))
    consumer = topic.subscribe(kind=getattr(ConsumerType, kind), receiver_queue_size=4)
    assert consumer.take(150) == numbers


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("options", [{}, BATCHING], ids=["single", "batched"])
def test_every_codec_arrives_intact(topic, codec, options):
    producer = topic.producer(compression_type=getattr(CompressionType, codec), **options)
    numbers = topic.publish(["k"] * 5, producer, size=2000)
    consumer = topic.subscribe()
    assert consumer.take(5) == numbers
    assert {len(message.data()) for message in consumer.held.values()} == {2000}


@pytest.mark.parametrize("kind", ["Exclusive", "Shared", "KeyShared"])
def test_a_chunked_message_arrives_whole_and_is_acked_whole(topic, kind):
    kind = getattr(ConsumerType, kind)
    payload = random.Random(0).randbytes(11 * 2**20)
    consumer = topic.subscribe(kind=kind, receiver_queue_size=2)
    topic.producer(chunking_enabled=True).send(payload, partition_key="k")
    message = consumer.raw.receive(WAIT)
    assert message.data() == payload
    consumer.raw.acknowledge(message)
    consumer.close()

    marker = topic.publish(["k"])
    assert topic.subscribe(kind=kind).take() == marker


@ours_only
def test_a_nacked_chunked_message_comes_back_whole(topic):
    consumer = topic.subscribe()
    [large] = topic.publish(["k"], topic.producer(chunking_enabled=True), size=6 * 2**20)
    consumer.nack(*consumer.take())
    assert consumer.take() == [large]
    assert len(consumer.held[large].data()) == 6 * 2**20


@ours_only  # Pulsar may be up to a second early.
@pytest.mark.parametrize("kind", ["Shared", "KeyShared"])
def test_delayed_messages_arrive_when_due_and_hold_nothing_back(topic, kind):
    consumer = topic.subscribe(kind=getattr(ConsumerType, kind))
    topic.publish(["k"], deliver_after=timedelta(hours=1))
    due = int(time.time() * 1000) + 400
    [later] = topic.send(["k"], deliver_at=due)
    assert consumer.take() == [later]
    assert time.time() * 1000 >= due
    prompt = topic.publish(["k"])
    assert consumer.take() == prompt


def test_an_exclusive_subscription_ignores_delays(topic):
    delayed = topic.publish(["k"], deliver_after=timedelta(hours=1))
    assert topic.subscribe(kind=ConsumerType.Exclusive).take() == delayed


def test_a_delay_outlives_a_restart(broker):
    with Topic(broker) as topic:
        consumer = topic.subscribe()
        topic.publish(["k"], deliver_after=timedelta(hours=1))
        due = int(time.time() * 1000) + 1500
        [later] = topic.publish(["k"], deliver_at=due)
        [prompt] = topic.publish(["k"])
        consumer.take_through(prompt)
        consumer.ack(prompt)

        topic.restart_broker()
        consumer = topic.subscribe()
        assert consumer.take() == [later]
        assert time.time() * 1000 >= due
        marker = topic.publish(["k"])
        assert consumer.take() == marker


def test_without_deduplication_a_repeated_sequence_id_is_stored(topic):
    numbers = topic.publish(["k"] * 2, topic.producer(producer_name="till"), sequence_id=5)
    assert topic.subscribe().take(2) == numbers


def test_deduplication_drops_repeats_of_each_producer_also_after_a_kill(deduplicated):
    topic = deduplicated

    def publish(producer, *sequence_ids):
        return [topic.publish(["k"], producer, sequence_id=n)[0] for n in sequence_ids]

    till = topic.producer(producer_name="till")
    assert till.last_sequence_id() == -1
    kept = publish(till, 1, 2, 5)
    dropped = publish(till, 5, 3)
    kept += publish(topic.producer(producer_name="other"), 1)

    topic.restart_broker(kill=True)
    till = topic.producer(producer_name="till")
    assert till.last_sequence_id() == 5
    dropped += publish(till, 1, 5)
    kept += publish(till, 6)

    assert topic.subscribe().take_through(kept[-1]) == kept
    assert {topic.receipts[number][:2] for number in dropped} == {(-1, -1)}


def test_deduplication_keeps_chunks_and_batches_whole(deduplicated):
    topic = deduplicated
    chunking = topic.producer(producer_name="large", chunking_enabled=True)
    numbers = topic.publish(["k"] * 2, chunking, size=6 * 2**20)
    batching = topic.producer(producer_name="small", **BATCHING, batching_max_messages=10)
    numbers += topic.publish(["k"] * 30, batching)
    assert topic.subscribe().take(32) == numbers

    # A producer that comes back numbers on from the broker's mark, so nothing of it is dropped.
    batching.close()
    numbers = topic.publish(["k"] * 3, topic.producer(producer_name="small"))
    assert topic.subscribe(subscription="again").take(35)[32:] == numbers


class Order(Record):
    item = String()
    count = Integer()


@pytest.mark.parametrize(
    ("schema", "value"),
    [(StringSchema(), "grüezi"), (JsonSchema(Order), Order(item="tea", count=2))],
    ids=["string", "json"],
)
def test_typed_producers_and_consumers_work(topic, schema, value):
    consumer = topic.subscribe(schema=schema)
    topic.producer(schema=schema).send(value)
    assert consumer.raw.receive(WAIT).value() == value


def test_the_last_message_id_is_that_of_the_newest_message(topic):
    consumer = topic.subscribe()
    assert consumer.raw.get_last_message_id().entry_id() == -1
    for keys, options in ((["k"], {}), (["k"] * 3, BATCHING), (["k"], BATCHING)):
        numbers = topic.publish(keys, topic.producer(**options))
        assert position(consumer.raw.get_last_message_id()) == topic.receipts[numbers[-1]]
    topic.finish(consumer)


@pytest.mark.parametrize("options", [{}, BATCHING], ids=["single", "batched"])
def test_encrypted_messages_pass_through(topic, tmp_path, options):
    key, pem = rsa.generate_private_key(65537, 2048), Encoding.PEM
    public, private = tmp_path / "public.pem", tmp_path / "private.pem"
    public.write_bytes(key.public_key().public_bytes(pem, PublicFormat.SubjectPublicKeyInfo))
    private.write_bytes(key.private_bytes(pem, PrivateFormat.TraditionalOpenSSL, NoEncryption()))
    keys = {"crypto_key_reader": pulsar.CryptoKeyReader(str(public), str(private))}
    numbers = topic.publish("kkk", topic.producer(encryption_key="ours", **keys, **options))
    assert topic.subscribe(**keys).take(3) == numbers

    action = pulsar.ConsumerCryptoFailureAction.CONSUME
    sealed = topic.reader(crypto_failure_action=action).read_next(WAIT)
    assert [each.key for each in sealed.encryption_context().keys()] == ["ours"]  # noqa: SIM118
