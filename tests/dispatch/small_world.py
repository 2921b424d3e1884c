"""Every order of events for 3 consumers, 2 keys and 4 messages, on the real dispatcher.

The search is breadth first, so a failure tells the shortest story that leads to it. Two histories
merge only when the dispatcher's own records are equal, as well as the judge's.
"""

import pickle
from collections import deque

from keyshared import HashRing
from keyshared.dispatch.dispatcher import Dispatcher
from tests.dispatch.world import World

CONSUMERS = "abc"
KEYS = (b"key-0", b"key-2")
MESSAGES = 4


class SmallWorld(World):
    """A `thorough` one also gathers events before it delivers, rations permits, and withdraws."""

    def __init__(self, per_key, thorough, dispatcher_type):
        self.selector = HashRing(points=2, size=64)
        self.per_key = per_key
        self.thorough = thorough
        self.story = ()
        self.begin(dispatcher_type)

    def events(self):
        if len(self.tickets) < MESSAGES:
            yield from (("add", len(self.tickets), key) for key in KEYS)
        for consumer in CONSUMERS:
            yield ("leave" if consumer in self.permits else "join"), consumer
        for arrival in self.in_flight:
            yield from (("ack", arrival), ("nack", arrival))
        if self.thorough:
            yield ("deliver",)
            yield from (("grant", name, 1) for name, left in self.permits.items() if not left)
            yield from (("withdraw", arrival) for arrival in self.unfinished())

    def happen(self, event):
        self.story += (event,)
        getattr(self, event[0])(*event[1:])
        if not self.thorough:
            for consumer, left in self.permits.items():
                if left < MESSAGES:
                    self.grant(consumer, MESSAGES - left)
            self.deliver()

    def state(self):
        """All that decides the future. A finished message no longer does."""
        dispatcher = self.dispatcher
        seats = (
            (name, seat.permits, seat in dispatcher._free, seat in dispatcher._due, *_held(seat))
            for name, seat in dispatcher._seats.items()
        )
        lanes = (
            (key, *(it.arrival for it in lane.waiting()), lane.holder and lane.holder.consumer)
            for key, lane in dispatcher.lanes.items()
        )
        return (
            len(self.tickets),
            frozenset(seats),
            frozenset(lanes),
            frozenset(dispatcher._withdrawn),
            frozenset((at, self.tickets[at].key, name) for at, name in self.in_flight.items()),
            tuple(map(self.selector.select, KEYS)),
        )

    def pick(self, items):
        (only,) = items
        return only

    def retry_time(self):
        return None

    def demand(self, condition, broken):
        assert condition, f"{broken}; after {self.story}"


def explore(per_key, *, thorough=False, dispatcher_type=Dispatcher):
    """Returns how many states there are, and in how many of them a key is draining."""
    first = SmallWorld(per_key, thorough, dispatcher_type)
    seen, frontier, draining = {first.state()}, deque([pickle.dumps(first)]), 0
    while frontier:
        saved = frontier.popleft()
        world = pickle.loads(saved)
        draining += any(map(world.dispatcher.is_draining, world.dispatcher.lanes.values()))
        for event in world.events():
            after = pickle.loads(saved)
            after.happen(event)
            if (state := after.state()) not in seen:
                after.check_nothing_lost()
                seen.add(state)
                frontier.append(pickle.dumps(after))
    return len(seen), draining


def _held(seat):
    return frozenset(seat.in_flight), frozenset(ticket.arrival for ticket in seat.ready)
