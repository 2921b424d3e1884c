"""One assignment of one partition, as the polling thread and the pool's loop share it."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from keyshared.sources.kafka.metadata import Saved

if TYPE_CHECKING:
    from confluent_kafka import Message as Record


class Partition:
    """A partition that returns is a new object, so nothing from an older assignment can touch it.

    Each attribute has one writer. Only `records` has two ends.
    """

    def __init__(self, topic: str, number: int, start: Saved | None) -> None:
        self.topic = topic
        self.number = number
        self.name = f"{topic}-{number}"
        self.start = start  # None if the group has no commit.
        # Fetched and not yet read. A number says that the log ended there.
        self.records: deque[Record | int] = deque()

        # The thread's
        self.fetched_to = None if start is None else start.mark
        self.first_offset = 0  # Of the first record fetched, if the group has no commit.
        self.bytes_fetched = 0
        self.is_paused = False
        self.must_seek = False
        self.low: int | None = None
        self.high: int | None = None
        self.committed = start

        # The loop's
        self.read_to = self.fetched_to
        self.bytes_read = 0
        self.to_commit = start

    @property
    def lag(self) -> int:
        read_to = self.first_offset if self.read_to is None else self.read_to
        return max(0, max(self.high or 0, self.fetched_to or 0) - max(read_to, self.low or 0))
