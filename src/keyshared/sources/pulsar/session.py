"""Owns the client, on a thread: every call that waits for the broker is made here."""

import atexit
import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import pulsar  # type: ignore[import-untyped]

from keyshared.pool.control import log
from keyshared.sources.errors import SourceError
from keyshared.sources.pulsar.greeting import greet
from keyshared.sources.pulsar.options import Settings
from keyshared.sources.pulsar.receiver import Listener, Receiver

PARTITIONS_MAX = 1_000  # Each has a thread.
ABORT_PATIENCE = 2.0
SURVEY_INTERVAL = 1.0
DISCOVERY_INTERVAL = 60.0

_NO_ANSWER = (
    "no usable answer; the login may have been refused, or the TLS settings or the broker's "
    "advertised address be wrong (log_file in client_options gives the client's log)"
)
_CAUSES = {
    "AuthenticationError": "the login was refused",
    "AuthorizationError": "this login is not authorized for it",
    "ConnectError": _NO_ANSWER,
    "ConsumerAssignError": "its sticky ranges are invalid, or overlap another consumer's",
    "ConsumerBusy": "the subscription has consumers of another type or Key_Shared policy",
    "InvalidTopicName": "that is not a valid topic name",
    "Timeout": _NO_ANSWER,
    "TopicNotFound": "the topic does not exist",
}


class Session:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings = settings
        self._listener = listener
        self._client: Any = None
        self._receivers: dict[str, Receiver] = {}
        self._suspicion: str | None = None  # Why the client may get no answer.
        self._stopping = threading.Event()
        self.has_left = False  # The broker has confirmed it, or was not connected.
        self.opened: Future[None] = Future()
        self.closed: Future[None] = Future()
        for future in (self.opened, self.closed):
            future.set_running_or_notify_cancel()  # Whoever waits cannot cancel it.
        atexit.register(self.abort)  # A thread that is inside the client would crash the exit.
        threading.Thread(target=self._run, name="keyshared-pulsar", daemon=True).start()

    def stop(self) -> None:
        """Send the last acks, and leave."""
        self._stopping.set()

    def abort(self) -> None:
        """Cut short whatever waits for the broker. Blocks for a moment."""
        self.stop()
        if (client := self._client) is not None:
            client.shutdown()
            wait([self.closed], ABORT_PATIENCE)

    def _run(self) -> None:
        try:
            self._suspicion = greet(self._settings)
            if self._stopping.is_set():
                return
            with self._naming_errors("connect to Pulsar"):
                client = pulsar.Client(self._settings.url, **self._settings.client_options)
            self._client = client
            try:
                self._subscribe(client)
                self.opened.set_result(None)
                self._keep_watch(client)
            finally:
                self._close(client)
        except Exception as error:
            if self.opened.done():
                self._listener.failed(error)
            else:
                self.opened.set_exception(error)
        finally:
            self._client = None
            atexit.unregister(self.abort)
            self.closed.set_result(None)

    def _subscribe(self, client: Any) -> None:
        """To each partition that has no consumer yet."""
        settings, partitions = self._settings, dict[str, None]()
        for topic in settings.topics:
            with self._naming_errors(f"subscribe to {topic!r}"):
                partitions |= dict.fromkeys(client.get_topic_partitions(topic))
        if len(partitions) > PARTITIONS_MAX:
            raise SourceError(
                f"the topics have {len(partitions):,} partitions, "
                f"and one source can read at most {PARTITIONS_MAX:,}"
            )
        options = settings.consumer_options.copy()
        share = options["max_total_receiver_queue_size_across_partitions"] // len(partitions)
        options["receiver_queue_size"] = max(1, min(options["receiver_queue_size"], share))
        for partition in partitions:
            if partition not in self._receivers and not self._stopping.is_set():
                subscribe = functools.partial(
                    client.subscribe, partition, settings.subscription, **options
                )
                with self._naming_errors(f"subscribe to {partition!r}"):
                    receiver = Receiver(partition, subscribe, self._listener)
                self._listener.subscribed(receiver)
                receiver.thread.start()
                self._receivers[partition] = receiver

    def _keep_watch(self, client: Any) -> None:
        discovered_at = time.monotonic()
        while True:
            receivers = self._receivers.values()
            for receiver in receivers:
                if receiver.consumer.is_connected() and not self._stopping.is_set():
                    receiver.survey()
            if self._stopping.wait(SURVEY_INTERVAL):
                return
            is_due = time.monotonic() - discovered_at >= DISCOVERY_INTERVAL
            if is_due and all(receiver.consumer.is_connected() for receiver in receivers):
                discovered_at = time.monotonic()
                try:
                    self._subscribe(client)
                except SourceError as error:
                    log.warning("while looking for new partitions: %s", error)

    def _close(self, client: Any) -> None:
        for receiver in self._receivers.values():
            receiver.stop()
        for receiver in self._receivers.values():
            if not receiver.is_away:  # Only closing the client ends the wait of the others.
                receiver.thread.join()
        with contextlib.suppress(pulsar.PulsarException):
            client.close()  # Each consumer sends the acks that it holds, and only then leaves.
            self.has_left = True
        for receiver in self._receivers.values():
            receiver.thread.join()

    @contextlib.contextmanager
    def _naming_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (pulsar.PulsarException, ValueError) as error:
            cause = _CAUSES.get(type(error).__name__, error)
            if cause is _NO_ANSWER and self._suspicion:
                cause = self._suspicion
            raise SourceError(f"cannot {action} at {self._settings.url}: {cause}") from None
