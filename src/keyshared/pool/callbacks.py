"""Runs the user's callbacks, plain or async, one at a time."""

import asyncio
import inspect
import time
from collections.abc import Callable


class Callbacks:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.seconds_blocked = 0.0  # How long they have kept the loop from its tasks.

    async def call(self, callback: Callable[..., object], *arguments: object) -> None:
        """The caller has the `turn`."""
        began = time.monotonic()
        pending = callback(*arguments)
        self.seconds_blocked += time.monotonic() - began
        if pending is not None and inspect.isawaitable(pending):
            await pending
