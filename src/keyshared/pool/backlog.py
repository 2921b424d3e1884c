"""The messages that a run has read and not finished, and the figures about them."""

import itertools
import math
import operator
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import msgspec

from keyshared.dispatch.dispatcher import Dispatcher
from keyshared.dispatch.ticket import Ticket
from keyshared.pool.message import Message

AGE_RESOLUTION = 0.01
HELD_KEYS_SHOWN = 100


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """A run's figures. Each message read is in just one of the first five counts.

    Attributes:
        finished: Messages that the handler completed.
        skipped: Messages that were dead-lettered.
        in_flight: Messages in a call, or in the callback that follows it.
        waiting: Messages that wait for their key, a worker or a retry.
        held: Failed messages that were held, and the later ones of their keys.
        retries: Calls that failed and were due to be made again.
        oldest_age: Seconds since the oldest unfinished message was read; 0 with none.
        held_keys: The first 100 held keys.
    """

    finished: int = 0
    skipped: int = 0
    retries: int = 0
    in_flight: int = 0
    waiting: int = 0
    held: int = 0
    oldest_age: float = 0.0
    held_keys: tuple[Any, ...] = ()


class Cohort:
    """Messages read at about one time. Sharing a timestamp keeps tickets small."""

    __slots__ = ("read_at", "unfinished")

    def __init__(self, read_at: float) -> None:
        self.read_at = read_at
        self.unfinished = 0


class Entry(Ticket, kw_only=True):
    message: Message
    cohort: Cohort


def key_bytes(key: object) -> bytes:
    """The one form of a key: 17, "17" and b"17" are the same."""
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes):
        return key
    if hasattr(key, "__index__") and not isinstance(key, bool):
        return b"%d" % operator.index(key)
    raise TypeError(f"a key must be str, bytes or int, not {type(key).__name__}")


class Backlog:
    """Changed on the run's loop only. `stats` takes no lock, so a signal handler may call it."""

    def __init__(self, dispatcher: Dispatcher[str, Entry]) -> None:
        self._dispatcher = dispatcher
        self._arrivals = itertools.count()
        self._cohorts: OrderedDict[Cohort, None] = OrderedDict()
        self._newest = Cohort(-math.inf)
        self._oldest_read_at: float | None = None
        self.failures: dict[Hashable, tuple[Message, BaseException]] = {}  # of the held lanes
        self._held_keys: list[Any] = []
        self.unfinished = 0
        self.in_flight = 0
        self.finished = 0
        self.skipped = 0
        self.retries = 0
        self.held = 0

    def add(self, messages: list[Message]) -> None:
        now = time.monotonic()
        if now - self._newest.read_at > AGE_RESOLUTION:
            self._newest = Cohort(now)
        cohort = self._newest
        for message in messages:
            arrival = next(self._arrivals)
            try:
                key = None if message.key is None else key_bytes(message.key)
            except TypeError as error:
                raise TypeError(f"at position {message.position}: {error}") from None
            except UnicodeError:
                raise ValueError(
                    f"at position {message.position}: the key {message.key!r} has no UTF-8 form"
                ) from None
            lane = arrival if key is None else key
            self._dispatcher.add(Entry(arrival, key, lane, message=message, cohort=cohort))
            self.unfinished += 1
            if lane in self.failures:
                self.held += 1
            if not cohort.unfinished:
                self._cohorts[cohort] = None
                self._note_oldest()
            cohort.unfinished += 1

    def finish(self, entry: Entry, *, skipped: bool = False) -> None:
        self._dispatcher.ack(entry)
        self.in_flight -= 1
        self.unfinished -= 1
        if skipped:
            self.skipped += 1
        else:
            self.finished += 1
        entry.cohort.unfinished -= 1
        if not entry.cohort.unfinished:
            del self._cohorts[entry.cohort]
            self._note_oldest()

    def put_back(self, entry: Entry, *, until: float | None = None) -> None:
        self._dispatcher.nack(entry, until=until)
        self.in_flight -= 1

    def retry(self, entry: Entry, *, until: float, attempt: int) -> None:
        entry.message = msgspec.structs.replace(entry.message, attempt=attempt)
        self.retries += 1
        self.put_back(entry, until=until)

    def hold(self, entry: Entry, error: BaseException) -> None:
        self.put_back(entry, until=math.inf)
        self.failures[entry.lane] = (entry.message, error)
        self.held += self._dispatcher.lanes[entry.lane].depth
        if len(self._held_keys) < HELD_KEYS_SHOWN:
            self._held_keys.append(entry.message.key)

    def stats(self) -> Stats:
        oldest = self._oldest_read_at
        return Stats(
            finished=self.finished,
            skipped=self.skipped,
            retries=self.retries,
            in_flight=self.in_flight,
            waiting=max(0, self.unfinished - self.in_flight - self.held),
            held=self.held,
            oldest_age=0.0 if oldest is None else time.monotonic() - oldest,
            held_keys=tuple(self._held_keys),
        )

    def _note_oldest(self) -> None:
        self._oldest_read_at = next(iter(self._cohorts)).read_at if self._cohorts else None
