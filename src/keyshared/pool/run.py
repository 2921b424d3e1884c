"""One run of a pool: read, dispatch, settle each outcome, commit, and know when it is over.

All of it happens on one event loop, so the dispatcher needs no lock. Other threads only set a
wish (`stop`, `resize`) and wake the loop.
"""

import asyncio
import contextlib
import inspect
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any

from keyshared.dispatch.dispatcher import Dispatcher
from keyshared.dispatch.retry import delay_after
from keyshared.pool.backlog import Backlog, Entry
from keyshared.pool.crew import Call
from keyshared.pool.errors import HandlerError, RetryAfter, Skip, describe_failure
from keyshared.pool.handoff import call_on
from keyshared.pool.settings import Settings
from keyshared.pool.source import Source
from keyshared.pool.staff import Staff

log = logging.getLogger("keyshared")

COMMIT_INTERVAL = 1.0
READ_SIZE = 256  # Taking this many in keeps the loop busy for well under a millisecond.
READ_PATIENCE = 0.002  # How long a nearly full window may wait for room for a whole read.
CANCEL_PATIENCE = 2.0  # How long cancelled tasks get to clean up before the last commit.


class Run:
    def __init__(self, settings: Settings, source: Source, workers: int) -> None:
        self._settings = settings
        self._source = source
        self._dispatcher: Dispatcher[str, Entry] = Dispatcher(settings.selector)
        self.backlog = Backlog(self._dispatcher)
        self.stopping = False
        self.seconds_blocked = 0.0
        self.error: BaseException | None = None
        self._workers = workers
        self._give_up_at = math.inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._callback_turn = asyncio.Lock()
        self._has_room = asyncio.Event()
        self._wake_reader_at = 0
        self._retry_timer: asyncio.TimerHandle | None = None
        self._over = asyncio.Event()
        self._opened = False
        self._spent = False
        self._committer: asyncio.Task[None] | None = None
        self._committed = 0
        self._committing = False
        self._commit_failed = False
        self.closing = False

    # From any thread or signal handler

    def stop(self, grace: float | None) -> None:
        self.stopping = True
        if grace is not None:
            self._give_up_at = min(self._give_up_at, time.monotonic() + grace)
        if self._loop is not None:
            call_on(self._loop, self._heed)

    def resize(self, workers: int) -> None:
        self._workers = workers
        if self._loop is not None:
            call_on(self._loop, self._heed)

    # Life cycle

    async def work(self) -> None:
        """Return when nothing is left to do. However this ends, `close` must follow."""
        self._staff = Staff(self._settings, self, self._dispatcher, self._dispatch)
        self._loop = asyncio.get_running_loop()
        self._reader = self.spawn(self._read())
        self._committer = asyncio.create_task(self._commit_regularly())
        self._heed()
        await self._over.wait()

    async def close(self) -> None:
        """Give up on running calls, commit, and release the source."""
        if self._committer is None:
            return
        self.stopping = self.closing = True
        self._over.set()
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        try:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=CANCEL_PATIENCE)
            if self._committing:  # Cancelling it could overlap two saves.
                await asyncio.wait([self._committer])
            self._committer.cancel()
            if self._opened:
                # No callback runs now, and an interrupt may have left the lock taken.
                await self._commit(contextlib.nullcontext())
        finally:
            if self._opened:
                await self._source.close()
            self._staff.disband()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            error = task.exception()
        elif self.closing or (task is self._reader and self.stopping):
            error = None
        else:
            error = RuntimeError("a task of the pool was cancelled from outside")
        if error is not None:
            self._fail(error, grace=0)

    def _heed(self) -> None:
        if self.closing:
            return
        if self.stopping:
            self._reader.cancel()
            if self._give_up_at < math.inf:
                delay = self._give_up_at - time.monotonic()
                asyncio.get_running_loop().call_later(delay, self._over.set)
        else:
            try:
                self._staff.resize(self._workers)
            except Exception as error:  # The system has no more threads, say.
                self._fail(error)
        self._dispatch()

    def _fail(self, error: BaseException, grace: float | None = None) -> None:
        self._note_error(error)
        self.stop(grace)

    def _note_error(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        else:
            log.debug("another error while stopping", exc_info=error)

    # Reading

    async def _read(self) -> None:
        window = self._settings.window
        read_size = max(1, min(READ_SIZE, window // 8))
        backlog = self.backlog
        since_yield = 0
        try:
            await self._source.open()
            self._opened = True
            while not self.stopping:
                if backlog.unfinished >= window:
                    await self._room_for(1)
                if backlog.unfinished > window - read_size:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(READ_PATIENCE):
                            await self._room_for(read_size)
                messages = await self._source.read(min(READ_SIZE, window - backlog.unfinished))
                if not messages:
                    break
                backlog.add(messages)
                self._dispatch()
                since_yield += len(messages)
                if since_yield >= READ_SIZE:  # A source that never waits must not hog the loop.
                    since_yield = 0
                    await asyncio.sleep(0)
        except Exception as error:
            self._note_error(error)  # Earlier messages still finish.
        self._spent = True
        self._dispatch()

    async def _room_for(self, count: int) -> None:
        self._wake_reader_at = self._settings.window - count
        self._has_room.clear()
        await self._has_room.wait()

    # Dispatching

    def _dispatch(self) -> None:
        """Follows every event: start what may start, and notice the end."""
        backlog = self.backlog
        if not self.stopping:
            for worker, entry in self._dispatcher.take_deliveries():
                backlog.in_flight += 1
                self._staff.start(worker, entry)
        if backlog.unfinished <= self._wake_reader_at:
            self._has_room.set()
        if backlog.in_flight:
            return
        if self.stopping or (self._spent and backlog.held == backlog.unfinished):
            self._over.set()
        elif backlog.held >= self._settings.window:
            message, cause = next(iter(backlog.failures.values()))
            error = HandlerError(
                f"held messages fill the window of {self._settings.window:,}, so no more can be "
                f"read; {describe_failure(message, cause)}",
                message,
            )
            error.__cause__ = cause
            self._fail(error)

    def _set_retry_timer(self) -> None:
        wake = self._dispatcher.next_wake()
        timer = self._retry_timer
        if wake is None or (timer is not None and timer.when() <= wake):
            return
        if timer is not None:
            timer.cancel()
        self._retry_timer = asyncio.get_running_loop().call_at(wake, self._retries_due, wake)

    def _retries_due(self, wake: float) -> None:
        self._retry_timer = None
        self._dispatcher.advance(max(wake, asyncio.get_running_loop().time()))
        self._set_retry_timer()
        self._dispatch()

    # Outcomes

    async def settle(self, call: Call) -> None:
        if self.closing:  # It outlasted the grace, and stays open.
            raise asyncio.CancelledError
        if call.timer is not None:
            self._staff.stop_clock(call)
        entry = call.entry
        if call.began is None:
            self.backlog.put_back(entry)
        elif call.error is not None:
            await self._settle_failure(entry, call.error)
        elif self._settings.on_result is None or await self._tell(
            self._settings.on_result, entry, call.result
        ):
            self._source.finish(entry.message)
            self.backlog.finish(entry)
        self._staff.release(call)
        self._dispatch()

    async def _settle_failure(self, entry: Entry, error: BaseException) -> None:
        settings, message = self._settings, entry.message
        if isinstance(error, RetryAfter):
            self._retry(entry, error.seconds, message.attempt)
        elif isinstance(error, Skip):
            await self._skip(entry, error)
        elif (
            delay := delay_after(settings.retry, message.attempt, error, random.random())
        ) is not None:
            log.debug("%s; retrying in %.3f s", describe_failure(message, error), delay)
            self._retry(entry, delay, message.attempt + 1)
        elif settings.on_failure == "skip":
            await self._skip(entry, error)
        elif settings.on_failure == "hold":
            log.warning("holding a key: %s", describe_failure(message, error))
            self.backlog.hold(entry, error)
        else:
            failure = HandlerError(describe_failure(message, error), message)
            failure.__cause__ = error
            self._fail(failure)
            self.backlog.put_back(entry)

    def _retry(self, entry: Entry, delay: float, attempt: int) -> None:
        self.backlog.retry(entry, until=asyncio.get_running_loop().time() + delay, attempt=attempt)
        self._set_retry_timer()

    async def _skip(self, entry: Entry, error: BaseException) -> None:
        if self._settings.dead_letter is None:
            log.warning("skipping a message: %s", describe_failure(entry.message, error))
        elif not await self._tell(self._settings.dead_letter, entry, error):
            return
        self._source.finish(entry.message)
        self.backlog.finish(entry, skipped=True)

    async def _tell(self, callback: Callable[..., object], entry: Entry, outcome: object) -> bool:
        """Run a callback in its turn. If it fails, the pool stops and the message stays open."""
        try:
            async with self._callback_turn:
                await self._call_back(callback, entry.message, outcome)
        except Exception as error:
            self._fail(error)
            self.backlog.put_back(entry)
            return False
        return True

    async def _call_back(self, callback: Callable[..., object], *arguments: object) -> None:
        began = time.monotonic()
        pending = callback(*arguments)
        self.seconds_blocked += time.monotonic() - began
        if pending is not None and inspect.isawaitable(pending):
            await pending

    # Committing

    async def _commit_regularly(self) -> None:
        while not self._over.is_set():
            try:
                async with asyncio.timeout(COMMIT_INTERVAL):
                    await self._over.wait()
            except TimeoutError:
                if self.backlog.finished + self.backlog.skipped > self._committed:
                    await self._commit(self._callback_turn)

    async def _commit(self, turn: contextlib.AbstractAsyncContextManager[Any]) -> None:
        # A flush that failed once may have dropped output, even if a second one would succeed.
        if self._commit_failed:
            return
        try:
            self._committing = True
            async with turn:
                self._committed = self.backlog.finished + self.backlog.skipped
                save = self._source.prepare_commit()
                if self._settings.before_commit is not None:
                    self._commit_failed = True  # Until it returns: it may also be interrupted.
                    await self._call_back(self._settings.before_commit)
                    self._commit_failed = False
            if save is not None:
                await save()
        except Exception as error:
            self._commit_failed = True
            if self.error is not None and str(error) != str(self.error):
                log.warning("the cursor was not saved: %s", error)
            self._fail(error)
        finally:
            self._committing = False
