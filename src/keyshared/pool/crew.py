"""What makes the calls: the part that tasks and threads have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from keyshared.pool.control import Control
from keyshared.pool.entry import Entry
from keyshared.pool.settings import Settings


class Call:
    """One attempt at one message or batch, from its delivery to its outcome."""

    __slots__ = (
        "argument",
        "began",
        "entries",
        "error",
        "replaced",
        "result",
        "timed_out",
        "timer",
        "worker",
    )

    def __init__(self, worker: str, entries: list[Entry], argument: object) -> None:
        self.worker = worker
        self.entries = entries
        self.argument = argument
        self.began: float | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timed_out = False
        self.replaced = False  # Its worker already runs on another task or thread.


Settle = Callable[[Call], Coroutine[Any, Any, None]]


class Crew(ABC):
    """Gives each worker a task or a thread. Every method is called on the run's loop."""

    def __init__(self, settings: Settings, control: Control, settle: Settle) -> None:
        self._settings = settings
        self._control = control
        self._settle = settle

    def clock(self) -> float:
        """The time by which a call's length is measured."""
        return time.monotonic()

    @abstractmethod
    def hire(self, worker: str, on_ready: Callable[[], None]) -> None:
        """Start a task or thread for a worker that is new, or whose last call timed out."""

    @abstractmethod
    def dismiss(self, worker: str) -> None:
        """End a worker's task or thread once it has no call."""

    @abstractmethod
    def assign(self, call: Call) -> None:
        """Have the call made, unless the run is stopping by then, and settle it either way."""

    @abstractmethod
    def time_out(self, call: Call) -> bool:
        """Mark a call as timed out and interrupt it if possible. False if it has already ended.

        The task or thread that makes the call ends with it.
        """

    async def close(self, patience: float) -> None:  # noqa: B027
        """Wait for the dismissed workers that are not among the run's tasks."""
