"""Keeps a long job from holding up the broker's clients."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

SLICE = 0.004
REST = 0.002  # So a job takes two thirds of the loop at most.

Item = TypeVar("Item")


class Pace:
    def __init__(self) -> None:
        self._since = time.monotonic()

    async def breathe(self) -> None:
        if time.monotonic() - self._since >= SLICE:
            await asyncio.sleep(REST)
            self._since = time.monotonic()


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    """The items come from a copy, since anything may change between two of them."""
    pace = Pace()
    for item in list(items):
        await pace.breathe()
        yield item
