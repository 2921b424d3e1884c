"""Decides which entries of one partition may be acked, and which deliveries are repeats.

An entry may be acked once its messages are finished and every earlier entry that shares a key with
it may be acked. So what the broker holds as finished of one key is a prefix, however a producer
has mixed keys in its batches. There is no I/O, clock or thread here.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Mapping

import msgspec

from keyshared.pool.keys import key_bytes
from keyshared.pool.message import Message

REMEMBERED_MAX = 100_000  # Acked entries in each of two generations.


class _Parcel(msgspec.Struct, eq=False, gc=False):
    """One delivery of an entry, from its arrival until it may be acked.

    Attributes:
        ids: What acks each of its messages, by position.
        whole_id: What acks the whole entry, unless more of it may be still to come.
        positions: The entry's messages that the pool has had, by this delivery or an earlier one.
        waits: How many unfinished messages and earlier parcels stand before its ack.
    """

    entry: int
    ids: Mapping[int, object]
    whole_id: object | None
    positions: Collection[int]
    keys: Collection[bytes]
    waits: int
    followers: list[_Parcel]


class Tracker:
    def __init__(self) -> None:
        self._open: dict[int, _Parcel] = {}  # by the position of each unfinished message
        self._by_entry: dict[int, _Parcel] = {}
        self._newest_by_key: dict[bytes, _Parcel] = {}
        self._ackable: list[_Parcel] = []
        # An ack can be lost. For each recent entry: its finished positions, or None for all.
        self._recent: dict[int, Collection[int] | None] = {}
        self._less_recent: dict[int, Collection[int] | None] = {}
        self._due_back: deque[int] = deque()  # Entries that a lost connection left unacked.

    @property
    def has_acks(self) -> bool:
        return bool(self._ackable)

    @property
    def is_empty(self) -> bool:
        return not self._by_entry and not self._ackable

    def add(
        self, entry: int, messages: list[Message], ids: Mapping[int, object], whole_id: object
    ) -> list[Message]:
        """Note a delivery, and return those of its messages that the pool has not had."""
        if self._due_back:
            self._notice_other_consumers(entry)
        earlier = self._by_entry.get(entry)
        if earlier is not None and earlier.whole_id is not None:
            return []
        known = self._recall(entry) if earlier is None else earlier.positions
        if known is None:
            self._ackable.append(_Parcel(entry, ids, whole_id, (), (), 0, []))
            return []
        keys = {key_bytes(message.key) for message in messages if message.key is not None}
        if known:
            known = set(known)
            messages = [message for message in messages if message.position not in known]
        fresh = [message.position for message in messages]
        parcel = _Parcel(entry, ids, whole_id, (*known, *fresh), tuple(keys), len(fresh) + 1, [])
        for position in fresh:
            self._open[position] = parcel
        for leader in {earlier, *map(self._newest_by_key.get, keys)}:
            if leader is not None:
                leader.followers.append(parcel)
                parcel.waits += 1
        for key in keys:
            self._newest_by_key[key] = parcel
        self._by_entry[entry] = parcel
        self._end_one_wait(parcel)
        return messages

    def finish(self, position: int) -> None:
        self._end_one_wait(self._open.pop(position))

    def take_acks(self) -> list[object]:
        """The ids to ack, in an order of which any prefix is safe to send."""
        ids: list[object] = []
        for parcel in self._ackable:
            ids += parcel.ids.values() if parcel.whole_id is None else [parcel.whole_id]
        self._ackable = []
        return ids

    def partial_acks(self) -> list[object]:
        """The finished messages of the batches that wait for nothing but their own rest.

        A broker may ignore such acks, so they let no later entry go.
        """
        return [
            message_id
            for parcel, unfinished in Counter(self._open.values()).items()
            if parcel.waits == unfinished
            for position, message_id in parcel.ids.items()
            if position not in self._open
        ]

    def start_over(self) -> None:
        """The broker has taken back all that was unacked. Remember only what is finished."""
        for entry, parcel in self._by_entry.items():
            self._recent[entry] = [each for each in parcel.positions if each not in self._open]
        unacked = {*self._due_back, *self._by_entry, *(parcel.entry for parcel in self._ackable)}
        self._due_back = deque(sorted(unacked))
        self._open, self._by_entry, self._newest_by_key, self._ackable = {}, {}, {}, []

    def age(self) -> None:
        """An entry is forgotten at the second call after its ack."""
        if not self._due_back:
            self._less_recent, self._recent = self._recent, {}

    def _recall(self, entry: int) -> Collection[int] | None:
        return self._recent[entry] if entry in self._recent else self._less_recent.get(entry, ())

    def _notice_other_consumers(self, entry: int) -> None:
        """Entries come back in order, so one that is passed over has gone to another consumer.

        That one repeats it. To drop the key's later messages here would leave them applied before.
        """
        if entry == self._due_back[0]:
            self._due_back.popleft()
        elif entry > self._due_back[0]:
            self._due_back.clear()
            self._less_recent, self._recent = {}, {}

    def _end_one_wait(self, first: _Parcel) -> None:
        parcels = [first]
        while parcels:
            parcel = parcels.pop()
            parcel.waits -= 1
            if not parcel.waits:
                self._release(parcel)
                parcels += parcel.followers

    def _release(self, parcel: _Parcel) -> None:
        self._ackable.append(parcel)
        for key in parcel.keys:
            if self._newest_by_key[key] is parcel:
                del self._newest_by_key[key]
        if self._by_entry[parcel.entry] is parcel:
            del self._by_entry[parcel.entry]
        self._recent[parcel.entry] = parcel.positions if parcel.whole_id is None else None
        if len(self._recent) >= REMEMBERED_MAX:
            self.age()
