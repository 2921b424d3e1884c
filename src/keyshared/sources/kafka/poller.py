"""The one thread that owns the consumer. It polls from the start of a run to its end."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka import Message as Record

from keyshared.pool.control import log
from keyshared.pool.handoff import call_on
from keyshared.sources.errors import SourceError
from keyshared.sources.kafka.assignment import Assignment
from keyshared.sources.kafka.client import Client
from keyshared.sources.kafka.config import starts_at_earliest
from keyshared.sources.kafka.flow import Flow
from keyshared.sources.kafka.metadata import Saved
from keyshared.sources.kafka.offsets import Offsets, are_committed
from keyshared.sources.kafka.partition import Partition

BATCH_SIZE = 2_000
POLL_TIMEOUT = 0.05
FLUSH_PATIENCE = 10.0  # For the pool's own commit, `before_commit` included, after a drain.
LAST_COMMIT_PATIENCE = 10.0
LEAVE_PATIENCE = 5.0


class Poller:
    def __init__(
        self,
        config: Mapping[str, Any],
        topics: list[str],
        assignment: Assignment,
        revoke_timeout: float,
    ) -> None:
        self._config = config
        self._topics = topics
        self._assignment = assignment
        self._revoke_timeout = revoke_timeout
        self._loop = asyncio.get_running_loop()
        self._partitions: dict[tuple[str | None, int | None], Partition] = {}
        self._closing = threading.Event()
        self._started = asyncio.Event()
        self._ended = asyncio.Event()

    async def start(self) -> None:
        """Return once the consumer has subscribed, or has failed."""
        # A daemon, because nothing can interrupt a call to a broker that is away.
        threading.Thread(target=self._work, name="keyshared-kafka", daemon=True).start()
        try:
            await self._started.wait()
        except BaseException:
            self._closing.set()
            raise

    async def close(self) -> None:
        """Commit what the pool has captured, and leave the group."""
        self._closing.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_COMMIT_PATIENCE + LEAVE_PATIENCE):
                await self._ended.wait()

    # The rest runs on the thread.

    def _work(self) -> None:
        try:
            self._client = Client(self._config, lambda *result: self._offsets.on_commit(*result))
            with contextlib.closing(self._client.consumer) as consumer:
                self._offsets = Offsets(self._client)
                self._flow = Flow(consumer, starts_at_earliest(self._config))
                self._client.connect(self._topics, self._closing)
                if not self._closing.is_set():
                    self._consume(consumer)
        except KafkaException as error:
            self._fail(SourceError(f"Kafka's client failed: {error.args[0].str()}"))
        except BaseException as error:
            self._fail(error)
        call_on(self._loop, self._started.set)
        call_on(self._loop, self._ended.set)

    def _fail(self, error: BaseException) -> None:
        call_on(self._loop, lambda: self._assignment.fail(error))

    def _consume(self, consumer: Consumer) -> None:
        self._client.subscribe(
            self._topics,
            on_assign=self._on_assign,
            on_revoke=self._on_revoke,
            on_lost=self._on_lost,
        )
        call_on(self._loop, self._started.set)
        partitions = self._partitions.values()
        try:
            while not self._closing.is_set():
                self._turn(consumer)
                self._flow.measure(partitions)
                if self._client.fault is not None:
                    self._fail(self._client.fault)
            deadline = time.monotonic() + LAST_COMMIT_PATIENCE
            while not are_committed(partitions) and time.monotonic() < deadline:
                self._turn(consumer)
            self._warn_of_repeats(list(partitions))
        except BaseException:
            self._drop(list(partitions))  # Closing hands them on, so their records must not start.
            raise
        self._partitions.clear()  # Closing revokes them, and that must not wait for anything.

    def _turn(self, consumer: Consumer) -> None:
        partitions = self._partitions.values()
        self._offsets.commit_in_background(partitions)
        halted = self._closing.is_set() or self._client.fault is not None
        self._flow.regulate(partitions, halted=halted)
        # A batch with a timeout would wait until it is full.
        if records := consumer.consume(BATCH_SIZE, 0):
            self._sort(records)
        elif (record := consumer.poll(POLL_TIMEOUT)) is not None:
            self._sort([record])

    def _sort(self, records: list[Record]) -> None:
        client, partitions = self._client, self._partitions
        for record in records:
            error = record.error()
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                client.report(error, f"reading {record.topic() or 'from Kafka'}")
                continue
            partition = partitions.get((record.topic(), record.partition()))
            if partition is None or partition.must_seek or client.fault:
                continue
            offset, expected = record.offset() or 0, partition.fetched_to
            if expected is None:
                partition.first_offset = offset
            elif offset < expected:
                self._start_over(partition, offset)
                continue
            elif offset > expected:
                self._report_deleted(partition, expected, offset)
            if error is None:
                partition.records.append(record)
                partition.fetched_to = offset + 1
                partition.bytes_fetched += len(record)
            else:
                partition.records.append(offset)
                partition.fetched_to = offset
        self._assignment.notify()

    def _report_deleted(self, partition: Partition, expected: int, found: int) -> None:
        self._flow.note_watermarks(partition)
        if partition.low is not None and partition.low > expected:
            log.warning(
                "offsets %d to %d of %s were deleted, by retention or by hand, before they had "
                "all been handled; going on at %d",
                expected,
                min(partition.low, found) - 1,
                partition.name,
                found,
            )

    def _start_over(self, old: Partition, offset: int) -> None:
        """The log was cut or made anew, so what we know of its offsets is about other records."""
        start = min(offset, old.first_offset if old.to_commit is None else old.to_commit.mark)
        log.warning("the log of %s has gone back to offset %d; following it", old.name, offset)
        new = Partition(old.topic, old.number, Saved(start))
        new.committed, new.is_paused = None, old.is_paused
        self._drop([old])
        self._adopt([new])

    # Rebalances, which happen inside a poll

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        self._reposition_all()
        if assigned:
            consumer.resume(assigned)  # The client remembers a pause from an earlier assignment.
        self._adopt(self._offsets.fetch(assigned, self._closing))

    def _on_revoke(self, _: Consumer, revoked: list[TopicPartition]) -> None:
        if partitions := self._owned(revoked):
            if not self._closing.is_set():
                self._wait_for_drain(partitions)
            self._offsets.commit_now(partitions)
            self._warn_of_repeats(partitions)
            self._drop(partitions)
        self._reposition_all()

    def _on_lost(self, _: Consumer, lost: list[TopicPartition]) -> None:
        if partitions := self._owned(lost):
            log.warning(
                "lost %s; what was finished since the last commit will repeat", _names(partitions)
            )
            self._drop(partitions)
        self._reposition_all()

    def _wait_for_drain(self, partitions: list[Partition]) -> None:
        drained: concurrent.futures.Future[None] = concurrent.futures.Future()
        patience = self._revoke_timeout
        call_on(self._loop, lambda: self._assignment.drain(partitions, patience, drained))
        deadline = time.monotonic() + patience + FLUSH_PATIENCE
        while not (drained.done() or self._closing.is_set()) and time.monotonic() < deadline:
            concurrent.futures.wait([drained], POLL_TIMEOUT)
            self._offsets.commit_now([p for p in self._partitions.values() if p not in partitions])

    def _reposition_all(self) -> None:
        """A rebalance pauses and resumes every partition, in the middle of a batch."""
        for partition in self._partitions.values():
            self._flow.reposition(partition)

    def _owned(self, named: list[TopicPartition]) -> list[Partition]:
        found = (self._partitions.get((it.topic, it.partition)) for it in named)
        return [partition for partition in found if partition is not None]

    def _adopt(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            self._partitions[partition.topic, partition.number] = partition
            self._flow.reposition(partition)  # This batch may hold records of its last assignment.
        call_on(self._loop, lambda: self._assignment.adopt(partitions))

    def _drop(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            del self._partitions[partition.topic, partition.number]
        call_on(self._loop, lambda: self._assignment.drop(partitions))

    def _warn_of_repeats(self, partitions: list[Partition]) -> None:
        if failed := [partition for partition in partitions if not are_committed([partition])]:
            log.warning(
                "Kafka did not take the last commit of %s; what was finished since the one before "
                "will repeat",
                _names(failed),
            )


def _names(partitions: list[Partition]) -> str:
    return ", ".join(sorted(partition.name for partition in partitions))
