"""Apache Pulsar's consistent-hash ring, bit for bit.

Each consumer claims a number of slots, found by hashing its name. A claimed slot is a point, and
its oldest claim holds it. A point's arc is the slots after the point before it, up to itself; the
lowest point's arc wraps around. A slot's owner is the holder of the point whose arc it is in.
"""

from functools import partial
from itertools import count
from typing import NamedTuple

from keyshared._checks import check_count

from ._types import NOBODY, Consumer, Run
from .ranges import Impact
from .selector import Selector, encoded_name

POINTS_MAX = 100_000


class _Member(NamedTuple):
    name: bytes
    name_index: int  # Tells namesakes apart.
    points: set[int]


class HashRing(Selector[Consumer]):
    """A consistent-hash ring that places keys as a Pulsar Key_Shared subscription does.

    Each consumer gets `points` points on the slots 1 to `size`. Slots only ever move to a joiner
    or from a leaver. Where points collide the earlier consumer wins, so join order matters.
    """

    __slots__ = ("_claims", "_is_point", "_members", "_names", "_point_labels")

    def __init__(self, *, points: int = 100, size: int = 65535) -> None:
        super().__init__(first_slot=1, size=size)
        points = check_count("points", points, most=POINTS_MAX)
        self._point_labels = [b"%d" % number for number in range(points)]
        self._members: dict[int, _Member] = {}  # By owner index.
        self._names: set[tuple[bytes, int]] = set()  # Each member's name and name index.
        self._claims: dict[int, list[int]] = {}  # Point -> owner indexes, oldest first.
        self._is_point = bytearray(self._table.size + 1)  # Searched for neighbours: no sorting.

    def add(self, consumer: Consumer, *, name: str | None = None) -> Impact[Consumer]:
        """Admit a consumer, which is any hashable but None, and return what moved to it.

        Its name decides where its points fall. That defaults to a str or bytes consumer itself,
        and else to `str(consumer)` without any memory address. Namesakes each get their own share.
        """
        return self._admit(consumer, partial(self._claim, encoded_name(consumer, name)))

    def _collisions(self) -> dict[int, list[Consumer]]:
        """Return each point with several claims: its holder, then those who wait behind it."""
        with self._lock:
            consumers = {index: consumer for consumer, index in self._table.members.items()}
            return {
                point: [consumers[index] for index in queue]
                for point, queue in sorted(self._claims.items())
                if len(queue) > 1
            }

    def _claim(self, name: bytes, index: int) -> list[Run]:
        name_index = next(number for number in count() if (name, number) not in self._names)
        prefix = b"%b\0%d\0" % (name, name_index)
        points = set(map(self.slot, [prefix + label for label in self._point_labels]))
        self._names.add((name, name_index))
        self._members[index] = _Member(name, name_index, points)

        won = {}
        for point in points:
            if point in self._claims:
                self._claims[point].append(index)
            else:
                self._claims[point] = [index]
                self._is_point[point] = True
                won[point] = index
        return self._arcs(won)

    def _release(self, index: int) -> list[Run]:
        name, name_index, points = self._members.pop(index)
        self._names.remove((name, name_index))

        claims, is_point = self._claims, self._is_point
        held = []
        for point in points:
            queue = claims[point]
            if queue[0] == index:
                held.append(point)
            queue.remove(index)
            if not queue:
                del claims[point]
                is_point[point] = False
        if not claims:
            return [(1, len(is_point) - 1, NOBODY)]

        # The heir is the next claim on the same point, or else the holder of the next point.
        heirs = {}
        for point in held:
            successor = is_point.find(True, point)
            if successor < 0:
                successor = is_point.find(True)
            heirs[successor] = claims[successor][0]
        return self._arcs(heirs)

    def _arcs(self, holders: dict[int, int]) -> list[Run]:
        """Return the runs that give each of these points' arcs to its holder."""
        point_before, size = self._is_point.rfind, len(self._is_point) - 1
        runs = []
        for point, holder in holders.items():
            previous = point_before(True, 0, point)
            if previous < 0:
                previous = 0
                highest = point_before(True)
                if highest < size:
                    runs.append((highest + 1, size, holder))
            runs.append((previous + 1, point, holder))
        return runs
