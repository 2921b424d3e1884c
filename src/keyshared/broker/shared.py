"""Shared and Key_Shared: the dispatcher chooses, and this feeds it entries and permits."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from keyshared.broker.chunks import ChunkAssembler
from keyshared.broker.consumer import Consumer
from keyshared.broker.delays import Delays
from keyshared.broker.delivery import READ_SIZE, Delivery, Mode
from keyshared.broker.entries import Header
from keyshared.broker.protocol import Error, Refusal, SubType
from keyshared.dispatch.dispatcher import Dispatcher
from keyshared.dispatch.ticket import Ticket
from keyshared.selection import HashRing, Selector, StickyRanges

if TYPE_CHECKING:
    from keyshared.broker.subscription import Subscription

log = logging.getLogger("keyshared.broker")

UNACKED_MAX = 50_000  # Messages at one consumer. It gets more again at half of this.
KEY_BYTES_PER_WEIGHT = 256
STICKY_SLOTS = 65_536
PRODUCERS_WARNED_MAX = 1_000


class Parcel(Ticket, kw_only=True):
    """What is delivered as one: an entry, or all the chunks of a message."""

    position: int
    size: int  # of the largest entry
    earlier_chunks: tuple[int, ...] = ()

    @property
    def positions(self) -> tuple[int, ...]:
        return (*self.earlier_chunks, self.position)

    @property
    def weight(self) -> int:
        """Its share of the look-ahead, which must bound memory even if keys are huge."""
        return 1 if self.key is None else 1 + len(self.key) // KEY_BYTES_PER_WEIGHT


class _Account:
    """The dispatcher sees the lesser of a consumer's permits and its room for unacked messages."""

    __slots__ = ("granted", "is_blocked", "unacked")

    def __init__(self) -> None:
        self.granted = 0
        self.unacked = 0
        self.is_blocked = False


