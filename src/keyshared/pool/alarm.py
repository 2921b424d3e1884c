"""One timer that is always set for the earliest time asked of it."""

import asyncio
import math
import time
from collections.abc import Callable


class Alarm:
    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float | None) -> None:
        """Ring no later than `at`, on the clock of `time.monotonic`."""
        if at is not None and at < self._at:
            self.cancel()
            self._at = at
            self._timer = asyncio.get_running_loop().call_later(at - time.monotonic(), self._due)

    def cancel(self) -> None:
        self._at = math.inf
        if self._timer is not None:
            self._timer.cancel()

    def _due(self) -> None:
        self._at = math.inf
        self._ring()
