"""What the subscription types have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from keyshared.broker.consumer import Consumer
from keyshared.broker.protocol import SubType

if TYPE_CHECKING:
    from keyshared.broker.subscription import Subscription

READ_SIZE = 500  # Entries read in one turn of the loop.


class Mode(NamedTuple):
    """What all connected consumers of a subscription must agree on."""

    kind: SubType
    sticky: bool = False
    out_of_order: bool = False

    def __str__(self) -> str:
        options = " with sticky ranges" * self.sticky + ", out of order" * self.out_of_order
        return self.kind.name.title() + options


class Delivery(ABC):
    """Chooses the consumer for each entry, while a subscription has consumers."""

    def __init__(self, subscription: Subscription, mode: Mode) -> None:
        self.mode = mode
        self._subscription = subscription
        self._read_from = 0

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

    def close(self) -> None:  # noqa: B027
        pass
