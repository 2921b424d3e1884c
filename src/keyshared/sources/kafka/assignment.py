"""The partitions that this member owns, as the pool's loop sees them."""

import asyncio
import functools
from concurrent.futures import Future
from operator import attrgetter

from keyshared.pool.handoff import call_on
from keyshared.pool.message import Message, Unreadable
from keyshared.pool.source import Commit, Host
from keyshared.sources.decoding import Decoder
from keyshared.sources.kafka.metadata import Saved
from keyshared.sources.kafka.partition import Partition
from keyshared.sources.kafka.progress import Keying, Progress


class _Owned:
    def __init__(self, partition: Partition, keying: Keying) -> None:
        self.partition = partition
        self.progress = Progress(partition.start or Saved(0), keying)
        self.unfinished = 0
        self.last_read = 0
        self.has_changed = False
        self.drain: asyncio.Task[None] | None = None


class Assignment:
    """The polling thread calls `notify`, and has the loop call `adopt`, `drain`, `drop`, `fail`."""

    def __init__(self, host: Host, decoder: Decoder, keying: Keying) -> None:
        self._host = host
        self._decoder = decoder
        self._keying = keying
        self._loop = asyncio.get_running_loop()
        self._owned: dict[str | None, _Owned] = {}
        self._has_joined = False
        self._reads = 0
        self._news = asyncio.Event()
        self._is_waiting = False
        self.fault: BaseException | None = None

    # What the polling thread reports

    def notify(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            call_on(self._loop, self._news.set)

    def adopt(self, partitions: list[Partition]) -> None:
        self._owned |= {it.name: _Owned(it, self._keying) for it in partitions}
        self._has_joined = True
        self._news.set()

    def drain(self, partitions: list[Partition], patience: float, drained: Future[None]) -> None:
        names = {partition.name for partition in partitions}
        task = asyncio.create_task(self._host.drain(names, patience))
        task.add_done_callback(lambda _: drained.set_result(None))
        for name in names:
            self._owned[name].drain = task

    def drop(self, partitions: list[Partition]) -> None:
        names = {partition.name for partition in partitions}
        for name in names:
            if (task := self._owned.pop(name).drain) is not None:
                task.cancel()
        self._host.withdraw(names)

    def fail(self, fault: BaseException) -> None:
        self.fault = self.fault or fault
        self._news.set()

    # What the pool asks

    async def read(self, limit: int) -> list[Message]:
        while True:
            self._news.clear()
            self._is_waiting = True
            if self.fault is not None:  # What is buffered may never be committed, so it stays.
                raise self.fault
            if (owned := self._choose()) is not None:
                self._is_waiting = False
                if messages := self._take(owned, limit):
                    return messages
                await asyncio.sleep(0)
            else:
                await self._news.wait()

    def finish(self, message: Message) -> None:
        owned = self._owned[message.partition]
        owned.progress.finish(message.position)
        owned.unfinished -= 1
        owned.has_changed = True

    def has_changed(self) -> bool:
        return any(owned.has_changed for owned in self._owned.values())

    def prepare_commit(self) -> Commit:
        captured = []
        for owned in self._owned.values():
            if owned.has_changed:
                owned.has_changed = False
                captured.append((owned.partition, owned.progress.capture()))
        return functools.partial(_hand_over, captured)

    def lag(self) -> int | None:
        lags = [owned.partition.lag for owned in self._owned.copy().values()]
        return sum(lags) if self._has_joined else None

    def _choose(self) -> _Owned | None:
        """The partition with the least in the window, so that the keys of all are in reach.

        A stuck key would then shut its partition out, so every other read goes by turns.
        """
        self._reads += 1
        ready = (it for it in self._owned.values() if it.partition.records and not it.drain)
        measure = attrgetter("unfinished" if self._reads % 2 else "last_read")
        if (chosen := min(ready, key=measure, default=None)) is not None:
            chosen.last_read = self._reads
        return chosen

    def _take(self, owned: _Owned, limit: int) -> list[Message]:
        partition, admit, decode = owned.partition, owned.progress.admit, self._decoder.message
        name, records, messages = partition.name, partition.records, []
        for _ in range(min(limit, len(records))):
            record = records.popleft()
            if isinstance(record, int):
                owned.progress.reach_log_end(record)
                partition.read_to = record
                continue
            offset = record.offset() or 0
            partition.bytes_read += len(record)
            partition.read_to = offset + 1
            message = decode(record.key(), record.value(), offset, record, name)
            if admit(offset, message.key, type(message) is not Unreadable):
                messages.append(message)
        owned.unfinished += len(messages)
        owned.has_changed = True
        return messages


async def _hand_over(captured: list[tuple[Partition, Saved]]) -> None:
    """The polling thread commits it at its next turn, if it still owns the partition."""
    for partition, saved in captured:
        if saved != partition.to_commit:
            partition.to_commit = saved
