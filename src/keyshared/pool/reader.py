"""Reads a blocking iterator on a thread of its own, so that a slow source delays nothing else."""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Generator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class BackgroundReader(Generic[Item]):
    """Takes from `items` only as many as `read` has asked for, and hands each over at once."""

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._items = items
        self._loop = asyncio.get_running_loop()
        self._buffer: deque[Item] = deque()
        self._handed_over = 0
        self._allowed = 0
        self._asked = threading.Event()
        self._arrived = asyncio.Event()
        self._awaited = False
        self._ended = False
        self._closed = False
        self._error: BaseException | None = None
        # A daemon, because nothing can interrupt a read from a silent pipe.
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._produce,),
            name="keyshared-reader",
            daemon=True,
        ).start()

    async def read(self, limit: int) -> list[Item]:
        """Return 1 to `limit` items; after the last, raise what the iterator raised or give []."""
        self._allowed = self._handed_over + limit
        self._asked.set()
        while True:
            self._arrived.clear()
            self._awaited = True
            if self._ended or self._buffer:
                break
            await self._arrived.wait()
        self._awaited = False
        items = [self._buffer.popleft() for _ in range(min(limit, len(self._buffer)))]
        self._handed_over += len(items)
        if not items and self._error is not None:
            raise self._error
        return items

    def close(self) -> None:
        """Have the thread close the generator and end, as soon as it is not blocked in it."""
        self._closed = True
        self._asked.set()

    def _produce(self) -> None:
        produced = 0
        try:
            with contextlib.closing(self._items):
                while not self._closed:
                    if produced >= self._allowed:
                        self._asked.wait()
                        self._asked.clear()
                        continue
                    self._buffer.append(next(self._items))
                    produced += 1
                    if self._awaited:
                        self._wake()
        except StopIteration:
            pass
        except BaseException as error:
            self._error = error
        self._ended = True
        self._wake()

    def _wake(self) -> None:
        self._awaited = False
        with contextlib.suppress(RuntimeError):  # The run is over and its loop is closed.
            self._loop.call_soon_threadsafe(self._arrived.set)
