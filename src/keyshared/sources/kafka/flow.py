"""Pauses the partitions that have fetched more than their share, and measures their logs."""

import contextlib
import itertools
import time
from collections.abc import Collection

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

from keyshared.sources.kafka.partition import Partition

# What may wait unread before a partition is paused; at most twice as much ever does. One fetch
# brings a long run of one partition, and only with several runs at hand are all keys in reach.
BUFFERED_RECORDS = 100_000
BUFFERED_BYTES = 64 * 2**20
WATERMARK_INTERVAL = 0.25
QUERY_INTERVAL = 2.0  # Between questions to the broker, each about one paused partition.
_QUERY_TIMEOUT = 0.5


class Flow:
    """Used by the polling thread alone."""

    def __init__(self, consumer: Consumer, starts_at_earliest: bool) -> None:
        self._consumer = consumer
        self._starts_at_earliest = starts_at_earliest
        self._next_watermarks = 0.0
        self._next_query = 0.0
        self._queries = itertools.count()

    def regulate(self, partitions: Collection[Partition], *, halted: bool) -> None:
        loads = [_load(partition) for partition in partitions]
        is_full = sum(loads) >= 1
        for partition, load in zip(partitions, loads, strict=True):
            shares = load * len(partitions)
            if not partition.is_paused and (halted or (is_full and shares >= 1)):
                self._consumer.pause([address(partition)])
                partition.is_paused = True
            elif partition.is_paused and not halted and shares < 0.5:
                self._consumer.resume([address(partition)])
                partition.is_paused = False
                self.reposition(partition)
            if partition.must_seek and not partition.is_paused:
                self._seek(partition)

    def reposition(self, partition: Partition) -> None:
        """Have fetching go on exactly where we are, whatever the client thinks it has handed over.

        A record that it dropped would pass for a gap, and be lost.
        """
        partition.must_seek = partition.fetched_to is not None or self._starts_at_earliest

    def measure(self, partitions: Collection[Partition]) -> None:
        now = time.monotonic()
        if now < self._next_watermarks:
            return
        self._next_watermarks = now + WATERMARK_INTERVAL
        for partition in partitions:
            self.note_watermarks(partition)
        # Watermarks come with each fetch, and a paused partition has none.
        if now >= self._next_query and (paused := [p for p in partitions if p.is_paused]):
            self.note_watermarks(paused[next(self._queries) % len(paused)], cached=False)
            self._next_query = time.monotonic() + QUERY_INTERVAL

    def note_watermarks(self, partition: Partition, *, cached: bool = True) -> None:
        with contextlib.suppress(KafkaException):
            low, high = self._consumer.get_watermark_offsets(
                address(partition), timeout=_QUERY_TIMEOUT, cached=cached
            ) or (-1, -1)
            if low >= 0:
                partition.low = max(low, partition.low or 0)
            if high >= 0:
                partition.high = max(high, partition.high or 0)

    def _seek(self, partition: Partition) -> None:
        offset = OFFSET_BEGINNING if partition.fetched_to is None else partition.fetched_to
        with contextlib.suppress(KafkaException):  # Its fetching has not begun; try again.
            self._consumer.seek(TopicPartition(partition.topic, partition.number, offset))
            partition.must_seek = False


def address(partition: Partition) -> TopicPartition:
    return TopicPartition(partition.topic, partition.number)


def _load(partition: Partition) -> float:
    size = partition.bytes_fetched - partition.bytes_read
    return max(len(partition.records) / BUFFERED_RECORDS, size / BUFFERED_BYTES)
