"""A topic's entries on disk: which there are, when they were published, and which may go."""

import time
from collections.abc import Sequence

import msgspec

from keyshared.broker.database import Database
from keyshared.broker.entries import Header, open_entry
from keyshared.broker.policies import UNLIMITED, Retention
from keyshared.dispatch.cursor import Cursor

TRIMS_PER_COMMIT = 4_096
# With no retention, the newest one to two spans of this many bytes stay even when acked. Pulsar
# keeps its current ledger likewise, and programs that subscribe late rely on it.
TAIL_SPAN = 4 * 2**20


class SavedLog(msgspec.Struct):
    """`kept` is a cursor whose open positions are the entries on disk. Version 1 had no `size`."""

    kept: bytes = Cursor().to_bytes()
    tail_from: int = 0
    span_from: int = 0
    span_size: int = 0
    size: int | None = None


class Log:
    def __init__(self, database: Database, topic_id: int, saved: SavedLog) -> None:
        self._database = database
        self._id = topic_id
        self._saved = saved
        self.kept = Cursor.from_bytes(saved.kept)
        counted_to = 0 if saved.size is None else self.kept.end
        self.size = (saved.size or 0) + database.size_from(topic_id, counted_to)
        self.kept.extend_to(database.end_of(topic_id))

    @property
    def is_past_its_tail(self) -> bool:
        return self.kept.mark < self._saved.tail_from

    def headers(self, positions: Sequence[int]) -> dict[int, Header]:
        return self._database.headers(self._id, positions)

    def data(self, positions: Sequence[int]) -> dict[int, bytes]:
        return self._database.data(self._id, positions)

    def published_at(self, position: int) -> int | None:
        """Milliseconds since 1970, by its producer's clock, of this entry or the next one kept."""
        found = self._database.first_from(self._id, position)
        return None if found is None else int(open_entry(found[1])[0].publish_time)

    def first_published_from(self, milliseconds: float, start: int = 0) -> int:
        """Like Pulsar's, this search takes publish times to grow."""

        def is_earlier(position: int) -> bool:
            published = self.published_at(position)
            return published is not None and published < milliseconds

        low, high = max(start, self.kept.mark), self.kept.end
        if low >= high or not is_earlier(low):  # The usual answer, when asked every second.
            return min(low, high)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if is_earlier(middle) else (low, middle)
        return low

    def note_appended(self, end: int, size: int) -> None:
        self.kept.extend_to(end)
        self.size += size
        saved = self._saved
        saved.span_size += size
        if saved.span_size >= TAIL_SPAN:
            saved.tail_from, saved.span_from, saved.span_size = saved.span_from, end, 0

    def retained_from(self, retention: Retention | None) -> int:
        """Entries below this may go once they are acked."""
        if retention is None or not (retention.minutes and retention.megabytes):
            return self._saved.tail_from
        start = 0
        if retention.minutes != UNLIMITED:
            start = self.first_published_from((time.time() - 60 * retention.minutes) * 1000)
        if retention.megabytes != UNLIMITED and self.size > (room := retention.megabytes << 20):
            # By the mean size, since acked entries may lie anywhere among the rest.
            count = self.kept.open_count
            start = max(start, self.kept.nth_open(count - count * room // self.size - 1) + 1)
        return start

    def trim(self, cursors: list[Cursor], below: int) -> list[int]:
        """Give up some of the entries under `below` that all these cursors have finished."""
        trimmed = self.kept.catch_up_with(cursors, below, TRIMS_PER_COMMIT)
        if trimmed:
            self.size -= self._database.size_of(self._id, trimmed)
        return trimmed

    def save(self) -> None:
        """Bring the `SavedLog` that it was given up to date."""
        self._saved.kept, self._saved.size = self.kept.to_bytes(), self.size
