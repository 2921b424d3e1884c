"""Two rings that one might write by hand. Both place every key where HashRing does."""

import threading
from bisect import bisect_left, bisect_right

import mmh3
from sortedcontainers import SortedDict

POINTS = 100


def points_of(name):
    labels = (f"{name}\0{0}\0{number}" for number in range(POINTS))
    return {(mmh3.hash(label) & 0x7FFFFFFF) % 65535 + 1 for label in labels}


class BisectRing:
    """mmh3 and a binary search of a plain list, with no lock. The oldest claim sorts first."""

    def __init__(self):
        self._points, self._owners = [], []

    def add(self, name):
        for point in points_of(name):
            at = bisect_right(self._points, point)
            self._points.insert(at, point)
            self._owners.insert(at, name)

    def remove(self, name):
        for point in points_of(name):
            at = self._owners.index(name, bisect_left(self._points, point))
            del self._points[at], self._owners[at]

    def owner(self, slot):
        try:
            return self._owners[bisect_left(self._points, slot)]
        except IndexError:
            return self._owners[0]

    def select(self, key):
        # Repeats `owner`, since a second Python call would slow the peer down.
        slot = (mmh3.hash(key) & 0x7FFFFFFF) % 65535 + 1
        try:
            return self._owners[bisect_left(self._points, slot)]
        except IndexError:
            return self._owners[0]


class LockedMap:
    """A sorted map of claims behind a lock: the shape of Pulsar's selector up to 4.2."""

    def __init__(self):
        self._lock = threading.Lock()
        self._claims = SortedDict()

    def add(self, name):
        with self._lock:
            for point in points_of(name):
                self._claims.setdefault(point, []).append(name)

    def remove(self, name):
        with self._lock:
            for point in points_of(name):
                self._claims[point].remove(name)
                if not self._claims[point]:
                    del self._claims[point]

    def owner(self, slot):
        with self._lock:
            for point in self._claims.irange(slot):
                return self._claims[point][0]
            return self._claims.peekitem(0)[1][0]

    def select(self, key):
        return self.owner((mmh3.hash(key) & 0x7FFFFFFF) % 65535 + 1)
