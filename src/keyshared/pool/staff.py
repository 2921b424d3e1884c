"""A run's workers: how many there are, who gets which call, and who is replaced."""

import asyncio
import inspect
from collections.abc import Callable

from keyshared.dispatch.dispatcher import Dispatcher
from keyshared.pool.backlog import Entry
from keyshared.pool.crew import Call, Employer
from keyshared.pool.settings import Settings
from keyshared.pool.tasks import TaskCrew
from keyshared.pool.threads import ThreadCrew

# Past this many timed-out calls that are still running, a worker waits for its call to end.
MAX_OVERDUE_CALLS = 1_000


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class Staff:
    """Each worker is one consumer of the dispatcher, with one permit."""

    def __init__(
        self,
        settings: Settings,
        run: Employer,
        dispatcher: Dispatcher[str, Entry],
        on_free_worker: Callable[[], None],
    ) -> None:
        self._timeout = settings.timeout
        self._dispatcher = dispatcher
        self._on_free_worker = on_free_worker
        self._loop = asyncio.get_running_loop()
        self._crew = (TaskCrew if is_async(settings.handler) else ThreadCrew)(settings, run)
        self._active: list[str] = []
        self._retiring: set[str] = set()
        self._overdue = 0
        self._disbanded = False

    def resize(self, workers: int) -> None:
        while len(self._active) < workers:
            worker = f"worker-{len(self._active)}"
            if worker in self._retiring:
                self._retiring.remove(worker)
                self._dispatcher.join(worker)
            else:
                self._crew.hire(worker)
                self._dispatcher.join(worker)
                self._dispatcher.grant(worker, 1)
            self._active.append(worker)
        while len(self._active) > workers:
            worker = self._active.pop()
            self._dispatcher.retire(worker)
            self._retiring.add(worker)
            self._dismiss_if_idle(worker)

    def disband(self) -> None:
        """Let every worker go, busy or not, and leave the selector empty for the next run."""
        self._disbanded = True
        self.resize(0)
        for worker in self._retiring:
            self._crew.dismiss(worker)

    def start(self, worker: str, entry: Entry) -> None:
        call = Call(worker, entry)
        if self._timeout is not None:
            call.timer = self._loop.call_later(self._timeout, self._time_out, call)
        self._crew.assign(call)

    def stop_clock(self, call: Call) -> None:
        """The call has ended. If that was too late, its outcome becomes a TimeoutError."""
        assert call.timer is not None
        call.timer.cancel()
        if call.timed_out:
            error = TimeoutError(f"the handler took longer than {self._timeout:g} s")
            error.__cause__ = call.error
            call.error = error

    def release(self, call: Call) -> None:
        """Free the worker of a call that has been settled."""
        if call.replaced:
            self._overdue -= 1
        else:
            if call.timed_out:
                self._crew.hire(call.worker)
            self._dispatcher.grant(call.worker, 1)
        if call.worker in self._retiring:
            self._dismiss_if_idle(call.worker)

    def _time_out(self, call: Call) -> None:
        if self._disbanded:
            return
        assert self._timeout is not None
        # The wait for a thread, or for a busy loop, is not the handler's time.
        left = self._timeout - (0 if call.began is None else self._crew.clock() - call.began)
        if left > 0:
            call.timer = self._loop.call_later(left, self._time_out, call)
        elif self._crew.time_out(call) and self._overdue < MAX_OVERDUE_CALLS:
            call.replaced = True
            self._overdue += 1
            self._crew.hire(call.worker)
            self._dispatcher.grant(call.worker, 1)
            self._on_free_worker()

    def _dismiss_if_idle(self, worker: str) -> None:
        if not self._dispatcher.in_flight_at(worker):
            self._retiring.remove(worker)
            self._dispatcher.leave(worker)
            self._crew.dismiss(worker)
