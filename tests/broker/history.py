"""Judges a Key_Shared subscription by what its clients saw, and by nothing else.

A client notes a delivery after it arrives, and an ack, a nack or a close before it is sent. So the
history shows a consumer holding a message for less time than it really did, and a fault that is
found is a real one. Messages are numbered from 0 in the order they were sent.
"""

from collections import defaultdict
from typing import NamedTuple


class Fault(NamedTuple):
    kind: str  # "exclusivity", "order", "loss", "repeat" or "invention"
    number: int
    detail: str


class History:
    def __init__(self):
        self.keys = []
        self.receipted = set()
        self._acked = set()
        self._events = []

    def sent(self, key):
        self.keys.append(key)
        return len(self.keys) - 1

    def confirmed(self, number):
        self.receipted.add(number)

    def received(self, consumer, number):
        self._events.append(("receive", consumer, number))

    def acked(self, consumer, number):
        self._acked.add(number)
        self._events.append(("ack", consumer, number))

    def nacked(self, consumer, number):
        self._events.append(("nack", consumer, number))

    def left(self, consumer):
        self._events.append(("leave", consumer))

    def crashed(self):
        """The broker was killed: nobody holds anything, and acks may have been lost."""
        self._events.append(("crash",))

    def all_acked(self):
        return self.receipted <= self._acked

    def faults(self):
        """Everything that went wrong, given that the run is over."""
        # A message without a receipt may be missing, but if it ever arrives it has its place.
        arrived = {event[2] for event in self._events if event[0] == "receive"}
        stored = self.receipted | arrived
        judge = _Judge({n: key for n, key in enumerate(self.keys) if n in stored})
        for verb, *arguments in self._events:
            getattr(judge, verb)(*arguments)
        lost = sorted(self.receipted - self._acked)
        return judge.faults + [Fault("loss", n, "has a receipt, but was never acked") for n in lost]


class _Judge:
    def __init__(self, keys):
        self.faults = []
        self._keys = keys
        self._open = defaultdict(set)
        self._holders = defaultdict(dict)
        self._finished = defaultdict(set)
        self._in_doubt = defaultdict(set)  # acked before a crash
        for number, key in keys.items():
            self._open[key].add(number)

    def receive(self, consumer, number):
        if number not in self._keys:
            self.faults.append(Fault("invention", number, "was never sent"))
            return
        key = self._keys[number]
        holders = self._holders[key]
        if number in self._finished[key] or holders.get(number) == consumer:
            self.faults.append(Fault("repeat", number, f"reached {consumer} again for no reason"))
        if number in self._in_doubt[key]:
            # Acks are saved in the order they were made, so the later ones were lost too.
            reopened = {n for n in self._in_doubt[key] if n >= number}
            self._in_doubt[key] -= reopened
            self._open[key] |= reopened
        if key is not None:
            if rivals := set(holders.values()) - {consumer}:
                detail = f"reached {consumer} while {rivals} held {key!r}"
                self.faults.append(Fault("exclusivity", number, detail))
            if passed := [n for n in self._open[key] if n < number and n not in holders]:
                detail = f"reached {consumer} ahead of {min(passed)} of {key!r}"
                self.faults.append(Fault("order", number, detail))
        holders[number] = consumer

    def ack(self, consumer, number):
        key = self._keys.get(number)
        self._holders[key].pop(number, None)
        self._open[key].discard(number)
        self._finished[key].add(number)

    def nack(self, consumer, number):
        self._holders[self._keys.get(number)].pop(number, None)

    def leave(self, consumer):
        for key, holders in self._holders.items():
            self._holders[key] = {n: holder for n, holder in holders.items() if holder != consumer}

    def crash(self):
        self._holders.clear()
        for key, numbers in self._finished.items():
            self._in_doubt[key] |= numbers
        self._finished.clear()
