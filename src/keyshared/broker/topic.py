"""A topic: its entries, its producers and its subscriptions."""

from __future__ import annotations

import math
import time

import msgspec

from keyshared.broker.access import Producers
from keyshared.broker.compaction import Compaction
from keyshared.broker.context import Context
from keyshared.broker.meters import Meter
from keyshared.broker.names import TopicName
from keyshared.broker.policies import UNLIMITED
from keyshared.broker.storage.database import State
from keyshared.broker.storage.log import Keep, Log, SavedLog
from keyshared.broker.subscription import Subscription, decode_parts, encode_parts
from keyshared.broker.wire.protocol import Error, Refusal
from keyshared.dispatch.cursor import Cursor

SUBSCRIPTIONS_MAX = 10_000
NOT_STORED = 0  # The id of every non-persistent topic. Its log stays empty.


class SavedCompaction(msgspec.Struct):
    cursor: bytes
    parts: dict[int, bytes]
    horizon: int


class SavedTopic(SavedLog):
    """Stored as MessagePack. The defaults are what a topic of version 1 gets.

    Attributes:
        created_at: Milliseconds since 1970.
        epoch: It rises with each exclusive producer.
        knows_its_schema: Otherwise it may have been written with one that was not stored.
    """

    created_at: int = 0
    epoch: int | None = None
    is_terminated: bool = False
    knows_its_schema: bool = False
    properties: dict[str, str] = msgspec.field(default_factory=dict)
    compaction: bytes | None = None  # A `SavedCompaction`, encoded only when it changes.


