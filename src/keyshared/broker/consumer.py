"""A connected consumer: its permits, and the entries on their way to its socket."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from keyshared.broker.frames import frame, framed
from keyshared.broker.link import Link
from keyshared.broker.protocol import Command, Type

if TYPE_CHECKING:
    from keyshared.broker.subscription import Subscription

WRITE_SIZE = 2**19


class Consumer:
    """The outbox holds positions only, so a client that stops reading costs no payloads."""

    def __init__(
        self, link: Link, consumer_id: int, subscription: Subscription, name: str, priority: int
    ) -> None:
        self.link = link
        self.id = consumer_id
        self.subscription = subscription
        self.name = name
        self.priority = priority
        self.epoch: int | None = None  # Java's client drops what is stamped with an older one.
        self.permits = 0
        self.is_confirmed = False  # It has been told that it is subscribed.
        self._outbox: OrderedDict[int, tuple[int, int]] = OrderedDict()  # cost and size
        self._announced: bool | None = None

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def has_been_sent(self, position: int) -> bool:
        return position not in self._outbox

    def enqueue(self, position: int, cost: int, size: int) -> None:
        self.permits -= cost
        self._outbox[position] = cost, size

    def recall(self, positions: Iterable[int]) -> None:
        """Do not send these after all, if they are still here."""
        for position in positions:
            if position in self._outbox:
                self.permits += self._outbox.pop(position)[0]

    def recall_all(self) -> None:
        self.recall(list(self._outbox))

    def stir(self, permits: int = 0) -> None:
        """Something has changed that may let more go out."""
        self.permits += permits
        if self.subscription.delivery is not None:
            self.subscription.delivery.permits_changed(self)

    def announce(self, *, is_active: bool) -> None:
        if self.is_confirmed and is_active != self._announced:
            self._announced = is_active
            self.link.send(
                frame(Type.ACTIVE_CONSUMER_CHANGE, consumer_id=self.id, is_active=is_active)
            )

    def flush(self) -> None:
        """Write a bounded amount, and come back for the rest."""
        if not self._outbox or not self.link.is_writable:
            return
        costs, size = {}, 0
        while self._outbox and size < WRITE_SIZE:
            position, (cost, entry_size) = self._outbox.popitem(last=False)
            costs[position] = cost
            size += entry_size
        refund = self._write(costs)
        if refund or self._outbox:
            self.stir(refund)

    def _write(self, costs: dict[int, int]) -> int:
        """Returns the permits that were charged for messages that have since been acked."""
        subscription, topic = self.subscription, self.subscription.topic
        stored = topic.context.database.data(topic.id, list(costs))
        command = Command(type=Type.MESSAGE.value)
        message, message_id = command.message, command.message.message_id
        message.consumer_id, message_id.ledgerId = self.id, topic.id
        if self.epoch is not None:
            message.consumer_epoch = self.epoch
        pieces: list[bytes] = []
        refund = 0
        for position, cost in costs.items():
            if (data := stored.get(position)) is None:
                refund += cost
                continue
            message_id.entryId = position
            message.redelivery_count = subscription.redeliveries.get(position, 0)
            if bits := subscription.unacked_parts.get(position):
                message.ack_set.extend(_words(bits))
                refund += cost - bits.bit_count()
            pieces += framed(command, len(data)), data
            if bits:
                message.ClearField("ack_set")
        self.link.send_now(b"".join(pieces))
        return refund


def _words(bits: int) -> tuple[int, ...]:
    count = (bits.bit_length() + 63) // 64
    return struct.unpack(f"<{count}q", bits.to_bytes(8 * count, "little"))
