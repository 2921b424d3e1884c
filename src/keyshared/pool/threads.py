"""Runs a plain handler: one thread for each worker."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, cast

from keyshared.pool.crew import Call, Crew, Employer
from keyshared.pool.handoff import Handoff, call_on
from keyshared.pool.settings import Settings


class ThreadCrew(Crew):
    def __init__(self, settings: Settings, run: Employer) -> None:
        super().__init__(settings, run)
        self._loop = asyncio.get_running_loop()
        self._inboxes: dict[str, SimpleQueue[Call | None]] = {}
        # Unpinned workers are interchangeable. With one inbox, a thread that is already awake
        # takes the next call, which saves a context switch.
        self._shared_inbox: SimpleQueue[Call | None] | None = (
            SimpleQueue() if settings.selector is None else None
        )
        self._running: set[Call] = set()
        self._awaiting: dict[Call, asyncio.Task[None]] = {}
        self._ending = threading.Lock()  # Decides the race between a call's end and its timeout.
        self._ended: Handoff[Call] = Handoff()
        run.spawn(self._settle_calls())

    def hire(self, worker: str) -> None:
        inbox = self._inboxes[worker] = self._shared_inbox or SimpleQueue()
        # A daemon, so that a call that never ends cannot keep the program from exiting.
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._work, inbox),
            name=f"keyshared-{worker}",
            daemon=True,
        ).start()

    def dismiss(self, worker: str) -> None:
        self._inboxes.pop(worker).put(None)

    def assign(self, call: Call) -> None:
        self._inboxes[call.worker].put(call)

    def time_out(self, call: Call) -> bool:
        with self._ending:
            call.timed_out = call in self._running
        if call in self._awaiting:
            self._awaiting[call].cancel()
        return call.timed_out

    def _work(self, inbox: SimpleQueue[Call | None]) -> None:
        while (call := inbox.get()) is not None:
            if not self._run.stopping:
                self._running.add(call)
                call.began = self.clock()
                try:
                    call.result = self._call(call)
                except BaseException as error:
                    call.error = error
                with self._ending:
                    self._running.remove(call)
            self._ended.put(call)
            if call.timed_out:
                return

    def _call(self, call: Call) -> Any:
        result = self._handler(call.entry.message)
        if result is not None and inspect.isawaitable(result):  # lambda m: fetch(client, m)
            outcome: Future[Any] = Future()
            call_on(self._loop, lambda: self._run.spawn(self._await(call, result, outcome)))
            return outcome.result()
        return result

    async def _await(self, call: Call, awaitable: Awaitable[Any], outcome: Future[Any]) -> None:
        """Finish on the loop what a plain handler began, as a task that can be cancelled."""
        task = self._awaiting[call] = cast("asyncio.Task[None]", asyncio.current_task())
        if call.timed_out or self._run.closing:
            task.cancel()
        try:
            outcome.set_result(await awaitable)
        except (Exception, asyncio.CancelledError) as error:
            outcome.set_exception(error)
        finally:
            del self._awaiting[call]

    async def _settle_calls(self) -> None:
        ended = self._ended.items
        while True:
            await self._ended.wait()
            for _ in range(len(ended)):
                await self._run.settle(ended.popleft())
            if ended:
                await asyncio.sleep(0)
