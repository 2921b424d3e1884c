"""One run's side of the subscription, on the pool's loop: what has arrived, and what to ack."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from keyshared.pool.control import log
from keyshared.pool.handoff import call_on
from keyshared.pool.message import Message, Unreadable
from keyshared.pool.source import Commit, Host
from keyshared.sources.decoding import Decoder
from keyshared.sources.errors import SourceError
from keyshared.sources.pulsar.deliveries import Delivery
from keyshared.sources.pulsar.options import Settings
from keyshared.sources.pulsar.raw import is_encrypted, key_of, value_of
from keyshared.sources.pulsar.receiver import Receiver
from keyshared.sources.pulsar.session import Session
from keyshared.sources.pulsar.tracker import Tracker

ACK_SLICE = 0.002  # Acks only join the client's queue, so the loop makes them, this long at a time.
AGE_INTERVAL = 30.0  # An ack is remembered for one to two of these, not counting outages.
DRAIN_PATIENCE = 30.0  # For running calls, when their connection is lost.
CLOSE_PATIENCE = 10.0


@dataclass(eq=False)
class _Partition:
    receiver: Receiver
    tracker: Tracker = field(default_factory=Tracker)
    is_lost: bool = False
    losses: int = 0


class Feed:
    def __init__(self, settings: Settings, decoder: Decoder, host: Host | None) -> None:
        self._url = settings.url
        self._decoder = decoder
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._partitions: dict[str | None, _Partition] = {}
        self._deliveries: deque[tuple[_Partition, Delivery]] = deque()
        self._unread: deque[Message] = deque()  # The rest of an entry that a read had no room for.
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._is_closed = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._aging = self._loop.call_later(AGE_INTERVAL, self._age)
        self._session = Session(settings, self)

    # For the pool

    async def open(self) -> None:
        try:
            await asyncio.wrap_future(self._session.opened)
        except BaseException:
            await self._end(patience=0)
            raise

    async def read(self, limit: int) -> list[Message]:
        unread = self._unread
        while True:
            while self._deliveries and len(unread) < limit:
                unread += self._admit(*self._deliveries.popleft())
            if unread:
                return [unread.popleft() for _ in range(min(limit, len(unread)))]
            if self._error is not None:
                raise SourceError(f"cannot read from Pulsar at {self._url}: {self._error}")
            self._arrived.clear()
            await self._arrived.wait()

    def finish(self, message: Message) -> None:
        self._partitions[message.partition].tracker.finish(message.position)

    def has_acks(self) -> bool:
        return any(p.tracker.has_acks and not p.is_lost for p in self._partitions.values())

    def prepare_commit(self, *, is_last: bool) -> Commit:
        partitions = [partition for partition in self._partitions.values() if not partition.is_lost]
        acks = [(each, each.losses, each.tracker.take_acks()) for each in partitions]
        if is_last:
            acks += [(each, each.losses, each.tracker.partial_acks()) for each in partitions]

        async def send() -> None:
            pause_at = time.monotonic() + ACK_SLICE
            for partition, losses, ids in acks:
                for message_id in ids:
                    if partition.losses != losses:  # Another consumer may have these by now.
                        break
                    partition.receiver.ack(message_id)
                    if time.monotonic() > pause_at:
                        await asyncio.sleep(0)
                        pause_at = time.monotonic() + ACK_SLICE

        return send

    def lag(self) -> int | None:
        if not self._session.opened.done():
            return None
        total = len(self._unread)
        for partition in list(self._partitions.values()):
            if partition.receiver.is_idle and partition.tracker.is_empty:
                continue  # Whatever lies further on is for other consumers.
            if partition.is_lost or (lag := partition.receiver.lag()) is None:
                return None
            total += lag
        return total

    async def close(self) -> None:
        await self._end(CLOSE_PATIENCE)
        if not self._session.has_left:
            log.warning("Pulsar at %s did not confirm the last acks; they may be lost", self._url)

    async def _end(self, patience: float) -> None:
        self._is_closed = True
        self._aging.cancel()
        for task in self._tasks:
            task.cancel()
        self._session.stop()
        await asyncio.wait([asyncio.wrap_future(self._session.closed)], timeout=patience)
        if not self._session.closed.done():
            await asyncio.to_thread(self._session.abort)
        self._deliveries.clear()

    # For the session's threads

    def subscribed(self, receiver: Receiver) -> None:
        call_on(self._loop, lambda: self._on_subscribed(receiver))

    def delivered(self, receiver: Receiver, deliveries: list[Delivery]) -> None:
        call_on(self._loop, lambda: self._on_delivered(receiver.partition, deliveries))

    def disconnected(self, receiver: Receiver) -> None:
        call_on(self._loop, lambda: self._on_disconnected(receiver.partition))

    def reconnected(self, receiver: Receiver) -> None:
        call_on(self._loop, lambda: self._on_reconnected(receiver.partition))

    def failed(self, error: Exception) -> None:
        call_on(self._loop, lambda: self._on_failed(error))

    # Arrivals

    def _on_subscribed(self, receiver: Receiver) -> None:
        self._partitions[receiver.partition] = _Partition(receiver)

    def _on_delivered(self, name: str, deliveries: list[Delivery]) -> None:
        partition = self._partitions[name]
        self._deliveries += ((partition, delivery) for delivery in deliveries)
        self._arrived.set()

    def _on_failed(self, error: Exception) -> None:
        self._error = error
        self._arrived.set()

    def _admit(self, partition: _Partition, delivery: Delivery) -> list[Message]:
        name, raws = partition.receiver.partition, delivery.raws
        partition.receiver.note_taken(len(raws))
        is_readable = delivery.is_batch or not is_encrypted(raws[0])
        make = self._decoder.message if is_readable else _encrypted
        messages = [
            make(key_of(raw), value_of(raw), position, raw, name)
            for position, raw in zip(delivery.ids, raws, strict=True)
        ]
        return partition.tracker.add(delivery.entry, messages, delivery.ids, delivery.whole_id)

    def _age(self) -> None:
        for partition in self._partitions.values():
            if not partition.is_lost:
                partition.tracker.age()
        self._aging = self._loop.call_later(AGE_INTERVAL, self._age)

    # A lost connection frees its keys at the broker, so what waits here must not start.

    def _on_disconnected(self, name: str) -> None:
        if self._is_closed:
            return
        if not self._is_any_lost():
            log.warning("lost the connection to Pulsar at %s; waiting for it", self._url)
        partition = self._partitions[name]
        partition.is_lost = True
        partition.losses += 1
        dropped = [delivery for owner, delivery in self._deliveries if owner is partition]
        partition.receiver.note_taken(sum(len(delivery.raws) for delivery in dropped))
        self._deliveries = deque(pair for pair in self._deliveries if pair[0] is not partition)
        kept = [message for message in self._unread if message.partition != name]
        self._unread.clear()
        self._unread += kept
        task = asyncio.create_task(self._give_back(partition))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _give_back(self, partition: _Partition) -> None:
        if self._host is not None:
            names = [partition.receiver.partition]
            await self._host.drain(names, DRAIN_PATIENCE)
            self._host.withdraw(names)
        partition.tracker.start_over()
        partition.receiver.resume()

    def _on_reconnected(self, name: str) -> None:
        self._partitions[name].is_lost = False
        if not self._is_any_lost():
            log.info("connected to Pulsar at %s again", self._url)

    def _is_any_lost(self) -> bool:
        return any(partition.is_lost for partition in self._partitions.values())


def _encrypted(
    key: bytes | None, value: bytes | None, position: int, raw: object, partition: str
) -> Message:
    reason = "it is encrypted, and consumer_options has no crypto_key_reader with its key"
    return Unreadable(key, value, position, 1, raw, partition, reason=reason)
