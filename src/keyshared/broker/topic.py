"""A topic: its entries on disk, its subscriptions, and which entries may be deleted."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from keyshared.broker.context import Context
from keyshared.broker.database import State
from keyshared.broker.protocol import Error, Refusal
from keyshared.broker.subscription import Subscription
from keyshared.dispatch.cursor import Cursor

if TYPE_CHECKING:
    from keyshared.broker.producer import Producer

SUBSCRIPTIONS_MAX = 10_000
TRIMS_PER_COMMIT = 4_096
# The newest one to two spans of this many bytes stay even when acked. Pulsar keeps its current
# ledger likewise, and programs that subscribe late rely on it.
TAIL_SPAN = 4 * 2**20


class SavedTopic(msgspec.Struct):
    """Stored as MessagePack. `kept` is a cursor whose open positions are the entries on disk."""

    kept: bytes
    tail_from: int = 0
    span_from: int = 0
    span_size: int = 0


class Topic:
    def __init__(self, context: Context, topic_id: int, name: str, saved: bytes | None) -> None:
        self.context = context
        self.id = topic_id  # Clients see it as the ledger id, and a position as the entry id.
        self.name = name
        self.producers: dict[str, Producer] = {}
        self.subscriptions: dict[str, Subscription] = {}
        self._changed: set[str] = set()
        if saved is None:
            self._saved, self._kept = SavedTopic(b""), Cursor()
            context.journal.note_change(self)
        else:
            self._saved = msgspec.msgpack.decode(saved, type=SavedTopic)
            self._kept = Cursor.from_bytes(self._saved.kept)
            self._kept.extend_to(context.database.end_of(topic_id))

    @property
    def end(self) -> int:
        """The position of the next entry. All below it have been on disk."""
        return self._kept.end

    @property
    def may_have_acked_entries(self) -> bool:
        return bool(self.subscriptions) and self._kept.mark < self._saved.tail_from

    def subscription(self, name: str, *, from_earliest: bool) -> Subscription:
        """Find it, or make it."""
        if name not in self.subscriptions:
            if len(self.subscriptions) >= SUBSCRIPTIONS_MAX:
                text = f"a topic can have at most {SUBSCRIPTIONS_MAX:,} subscriptions"
                raise Refusal(Error.NOT_ALLOWED, text)
            cursor = self._kept.copy() if from_earliest else Cursor(self.end)
            self.subscriptions[name] = Subscription(self, name, cursor, {})
            self.note_change(name)
        return self.subscriptions[name]

    def unsubscribe(self, name: str) -> None:
        del self.subscriptions[name]
        self.note_change(name)

    def note_change(self, subscription: str) -> None:
        self._changed.add(subscription)
        self.context.journal.note_change(self)

    def note_appended(self, end: int, size: int) -> None:
        self._kept.extend_to(end)
        for subscription in self.subscriptions.values():
            subscription.cursor.extend_to(self.end)
            subscription.pump_soon()
        saved = self._saved
        saved.span_size += size
        if saved.span_size >= TAIL_SPAN:
            saved.tail_from, saved.span_from, saved.span_size = saved.span_from, self.end, 0
        self.context.journal.note_change(self)

    def collect(self, state: State, *, may_trim: bool) -> bool:
        """Add what has changed to `state`. Returns True if there is more to trim."""
        for name in self._changed:
            subscription = self.subscriptions.get(name)
            state.subscriptions[self.id, name] = subscription.to_bytes() if subscription else None
        self._changed.clear()
        trimmed: list[int] = []
        if self.subscriptions and may_trim:  # With no subscription, nothing has been acked.
            cursors = [subscription.cursor for subscription in self.subscriptions.values()]
            is_short_of_room = self.context.journal.failure is not None
            below = self.end if is_short_of_room else self._saved.tail_from
            trimmed = self._kept.catch_up_with(cursors, below, TRIMS_PER_COMMIT)
        if trimmed:
            state.trimmed.append((self.id, trimmed))
        self._saved.kept = self._kept.to_bytes()
        state.topics[self.id] = self.name, msgspec.msgpack.encode(self._saved)
        return not may_trim or len(trimmed) == TRIMS_PER_COMMIT
