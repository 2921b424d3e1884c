"""Keeps a long look at the broker's state from holding up its clients."""

import asyncio
import time

SLICE = 0.004


class Pace:
    """After each slice of work it rests as long, so it takes half of the loop at most."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    async def breathe(self) -> None:
        if (worked := time.monotonic() - self._since) >= SLICE:
            await asyncio.sleep(worked)
            self._since = time.monotonic()
