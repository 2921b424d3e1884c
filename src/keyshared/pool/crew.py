"""What makes the calls: the part that tasks and threads have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from keyshared.pool.backlog import Entry
from keyshared.pool.settings import Settings


class Call:
    """One attempt at one message, from its delivery to its outcome."""

    __slots__ = ("began", "entry", "error", "replaced", "result", "timed_out", "timer", "worker")

    def __init__(self, worker: str, entry: Entry) -> None:
        self.worker = worker
        self.entry = entry
        self.began: float | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timed_out = False
        self.replaced = False  # Its worker already runs on another task or thread.


class Employer(Protocol):
    """What a crew needs of its run."""

    stopping: bool
    closing: bool
    seconds_blocked: float  # How long plain callbacks have kept the loop from its tasks.

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...

    async def settle(self, call: Call) -> None: ...


class Crew(ABC):
    """Gives each worker a task or a thread. Every method is called on the run's loop."""

    def __init__(self, settings: Settings, run: Employer) -> None:
        self._handler: Callable[..., Any] = settings.handler
        self._run = run

    def clock(self) -> float:
        """The time by which a call's timeout is measured."""
        return time.monotonic()

    @abstractmethod
    def hire(self, worker: str) -> None:
        """Start a task or thread for a worker that is new, or whose last call timed out."""

    @abstractmethod
    def dismiss(self, worker: str) -> None:
        """End the task or thread of a worker that has no call."""

    @abstractmethod
    def assign(self, call: Call) -> None:
        """Have the call made, unless the run is stopping by then, and settle it either way."""

    @abstractmethod
    def time_out(self, call: Call) -> bool:
        """Mark a call as timed out and interrupt it if possible. False if it has already ended.

        The task or thread that makes the call ends with it.
        """
