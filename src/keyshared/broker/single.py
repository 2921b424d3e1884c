"""Exclusive and Failover: one active consumer gets every entry, in order.

A read pointer is enough. Lanes would be wrong: a cumulative ack would finish what they skipped.
"""

from __future__ import annotations

from keyshared.broker.consumer import Consumer
from keyshared.broker.delivery import READ_SIZE, Delivery
from keyshared.broker.protocol import SubType


class SingleDelivery(Delivery):
    _active: Consumer | None = None

    def join(self, consumer: Consumer, ranges: list[tuple[int, int]]) -> None:
        if self._active is None or consumer.priority < self._active.priority:
            self._activate(consumer)

    def leave(self, consumer: Consumer) -> None:
        if consumer is self._active:
            self._activate(min(self._subscription.consumers, key=lambda other: other.priority))

    def redeliver(self, consumer: Consumer, positions: list[int] | None) -> None:
        if consumer is self._active:
            self._activate(consumer)

    def pump(self) -> None:
        subscription, active = self._subscription, self._active
        assert active is not None
        if self.mode.kind == SubType.FAILOVER:
            for consumer in subscription.consumers:
                consumer.announce(is_active=consumer is active)
        active.flush()
        if active.permits <= 0 or active.has_unsent:
            return
        start = self._read_from
        headers, self._read_from = subscription.read(start, min(active.permits, READ_SIZE))
        for position, header in headers.items():
            if active.permits <= 0:
                self._read_from = position
                break
            active.enqueue(position, subscription.cost_of(position, header), header.size)
        active.flush()
        if self._read_from != start:
            subscription.pump_soon()

    def _activate(self, consumer: Consumer) -> None:
        if self._active is not None:
            self._active.recall_all()
        self._active = consumer
        self._read_from = 0
