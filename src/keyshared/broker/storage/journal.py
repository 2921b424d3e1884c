"""Group commit: whatever arrives during one write to disk goes into the next.

Each request names what to do once it is on disk, and those run in the order of the requests. That
alone keeps a producer's receipts in order.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Protocol

import msgspec

from keyshared.broker.storage.database import Database, NewEntry, Sequences, State
from keyshared.broker.storage.folder import StorageError
from keyshared.broker.wire.entries import Header

log = logging.getLogger("keyshared.broker")

SAVE_DELAY = 0.2  # The longest that an ack waits for a commit to begin.
RECOVERY_INTERVAL = 1.0
COMMIT_SIZE = 4 * 2**20
ROW_OVERHEAD = 512
CANNOT_SAVE = "the broker cannot write to its disk, which may be full"  # What clients are told.

Done = Callable[[int | None], None]
"""Gets the entry's position (-1 if the request had no entry), or None if the write failed."""


class Changing(Protocol):
    def collect(self, state: State, *, may_trim: bool) -> bool:
        """Add what has changed to `state`, and say whether more should follow at once."""


class Stored(Protocol):
    """What the journal needs of a topic."""

    id: int
    is_deleted: bool

    @property
    def end(self) -> int: ...

    def note_appended(self, end: int, messages: int, size: int) -> None: ...


class Append(msgspec.Struct):
    topic: Stored
    header: Header
    data: bytes
    sequence: tuple[str, int] | None  # For deduplication: the producer, and its highest number.


class _Span(msgspec.Struct):
    """What one commit adds to one topic."""

    end: int
    messages: int = 0
    size: int = 0


class Wait(Enum):
    FOR_TURN = auto()
    FOR_STATE = auto()


Request = tuple[Append | Wait, Done]


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="keyshared-journal")
        self._requests: deque[Request] = deque()
        self._changed: dict[Changing, None] = {}
        self._unsaved = State()
        self._save_at: float | None = None
        self._recover_at = 0.0
        self._may_shrink = False
        self._wake = asyncio.Event()
        self._closing = False
        self.failure: StorageError | None = None  # While it is set, entries are refused.
        self.on_failure: Callable[[], None] = lambda: None
        self.task = asyncio.create_task(self._write_until_closed())

    def append(self, entry: Append, done: Done) -> None:
        assert self.failure is None
        self._requests.append((entry, done))
        self._wake.set()

    def in_turn(self, done: Done) -> None:
        """Call `done` after every earlier request has been answered."""
        self._requests.append((Wait.FOR_TURN, done))
        self._wake.set()

    def when_saved(self, done: Done) -> None:
        """Call `done` once every change so far is on disk."""
        self._save_at = 0.0
        self._requests.append((Wait.FOR_STATE, done))
        self._wake.set()

    def note_change(self, changed: Changing) -> None:
        self._changed[changed] = None
        if self._save_at is None:
            self._save_at = time.monotonic() + SAVE_DELAY
            self._wake.set()

    async def saved(self) -> bool:
        """Wait until every change so far is on disk. False if the disk refused it."""
        outcome: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self.when_saved(outcome.set_result)
        return await asyncio.shield(outcome) is not None

    async def close(self) -> None:
        """Write what is left. Raises StorageError if some of it could not be."""
        self._closing = True
        self.when_saved(lambda _: None)
        await self.task
        self._thread.shutdown()
        if self._unsaved and self.failure is not None:
            raise self.failure

    async def _write_until_closed(self) -> None:
        loop = asyncio.get_running_loop()
        while self._requests or not self._closing:
            now = time.monotonic()
            save_is_due = self._save_at is not None and now >= self._save_at
            if self.failure is not None and now >= self._recover_at and not self._closing:
                if await loop.run_in_executor(self._thread, self._database.recover):
                    self.failure = None
                    log.warning("there is room on the disk again; accepting messages")
                self._recover_at = time.monotonic() + RECOVERY_INTERVAL
            elif self._requests or save_is_due:
                await self._commit(with_state=save_is_due)
            elif self._may_shrink:
                self._may_shrink = await loop.run_in_executor(self._thread, self._database.shrink)
            else:
                await self._sleep(self._recover_at if self.failure else None, self._save_at)

    async def _sleep(self, *times: float | None) -> None:
        wake_at = min((at for at in times if at is not None), default=None)
        self._wake.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if wake_at is None else wake_at - time.monotonic()):
                await self._wake.wait()

    async def _commit(self, *, with_state: bool) -> None:
        if with_state:
            self._collect_state()
        entries: list[NewEntry] = []
        sequences: Sequences = {}
        answers: list[tuple[Request, int]] = []
        appended: dict[Stored, _Span] = {}
        topic, span, size = None, _Span(0), 0
        while self._requests and size < COMMIT_SIZE:
            entry, _ = request = self._requests.popleft()
            if isinstance(entry, Wait) or entry.topic.is_deleted:
                answers.append((request, -1))
                continue
            if entry.topic is not topic:  # A producer's entries come in long runs.
                topic = entry.topic
                span = appended.setdefault(topic, _Span(topic.end))
            entries.append((topic.id, span.end, entry.header, entry.data))
            answers.append((request, span.end))
            span.end += 1
            span.messages += entry.header.messages
            span.size += entry.header.size
            size += entry.header.size + ROW_OVERHEAD
            if entry.sequence is not None:
                sequences[topic.id, entry.sequence[0]] = entry.sequence[1]

        if entries or self._unsaved:
            try:
                await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._database.commit, entries, sequences, self._unsaved
                )
            except StorageError as error:
                return self._fail(error, [request for request, _ in answers])
            self._may_shrink |= bool(self._unsaved.trimmed or self._unsaved.deleted_topics)
            self._unsaved = State()
        for topic, span in appended.items():
            topic.note_appended(span.end, span.messages, span.size)
        for (_, done), position in answers:
            done(position)
        return None

    def _collect_state(self) -> None:
        changed, self._changed, self._save_at = self._changed, {}, None
        may_trim = not self._unsaved.trimmed  # A commit that keeps failing must not keep growing.
        for each in changed:
            if each.collect(self._unsaved, may_trim=may_trim):
                self._changed[each] = None
                self._save_at = 0.0

    def _fail(self, error: StorageError, unanswered: list[Request]) -> None:
        is_first, self.failure = self.failure is None, error
        if is_first:
            log.error("%s; refusing messages until there is room", error)
            self._recover_at = time.monotonic() + RECOVERY_INTERVAL
            self.on_failure()
        self._save_at = 0.0 if is_first else time.monotonic() + SAVE_DELAY
        # Later entries fail too, or they would overtake those that their producers send again.
        unanswered += self._requests
        self._requests.clear()
        for what, done in unanswered:
            if is_first and what is Wait.FOR_STATE:  # The reserve has just been freed for it.
                self._requests.append((what, done))
            else:
                done(None)
