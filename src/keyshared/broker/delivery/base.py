"""What the subscription types have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from keyshared.broker.consumer import Consumer
from keyshared.broker.wire.protocol import Error, Refusal, SubType
from keyshared.selection import HashRing, Selector, StickyRanges

if TYPE_CHECKING:
    from keyshared.broker.subscription import Subscription

READ_SIZE = 500  # Entries read in one turn of the loop.
STICKY_SLOTS = 65_536


class Mode(NamedTuple):
    """What all connected consumers of a subscription must agree on."""

    kind: SubType
    sticky: bool = False
    out_of_order: bool = False

    def __str__(self) -> str:
        options = " with sticky ranges" * self.sticky + ", out of order" * self.out_of_order
        return self.kind.name.title() + options


def selector_for(mode: Mode) -> Selector[Consumer] | None:
    if mode.kind != SubType.KEY_SHARED:
        return None
    return StickyRanges(size=STICKY_SLOTS) if mode.sticky else HashRing()


def join_selector(
    add: Callable[..., object], consumer: Consumer, mode: Mode, ranges: list[tuple[int, int]]
) -> None:
    try:
        if not mode.sticky:
            add(consumer, name=consumer.name)
        elif all(0 <= slot < STICKY_SLOTS for span in ranges for slot in span):
            add(consumer, ranges=ranges)
        else:
            raise ValueError(f"a range must lie within 0 to {STICKY_SLOTS - 1}")
    except ValueError as error:
        raise Refusal(Error.CONSUMER_ASSIGN, str(error)) from error


class Delivery(ABC):
    """Chooses the consumer for each entry, while a subscription has consumers.

    Attributes:
        read_from: No entry from here on has been looked at.
    """

    def __init__(self, subscription: Subscription, mode: Mode) -> None:
        self.mode = mode
        self._subscription = subscription
        self.read_from = 0
        self.selector: Selector[Consumer] | None = None

    @abstractmethod
    def join(self, consumer: Consumer, ranges: list[tuple[int, int]]) -> None:
        """May raise Refusal, and then nothing has changed."""

    @abstractmethod
    def leave(self, consumer: Consumer) -> None:
        """Not called for the last consumer: `close` is."""

    @abstractmethod
    def redeliver(self, consumer: Consumer, positions: list[int] | None) -> None:
        """Send these again, or with None all that the consumer has."""

    @abstractmethod
    def pump(self) -> None:
        """Send some of what may go out, and call `pump_soon` if there could be more."""

    def permits_changed(self, consumer: Consumer) -> None:
        self._subscription.pump_soon()

    def acked(self, position: int) -> Iterable[int]:
        """Return the positions that are now finished."""
        return (position,)

    def partly_acked(self, position: int, messages_left: int) -> None:  # noqa: B027
        pass

    def acked_too_late(self, position: int, words: Sequence[int]) -> None:  # noqa: B027
        """An ack came for an entry that is already finished, perhaps because it expired."""

    def withdraw(self, positions: list[int], *, frees_keys: bool) -> Iterable[int]:
        """These have expired or were skipped. Return the other entries that go with them."""
        for consumer in self._subscription.consumers:
            consumer.recall(positions)
        return ()

    def close(self) -> None:  # noqa: B027
        pass
