"""Runs an async handler: one task for each worker."""

import asyncio
import time

from keyshared.pool.crew import Call, Crew, Employer
from keyshared.pool.settings import Settings

# A handler that never suspends would otherwise keep timers and the source waiting.
CALLS_BETWEEN_YIELDS = 32


class TaskCrew(Crew):
    def __init__(self, settings: Settings, run: Employer) -> None:
        super().__init__(settings, run)
        self._inboxes: dict[str, asyncio.Queue[Call | None]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def clock(self) -> float:
        return time.monotonic() - self._run.seconds_blocked

    def hire(self, worker: str) -> None:
        inbox = self._inboxes[worker] = asyncio.Queue()
        self._tasks[worker] = self._run.spawn(self._work(inbox))

    def dismiss(self, worker: str) -> None:
        self._inboxes.pop(worker).put_nowait(None)
        del self._tasks[worker]

    def assign(self, call: Call) -> None:
        self._inboxes[call.worker].put_nowait(call)

    def time_out(self, call: Call) -> bool:
        call.timed_out = True
        self._tasks[call.worker].cancel()
        return True

    async def _work(self, inbox: asyncio.Queue[Call | None]) -> None:
        task = asyncio.current_task()
        assert task is not None
        calls = 0
        while (call := await inbox.get()) is not None:
            if not self._run.stopping:
                call.began = self.clock()
                try:
                    call.result = await self._handler(call.entry.message)
                except asyncio.CancelledError as error:
                    if task.cancelling() and not call.timed_out:
                        raise
                    call.error = error
                except (Exception, SystemExit, BaseExceptionGroup) as error:
                    call.error = error
            if call.timed_out:
                task.uncancel()
            await self._run.settle(call)
            if call.timed_out:
                return
            calls += 1
            if calls % CALLS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
