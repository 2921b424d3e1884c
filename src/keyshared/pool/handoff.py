"""A queue from threads to an event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """Run `function` on `loop`, from any thread or signal handler, unless the loop is gone."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function)


class Handoff(Generic[Item]):
    """Wakes the loop only when it waits, so a burst of items costs one system call."""

    def __init__(self) -> None:
        self.items: deque[Item] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._awaited = False
        self._ended = False

    def put(self, item: Item) -> None:
        self.items.append(item)
        if self._awaited:
            self._awaited = False
            call_on(self._loop, self._arrived.set)

    def end(self) -> None:
        self._ended = True
        call_on(self._loop, self._arrived.set)

    async def wait(self) -> None:
        """Return once there are `items`, or there will be no more."""
        while True:
            self._arrived.clear()
            self._awaited = True
            if self._ended or self.items:
                self._awaited = False
                return
            await self._arrived.wait()
