"""A subscription: what is acked, and who is connected."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from keyshared.broker.consumer import Consumer
from keyshared.broker.delivery import Delivery, Mode
from keyshared.broker.entries import Header
from keyshared.broker.protocol import Error, Refusal, SubType, Wire
from keyshared.broker.shared import SharedDelivery
from keyshared.broker.single import SingleDelivery
from keyshared.dispatch.cursor import Cursor

if TYPE_CHECKING:
    from keyshared.broker.topic import Topic

CONSUMERS_MAX = 10_000


class SavedSubscription(msgspec.Struct):
    """Stored as MessagePack. Each of `unacked_parts` is a little-endian bit set."""

    cursor: bytes
    unacked_parts: dict[int, bytes]


class Subscription:
    """
    Attributes:
        cursor: Its open positions are the unacked entries. It always reaches the topic's end.
        unacked_parts: For each batch that is partly acked, a bit for each message that is not.
        delivery: Exists while consumers are connected, since the type belongs to them.
    """

    def __init__(
        self, topic: Topic, name: str, cursor: Cursor, unacked_parts: dict[int, int]
    ) -> None:
        self.topic = topic
        self.name = name
        self.cursor = cursor
        self.unacked_parts = unacked_parts
        self.redeliveries: dict[int, int] = {}
        self.consumers: dict[Consumer, None] = {}
        self.delivery: Delivery | None = None
        self._pump_is_due = False

    @classmethod
    def from_bytes(cls, topic: Topic, name: str, data: bytes) -> Subscription:
        saved = msgspec.msgpack.decode(data, type=SavedSubscription)
        cursor = Cursor.from_bytes(saved.cursor)
        cursor.extend_to(topic.end)
        parts = {at: int.from_bytes(bits, "little") for at, bits in saved.unacked_parts.items()}
        return cls(topic, name, cursor, parts)

    def to_bytes(self) -> bytes:
        parts = {
            position: bits.to_bytes((bits.bit_length() + 7) // 8, "little")
            for position, bits in self.unacked_parts.items()
        }
        return msgspec.msgpack.encode(SavedSubscription(self.cursor.to_bytes(), parts))

    # Members

    def attach(self, consumer: Consumer, mode: Mode, ranges: list[tuple[int, int]]) -> None:
        delivery = self.delivery
        if delivery is None:
            is_shared = mode.kind in (SubType.SHARED, SubType.KEY_SHARED)
            delivery = (SharedDelivery if is_shared else SingleDelivery)(self, mode)
        elif delivery.mode != mode or mode.kind == SubType.EXCLUSIVE:
            text = f"subscription {self.name!r} already has a consumer of the type {delivery.mode}"
            raise Refusal(Error.CONSUMER_BUSY, text)
        elif len(self.consumers) >= CONSUMERS_MAX:
            text = f"a subscription can have at most {CONSUMERS_MAX:,} consumers"
            raise Refusal(Error.NOT_ALLOWED, text)
        delivery.join(consumer, ranges)
        self.delivery = delivery
        self.consumers[consumer] = None
        self.pump_soon()

    def detach(self, consumer: Consumer) -> None:
        assert self.delivery is not None
        del self.consumers[consumer]
        consumer.recall_all()
        if self.consumers:
            self.delivery.leave(consumer)
            self.pump_soon()
        else:
            self.delivery.close()
            self.delivery = None

    # Acks. One for an entry that is unknown, or already acked, or at another consumer is normal.

    def ack(self, ids: Iterable[Wire], *, cumulative: bool) -> None:
        if cumulative and not isinstance(self.delivery, SingleDelivery):
            return  # It would finish whatever other lanes had not.
        for message_id in ids:
            position = message_id.entryId
            if message_id.ledgerId != self.topic.id or not 0 <= position < self.cursor.end:
                continue
            if cumulative:
                self._finish_below(position)
            if self.cursor.is_finished(position):
                continue
            if message_id.ack_set:
                self._ack_part(position, message_id.ack_set)
            else:
                self._ack_whole(position)
        self.topic.note_change(self.name)
        self.pump_soon()

    def finish(self, positions: Iterable[int]) -> None:
        """Count entries as acked that no consumer has or will get."""
        for position in positions:
            self.cursor.finish(position)
            self.unacked_parts.pop(position, None)
            self.redeliveries.pop(position, None)
        self.topic.note_change(self.name)

    def _ack_whole(self, position: int) -> None:
        assert self.delivery is not None
        self.finish(self.delivery.acked(position))

    def _ack_part(self, position: int, words: Sequence[int]) -> None:
        assert self.delivery is not None
        bits = self.unacked_parts.get(position)
        if bits is None:
            header = self.topic.context.database.headers(self.topic.id, [position]).get(position)
            bits = 0 if header is None else (1 << header.messages) - 1
        needed = words[: bits.bit_length() // 64 + 1]
        bits &= int.from_bytes(
            b"".join(word.to_bytes(8, "little", signed=True) for word in needed), "little"
        )
        if bits:
            self.unacked_parts[position] = bits
            self.delivery.partly_acked(position, bits.bit_count())
        else:  # After a redelivery some clients never send the whole-entry ack.
            self._ack_whole(position)

    def _finish_below(self, end: int) -> None:
        self.cursor.finish_below(end)
        for notes in (self.unacked_parts, self.redeliveries):
            for position in [position for position in notes if position < end]:
                del notes[position]

    # Reading

    def read(self, start: int, limit: int) -> tuple[dict[int, Header], int]:
        """The next unacked entries from `start` on, and where to go on from."""
        positions = self.cursor.open_from(start, limit)
        if not positions:
            return {}, start
        headers = self.topic.context.database.headers(self.topic.id, positions)
        if len(headers) < len(positions):
            self.finish(position for position in positions if position not in headers)
        return headers, positions[-1] + 1

    def cost_of(self, position: int, header: Header) -> int:
        """Java's client gives no permit back for the acked messages of a batch."""
        bits = self.unacked_parts.get(position)
        return header.messages if bits is None else bits.bit_count()

    def pump_soon(self) -> None:
        """Send what may go out, once the events that have already arrived are in."""
        if not self._pump_is_due and self.delivery is not None:
            self._pump_is_due = True
            asyncio.get_running_loop().call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = False
        if self.delivery is not None:
            self.delivery.pump()
