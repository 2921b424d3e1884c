"""Answers one client's commands. Each has the method that is named after it."""

import secrets
from collections.abc import Callable
from typing import Any

from keyshared.broker.consumer import Consumer
from keyshared.broker.delivery import Mode
from keyshared.broker.frames import MESSAGE_SIZE_MAX, frame
from keyshared.broker.journal import CANNOT_SAVE, ROW_OVERHEAD
from keyshared.broker.link import Link, Links
from keyshared.broker.names import checked_name, full_topic_name
from keyshared.broker.producer import Producer
from keyshared.broker.protocol import (
    CUMULATIVE,
    EARLIEST,
    NO_REQUEST,
    PROTOCOL_VERSION,
    STICKY,
    Error,
    Refusal,
    SubType,
    Type,
    Violation,
    Wire,
)
from keyshared.broker.topics import Topics

HANDLES_MAX = 10_000  # Producers and consumers on one connection.

_BODY_NAMES = {kind.value: kind.name.lower() for kind in Type}
_PARTITIONS_FOUND, _PARTITIONS_FAILED = 0, 1
_LOOKUP_CONNECT, _LOOKUP_FAILED = 1, 2


class Connection(Link):
    def __init__(self, links: Links, topics: Topics) -> None:
        super().__init__(links)
        self._topics = topics
        self._journal = topics.context.journal
        self._producers: dict[int, Producer] = {}
        self._consumers: dict[int, Consumer] = {}

    def command_received(self, command: Wire, tail: bytes) -> None:
        name = _BODY_NAMES.get(command.type)
        if self.has_connected == (name == "connect"):
            raise Violation("a second CONNECT" if self.has_connected else "no CONNECT first")
        if name is None:
            return self._error(NO_REQUEST, _unsupported(f"command {command.type}"))
        if not command.HasField(name) and name not in ("ping", "pong"):
            raise Violation(f"a {name.upper()} with no body")
        body = getattr(command, name)
        if name == "send":
            return self._send(body, tail)
        try:
            handle: Callable[[Wire], None] | None = getattr(self, f"_on_{name}", None)
            if handle is None:
                raise _unsupported(name.upper())
            return handle(body)
        except Refusal as refusal:
            return self._error(getattr(body, "request_id", NO_REQUEST), refusal)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for producer in list(self._producers.values()):
            self._remove_producer(producer)
        for consumer in list(self._consumers.values()):
            self._remove_consumer(consumer)

    def resume_writing(self) -> None:
        super().resume_writing()
        for consumer in self._consumers.values():
            consumer.stir()

    # Connecting

    def _on_connect(self, connect: Wire) -> None:
        self.has_connected = True
        self.client = str(connect.client_version)[:100].replace(" ", "-")
        self._reply(
            Type.CONNECTED,
            server_version="keyshared",
            protocol_version=min(connect.protocol_version, PROTOCOL_VERSION),
            max_message_size=MESSAGE_SIZE_MAX,
            feature_flags={"supports_get_partitioned_metadata_without_auto_creation": True},
        )

    def _on_ping(self, _: Wire) -> None:
        self._reply(Type.PONG)

    def _on_pong(self, _: Wire) -> None:
        pass

    def _on_partitioned_metadata(self, request: Wire) -> None:
        answer: dict[str, Any] = {"response": _PARTITIONS_FOUND, "partitions": 0}
        try:
            full_topic_name(request.topic)
            if not request.metadata_auto_creation_enabled:
                self._topics.get(request.topic, may_create=False)
        except Refusal as refusal:
            answer = {"response": _PARTITIONS_FAILED, **_error_fields(refusal)}
        self._reply(Type.PARTITIONED_METADATA_RESPONSE, request_id=request.request_id, **answer)

    def _on_lookup(self, request: Wire) -> None:
        answer: dict[str, Any] = {
            "response": _LOOKUP_CONNECT,
            "brokerServiceUrl": service_url(self.address),
            "authoritative": True,
            # The client then dials the address that it already has, so mapped ports work.
            "proxy_through_service_url": True,
        }
        try:
            full_topic_name(request.topic)
        except Refusal as refusal:
            answer = {"response": _LOOKUP_FAILED, **_error_fields(refusal)}
        self._reply(Type.LOOKUP_RESPONSE, request_id=request.request_id, **answer)

    # Schemas are neither stored nor checked. Clients ask all the same, even for dead letters.

    def _on_get_schema(self, request: Wire) -> None:
        self._reply(
            Type.GET_SCHEMA_RESPONSE,
            request_id=request.request_id,
            error_code=Error.TOPIC_NOT_FOUND,
            error_message="keyshared stores no schemas",
        )

    def _on_get_or_create_schema(self, request: Wire) -> None:
        kind = Type.GET_OR_CREATE_SCHEMA_RESPONSE
        # Java needs the field. Go would stamp it on messages, and then fail to read them.
        version = None if self.client.startswith("Pulsar-Go") else b""
        self._reply(kind, request_id=request.request_id, schema_version=version)

    def _on_consumer_stats(self, request: Wire) -> None:
        self._reply(  # Clients wait for this reply, and would not notice an ERROR.
            Type.CONSUMER_STATS_RESPONSE,
            request_id=request.request_id,
            error_code=Error.NOT_ALLOWED,
            error_message=str(_unsupported("CONSUMER_STATS")),
        )

    # Producing

    def _on_producer(self, request: Wire) -> None:
        if self._journal.failure is not None:
            raise Refusal(Error.PRODUCER_BLOCKED, CANNOT_SAVE)
        producer = self._producers.get(request.producer_id) or self._add_producer(request)
        context = self._topics.context

        def confirm(saved: bool) -> None:
            if not saved:
                self._remove_producer(producer)
                return self._error(request.request_id, Refusal(Error.PRODUCER_BLOCKED, CANNOT_SAVE))
            if producer.last_sequence is None:  # Whatever its earlier self sent is on disk by now.
                producer.last_sequence = -1
                if context.deduplication:
                    last = context.database.last_sequence(producer.topic.id, producer.name)
                    producer.last_sequence = last
            return self._reply(
                Type.PRODUCER_SUCCESS,
                request_id=request.request_id,
                producer_name=producer.name,
                last_sequence_id=producer.last_sequence,
                schema_version=b"",
            )

        self._when_saved(confirm)

    def _add_producer(self, request: Wire) -> Producer:
        self._check_handles()
        if request.producer_access_mode:
            raise _unsupported("exclusive producers")
        name = checked_name("producer", request.producer_name, may_be_empty=True)
        initial = checked_name("subscription", request.initial_subscription_name, may_be_empty=True)
        topic = self._topics.get(request.topic)
        if (rival := topic.producers.get(name)) is not None:
            if request.user_provided_producer_name or request.epoch <= rival.epoch:
                raise Refusal(Error.PRODUCER_BUSY, f"producer {name!r} is already connected")
            assert isinstance(rival.link, Connection)
            rival.link._remove_producer(rival)  # Its own earlier self, on a dead connection.
        if initial:
            topic.subscription(initial, from_earliest=True)
        name = name or f"keyshared-{secrets.token_hex(8)}"
        producer = Producer(self, request.producer_id, topic, name, request.epoch)
        self._producers[producer.id] = topic.producers[name] = producer
        return producer

    def _send(self, send: Wire, tail: bytes) -> None:
        producer = self._producers.get(send.producer_id)
        if producer is None or producer.last_sequence is None:
            raise Violation("a message from a producer that is not open")
        producer.send(send, tail)

    def _on_close_producer(self, request: Wire) -> None:
        if (producer := self._producers.get(request.producer_id)) is not None:
            self._remove_producer(producer)
        self._when_saved(lambda _: self._reply(Type.SUCCESS, request_id=request.request_id))

    def _remove_producer(self, producer: Producer) -> None:
        if self._producers.get(producer.id) is producer:
            del self._producers[producer.id], producer.topic.producers[producer.name]

    # Consuming

    def _on_subscribe(self, request: Wire) -> None:
        consumer = self._consumers.get(request.consumer_id) or self._add_consumer(request)

        def confirm(saved: bool) -> None:
            self._answer(request.request_id, saved)
            if not saved:
                self._remove_consumer(consumer)
            elif self._consumers.get(consumer.id) is consumer:
                consumer.is_confirmed = True
                consumer.stir()

        self._when_saved(confirm)

    def _add_consumer(self, request: Wire) -> Consumer:
        self._check_handles()
        if not request.durable:
            raise _unsupported("readers or other non-durable subscriptions")
        mode = _mode_of(request)
        name = checked_name("consumer", request.consumer_name, may_be_empty=True)
        subscription_name = checked_name("subscription", request.subscription)
        topic = self._topics.get(request.topic, may_create=request.force_topic_creation)
        is_new = subscription_name not in topic.subscriptions
        from_earliest = request.initialPosition == EARLIEST
        subscription = topic.subscription(subscription_name, from_earliest=from_earliest)
        consumer = Consumer(self, request.consumer_id, subscription, name, request.priority_level)
        if request.HasField("consumer_epoch"):
            consumer.epoch = request.consumer_epoch
        ranges = [(span.start, span.end) for span in request.keySharedMeta.hashRanges]
        try:
            subscription.attach(consumer, mode, ranges)
        except Refusal:
            if is_new:  # Nobody would ever ack it, so it would keep the whole topic.
                topic.unsubscribe(subscription_name)
            raise
        self._consumers[consumer.id] = consumer
        return consumer

    def _on_flow(self, flow: Wire) -> None:
        if (consumer := self._consumers.get(flow.consumer_id)) is not None:
            consumer.stir(flow.messagePermits)

    def _on_ack(self, ack: Wire) -> None:
        consumer = self._consumers.get(ack.consumer_id)
        if consumer is not None:
            consumer.subscription.ack(ack.message_id, cumulative=ack.ack_type == CUMULATIVE)
        if not ack.HasField("request_id"):
            return
        ids = {"consumer_id": ack.consumer_id, "request_id": ack.request_id}

        def confirm(saved: bool) -> None:
            if consumer is None:
                self._reply(Type.ACK_RESPONSE, **ids, **_error_fields(_no_consumer()))
            elif not saved:
                self._reply(Type.ACK_RESPONSE, **ids, error=Error.PERSISTENCE, message=CANNOT_SAVE)
            else:
                self._reply(Type.ACK_RESPONSE, **ids)

        self._when_saved(confirm)

    def _on_redeliver_unacknowledged_messages(self, request: Wire) -> None:
        if (consumer := self._consumers.get(request.consumer_id)) is None:
            return
        if request.HasField("consumer_epoch"):
            consumer.epoch = max(consumer.epoch or 0, request.consumer_epoch)
        subscription, ids = consumer.subscription, request.message_ids
        assert subscription.delivery is not None
        positions = [each.entryId for each in ids if each.ledgerId == subscription.topic.id]
        subscription.delivery.redeliver(consumer, positions if ids else None)
        subscription.pump_soon()

    def _on_get_last_message_id(self, request: Wire) -> None:
        if (consumer := self._consumers.get(request.consumer_id)) is None:
            raise _no_consumer()
        topic, cursor = consumer.subscription.topic, consumer.subscription.cursor
        position = topic.end - 1
        last = {"ledgerId": topic.id if topic.end else -1, "entryId": position}
        headers = topic.context.database.headers(topic.id, [position]) if topic.end else {}
        if position in headers and headers[position].messages > 1:
            last["batch_index"] = headers[position].messages - 1
        self._reply(
            Type.GET_LAST_MESSAGE_ID_RESPONSE,
            request_id=request.request_id,
            last_message_id=last,
            consumer_mark_delete_position={"ledgerId": topic.id, "entryId": cursor.mark - 1},
        )

    def _on_unsubscribe(self, request: Wire) -> None:
        if (consumer := self._consumers.get(request.consumer_id)) is None:
            raise _no_consumer()
        subscription = consumer.subscription
        if len(subscription.consumers) > 1 and not request.force:
            text = f"subscription {subscription.name!r} has other consumers"
            raise Refusal(Error.CONSUMER_BUSY, text)
        for other in list(subscription.consumers):
            assert isinstance(other.link, Connection)
            other.link._remove_consumer(other)
            if other is not consumer:
                other.link._reply(Type.CLOSE_CONSUMER, consumer_id=other.id, request_id=NO_REQUEST)
        subscription.topic.unsubscribe(subscription.name)
        self._when_saved(lambda saved: self._answer(request.request_id, saved))

    def _on_close_consumer(self, request: Wire) -> None:
        if (consumer := self._consumers.get(request.consumer_id)) is not None:
            self._remove_consumer(consumer)
        self._when_saved(lambda _: self._reply(Type.SUCCESS, request_id=request.request_id))

    def _remove_consumer(self, consumer: Consumer) -> None:
        if self._consumers.get(consumer.id) is consumer:
            del self._consumers[consumer.id]
            consumer.subscription.detach(consumer)

    # Replies

    def _when_saved(self, then: Callable[[bool], None]) -> None:
        def done(position: int | None) -> None:
            then(position is not None)
            self.release(ROW_OVERHEAD)

        self.hold(ROW_OVERHEAD)
        self._journal.when_saved(done)

    def _check_handles(self) -> None:
        if len(self._producers) + len(self._consumers) >= HANDLES_MAX:
            text = f"a connection can have at most {HANDLES_MAX:,} producers and consumers"
            raise Refusal(Error.NOT_ALLOWED, text)

    def _answer(self, request_id: int, saved: bool) -> None:
        if saved:
            self._reply(Type.SUCCESS, request_id=request_id)
        else:
            self._error(request_id, Refusal(Error.PERSISTENCE, CANNOT_SAVE))

    def _error(self, request_id: int, refusal: Refusal) -> None:
        self._reply(Type.ERROR, request_id=request_id, **_error_fields(refusal))

    def _reply(self, kind: Type, **fields: object) -> None:
        self.send(frame(kind, **fields))


def service_url(address: tuple[Any, ...]) -> str:
    host, port = address[:2]
    return f"pulsar://[{host}]:{port}" if ":" in host else f"pulsar://{host}:{port}"


def _mode_of(request: Wire) -> Mode:
    try:
        kind = SubType(request.subType)
    except ValueError:
        raise _unsupported(f"subscription type {request.subType}") from None
    if kind != SubType.KEY_SHARED:
        return Mode(kind)
    meta = request.keySharedMeta
    return Mode(kind, meta.keySharedMode == STICKY, meta.allowOutOfOrderDelivery)


def _unsupported(what: str) -> Refusal:
    return Refusal(Error.NOT_ALLOWED, f"keyshared does not support {what}")


def _no_consumer() -> Refusal:
    return Refusal(Error.METADATA, "that consumer is not connected")


def _error_fields(refusal: Refusal) -> dict[str, Any]:
    return {"error": refusal.code, "message": str(refusal)}
