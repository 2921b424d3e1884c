"""Apache Pulsar's consistent-hash ring, bit for bit.

Each consumer claims a number of slots, found by hashing its name. A claimed slot is a point, and
its oldest claim holds it. A point's arc is the slots after the point before it, up to itself; the
lowest point's arc wraps around. A slot's owner is the holder of the point whose arc it is in.
"""

from functools import partial
from itertools import count

from keyshared._checks import check_count

from ._types import NOBODY, Consumer, Run
from .ranges import Impact
from .selector import Selector, encoded_name

POINTS_MAX = 100_000

POINTS, SIZE = 100, 65_535  # Pulsar's


class HashRing(Selector[Consumer]):
    """A consistent-hash ring that places keys as a Pulsar Key_Shared subscription does.

    Each consumer gets `points` points on the slots 1 to `size`. Slots only ever move to a joiner
    or from a leaver. Where points collide the earlier consumer wins, so join order matters.
    """

    __slots__ = ("_holders", "_is_point", "_members", "_names", "_point_labels", "_waiting")

    def __init__(self, *, points: int = POINTS, size: int = SIZE) -> None:
        super().__init__(first_slot=1, size=size)
        points = check_count("points", points, most=POINTS_MAX)
        self._point_labels = tuple(b"%d" % number for number in range(points))
        # Owner index -> a name, a name index that tells namesakes apart, and the points claimed.
        self._members: dict[int, tuple[bytes, int, tuple[int, ...]]] = {}
        self._names: set[tuple[bytes, int]] = set()  # Each member's name and name index.
        self._holders: dict[int, int] = {}  # Point -> owner index.
        self._waiting: dict[int, list[int]] = {}  # Point -> its other claims, oldest first.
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
                point: [consumers[index] for index in (self._holders[point], *waiting)]
                for point, waiting in sorted(self._waiting.items())
            }

    def _claim(self, name: bytes, index: int) -> list[Run]:
        name_index = next(number for number in count() if (name, number) not in self._names)
        prefix = b"%b\0%d\0" % (name, name_index)
        points = set(map(self.slot, [prefix + label for label in self._point_labels]))
        self._names.add((name, name_index))
        self._members[index] = (name, name_index, tuple(points))

        holders, is_point = self._holders, self._is_point
        won = []
        for point in points:
            if is_point[point]:
                self._waiting.setdefault(point, []).append(index)
            else:
                holders[point] = index
                is_point[point] = 1
                won.append(point)
        return self._arcs(won)

    def _release(self, index: int) -> list[Run]:
        name, name_index, points = self._members.pop(index)
        self._names.remove((name, name_index))

        holders, waiting, is_point = self._holders, self._waiting, self._is_point
        held = []
        for point in points:
            if point not in waiting:
                del holders[point]
                is_point[point] = 0
                held.append(point)
                continue
            if holders[point] == index:
                holders[point] = waiting[point].pop(0)
                held.append(point)
            else:
                waiting[point].remove(index)
            if not waiting[point]:
                del waiting[point]
        if not holders:
            return [(1, len(is_point) - 1, NOBODY)]

        # A point's arc is now in that of the lowest point at or after it, wrapping around.
        point_from, lowest = is_point.find, is_point.find(1)
        return self._arcs([heir if (heir := point_from(1, at)) > 0 else lowest for at in held])

    def _arcs(self, points: list[int]) -> list[Run]:
        """Return the runs that give each of these points' arcs to its holder."""
        holders, point_before = self._holders, self._is_point.rfind
        runs = [(point_before(1, 0, at) + 1 or 1, at, holders[at]) for at in set(points)]
        lowest, highest, size = self._is_point.find(1), point_before(1), len(self._is_point) - 1
        if highest < size and lowest in points:
            runs.append((highest + 1, size, holders[lowest]))
        return runs
