"""Non-persistent topics: an entry goes at once to a consumer that has a permit, or to nobody."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from keyshared.broker.consumer import Consumer
from keyshared.broker.delivery.base import Delivery, Mode, join_selector, selector_for
from keyshared.broker.wire.entries import Header
from keyshared.broker.wire.protocol import SubType

if TYPE_CHECKING:
    from keyshared.broker.subscription import Subscription
    from keyshared.broker.topic import Topic


class TransientDelivery(Delivery):
    def __init__(self, subscription: Subscription, mode: Mode) -> None:
        super().__init__(subscription, mode)
        self.selector = selector_for(mode)
        self._turns: deque[Consumer] = deque()

    def join(self, consumer: Consumer, ranges: list[tuple[int, int]]) -> None:
        if self.selector is not None:
            join_selector(self.selector.add, consumer, self.mode, ranges)
        self._turns.append(consumer)

    def leave(self, consumer: Consumer) -> None:
        if self.selector is not None:
            self.selector.remove(consumer)
        self._turns.remove(consumer)

    def redeliver(self, consumer: Consumer, positions: list[int] | None) -> None:
        pass

    def pump(self) -> None:
        if self.mode.kind == SubType.FAILOVER:
            for consumer in self._turns:
                consumer.announce(is_active=consumer is self._turns[0])

    def offer(self, header: Header, data: bytes) -> None:
        consumer = self._choose(header.key)
        if consumer is not None and consumer.can_take_now:
            consumer.send_now(header, data)
        else:
            self._subscription.dropped.add(header.messages)

    def _choose(self, key: bytes) -> Consumer | None:
        if self.selector is not None:
            return self.selector.select(key)
        for _ in range(len(self._turns) if self.mode.kind == SubType.SHARED else 0):
            self._turns.rotate()
            if self._turns[0].can_take_now:
                break
        return self._turns[0]


def broadcast(topic: Topic, header: Header, data: bytes) -> None:
    topic.received.add(header.messages, header.size)
    for subscription in topic.subscriptions.values():
        if isinstance(subscription.delivery, TransientDelivery):
            subscription.delivery.offer(header, data)