class Topic:
    def __init__(
        self, context: Context, topic_id: int, name: TopicName, stored: bytes | None
    ) -> None:
        self.context = context
        self.id = topic_id  # Clients see it as the ledger id, and a position as the entry id.
        self.name = name
        self.is_persistent = name.is_persistent
        self.is_deleted = False
        self.policies = context.catalog.policies_of(name)
        self.producers = Producers(self)
        self.subscriptions: dict[str, Subscription] = {}
        self.received = Meter()
        self._changed: set[str] = set()
        if stored is None:
            self.saved = SavedTopic(created_at=int(time.time() * 1000), knows_its_schema=True)
            self.note_change()
        else:
            self.saved = msgspec.msgpack.decode(stored, type=SavedTopic)
        self.log = Log(context.database, topic_id, self.saved)
        self.compaction = Compaction(self)
        if self.saved.compaction is not None:
            self._restore_compaction(self.saved.compaction)

    @property
    def end(self) -> int:
        """The position of the next entry. All below it have been on disk."""
        return self.log.kept.end

    @property
    def has_clients(self) -> bool:
        return bool(self.producers.connected) or any(
            subscription.consumers for subscription in self.subscriptions.values()
        )

    def position_of(self, ledger: int, entry: int) -> int:
        """Where a message id points. The ids for "earliest" and "latest" lie beyond both ends."""
        if ledger != self.id:
            return 0 if ledger < self.id else self.end
        return min(max(entry, 0), self.end)

    def cursor_from(self, position: int) -> Cursor:
        cursor = self.log.kept.copy()
        cursor.finish_below(position)
        return cursor

    # Subscriptions

    def subscribe(self, name: str, start: int, *, is_durable: bool = True) -> Subscription:
        """Find it, or make it with everything from `start` on unacked."""
        if name not in self.subscriptions:
            if len(self.subscriptions) >= SUBSCRIPTIONS_MAX:
                text = f"a topic can have at most {SUBSCRIPTIONS_MAX:,} subscriptions"
                raise Refusal(Error.NOT_ALLOWED, text)
            self.subscriptions[name] = Subscription(self, name, self.cursor_from(start), is_durable)
            self.subscriptions[name].note_change()
        return self.subscriptions[name]

    def unsubscribe(self, subscription: Subscription) -> None:
        """Delete it, and send its consumers away."""
        if self.subscriptions.get(subscription.name) is subscription:
            del self.subscriptions[subscription.name]
            subscription.evict_consumers()
            subscription.note_change()

    # What an operator can do

    def evict_clients(self) -> None:
        """They connect again by themselves."""
        self.producers.evict_all()
        for subscription in list(self.subscriptions.values()):
            subscription.evict_consumers()

    def terminate(self) -> None:
        self.saved.is_terminated = True
        self.producers.evict_all()
        self.note_change()
        for subscription in self.subscriptions.values():
            subscription.pump_soon()

    def refresh_policies(self) -> None:
        self.policies = self.context.catalog.policies_of(self.name)
        if not self.policies.compaction_threshold:
            self.compaction.release_if_unused()
        self.note_change()
        for subscription in self.subscriptions.values():
            for consumer in subscription.consumers:
                consumer.stir()

    def delete(self) -> None:
        self.is_deleted = True
        self.compaction.cancel()
        self.evict_clients()
        self.note_change()

    # Time

    @property
    def needs_upkeep(self) -> bool:
        policies = self.policies
        return self.is_persistent and bool(
            policies.ttl or policies.retention or policies.compaction_threshold
        )

    async def keep_up(self) -> None:
        """Enforce the policies that no event triggers."""
        if ttl := self.policies.ttl:
            for subscription in list(self.subscriptions.values()):
                await subscription.expire(ttl)
        if (threshold := self.policies.compaction_threshold) and not self.is_deleted:
            self.compaction.keep_entries()
            if self.compaction.new_bytes > threshold:
                self.compaction.start()
        if self._removable():
            self.note_change()

    # Storage

    def note_change(self, subscription: str | None = None) -> None:
        if self.is_persistent:
            if subscription is not None:
                self._changed.add(subscription)
            self.context.journal.note_change(self)

    def note_appended(self, end: int, messages: int, size: int) -> None:
        self.log.note_appended(end, size)
        self.received.add(messages, size)
        for subscription in self.subscriptions.values():
            subscription.cursor.extend_to(end)
            subscription.pump_soon()
        if self.compaction.cursor is not None:
            self.compaction.cursor.extend_to(end)
            self.compaction.new_bytes += size
        self.context.journal.note_change(self)

    def note_compacted(self) -> None:
        compaction = self.compaction
        cursor, parts = compaction.keep_entries().to_bytes(), encode_parts(compaction.parts)
        saved = SavedCompaction(cursor, parts, compaction.horizon)
        self.saved.compaction = msgspec.msgpack.encode(saved)
        self.note_change()

    def collect(self, state: State, *, may_trim: bool) -> bool:
        """Add what has changed to `state`. Returns True if there is more to trim."""
        if self.is_deleted:
            state.deleted_topics.add(self.id)
            state.topics.pop(self.id, None)
            return False
        for name in self._changed:
            found = self.subscriptions.get(name)
            is_stored = found is not None and found.is_durable
            state.subscriptions[self.id, name] = found.to_bytes() if found and is_stored else None
        self._changed.clear()
        trimmed = self._removable() if may_trim else []
        if trimmed:
            self.log.trim(trimmed)
            state.trimmed.append((self.id, trimmed))
        self.log.save()
        state.topics[self.id] = str(self.name), msgspec.msgpack.encode(self.saved)
        return not may_trim or bool(trimmed and self._removable())

    def _removable(self) -> list[int]:
        retention, keep = self.policies.retention, None
        is_subscribed = any(it.is_durable for it in self.subscriptions.values())
        if retention is not None and retention.minutes:
            keep = Keep(60 * _limit(retention.minutes), 2**20 * _limit(retention.megabytes))
        elif not is_subscribed and self.policies.ttl:
            keep = Keep(seconds=self.policies.ttl)
        elif not is_subscribed and retention is None and self.saved.compaction is None:
            return []  # Nothing has been acked or superseded.
        elif self.context.journal.failure is not None:
            keep = Keep(size=0)  # The disk is full, so the tail goes too.
        cursors = [subscription.cursor for subscription in self.subscriptions.values()]
        if self.compaction.cursor is not None or self.policies.compaction_threshold:
            cursors.append(self.compaction.keep_entries())
        return self.log.removable(cursors, keep)

    def _restore_compaction(self, stored: bytes) -> None:
        saved, compaction = msgspec.msgpack.decode(stored, type=SavedCompaction), self.compaction
        compaction.cursor = Cursor.from_bytes(saved.cursor)
        compaction.cursor.extend_to(self.end)
        compaction.parts, compaction.horizon = decode_parts(saved.parts), saved.horizon
        compaction.new_bytes = self.context.database.size_from(self.id, saved.horizon)


def _limit(amount: int) -> float:
    return math.inf if amount == UNLIMITED else amount
