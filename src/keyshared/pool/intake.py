"""Reads the source: up to the window as a rule, and past it for the sake of idle workers."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from keyshared.pool.backlog import Backlog
from keyshared.pool.control import Control
from keyshared.pool.settings import Settings
from keyshared.pool.source import Source
from keyshared.pool.triage import Triage

READ_SIZE = 256  # Taking this many in keeps the loop busy for well under a millisecond.
SPILL_READ_SIZE = 64  # The same, when each message may push another out to disk.
READ_PATIENCE = 0.002  # How long a nearly full window may wait for room for a whole read.
SURVEY_INTERVAL = 0.1  # After a survey that found no reason to read on. Each takes a few ms.


class Intake:
    def __init__(
        self, settings: Settings, control: Control, source: Source, backlog: Backlog, triage: Triage
    ) -> None:
        self._window = settings.window
        self._look_ahead = settings.look_ahead
        self._worth_reading = max(1, min(READ_SIZE, settings.window // 8))
        self._control = control
        self._source = source
        self._backlog = backlog
        self._triage = triage
        self._allowance = 0  # How many more may be read past the window before another survey.
        self._next_survey = 0.0
        self._drained_at = -1  # While spilling, a survey is also due with this few unfinished.
        self.awaited: Callable[[], bool] | None = None
        self._came_true = asyncio.Event()
        self.opened = False
        self.spent = False
        self.jammed = False  # Only held messages are left, and no more can be read past them.
        self.task = control.spawn(self._read())

    def notice(self) -> None:
        """Follows every event."""
        if self.awaited is not None and self.awaited():
            self.awaited = None
            self._came_true.set()

    async def _read(self) -> None:
        since_yield = 0
        try:
            await self._source.open()
            self.opened = True
            while not self._control.stopping:
                messages = await self._source.read(await self._next_limit())
                if not messages:
                    break
                self._backlog.add(messages)
                self._allowance -= len(messages)
                self._control.dispatch()
                since_yield += len(messages)
                # A source that never waits must not hog the loop.
                if since_yield >= (READ_SIZE if self._room() > 0 else SPILL_READ_SIZE):
                    since_yield = 0
                    await asyncio.sleep(0)
        except Exception as error:
            self._control.note_error(error)  # Earlier messages still finish.
        self.spent = True
        self._control.dispatch()

    async def _next_limit(self) -> int:
        dispatcher = self._backlog.dispatcher
        while self._room() < self._worth_reading:
            if limit := self._room_past_the_window():
                return limit
            if self._room() > 0:
                await self._until(self._has_room_for_a_read, READ_PATIENCE)
                break
            if (pause := self._survey_pause()) > 0:
                await self._until(lambda: self._room() > 0 or self._has_drained(), pause)
            else:
                await self._until(lambda: self._room() > 0 or dispatcher.has_free_consumer, None)
        self.jammed = False
        self._allowance = 0
        return min(READ_SIZE, self._room())

    def _room(self) -> int:
        return self._window - self._backlog.unfinished

    def _has_room_for_a_read(self) -> bool:
        return self._window - self._backlog.unfinished >= self._worth_reading

    def _has_drained(self) -> bool:
        return self._backlog.unfinished <= self._drained_at

    def _survey_pause(self) -> float:
        return 0 if self._has_drained() else self._next_survey - time.monotonic()

    def _room_past_the_window(self) -> int:
        if self._allowance <= 0:
            # The whole allowance is read even if the workers get busy, or they would idle again.
            if self._survey_pause() > 0 or not self._backlog.dispatcher.has_free_consumer:
                return 0
            self._allowance = self._triage.shortfall()
            self._next_survey, self._drained_at = 0.0, -1
        limit = min(self._allowance, SPILL_READ_SIZE, self._look_ahead - self._backlog.unfinished)
        if limit > 0:
            limit = min(limit, self._triage.make_room(limit))
        self.jammed = limit <= 0 and self._backlog.held == self._backlog.unfinished >= self._window
        if limit > 0 and self._allowance > self._room():
            return limit
        self._allowance = 0
        self._next_survey = time.monotonic() + SURVEY_INTERVAL
        if self._backlog.payloads.on_disk.count:
            self._drained_at = self._backlog.unfinished - max(1, self._window // 4)
        if self.jammed:
            self._control.dispatch()
        return 0

    async def _until(self, condition: Callable[[], bool], patience: float | None) -> None:
        self.awaited = condition
        self._came_true.clear()
        self.notice()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._came_true.wait()
