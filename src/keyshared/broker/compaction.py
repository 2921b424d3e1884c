"""Finds the latest message of each key, which is all that a compacted read gets.

Nothing is rewritten. A cursor keeps those entries from being deleted, and a batch goes out whole,
with its superseded messages marked as acked.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from keyshared.broker.wire.batches import batch_messages
from keyshared.broker.wire.entries import open_entry
from keyshared.broker.wire.protocol import Wire
from keyshared.dispatch.cursor import Cursor

if TYPE_CHECKING:
    from keyshared.broker.topic import Topic

KEYS_MAX = 5_000_000
_READ_SIZE = 200
_READ_BYTES = 2**20

Status = Literal["NOT_RUN", "RUNNING", "SUCCESS", "ERROR"]
_WHOLE = -1  # In place of an index in a batch.


class Compaction:
    """
    Attributes:
        cursor: Open are the entries that survived, and all from the `horizon` on. It is None until
            a topic is first compacted or has a threshold.
        parts: For each batch that survived in part, a bit for each message that did.
        new_bytes: How much has been published since the last compaction began.
    """

    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        self._task: asyncio.Task[None] | None = None
        self.cursor: Cursor | None = None
        self.parts: dict[int, int] = {}
        self.horizon = 0
        self.new_bytes = 0
        self.status: Status = "NOT_RUN"
        self.error = ""

    def keep_entries(self) -> Cursor:
        if self.cursor is None:
            # What lies before a deleted entry may have been superseded by it.
            log = self._topic.log
            self.cursor, self.new_bytes = self._topic.cursor_from(log.unbroken_from()), log.size
        return self.cursor

    def release_if_unused(self) -> None:
        if self.status != "RUNNING" and self._topic.saved.compaction is None:
            self.cursor = None

    def start(self) -> None:
        if self.status != "RUNNING":
            cursor = self.keep_entries()
            self.status, self.error, self.new_bytes = "RUNNING", "", 0
            self._task = asyncio.create_task(self._run(cursor))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self, cursor: Cursor) -> None:
        horizon, scan, start = cursor.end, _Scan(), 0
        while positions := self._next_positions(cursor, start, horizon):
            for position, data in sorted(self._topic.log.data(positions).items()):
                scan.add(position, data, self.parts.get(position))
            if len(scan.latest) > KEYS_MAX:
                self.status, self.error = "ERROR", f"the topic has more than {KEYS_MAX:,} keys"
                self._topic.refresh_policies()  # With no threshold, that lets the entries go.
                return
            start = positions[-1] + 1
            await asyncio.sleep(0)
        survivors, self.parts = scan.result()
        self.cursor = Cursor()
        self.cursor.skip_to(horizon, leaving_open=survivors)
        self.cursor.extend_to(self._topic.end)
        self.horizon, self.status = horizon, "SUCCESS"
        self._topic.note_compacted()

    def _next_positions(self, cursor: Cursor, start: int, horizon: int) -> list[int]:
        candidates = [at for at in cursor.open_from(start, _READ_SIZE) if at < horizon]
        return self._topic.log.leading(candidates, _READ_BYTES)


class _Scan:
    def __init__(self) -> None:
        self.latest: dict[bytes, tuple[int, int]] = {}  # A position, and an index in its batch.
        self._sizes: dict[int, int] = {}  # of the batches
        self._opaque: list[int] = []  # Batches that cannot be looked into stay whole.
        self._chunks: dict[bytes, list[int]] = {}
        self._earlier_chunks: dict[int, list[int]] = {}

    def add(self, position: int, data: bytes, still_there: int | None) -> None:
        metadata, payload = open_entry(data)
        if metadata.HasField("num_messages_in_batch"):
            members = list(batch_messages(metadata, payload))
            if len(members) < metadata.num_messages_in_batch:
                return self._opaque.append(position)
            self._sizes[position] = len(members)
            for index, member in enumerate(members):
                if still_there is None or still_there >> index & 1:
                    self._note(member, position, index, member.payload_size)
        elif metadata.num_chunks_from_msg <= 1:
            is_packed = metadata.compression or metadata.encryption_keys
            size = metadata.uncompressed_size if is_packed else len(payload)
            self._note(metadata, position, _WHOLE, size)
        elif metadata.chunk_id == 0:
            self._chunks[metadata.uuid] = [position]
        elif metadata.chunk_id == len(chunks := self._chunks.get(metadata.uuid, [])):
            if metadata.chunk_id < metadata.num_chunks_from_msg - 1:
                return chunks.append(position)
            self._earlier_chunks[position] = self._chunks.pop(metadata.uuid)
            self._note(metadata, position, _WHOLE, 1)
        return None

    def result(self) -> tuple[Iterator[int], dict[int, int]]:
        bits: defaultdict[int, int] = defaultdict(int)
        # A message whose last chunks are yet to come keeps those that it has.
        whole = self._opaque + [at for chunks in self._chunks.values() for at in chunks]
        for position, index in self.latest.values():
            if index == _WHOLE:
                whole += (*self._earlier_chunks.get(position, ()), position)
            else:
                bits[position] |= 1 << index
        parts = {at: each for at, each in bits.items() if each.bit_count() < self._sizes[at]}
        return iter([*whole, *bits]), parts

    def _note(self, metadata: Wire, position: int, index: int, size: int) -> None:
        """A message with no key is dropped, and an empty one deletes its key.

        The deletion itself must stay if a batch that stays whole may have the key.
        """
        if metadata.HasField("partition_key"):
            if size or self._opaque:
                self.latest[metadata.partition_key] = position, index
            else:
                self.latest.pop(metadata.partition_key, None)
