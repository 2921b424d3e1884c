"""Takes one partition's messages from the client, on a thread, and watches its connection."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import pulsar  # type: ignore[import-untyped]

from keyshared.pool.control import log
from keyshared.sources.pulsar.deliveries import ENTRIES_PER_LEDGER, Assembler, Delivery, entry_of

RECEIVE_SIZE = 500  # Messages in one receive. No other starts while this many are unread.
RECEIVE_BYTES = 8 * 2**20
POLL_INTERVAL = 0.04  # Well under the 0.1 s that the client waits before it reconnects.
RESUBSCRIBE_DELAY = 1.0  # After a failure. Within each try, the client backs off by itself.
HISTORY_SIZE = 20_000  # Entries, in each of two generations.
WARNING_INTERVAL = 60.0


class Listener(Protocol):
    """Called on the client's side, never on the pool's loop."""

    def subscribed(self, receiver: "Receiver") -> None: ...
    def delivered(self, receiver: "Receiver", deliveries: list[Delivery]) -> None: ...
    def disconnected(self, receiver: "Receiver") -> None: ...
    def reconnected(self, receiver: "Receiver") -> None: ...
    def failed(self, error: Exception) -> None: ...


class _History:
    """What one consumer has received. We never nack, so a repeat proves that the client has
    reconnected, in a moment when this thread could not look.
    """

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._less_recent: set[int] = set()

    def has_a_repeat(self, deliveries: list[Delivery]) -> bool:
        firsts = {next(iter(delivery.ids)) for delivery in deliveries}
        if not (firsts.isdisjoint(self._recent) and firsts.isdisjoint(self._less_recent)):
            return True
        self._recent |= firsts
        if len(self._recent) >= HISTORY_SIZE:
            self._less_recent, self._recent = self._recent, set()
        return False


class Receiver:
    """Each partition has its own consumer: one for several would hide which connection is lost."""

    def __init__(self, partition: str, subscribe: Callable[..., Any], listener: Listener) -> None:
        self.partition = partition
        self.consumer = subscribe()
        self._subscribe = subscribe
        self.is_idle = False  # The broker had nothing for it in the last wait.
        self.is_away = False  # It is waiting for the broker, maybe inside the client.
        self._listener = listener
        self._messages = self._entries = 0  # that it has received
        self._taken = 0
        self._newest_entry: int | None = None
        self._last_entry: int | None = None  # of the partition, at the last survey
        self._may_resume = False
        self._stopping = False
        self._stirred = threading.Event()
        self.thread = threading.Thread(target=self._run, name="keyshared-pulsar", daemon=True)

    # From other threads

    def note_taken(self, messages: int) -> None:
        was_full = self._is_full()
        self._taken += messages
        if was_full and not self._is_full():
            self._stirred.set()

    def ack(self, message_id: object) -> None:
        """Only queues it. If the connection has just gone, a redelivery brings another chance."""
        try:
            self.consumer.acknowledge(message_id)
        except pulsar.PulsarException as error:
            log.debug("an ack for %s was lost: %s", self.partition, error)

    def resume(self) -> None:
        """The listener is ready for the redeliveries that follow a lost connection."""
        self._may_resume = True

    def stop(self) -> None:
        self._stopping = True
        self._stirred.set()

    def survey(self) -> None:
        """Ask the broker where the partition ends. Blocks."""
        try:
            self._last_entry = entry_of(self.consumer.get_last_message_id())
        except pulsar.PulsarException:
            self._last_entry = None

    def lag(self) -> int | None:
        """Ids count entries, and only within a ledger, so this is an estimate."""
        last, newest = self._last_entry, self._newest_entry
        if last is None or newest is None:
            return None
        start_of_ledger = last - last % ENTRIES_PER_LEDGER
        entries = max(0, last - max(newest, start_of_ledger - 1))
        return self._messages - self._taken + entries * self._messages // self._entries

    # On its own thread

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._receive_while_connected()
                if not self._stopping:
                    self._wait_for_the_broker()
        except Exception as error:
            self._listener.failed(error)

    def _receive_while_connected(self) -> None:
        assembler, history, is_flowing = Assembler(), _History(), False
        while not self._stopping and self.consumer.is_connected():
            if self._is_full():
                self._pause()
            elif raws := self.consumer.batch_receive() if is_flowing else self._wait_for_one():
                is_flowing, self.is_idle = True, False
                if history.has_a_repeat(deliveries := assembler.add(raws)):
                    return
                self._hand_over(deliveries)
            elif is_flowing:
                is_flowing = False
            else:
                self._hand_over(assembler.flush())
                self.is_idle = self._messages == self._taken

    def _wait_for_one(self) -> list[Any]:
        """A batch receive would sit out its whole wait before it returned a lone message."""
        try:
            return [self.consumer.receive(int(POLL_INTERVAL * 1000))]
        except pulsar.Timeout:
            return []

    def _hand_over(self, deliveries: list[Delivery]) -> None:
        if deliveries:
            self._messages += sum(len(delivery.raws) for delivery in deliveries)
            self._entries += len(deliveries)
            self._newest_entry = deliveries[-1].entry
            self._listener.delivered(self, deliveries)

    def _wait_for_the_broker(self) -> None:
        """Replaces the consumer. Left to reconnect, it would call itself connected while it still
        had the old connection's messages, and those would overtake the redeliveries.
        """
        name = self.consumer.consumer_name()  # The same name gets the same keys.
        self._may_resume = self.is_idle = False
        self.is_away = True
        self._listener.disconnected(self)
        with contextlib.suppress(pulsar.PulsarException):
            self.consumer.close()
        warn_at = time.monotonic() + 2 * RESUBSCRIBE_DELAY  # A broker that starts refuses too.
        while not self._stopping:
            if not self._may_resume:
                self._pause()
                continue
            try:
                self.consumer = self._subscribe(consumer_name=name)
            except pulsar.PulsarException as error:
                is_away = isinstance(error, pulsar.ConnectError | pulsar.Timeout)
                if not is_away and not self._stopping and time.monotonic() >= warn_at:
                    warn_at = time.monotonic() + WARNING_INTERVAL
                    log.warning("Pulsar refuses %s: %s; trying again", self.partition, error)
                self._pause(RESUBSCRIBE_DELAY)
            else:
                self.is_away = False
                self._listener.reconnected(self)
                return

    def _is_full(self) -> bool:
        return self._messages - self._taken >= RECEIVE_SIZE

    def _pause(self, seconds: float = POLL_INTERVAL) -> None:
        self._stirred.wait(seconds)
        self._stirred.clear()