class SharedDelivery(Delivery):
    def __init__(self, subscription: Subscription, mode: Mode) -> None:
        super().__init__(subscription, mode)
        context = subscription.topic.context
        self._is_keyed = mode.kind == SubType.KEY_SHARED
        selector: Selector[Consumer] | None = None
        if self._is_keyed:
            selector = StickyRanges(size=STICKY_SLOTS) if mode.sticky else HashRing()
        self._dispatcher: Dispatcher[Consumer, Parcel] = Dispatcher(
            selector, in_flight_per_key=context.in_flight_per_key
        )
        self._look_ahead = context.look_ahead
        self._arrivals = itertools.count()
        self._parcels: dict[int, Parcel] = {}  # by each of its positions
        self._waiting = 0
        self._accounts: dict[Consumer, _Account] = {}
        self._touched: dict[Consumer, None] = {}  # Those whose permits or outboxes need a look.
        self._delays = Delays(subscription)
        self._chunks = ChunkAssembler(subscription)
        self._warned: set[str] = set()

    def join(self, consumer: Consumer, ranges: list[tuple[int, int]]) -> None:
        try:
            if not self.mode.sticky:
                self._dispatcher.join(consumer, name=consumer.name)
            elif all(0 <= slot < STICKY_SLOTS for span in ranges for slot in span):
                self._dispatcher.join(consumer, ranges=ranges)
            else:
                raise ValueError(f"a range must lie within 0 to {STICKY_SLOTS - 1}")
        except ValueError as error:
            raise Refusal(Error.CONSUMER_ASSIGN, str(error)) from error
        self._accounts[consumer] = _Account()

    def leave(self, consumer: Consumer) -> None:
        self._count_waiting(sum(p.weight for p in self._dispatcher.in_flight_at(consumer).values()))
        self._dispatcher.leave(consumer)
        del self._accounts[consumer]
        self._touched.pop(consumer, None)

    def close(self) -> None:
        self._count_waiting(-self._waiting)
        self._delays.close()
        self._chunks.close()

    def permits_changed(self, consumer: Consumer) -> None:
        self._touched[consumer] = None
        self._subscription.pump_soon()

    def acked(self, position: int) -> Iterable[int]:
        parcel = self._parcels.get(position)
        if parcel is None:
            self._delays.forget(position)
            return (position,)
        positions = parcel.positions
        for each in positions:
            del self._parcels[each]
        if (holder := self._dispatcher.holder_of(parcel)) is None:
            self._dispatcher.withdraw(parcel)
            self._count_waiting(-parcel.weight)
        else:
            self._dispatcher.ack(parcel)
            self._take_back(holder, parcel)
        return positions

    def partly_acked(self, position: int, messages_left: int) -> None:
        parcel = self._parcels.get(position)
        if parcel is None or parcel.earlier_chunks:
            return
        if (holder := self._dispatcher.holder_of(parcel)) is not None:
            self._accounts[holder].unacked -= parcel.cost - messages_left
            self._touched[holder] = None
        parcel.cost = messages_left

    def redeliver(self, consumer: Consumer, positions: list[int] | None) -> None:
        if positions is None:
            parcels = list(self._dispatcher.in_flight_at(consumer).values())
        else:
            parcels = [self._parcels[at] for at in positions if at in self._parcels]
        counts = self._subscription.redeliveries
        for parcel in parcels:
            if self._dispatcher.holder_of(parcel) is consumer:
                if consumer.has_been_sent(parcel.position):
                    for position in parcel.positions:
                        counts[position] = counts.get(position, 0) + 1
                self._dispatcher.nack(parcel)
                self._take_back(consumer, parcel)
                self._count_waiting(parcel.weight)
        self._accounts[consumer].is_blocked = False
        self._touched[consumer] = None

    def pump(self) -> None:
        for consumer in self._touched:
            self._update_permits(consumer)
        self._deliver()
        if self._dispatcher.has_free_consumer and self._read():
            self._deliver()
            self._subscription.pump_soon()
        touched, self._touched = self._touched, {}
        for consumer in touched:
            consumer.flush()

    def _deliver(self) -> None:
        deliveries = self._dispatcher.take_deliveries()
        for consumer, parcel in deliveries:
            for position in parcel.earlier_chunks:
                consumer.enqueue(position, 1, parcel.size)
            consumer.enqueue(parcel.position, parcel.cost - len(parcel.earlier_chunks), parcel.size)
            account = self._accounts[consumer]
            account.granted -= parcel.cost
            account.unacked += parcel.cost
            if account.unacked >= UNACKED_MAX:
                account.is_blocked = True
            self._touched[consumer] = None
        self._count_waiting(-sum(parcel.weight for _, parcel in deliveries))

    def _read(self) -> bool:
        """Take in due and new entries, and say whether that got any further."""
        subscription, start = self._subscription, self._read_from
        limit = min(READ_SIZE, self._look_ahead.room(self._waiting, subscription.pump_soon))
        if not limit:
            return False
        due = self._delays.take_due(limit)
        if due is not None:
            added = sum(self._admit(position, header) for position, header in due)
        else:
            headers, self._read_from = subscription.read(start, limit)
            added = sum(
                self._admit(position, header)
                for position, header in headers.items()
                if header.deliver_at is None or not self._delays.park(position, header.deliver_at)
            )
        self._count_waiting(added)
        if due is None and self._read_from == start:
            self._chunks.expire()
            return False
        return True

    def _admit(self, position: int, header: Header) -> int:
        """Hand an entry to the dispatcher, unless it waits for chunks. Returns the weight added."""
        cost, size = self._subscription.cost_of(position, header), header.size
        earlier: tuple[int, ...] = ()
        if header.chunk_of is not None:
            if (whole := self._chunks.add(position, header)) is None:
                return 0
            positions, size = whole
            earlier, position, cost = positions[:-1], positions[-1], len(positions)
        arrival = next(self._arrivals)
        key = header.key if self._is_keyed else None
        is_ordered = self._is_keyed and not self.mode.out_of_order
        if header.mixed_by is not None and is_ordered:
            self._warn_of_mixed_batch(header.mixed_by)
        lane = key if is_ordered else arrival
        parcel = Parcel(
            arrival, key, lane, cost, position=position, size=size, earlier_chunks=earlier
        )
        for each in parcel.positions:
            self._parcels[each] = parcel
        self._dispatcher.add(parcel)
        return parcel.weight

    def _take_back(self, consumer: Consumer, parcel: Parcel) -> None:
        if consumer.has_unsent:
            consumer.recall(parcel.positions)
        self._accounts[consumer].unacked -= parcel.cost
        self._touched[consumer] = None

    def _update_permits(self, consumer: Consumer) -> None:
        account = self._accounts[consumer]
        if account.unacked <= UNACKED_MAX // 2:
            account.is_blocked = False
        permits = min(consumer.permits, 0 if account.is_blocked else UNACKED_MAX - account.unacked)
        self._dispatcher.grant(consumer, permits - account.granted)
        account.granted = permits

    def _count_waiting(self, change: int) -> None:
        self._waiting += change
        self._look_ahead.count(change)

    def _warn_of_mixed_batch(self, producer: str) -> None:
        if producer in self._warned or len(self._warned) >= PRODUCERS_WARNED_MAX:
            return
        self._warned.add(producer)
        log.warning(
            "producer %r puts several keys in one batch on %r. A batch goes whole to the owner of "
            "its first key, so Key_Shared subscription %r cannot keep the others in order. Give "
            "that producer key-based batching, or turn its batching off.",
            producer,
            self._subscription.topic.name,
            self._subscription.name,
        )
