"""What a test sees of its broker. Every pytest run imports this, so it must stay light."""

import time
import warnings
from typing import Self

from keyshared._checks import check_number

_POLL_INTERVAL = 0.005


class MixedBatchWarning(UserWarning):
    """A producer put several keys in one batch, so Key_Shared could not keep them in order."""


class Broker:
    """A fresh broker on free loopback ports, which has Pulsar's look-ahead.

    It runs from now until the end of its `with` block, or else of this process, and leaves nothing
    behind. Any thread may call its methods. A partitioned topic stands for all its partitions.

    Attributes:
        url: For clients, such as "pulsar://127.0.0.1:40123".
        http_url: For the admin API, the metrics and the dashboard.

    Raises:
        ImportError: The broker extra is not installed.
    """

    def __init__(self) -> None:
        from keyshared.broker.extra import check_extra
        from keyshared.testing.process import BrokerProcess

        check_extra("a broker for tests")
        self._process = BrokerProcess()
        self.url: str = self._process.url
        self.http_url: str = self._process.http_url

    def __repr__(self) -> str:
        return f"<Broker at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for warning in self._stop():
            warnings.warn(warning, stacklevel=2)

    def wait_for_consumers(
        self, topic: str, subscription: str, n: int, *, timeout: float = 30.0
    ) -> None:
        """Block until exactly `n` consumers are subscribed, or raise TimeoutError."""
        __tracebackhide__ = True
        _check_names(topic=topic, subscription=subscription)
        if isinstance(n, bool) or not isinstance(n, int):
            raise TypeError(f"n must be an int, not {type(n).__name__}")
        check_number("n", n)
        check_number("timeout", timeout)
        deadline = time.monotonic() + timeout
        while True:
            found: dict[str, list[str]] = self._process.ask("consumers", topic, subscription)
            amiss = next((name for name, consumers in found.items() if len(consumers) != n), None)
            if amiss is None:
                return
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"after {timeout:g} s, subscription {subscription!r} of {amiss} has "
                    f"{len(found[amiss])} consumers, not {n}: {found[amiss]}"
                )
            time.sleep(_POLL_INTERVAL)

    def disconnect(self, consumer: str) -> None:
        """Drop every consumer of this name as if it had crashed, and never let it back in.

        What it had not acked goes to the others. The rest of its client's connection is untouched.

        Raises:
            ValueError: No such consumer is connected.
        """
        __tracebackhide__ = True
        _check_names(consumer=consumer)
        self._process.ask("disconnect", consumer)

    def backlog(self, topic: str, subscription: str) -> int:
        """How many messages the subscription has not acked, whether delivered or not.

        Raises:
            ValueError: There is no such subscription.
        """
        __tracebackhide__ = True
        _check_names(topic=topic, subscription=subscription)
        count: int = self._process.ask("backlog", topic, subscription)
        return count

    def _take_warnings(self) -> list[MixedBatchWarning]:
        texts = self._process.ask("take_warnings") if self._process.is_running else []
        return [MixedBatchWarning(text) for text in texts]

    def _stop(self) -> list[MixedBatchWarning]:
        try:
            return self._take_warnings()
        finally:
            self._process.stop()


def _check_names(**names: object) -> None:
    for argument, name in names.items():
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be a name, not {type(name).__name__}")
