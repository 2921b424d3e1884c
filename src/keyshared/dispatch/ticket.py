"""What the dispatcher knows of a message, and the queue that keeps such tickets oldest first."""

from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

import msgspec


# Millions may wait at once, so tickets stay out of the cycle collector's sight. A subclass must
# not hold anything that leads back to its dispatcher.
class Ticket(msgspec.Struct, order=True, gc=False):
    """One unfinished message. A shell subclasses it to carry a payload or a position.

    Attributes:
        arrival: Unique within one dispatcher, and growing in stream order.
        key: Picks the owner. Any consumer may take a ticket with none.
        lane: Tickets with equal lanes stay in order, and must have one key. This is usually the
            key itself; a ticket with no order to keep can use its arrival number.
        cost: The permits that a delivery uses.
        place: Belongs to `TicketQueue`.
    """

    arrival: int
    key: bytes | None
    lane: Hashable
    cost: int = 1
    place: object = None


AnyTicket = TypeVar("AnyTicket", bound=Ticket)


class TicketQueue(Generic[AnyTicket]):
    """A heap by arrival, from which any ticket can be removed. A ticket is in one queue at most.

    Removal only clears the ticket's `place`; the stale entry is dropped when it surfaces, or when
    stale entries outnumber live ones.
    """

    __slots__ = ("_heap", "count", "token")

    def __init__(self) -> None:
        self._heap: list[AnyTicket] = []
        self.count = 0
        self.token = object()  # Not the queue itself, which would make a cycle.

    def __iter__(self) -> Iterator[AnyTicket]:
        """The tickets, in no particular order."""
        return iter({t.arrival: t for t in self._heap if t.place is self.token}.values())

    def push(self, ticket: AnyTicket) -> None:
        ticket.place = self.token
        self.count += 1
        heappush(self._heap, ticket)

    def peek(self) -> AnyTicket:
        while self._heap[0].place is not self.token:
            heappop(self._heap)
        return self._heap[0]

    def pop(self) -> AnyTicket:
        ticket = heappop(self._heap)
        while ticket.place is not self.token:
            ticket = heappop(self._heap)
        ticket.place = None
        self.count -= 1
        return ticket

    def remove(self, ticket: AnyTicket) -> None:
        assert ticket.place is self.token
        ticket.place = None
        self.count -= 1
        if len(self._heap) > 2 * self.count + 16:
            self._heap = list(self)
            heapify(self._heap)
